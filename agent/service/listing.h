/* GET /v1/services: every owner with its frontends, as the dataplane holds them. */
#pragma once

#include "agent/core/api.h"

/* The context is a struct proxy. The parameters `namespace` and `name` narrow the list. */
void listing_handle(struct api_request *request, void *context);
