/* What a node's pods say about it, which its agent cannot know. For status and doctor. */
#pragma once

#include "tools/cli/cluster/exec.h"

/*
 * Appends to `problems` objects like an agent's, with a module, a message and a remedy. Returns a
 * state such as "UPGRADING" if the node must not count as ready whatever its agent says, or NULL.
 * `status` is the agent's, or NULL.
 */
const char *health_check_pods(const struct remote_node *node, const cJSON *status, cJSON *problems);
