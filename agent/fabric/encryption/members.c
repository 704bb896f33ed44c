/* The other nodes and their keys: the first half of a plan. */
#include <errno.h>
#include <string.h>

#include "agent/fabric/encryption/plan.h"
#include "lib/policy/must.h"

struct key_claim {
	struct wireguard_peer peer;
	struct member *member;
	bool held; /* a device already has this key for this address */
};

static void member_release(const struct member *member)
{
	kube_object_unref(&member->node->meta);
	if (member->lease)
		kube_object_unref(&member->lease->meta);
}

void members_clear(struct members *members)
{
	for (size_t i = 0; i < members->count; i++)
		member_release(&members->items[i]);
	free(members->items);
	free(members->stale.items);
	*members = (struct members){};
}

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left, *b = right;

	return strcmp(a->node->meta.name, b->node->meta.name);
}

struct member *member_find(const struct members *members, const char *name)
{
	const struct kube_node node = { .meta.name = name };

	if (!members->count)
		return NULL;
	return bsearch(&(struct member){ .node = &node }, members->items, members->count,
		       sizeof(*members->items), compare_members);
}

/* Inside WireGuard a node has two addresses, and neither may be another node's. */
static const char *address_fault(const struct store *store, const struct member *member,
				 bool *contended)
{
	struct ip_addr second = addr_from_v4(wireguard_slot_address(member_address(member), 1));
	const struct kube_node *rival = store_node_by_addr(store, &second);

	if (!member_address(member)) {
		*contended |= member->node->address_count;
		return "has no IPv4 InternalIP";
	}
	*contended |= rival != NULL;
	if (store_node_by_addr(store, &member->node->internal_ip[FAMILY_V4]) != member->node) {
		*contended = true;
		return "has the address of another Node";
	}
	if (rival && rival->meta.created_s <= member->node->meta.created_s)
		return "has an address that WireGuard needs for an older Node";
	return NULL;
}

static struct member member_make(const struct plan_inputs *inputs, const struct kube_node *node,
				 bool *contended)
{
	const struct kube_lease *lease =
		key_lease_find(inputs->store, inputs->namespace, node->meta.name);
	struct member member = { .node = kube_as_node(kube_object_ref(&node->meta)) };
	int err = -ENOENT;

	member.fault = address_fault(inputs->store, &member, contended);
	if (key_lease_node(lease)) {
		member.lease = kube_as_lease(kube_object_ref(&lease->meta));
		err = key_lease_read(lease, &member.published);
	}
	if (err == -ENOENT)
		member.fault = "has published no key";
	else if (err == -EPROTONOSUPPORT)
		member.fault = "has published its key in a newer format";
	else if (err)
		member.fault = "has published a malformed key";
	return member;
}

static void list_members(const struct plan_inputs *inputs, struct members *out)
{
	const struct kube_object *object = store_first(inputs->store, KUBE_NODE);

	for (; object; object = store_next(object))
		if (strcmp(object->name, inputs->node_name) != 0)
			must(array_push(
				out->items, out->count,
				member_make(inputs, kube_as_node(object), &out->contended)));
	array_sort(out->items, out->count, compare_members);
}

static bool has_key(const struct member *member, unsigned int slot)
{
	return !member->fault && wireguard_key_is_set(&member->published.keys[slot]);
}

static struct key_claim claim_key(const struct plan_inputs *inputs, struct member *member,
				  unsigned int slot)
{
	struct key_claim claim = {
		.peer = { .key = member->published.keys[slot],
			  .endpoint = member_address(member),
			  .port = member->published.port + slot,
			  .allowed = wireguard_slot_address(member_address(member), slot) },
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
	size_t count = 0;

	list_members(inputs, out);
	for (struct member *member = out->items; member && member < out->items + out->count;
	     member++)
		for (unsigned int slot = 0; slot < WIREGUARD_SLOTS; slot++)
			if (has_key(member, slot) &&
			    !array_push(claims, count, claim_key(inputs, member, slot)))
				return -ENOMEM;
	array_sort(claims, count, compare_claims);
	for (size_t i = 0; i < count; i++)
		if ((i && wireguard_key_compare(&claims[i - 1], &claims[i]) == 0) ||
		    is_own_key(inputs, &claims[i].peer.key)) {
			claims[i].member->fault = "has published another node's key";
			out->contended = true;
		}
	for (size_t i = 0; i < count; i++)
		if (!claims[i].member->fault &&
		    !array_push(peers->items, peers->count, claims[i].peer))
			return -ENOMEM;
	return 0;
}

/* ---- One node's change ---- */

/* Moves an array's last item to its place in the order. */
static void settle_last(void *items, size_t count, size_t size,
			int (*compare)(const void *, const void *))
{
	AUTO(free) void *last = must(calloc(1, size));
	size_t low = 0, high = count - 1;

	memcpy(last, items + high * size, size);
	while (low < high) {
		size_t middle = (low + high) / 2;

		if (compare(items + middle * size, last) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	memmove(items + (low + 1) * size, items + low * size, (count - 1 - low) * size);
	memcpy(items + low * size, last, size);
}

static void mark_stale(struct members *members, const struct member *member)
{
	if (member_address(member))
		must(array_push(members->stale.items, members->stale.count,
				member_address(member)));
}

static void remove_member(struct members *members, struct member *member,
			  struct wireguard_peers *peers)
{
	for (unsigned int slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		struct wireguard_peer *peer =
			has_key(member, slot) ? peer_find(peers, &member->published.keys[slot])
					      : NULL;

		if (peer)
			memmove(peer, peer + 1,
				(peers->items + --peers->count - peer) * sizeof(*peer));
	}
	mark_stale(members, member);
	member_release(member);
	memmove(member, member + 1, (members->items + --members->count - member) * sizeof(*member));
}

static int add_peers(const struct plan_inputs *inputs, struct member *member,
		     struct wireguard_peers *peers)
{
	for (unsigned int slot = 0; slot < WIREGUARD_SLOTS; slot++) {
		const struct wireguard_key *key = &member->published.keys[slot];

		if (!has_key(member, slot))
			continue;
		if (peer_find(peers, key) || is_own_key(inputs, key))
			return -EAGAIN;
		must(array_push(peers->items, peers->count, claim_key(inputs, member, slot).peer));
		settle_last(peers->items, peers->count, sizeof(*peers->items),
			    wireguard_key_compare);
	}
	return 0;
}

int plan_member(const struct plan_inputs *inputs, const char *name, struct members *members,
		struct wireguard_peers *peers)
{
	const struct kube_node *node = store_node(inputs->store, name);
	struct member *member = member_find(members, name);
	int err;

	if (!members->planned || members->contended)
		return -EAGAIN;
	if (member)
		remove_member(members, member, peers);
	if (!node)
		return 0;
	member = must(array_push(members->items, members->count,
				 member_make(inputs, node, &members->contended)));
	mark_stale(members, member);
	err = add_peers(inputs, member, peers);
	settle_last(members->items, members->count, sizeof(*member), compare_members);
	return members->contended ? -EAGAIN : err;
}
