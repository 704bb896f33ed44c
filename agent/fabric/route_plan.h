/* Works out what weft_routes should hold. Nothing here has effects. */
#pragma once

#include "lib/kube/store/store.h"
#include "lib/policy/gateway_ranges.h"
#include "lib/base/addr.h"
#include "weft/maps.h"

struct route_entry {
	struct ip_prefix prefix;
	struct route_value value;
};

/* In order of prefix, with no prefix twice. */
struct route_list {
	struct route_entry *entries;
	size_t count;
};

struct route_inputs {
	const struct store *store;	   /* NULL until the cluster has been read in full */
	const struct route_list *previous; /* an earlier agent's routes, kept until then */
	const char *node_name;
	bool overlay;
	bool migrating; /* another plugin has the nodes that have not switched: see migration.h */
	const struct ip_addr *local;
	size_t local_count;
	const struct ip_prefix *pod_ranges;
	size_t pod_range_count;
	const struct ip_prefix *native;
	size_t native_count;
	const struct ip_prefix *vnet_ranges; /* native too */
	size_t vnet_range_count;
	const struct ip_addr *nic_addrs; /* in vnet mode: no other host has these */
	size_t nic_addr_count;
	const struct ip_prefix *node_port_ranges; /* none means every address */
	size_t node_port_range_count;
	const struct ip_prefix *via_host; /* besides the link-local ranges */
	size_t via_host_count;
	const struct gateway_ranges *gateways; /* may be NULL */

	/* Hears why a node's address or block is left out. May be NULL. */
	void (*refused)(const struct kube_node *node, const char *why, void *context);
	void *context;
};

struct route_planner;

/*
 * Planning has two halves, so that a large cluster can take a turn of the loop for each. The first
 * collects the candidates for each prefix. The second chooses among them: the store may have
 * changed by then, but the inputs' via_host and context must last. Both return 0 or -ENOMEM.
 */
int route_plan_collect(struct route_planner **out, const struct route_inputs *inputs);
int route_plan_choose(struct route_planner *planner, struct route_list *out);
void route_planner_free(struct route_planner *planner);
DEFINE_AUTO(struct route_planner *, route_planner_free)

void route_list_clear(struct route_list *list);
void route_list_sort(struct route_list *list);

/* By exact prefix. NULL if it is absent. */
const struct route_entry *route_list_find(const struct route_list *list,
					  const struct ip_prefix *prefix);
