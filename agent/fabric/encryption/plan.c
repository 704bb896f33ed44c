/* What weft_encrypted should hold: the second half of a plan. */
#include "agent/fabric/encryption/plan.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "lib/azure/addr_list.h"
#include "lib/azure/imds.h"
#include "lib/policy/must.h"

#define ADDRESSES_MAX (UPLINKS_MAX * IMDS_ADDRS_MAX)

/* Who gets a prefix that several ask for, strongest first. */
enum rank {
	RANK_NODE,
	RANK_NO_POD,
	RANK_CLAIMED,
	RANK_REMEMBERED,
	RANK_RANGE,
};

struct candidate {
	struct route_entry entry;
	enum rank rank;
	struct member *member;
};

struct candidates {
	struct candidate *items;
	size_t count;
	bool failed;
	bool contended; /* a node has asked for what is another's */
};

static struct member *find_member(const struct members *members, const struct kube_node *node)
{
	return node ? member_find(members, node->meta.name) : NULL;
}

static int64_t latest_handshake(const struct device *device, const struct member *member)
{
	int64_t latest = 0;

	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		const struct wireguard_key *key = &member->published.keys[slot];
		const struct wireguard_peer *peer =
			wireguard_key_is_set(key) ? device_peer(device, key) : NULL;

		if (peer)
			latest = MAX(latest, peer->handshake_s);
	}
	return latest;
}

/*
 * A handshake proves that the other node has this one's key, with no write to the API server. Until
 * there has been one, packets go as they did before: by the old key, or in clear if that is
 * allowed.
 */
static void choose_path(const struct plan_inputs *inputs, struct member *member)
{
	const struct device *old = &inputs->devices[!inputs->current];
	unsigned int local;

	member->path = 0;
	if (member->fault)
		return;
	member->knows_key = latest_handshake(&inputs->devices[inputs->current], member);
	member->old_handshake_s = latest_handshake(old, member);
	if (!inputs->required && !member->published.refuses_cleartext && !member->knows_key &&
	    !member->old_handshake_s)
		return;
	local = member->knows_key || !old->created_s ? inputs->current : old->slot;
	member->path = PATH_ENCRYPTED | (local ? PATH_LOCAL_SLOT : 0) |
		       (member->published.current ? PATH_REMOTE_SLOT : 0);
}

static void offer(struct candidates *all, struct ip_prefix prefix, enum route_kind kind,
		  enum rank rank, struct member *member)
{
	struct route_value value = { .kind = kind };

	if (member) {
		value.tunnel = member_address(member);
		value.flags = member->path;
	}
	if (!array_push(all->items, all->count, { { prefix, value }, rank, member }))
		all->failed = true;
}

static bool any_contains(const struct ip_prefix *ranges, size_t count, const struct ip_addr *addr)
{
	for (size_t i = 0; i < count; i++)
		if (prefix_contains(&ranges[i], addr))
			return true;
	return false;
}

static bool may_be_pod(const struct plan_inputs *inputs, const struct ip_addr *addr)
{
	return any_contains(inputs->pod_ranges, inputs->pod_range_count, addr) &&
	       !any_contains(inputs->except, inputs->except_count, addr);
}

/* By name, because a member keeps its Node until an address changes. */
static bool is_node_of(const struct member *member, const struct kube_node *node)
{
	return node && strcmp(node->meta.name, member->node->meta.name) == 0;
}

/* The network does not say which node holds a pod's address, so each node lists its own. */
static void offer_member(const struct plan_inputs *inputs, struct candidates *all,
			 struct member *member)
{
	const char *cursor = member->fault || inputs->overlay ? "" : member->published.addresses;
	char text[ADDR_TEXT_SIZE];
	struct ip_addr addr;

	for (size_t i = 0; i < member->node->address_count; i++) {
		addr = member->node->addresses[i].addr;
		if (!member->node->addresses[i].internal || addr_is_loopback(&addr))
			continue;
		if (is_node_of(member, store_node_by_addr(inputs->store, &addr)))
			offer(all, prefix_of_addr(&addr), ROUTE_NODE, RANK_NODE, member);
		else
			all->contended = true;
	}
	for (size_t i = 0; i < ADDRESSES_MAX && addr_list_next(&cursor, text); i++) {
		const struct kube_node *owner;

		if (addr_parse(text, &addr) || !may_be_pod(inputs, &addr))
			continue;
		owner = store_node_by_addr(inputs->store, &addr);
		if (!owner)
			offer(all, prefix_of_addr(&addr), ROUTE_PODS, RANK_CLAIMED, member);
		else if (!is_node_of(member, owner))
			all->contended = true;
	}
}

/* A node that has lost its key still has its pods, which the host must not then call in clear. */
static void offer_remembered(const struct plan_inputs *inputs, struct candidates *all,
			     const struct members *members, const struct route_entry *entry)
{
	struct ip_addr holder = addr_from_v4(entry->value.tunnel);
	struct member *member;

	if (entry->value.kind != ROUTE_PODS || !may_be_pod(inputs, &entry->prefix.addr) ||
	    store_node_by_addr(inputs->store, &entry->prefix.addr))
		return;
	member = find_member(members, store_node_by_addr(inputs->store, &holder));
	if (member && member->fault)
		offer(all, entry->prefix, ROUTE_PODS, RANK_REMEMBERED, member);
}

/* A private cluster's API server has an address in the nodes' subnet. */
static void offer_api_servers(const struct plan_inputs *inputs, struct candidates *all)
{
	const struct kube_slice *slice = store_first_slice(inputs->store, "default", "kubernetes");

	for (; slice; slice = store_next_slice(slice))
		for (size_t i = 0; i < slice->endpoint_count; i++)
			offer(all, prefix_of_addr(&slice->endpoints[i].addr), ROUTE_OUTSIDE,
			      RANK_NO_POD, NULL);
}

/* The network would carry a routed range to its gateway pod in clear. */
static void offer_gateways(const struct plan_inputs *inputs, struct candidates *all,
			   const struct members *members)
{
	for (size_t i = 0; inputs->gateways && i < inputs->gateways->count; i++) {
		const struct gateway_range *range = &inputs->gateways->items[i];
		const struct route_entry *route = route_list_find(inputs->routes, &range->prefix);

		if (range->pod && route && route->value.flags & ROUTE_BEHIND_POD &&
		    route->value.kind == ROUTE_NATIVE)
			offer(all, range->prefix, ROUTE_PODS, RANK_RANGE,
			      find_member(members, store_node(inputs->store, range->pod->node)));
	}
}

static void offer_ranges(const struct plan_inputs *inputs, struct candidates *all)
{
	for (size_t i = 0; !inputs->overlay && i < inputs->except_count; i++)
		offer(all, inputs->except[i], ROUTE_OUTSIDE, RANK_NO_POD, NULL);
	for (size_t i = 0; i < inputs->pod_range_count; i++)
		offer(all, inputs->pod_ranges[i], inputs->overlay ? ROUTE_PODS : ROUTE_UNASSIGNED,
		      RANK_RANGE, NULL);
}

static int compare_candidates(const void *left, const void *right)
{
	const struct candidate *a = left, *b = right;
	int order = prefix_compare(&a->entry.prefix, &b->entry.prefix);

	return order ? order : ORDER(a->rank, b->rank);
}

/* Nothing can tell which of two nodes is right about an address, so neither gets its traffic. */
static int choose(struct candidates *all, struct route_list *out)
{
	const struct candidate *winner = NULL;

	array_sort(all->items, all->count, compare_candidates);
	for (size_t i = 0; i < all->count; i++) {
		const struct candidate *each = &all->items[i];

		if (!winner || !prefix_equal(&winner->entry.prefix, &each->entry.prefix)) {
			winner = each;
			if (!array_push(out->entries, out->count, each->entry))
				return -ENOMEM;
			continue;
		}
		all->contended |= winner->member != each->member;
		if (winner->rank == RANK_CLAIMED && each->rank == RANK_CLAIMED &&
		    winner->member != each->member) {
			winner->member->contested = each->member->contested =
				each->entry.prefix.addr;
			out->entries[out->count - 1].value =
				(struct route_value){ .kind = ROUTE_PODS };
		}
	}
	return 0;
}

int plan_paths(const struct plan_inputs *inputs, struct members *members, struct route_list *out)
{
	struct candidates all = {};
	bool any_fault = false;
	int err;

	offer_ranges(inputs, &all);
	for (size_t i = 0; i < members->count; i++) {
		struct member *member = &members->items[i];

		member->contested = (struct ip_addr){};
		any_fault |= member->fault != NULL;
		choose_path(inputs, member);
		offer_member(inputs, &all, member);
	}
	if (inputs->store && !inputs->overlay) {
		for (size_t i = 0; any_fault && inputs->previous && i < inputs->previous->count;
		     i++)
			offer_remembered(inputs, &all, members, &inputs->previous->entries[i]);
		offer_api_servers(inputs, &all);
		offer_gateways(inputs, &all, members);
	}
	err = all.failed ? -ENOMEM : choose(&all, out);
	free(all.items);
	members->stale.count = 0;
	members->planned = inputs->store && !err;
	members->contended |=
		all.contended || (!inputs->overlay && inputs->gateways && inputs->gateways->count);
	return err;
}

/* ---- Only the nodes that have changed ---- */

static int compare_addresses(const void *a, const void *b)
{
	return ORDER(*(const __be32 *)a, *(const __be32 *)b);
}

static bool is_stale(const struct members *members, __be32 address)
{
	return bsearch(&address, members->stale.items, members->stale.count, sizeof(address),
		       compare_addresses);
}

/* Only the devices know of handshakes, so every node's path is compared. */
static void find_stale(const struct plan_inputs *inputs, struct members *members)
{
	for (size_t i = 0; i < members->count; i++) {
		struct member *member = &members->items[i];
		uint8_t before = member->path;

		choose_path(inputs, member);
		if (member->path != before)
			must(array_push(members->stale.items, members->stale.count,
					member_address(member)));
	}
	array_sort_unique(members->stale.items, members->stale.count, compare_addresses);
}

/* The previous table, with `fresh` in place of the stale nodes' entries. */
static int merge(const struct route_list *previous, const struct members *members,
		 const struct route_list *fresh, struct route_list *out)
{
	size_t next = 0;

	out->entries =
		reallocarray(NULL, previous->count + fresh->count + 1, sizeof(*out->entries));
	if (!out->entries)
		return -ENOMEM;
	for (size_t i = 0; i < previous->count; i++) {
		const struct route_entry *kept = &previous->entries[i];
		int order = 1;

		if (is_stale(members, kept->value.tunnel))
			continue;
		while (next < fresh->count &&
		       (order = prefix_compare(&fresh->entries[next].prefix, &kept->prefix)) < 0)
			out->entries[out->count++] = fresh->entries[next++];
		if (!order)
			return -EAGAIN;
		out->entries[out->count++] = *kept;
	}
	while (next < fresh->count)
		out->entries[out->count++] = fresh->entries[next++];
	return 0;
}

int plan_changed_paths(const struct plan_inputs *inputs, struct members *members,
		       struct route_list *out)
{
	const struct route_list *previous = inputs->previous;
	struct candidates all = {};
	struct route_list fresh = {};
	bool any_fault = false;
	int err;

	find_stale(inputs, members);
	if (!members->stale.count)
		return -EALREADY;
	if (members->contended)
		return -EAGAIN;
	for (size_t i = 0; i < members->count; i++) {
		struct member *member = &members->items[i];

		if (!is_stale(members, member_address(member)))
			continue;
		any_fault |= member->fault != NULL;
		offer_member(inputs, &all, member);
	}
	for (size_t i = 0; any_fault && !inputs->overlay && i < previous->count; i++)
		if (is_stale(members, previous->entries[i].value.tunnel))
			offer_remembered(inputs, &all, members, &previous->entries[i]);
	err = all.failed ? -ENOMEM : choose(&all, &fresh);
	if (!err)
		err = all.contended ? -EAGAIN : merge(previous, members, &fresh, out);
	members->stale.count = 0;
	route_list_clear(&fresh);
	free(all.items);
	return err;
}
