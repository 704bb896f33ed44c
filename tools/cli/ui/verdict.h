/* What the live page needs to explain a denied edge, and to write a policy that allows it. */
#pragma once

#include "lib/flow/aggregate/totals.h"
#include "tools/cli/core/cli.h"

/*
 * Gives "explain", an agent's answer for the flow, and "source" and "destination", how a rule can
 * name each end; or "error". The other totals show which pods a guessed selector must keep out.
 * It waits for the agent and the API server.
 */
cJSON *verdict_to_json(struct cli *cli, const struct flow *flow, const struct totals_list *totals);
