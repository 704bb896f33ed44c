#include "agent/fabric/route_plan.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/fabric/migration.h"
#include "agent/ipam/node_blocks.h"
#include "lib/azure/imds.h"
#include "lib/base/array.h"
#include "lib/linux/via_host.h"

/* Who gets a prefix that several ask for, strongest first. */
enum rank {
	RANK_LOCAL,
	RANK_PREVIOUS,
	RANK_NODE,
	RANK_OWN_BLOCK,
	RANK_BLOCK,
	RANK_RANGE,
	RANK_SERVICES,
	RANK_GATEWAY,
	RANK_NATIVE,
	RANK_VIA_HOST,
	RANK_OUTSIDE,
};

struct candidate {
	struct route_entry entry;
	enum rank rank;
	const struct kube_node *node; /* a reference, or NULL */
};

struct route_planner {
	struct route_inputs inputs;
	struct candidate *candidates;
	size_t count;
	bool failed;
};

static int compare_entries(const void *a, const void *b)
{
	return prefix_compare(a, b);
}

void route_list_clear(struct route_list *list)
{
	free(list->entries);
	*list = (struct route_list){};
}

void route_list_sort(struct route_list *list)
{
	array_sort(list->entries, list->count, compare_entries);
}

const struct route_entry *route_list_find(const struct route_list *list,
					  const struct ip_prefix *prefix)
{
	if (!list->count)
		return NULL;
	return bsearch(prefix, list->entries, list->count, sizeof(*list->entries), compare_entries);
}

static void offer(struct route_planner *planner, struct ip_prefix prefix, struct route_value value,
		  enum rank rank, const struct kube_node *node)
{
	if (!array_push(planner->candidates, planner->count, { { prefix, value }, rank, node }))
		planner->failed = true;
	else if (node)
		kube_object_ref(&node->meta);
}

static void refuse(const struct route_planner *planner, const struct kube_node *node,
		   const struct ip_prefix *prefix, const char *why, const char *detail)
{
	char text[400];

	if (!planner->inputs.refused)
		return;
	snprintf(text, sizeof(text), "%s %s%s", prefix_text(prefix), why, detail);
	planner->inputs.refused(node, text, planner->inputs.context);
}

static uint8_t address_flags(const struct route_inputs *inputs, const struct ip_addr *addr)
{
	bool serves = !inputs->node_port_range_count;

	for (size_t i = 0; i < inputs->node_port_range_count; i++)
		serves |= prefix_contains(&inputs->node_port_ranges[i], addr);
	return serves && !addr_is_loopback(addr) ? ROUTE_NODE_PORTS : 0;
}

static bool is_self(const struct route_inputs *inputs, const struct kube_node *node)
{
	return strcmp(node->meta.name, inputs->node_name) == 0;
}

static bool on_old_network(const struct route_inputs *inputs, const struct kube_node *node)
{
	return inputs->migrating && !is_self(inputs, node) && !node_has_switched(node);
}

static __be32 tunnel_of(const struct route_inputs *inputs, const struct kube_node *node)
{
	if (!inputs->overlay || on_old_network(inputs, node))
		return 0;
	return node->internal_ip[FAMILY_V4].word[3];
}

static bool covered_by(const struct ip_prefix *ranges, size_t count, const struct ip_prefix *prefix)
{
	for (size_t i = 0; i < count; i++)
		if (prefix_covers(&ranges[i], prefix))
			return true;
	return false;
}

/* An ExternalIP belongs to the cloud's NAT and not to the node, so it stays outside. */
static void offer_node(struct route_planner *planner, const struct kube_node *node)
{
	const struct route_inputs *inputs = &planner->inputs;

	for (size_t i = 0; i < node->address_count; i++) {
		const struct ip_addr *addr = &node->addresses[i].addr;
		const struct kube_node *holder = store_node_by_addr(inputs->store, addr);
		struct ip_prefix single = prefix_of_addr(addr);
		struct route_value value = { tunnel_of(inputs, node), ROUTE_NODE,
					     address_flags(inputs, addr), 0 };

		if (!node->addresses[i].internal || addr_is_loopback(addr))
			continue;
		/* It has no end of Weft's tunnel, so pods reach it masqueraded. */
		if (on_old_network(inputs, node))
			value.kind = ROUTE_OUTSIDE;

		/* A kubelet reports its own addresses, and must not take a pod's by doing so. */
		if (inputs->overlay &&
		    covered_by(inputs->pod_ranges, inputs->pod_range_count, &single))
			refuse(planner, node, &single, "is an InternalIP in the pod range", "");
		else if (holder && holder != node)
			refuse(planner, node, &single, "is held by ", holder->meta.name);
		else if (value.tunnel || !inputs->overlay || value.kind == ROUTE_OUTSIDE)
			offer(planner, single, value, RANK_NODE, node);
	}
}

static bool holds_local_address(const struct route_inputs *inputs, const struct ip_prefix *prefix)
{
	for (size_t i = 0; i < inputs->local_count; i++)
		if (prefix_contains(prefix, &inputs->local[i]))
			return true;
	return false;
}

/* In the trie, ::/0 would hold all of IPv4 too. */
static bool holds_ipv4_in_trie(const struct ip_prefix *prefix)
{
	return prefix->bits < ADDR_V4_OFFSET_BITS && addr_is_unset(&prefix->addr);
}

static void offer_block(const struct kube_node *node, const struct ip_prefix *block, void *context)
{
	struct route_planner *planner = context;
	const struct route_inputs *inputs = &planner->inputs;
	struct ip_prefix underlay = prefix_of_addr(&node->internal_ip[FAMILY_V4]);
	uint8_t flags = node_has_switched(node) ? ROUTE_SWITCHED : 0;
	struct route_value remote = { tunnel_of(inputs, node), ROUTE_PODS, flags, 0 };

	/* The pod range's own entry leads to the old network. */
	if (on_old_network(inputs, node))
		return;

	/* The host would route such a block into the tunnel, and lose its own network. */
	if (!covered_by(inputs->pod_ranges, inputs->pod_range_count, block) &&
	    holds_local_address(inputs, block))
		refuse(planner, node, block, "overlaps this host's own network", "");
	else if (is_self(inputs, node))
		offer(planner, *block, (struct route_value){ 0, ROUTE_UNASSIGNED, flags, 0 },
		      RANK_OWN_BLOCK, node);
	else if (!remote.tunnel)
		refuse(planner, node, block, "is unreachable: the Node has no IPv4 InternalIP", "");
	else if (holds_local_address(inputs, &underlay))
		refuse(planner, node, block, "is unreachable: the Node has this host's address",
		       "");
	else
		offer(planner, *block, remote, RANK_BLOCK, node);
}

/* A range that holds the node's own address would cut the node off from its network. */
static void offer_service_ranges(struct route_planner *planner,
				 const struct kube_service_cidr *ranges)
{
	const struct route_inputs *inputs = &planner->inputs;
	const struct kube_node *self = store_node(inputs->store, inputs->node_name);

	for (size_t i = 0; i < ranges->cidr_count; i++) {
		const struct ip_prefix *range = &ranges->cidrs[i];

		if (self && prefix_contains(range, &self->internal_ip[prefix_family(range)]))
			refuse(planner, self, range, "holds its address, but is the ServiceCIDR ",
			       ranges->meta.name);
		else if (!holds_ipv4_in_trie(range))
			offer(planner, *range, (struct route_value){ .kind = ROUTE_SERVICES },
			      RANK_SERVICES, NULL);
	}
}

static bool is_cluster_kind(enum route_kind kind)
{
	return kind != ROUTE_OUTSIDE && kind != ROUTE_NATIVE;
}

static bool may_go_via_host(const struct route_value *value)
{
	return !is_cluster_kind(value->kind) || value->kind == ROUTE_SERVICES;
}

/* A narrower entry of any kind would hide a part of the range in the trie. */
static bool gateway_may_have(const struct route_planner *planner, const struct ip_prefix *range)
{
	const struct route_inputs *inputs = &planner->inputs;

	for (size_t i = 0; i < inputs->pod_range_count; i++)
		if (prefix_overlaps(range, &inputs->pod_ranges[i]))
			return false;
	for (size_t i = 0; i < planner->count; i++) {
		const struct route_entry *entry = &planner->candidates[i].entry;

		if (prefix_overlaps(range, &entry->prefix) &&
		    (is_cluster_kind(entry->value.kind) || entry->prefix.bits > range->bits))
			return false;
	}
	return true;
}

/* If the pod cannot be reached, traffic to its range is dropped rather than sent out unprotected.
 */
static void offer_gateway(struct route_planner *planner, const struct gateway_range *range)
{
	const struct route_inputs *inputs = &planner->inputs;
	const struct kube_node *node =
		range->pod ? store_node(inputs->store, range->pod->node) : NULL;
	struct route_value value = { .kind = ROUTE_UNASSIGNED, .flags = ROUTE_BEHIND_POD };

	if (!gateway_may_have(planner, &range->prefix))
		return;
	if (range->pod && strcmp(range->pod->node, inputs->node_name) == 0) {
		value.kind = ROUTE_GATEWAY;
	} else if (node && tunnel_of(inputs, node)) {
		value.kind = ROUTE_PODS;
		value.tunnel = tunnel_of(inputs, node);
	} else if (node && range->routed) {
		value.kind = ROUTE_NATIVE;
	}
	offer(planner, range->prefix, value, RANK_GATEWAY, NULL);
}

/* Gateways come last, since their ranges must stay clear of all the rest. */
static void offer_cluster(struct route_planner *planner)
{
	const struct route_inputs *inputs = &planner->inputs;
	const struct kube_object *object = store_first(inputs->store, KUBE_NODE);

	for (; object; object = store_next(object))
		if (!is_self(inputs, kube_as_node(object)))
			offer_node(planner, kube_as_node(object));
	if (inputs->overlay)
		node_blocks_each(inputs->store, offer_block, planner);
	for (object = store_first(inputs->store, KUBE_SERVICE_CIDR); object;
	     object = store_next(object))
		offer_service_ranges(planner, kube_as_service_cidr(object));
	for (size_t i = 0; inputs->gateways && i < inputs->gateways->count; i++)
		offer_gateway(planner, &inputs->gateways->items[i]);
}

/* Adds an entry for all of IPv4, so that an IPv6 prefix such as ::/0 does not match it. */
static void keep_ipv4_apart(struct route_planner *planner, const struct ip_prefix *prefix)
{
	struct ip_addr any_v4 = addr_wildcard(FAMILY_V4);

	if (holds_ipv4_in_trie(prefix))
		offer(planner, prefix_make(&any_v4, 0),
		      (struct route_value){ .kind = ROUTE_OUTSIDE }, RANK_OUTSIDE, NULL);
}

static void offer_native(struct route_planner *planner, const struct ip_prefix *prefix)
{
	offer(planner, *prefix, (struct route_value){ .kind = ROUTE_NATIVE }, RANK_NATIVE, NULL);
	keep_ipv4_apart(planner, prefix);
}

static void offer_vnet(struct route_planner *planner)
{
	const struct route_inputs *inputs = &planner->inputs;
	const struct ip_addr platform[] = { addr_from_v4(htonl(IMDS_ADDRESS)),
					    addr_from_v4(htonl(WIRESERVER_ADDRESS)) };

	for (size_t i = 0; i < inputs->vnet_range_count; i++)
		offer_native(planner, &inputs->vnet_ranges[i]);

	/* The host would send such a packet back to the VNet, and the VNet to the host. */
	for (size_t i = 0; i < inputs->nic_addr_count; i++)
		offer(planner, prefix_of_addr(&inputs->nic_addrs[i]),
		      (struct route_value){ .kind = ROUTE_UNASSIGNED }, RANK_RANGE, NULL);

	/* These answer only a NIC's primary address, whatever range covers them. */
	for (size_t i = 0; i < ARRAY_SIZE(platform); i++)
		offer(planner, prefix_of_addr(&platform[i]),
		      (struct route_value){ .kind = ROUTE_OUTSIDE }, RANK_RANGE, NULL);
}

static void offer_settings(struct route_planner *planner)
{
	const struct route_inputs *inputs = &planner->inputs;
	size_t range_count = inputs->overlay ? inputs->pod_range_count : 0;
	struct route_value rest = { .kind = inputs->migrating ? ROUTE_NATIVE : ROUTE_UNASSIGNED };

	for (size_t i = 0; i < range_count; i++)
		offer(planner, inputs->pod_ranges[i], rest, RANK_RANGE, NULL);

	/* One within a pod range, being more specific, would take pods out of the overlay. */
	for (size_t i = 0; i < inputs->native_count; i++)
		if (!covered_by(inputs->pod_ranges, range_count, &inputs->native[i]))
			offer_native(planner, &inputs->native[i]);
	if (!inputs->overlay)
		offer_vnet(planner);
}

static void offer_host(struct route_planner *planner)
{
	const struct route_inputs *inputs = &planner->inputs;

	for (size_t i = 0; i < inputs->local_count; i++) {
		const struct ip_addr *addr = &inputs->local[i];
		struct route_value value = { 0, ROUTE_LOCAL, address_flags(inputs, addr), 0 };

		offer(planner, prefix_of_addr(addr), value, RANK_LOCAL, NULL);
	}
}

static void offer_previous(struct route_planner *planner)
{
	const struct route_list *previous = planner->inputs.previous;

	for (size_t i = 0; previous && i < previous->count; i++)
		if (previous->entries[i].value.kind != ROUTE_LOCAL)
			offer(planner, previous->entries[i].prefix, previous->entries[i].value,
			      RANK_PREVIOUS, NULL);
}

/* A range that goes through the host needs an entry for the flag, which changes nothing else. */
static void offer_via_host(struct route_planner *planner, const struct ip_prefix *range)
{
	const struct candidate *within = NULL;

	for (size_t i = 0; i < planner->count; i++) {
		const struct candidate *each = &planner->candidates[i];

		if (prefix_covers(&each->entry.prefix, range) &&
		    (!within || each->entry.prefix.bits > within->entry.prefix.bits ||
		     (each->entry.prefix.bits == within->entry.prefix.bits &&
		      each->rank < within->rank)))
			within = each;
	}
	if (within && !may_go_via_host(&within->entry.value))
		return;
	offer(planner, *range,
	      (struct route_value){ .kind = within ? within->entry.value.kind : ROUTE_OUTSIDE },
	      RANK_VIA_HOST, NULL);
	keep_ipv4_apart(planner, range);
}

static void flag_via_host(const struct route_inputs *inputs, struct route_entry *entry)
{
	entry->value.flags &= ~ROUTE_VIA_HOST;
	if (may_go_via_host(&entry->value) &&
	    route_goes_via_host(&entry->prefix, inputs->via_host, inputs->via_host_count))
		entry->value.flags |= ROUTE_VIA_HOST;
}

/* A replacement takes over a block while the Node that it replaces lingers. */
static int compare_nodes(const struct kube_object *a, const struct kube_object *b)
{
	if (a->deleting != b->deleting)
		return a->deleting ? 1 : -1;
	if (a->created_s != b->created_s)
		return a->created_s > b->created_s ? -1 : 1;
	return strcmp(a->name, b->name);
}

static int compare_candidates(const void *left, const void *right)
{
	const struct candidate *a = left, *b = right;
	int order =
		prefix_compare(&a->entry.prefix, &b->entry.prefix) ?: (int)a->rank - (int)b->rank;

	return order || !a->node || !b->node ? order
					     : compare_nodes(&a->node->meta, &b->node->meta);
}

int route_plan_collect(struct route_planner **out, const struct route_inputs *inputs)
{
	AUTO(route_planner_free) struct route_planner *planner = calloc(1, sizeof(*planner));

	if (!planner)
		return -ENOMEM;
	planner->inputs = *inputs;
	offer_host(planner);
	offer_settings(planner);
	if (inputs->store)
		offer_cluster(planner);
	else
		offer_previous(planner);
	for (size_t i = 0; i < ARRAY_SIZE(link_local_ranges); i++)
		offer_via_host(planner, &link_local_ranges[i]);
	for (size_t i = 0; i < inputs->via_host_count; i++)
		offer_via_host(planner, &inputs->via_host[i]);
	if (planner->failed)
		return -ENOMEM;
	*out = take(planner);
	return 0;
}

int route_plan_choose(struct route_planner *planner, struct route_list *out)
{
	struct route_list list = { .entries = calloc(planner->count + 1, sizeof(*list.entries)) };
	const struct candidate *winner = NULL;

	if (!list.entries)
		return -ENOMEM;
	array_sort(planner->candidates, planner->count, compare_candidates);
	for (size_t i = 0; i < planner->count; i++) {
		const struct candidate *candidate = &planner->candidates[i];

		if (!winner || !prefix_equal(&winner->entry.prefix, &candidate->entry.prefix)) {
			winner = candidate;
			list.entries[list.count] = winner->entry;
			flag_via_host(&planner->inputs, &list.entries[list.count++]);
		} else if (candidate->node && candidate->node != winner->node) {
			refuse(planner, candidate->node, &candidate->entry.prefix, "is held by ",
			       winner->node ? winner->node->meta.name : "this host");
		}
	}
	*out = list;
	return 0;
}

void route_planner_free(struct route_planner *planner)
{
	if (!planner)
		return;
	for (size_t i = 0; i < planner->count; i++)
		if (planner->candidates[i].node)
			kube_object_unref(&planner->candidates[i].node->meta);
	free(planner->candidates);
	free(planner);
}
