/* The nodes module: the only writer of weft_routes. */
#pragma once

#include "agent/fabric/route_plan.h"

struct api_request;
struct routes;

/* What the table holds, or should: it is kept even if a write failed. */
const struct route_list *routes_wanted(const struct routes *routes);

/* Why some of this node's addresses or blocks are not routed, or NULL. */
const char *routes_fault(const struct routes *routes, const char *node_name);

/* Plans again, after the VNet's ranges or the NICs' addresses have changed. */
void routes_follow_vnet(struct routes *routes);

/* Keeps an earlier agent's routes until routes_follow_gateways() is called. */
void routes_await_gateways(struct routes *routes);

/* Plans again, after a range has been given to another pod. The ranges must last. */
void routes_follow_gateways(struct routes *routes, const struct gateway_ranges *gateways);

/* The handler of GET /v1/nodes. The context is the agent. */
void nodes_list(struct api_request *request, void *context);
