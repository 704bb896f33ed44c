/* The parts of a policy that Weft reads, but does not enforce as their author meant them. */
#pragma once

#include "lib/base/json.h"
#include "lib/kube/objects/objects.h"

/* A list of sentences, which the caller frees, or NULL if there are none. meta.error is not one. */
cJSON *policy_differences(const struct kube_policy *policy);
