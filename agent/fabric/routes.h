/*
 * The routes module says where each address leads: to this host, to another node, or outside. It
 * plans with route_plan.h and writes weft_routes with route_table.h. `weft status` calls it
 * "nodes".
 */
#pragma once

#include "agent/fabric/route_plan.h"
#include "lib/base/listener.h"

struct routes;

/* The latest plan. The table may not hold all of it yet. */
const struct route_list *routes_wanted(const struct routes *routes);

/* The ranges that pods route for, or NULL. The plan leaves out those that it cannot honour. */
const struct gateway_ranges *routes_gateways(const struct routes *routes);

/* The listener hears of each new plan. */
void routes_listen(struct routes *routes, struct listener *listener);

/* Keeps an earlier agent's routes until routes_follow_gateways() is called. */
void routes_await_gateways(struct routes *routes);

/* Asks for a new plan, after a range has been given to another pod. The ranges must last. */
void routes_follow_gateways(struct routes *routes, const struct gateway_ranges *gateways);
