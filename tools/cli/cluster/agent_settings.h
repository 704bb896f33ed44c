/* The policy settings of a cluster's agents, as the chart writes them on their pods. */
#pragma once

#include "lib/base/json.h"
#include "lib/policy/select.h"

/* All zeroes is an empty one. */
struct agent_settings {
	struct policy_settings policy;
	cJSON *config; /* which it points into */
	ARRAY(, const char *) exempt;
	ARRAY(, struct ip_prefix) ranges;
};

/* Returns false, and leaves every setting off, if the store has no agent's pod to read them from.
 */
bool agent_settings_read(struct agent_settings *settings, const struct store *store);
void auto_agent_settings_clear(struct agent_settings *settings);
