/* Hubble's --field-mask: paths into a flow's JSON, such as "time,source.pod_name". */
#pragma once

#include "lib/base/json.h"

/* Returns 0, or -EINVAL and the reason if a part of a path is not the name of any field. */
int mask_check(const char *fields, struct parse_error *error);

/* Copies a line of JSON, keeping only those fields of its flow. NULL without memory. */
cJSON *mask_apply(const char *fields, const cJSON *line);
