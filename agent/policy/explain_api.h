/*
 * The agent's route for `weft explain`. An answer waits until the store has every node's pods, and
 * until the policies that it speaks of are in force.
 */
#pragma once

#include "agent/core/agent.h"
#include "lib/policy/select.h"

struct explainer {
	struct agent *agent;
	const struct policy_settings *settings;
	struct question *questions; /* that wait */
	struct event *timer;
};

/* `explainer` starts as zeroes, and is closed after the API. */
int explainer_open(struct explainer *explainer, struct agent *agent,
		   const struct policy_settings *settings);
void explainer_close(struct explainer *explainer);
