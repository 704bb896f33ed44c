#include "agent/fabric/encryption/plan.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "lib/azure/addr_list.h"
#include "lib/azure/imds.h"

#define ADDRESSES_MAX (UPLINKS_MAX * IMDS_ADDRS_MAX)

struct key_claim {
	struct wireguard_peer peer;
	struct member *member;
	bool held; /* a device already has this key for this address */
};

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
};

void members_clear(struct members *members)
{
	for (size_t i = 0; i < members->count; i++) {
		kube_object_unref(&members->items[i].node->meta);
		if (members->items[i].lease)
			kube_object_unref(&members->items[i].lease->meta);
	}
	free(members->items);
	*members = (struct members){};
}

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left, *b = right;

	return strcmp(a->node->meta.name, b->node->meta.name);
}

static struct member *find_member(const struct members *members, const struct kube_node *node)
{
	if (!node || !members->count)
		return NULL;
	return bsearch(&(struct member){ .node = node }, members->items, members->count,
		       sizeof(*members->items), compare_members);
}

static __be32 address_of(const struct member *member)
{
	return member->node->internal_ip[FAMILY_V4].word[3];
}

/* Inside WireGuard a node has two addresses, and neither may be another node's. */
static const char *address_fault(const struct store *store, const struct member *member)
{
	struct ip_addr second = addr_from_v4(wireguard_slot_address(address_of(member), 1));
	const struct kube_node *rival = store_node_by_addr(store, &second);

	if (!address_of(member))
		return "has no IPv4 InternalIP";
	if (store_node_by_addr(store, &member->node->internal_ip[FAMILY_V4]) != member->node)
		return "has the address of another Node";
	if (rival && rival->meta.created_s <= member->node->meta.created_s)
		return "has an address that WireGuard needs for an older Node";
	return NULL;
}

static const char *read_member(const struct store *store, struct member *member)
{
	int err = member->lease ? key_lease_read(member->lease, &member->published) : -ENOENT;

	if (err == -ENOENT)
		return "has published no key";
	if (err == -EPROTONOSUPPORT)
		return "has published its key in a newer format";
	return err ? "has published a malformed key" : address_fault(store, member);
}

static int list_members(const struct plan_inputs *inputs, struct members *out)
{
	const struct store *store = inputs->store;
	const struct kube_object *object;

	for (object = store_first(store, KUBE_NODE); object; object = store_next(object)) {
		if (strcmp(object->name, inputs->node_name) == 0)
			continue;
		if (!array_push(out->items, out->count, { .node = kube_as_node(object) }))
			return -ENOMEM;
		kube_object_ref(object);
	}
	array_sort(out->items, out->count, compare_members);
	for (object = store_first(store, KUBE_LEASE); object; object = store_next(object)) {
		const char *name = key_lease_node(kube_as_lease(object));
		struct member *member = name ? find_member(out, store_node(store, name)) : NULL;

		if (member && !member->lease)
			member->lease = kube_as_lease(kube_object_ref(object));
	}
	for (size_t i = 0; i < out->count; i++)
		out->items[i].fault = read_member(store, &out->items[i]);
	return 0;
}

static struct key_claim claim_key(const struct plan_inputs *inputs, struct member *member,
				  unsigned int slot)
{
	struct key_claim claim = {
		.peer = { .key = member->published.keys[slot],
			  .endpoint = address_of(member),
			  .port = member->published.port + slot,
			  .allowed = wireguard_slot_address(address_of(member), slot) },
		.member = member,
	};

	for (size_t i = 0; i < WIREGUARD_SLOTS; i++) {
		const struct wireguard_peer *held =
			device_peer(&inputs->devices[i], &claim.peer.key);

		claim.held |= held && held->allowed == claim.peer.allowed && held->handshake_s;
	}
	return claim;
}

/* A node that copies another's public key must not displace it. Only the owner can shake hands. */
static int compare_claims(const void *left, const void *right)
{
	const struct key_claim *a = left, *b = right;
	int order = wireguard_key_compare(a, b);

	if (!order)
		order = ORDER(b->held, a->held);
	if (!order)
		order = ORDER(a->member->lease->meta.version, b->member->lease->meta.version);
	return order ? order : compare_members(a->member, b->member);
}

static bool is_own_key(const struct plan_inputs *inputs, const struct wireguard_key *key)
{
	return wireguard_key_compare(key, &inputs->devices[0].state.public_key) == 0 ||
	       wireguard_key_compare(key, &inputs->devices[1].state.public_key) == 0;
}

int plan_members(const struct plan_inputs *inputs, struct members *out,
		 struct wireguard_peers *peers)
{
	AUTO(free) struct key_claim *claims = NULL;
	int err = list_members(inputs, out);
	size_t count = 0;

	if (err)
		return err;
	for (struct member *member = out->items; member && member < out->items + out->count;
	     member++)
		for (unsigned int slot = 0; !member->fault && slot < WIREGUARD_SLOTS; slot++)
			if (wireguard_key_is_set(&member->published.keys[slot]) &&
			    !array_push(claims, count, claim_key(inputs, member, slot)))
				return -ENOMEM;
	array_sort(claims, count, compare_claims);
	for (size_t i = 0; i < count; i++)
		if ((i && wireguard_key_compare(&claims[i - 1], &claims[i]) == 0) ||
		    is_own_key(inputs, &claims[i].peer.key))
			claims[i].member->fault = "has published another node's key";
	for (size_t i = 0; i < count; i++)
		if (!claims[i].member->fault &&
		    !array_push(peers->items, peers->count, claims[i].peer))
			return -ENOMEM;
	return 0;
}

static int64_t latest_handshake(const struct device *device, const struct member *member)
{
	int64_t latest = 0;

	for (size_t slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		const struct wireguard_peer *peer =
			device_peer(device, &member->published.keys[slot]);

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
		value.tunnel = address_of(member);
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

/* The network does not say which node holds a pod's address, so each node lists its own. */
static void offer_member(const struct plan_inputs *inputs, struct candidates *all,
			 struct member *member)
{
	const char *cursor = member->fault || inputs->overlay ? "" : member->published.addresses;
	char text[ADDR_TEXT_SIZE];
	struct ip_addr addr;

	for (size_t i = 0; i < member->node->address_count; i++) {
		addr = member->node->addresses[i].addr;
		if (member->node->addresses[i].internal && !addr_is_loopback(&addr) &&
		    store_node_by_addr(inputs->store, &addr) == member->node)
			offer(all, prefix_of_addr(&addr), ROUTE_NODE, RANK_NODE, member);
	}
	for (size_t i = 0; i < ADDRESSES_MAX && addr_list_next(&cursor, text); i++)
		if (!addr_parse(text, &addr) && may_be_pod(inputs, &addr) &&
		    !store_node_by_addr(inputs->store, &addr))
			offer(all, prefix_of_addr(&addr), ROUTE_PODS, RANK_CLAIMED, member);
}

/* A node that has lost its key still has its pods, which the host must not then call in clear. */
static void offer_remembered(const struct plan_inputs *inputs, struct candidates *all,
			     const struct members *members)
{
	for (size_t i = 0; inputs->previous && i < inputs->previous->count; i++) {
		const struct route_entry *entry = &inputs->previous->entries[i];
		struct ip_addr holder = addr_from_v4(entry->value.tunnel);
		struct member *member;

		if (entry->value.kind != ROUTE_PODS || !may_be_pod(inputs, &entry->prefix.addr) ||
		    store_node_by_addr(inputs->store, &entry->prefix.addr))
			continue;
		member = find_member(members, store_node_by_addr(inputs->store, &holder));
		if (member && member->fault)
			offer(all, entry->prefix, ROUTE_PODS, RANK_REMEMBERED, member);
	}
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
		} else if (winner->rank == RANK_CLAIMED && each->rank == RANK_CLAIMED &&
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

		member->path = 0;
		member->contested = (struct ip_addr){};
		any_fault |= member->fault != NULL;
		if (!member->fault)
			choose_path(inputs, member);
		offer_member(inputs, &all, member);
	}
	if (inputs->store && !inputs->overlay) {
		if (any_fault)
			offer_remembered(inputs, &all, members);
		offer_api_servers(inputs, &all);
		offer_gateways(inputs, &all, members);
	}
	err = all.failed ? -ENOMEM : choose(&all, out);
	free(all.items);
	return err;
}
