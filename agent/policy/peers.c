/*
 * Gives addresses and prefixes their classes: the writer of weft_peers and weft_prefixes. An
 * address has an entry, and a record here, only while the class of its prefix will not do. So
 * labels that no rule of this node reads cost nothing.
 *
 * Pins. One change can alter both a pod's rules and its peers' labels, as when a namespace is
 * relabelled. Whichever were written first, the old rules would meet the new labels or the reverse,
 * and might pass what both versions deny. So while pods are leaving a set, a peer that moves gets
 * one more match, a pin, which tells that set alone to go on treating it as of its previous class.
 * Every pod on a pinned set moves to a new one, and the pins go when the set does.
 */
#include "agent/policy/state.h"
#include "lib/base/addr.h"

static struct peer **queue_of(struct policies *policies, enum peer_queue queue)
{
	return queue == QUEUE_DIRTY ? &policies->dirty : &policies->stuck;
}

/* Prefixes go first, because an address that loses its entry falls back on one. */
static void peer_enqueue(struct policies *policies, struct peer *peer, enum peer_queue queue)
{
	struct peer **from = queue_of(policies, peer->queue), **to = queue_of(policies, queue);

	if (peer->queue == queue)
		return;
	if (peer->queue != QUEUE_NONE)
		DL_DELETE2(*from, peer, queue_prev, queue_next);
	peer->queue = queue;
	if (queue != QUEUE_NONE && peer->is_prefix)
		DL_PREPEND2(*to, peer, queue_prev, queue_next);
	else if (queue != QUEUE_NONE)
		DL_APPEND2(*to, peer, queue_prev, queue_next);
}

void peer_mark(struct policies *policies, struct peer *peer)
{
	peer_enqueue(policies, peer, QUEUE_DIRTY);
}

struct peer *address_find(const struct policies *policies, const struct ip_addr *addr)
{
	return hash_find(&policies->addresses, addr, sizeof(*addr));
}

struct peer *prefix_find(const struct policies *policies, const struct ip_prefix *prefix)
{
	return hash_find(&policies->prefixes, prefix, sizeof(*prefix));
}

static struct peer *peer_new(struct policies *policies, struct ip_prefix prefix)
{
	struct peer *peer = must(calloc(1, sizeof(*peer)));

	peer->prefix = prefix;
	DL_APPEND(policies->peers, peer);
	return peer;
}

struct peer *address_mark(struct policies *policies, const struct ip_addr *addr)
{
	struct peer *peer = address_find(policies, addr);

	if (!peer) {
		peer = peer_new(policies, prefix_of_addr(addr));
		hash_add(&policies->addresses, peer, node, prefix.addr);
	}
	peer_mark(policies, peer);
	return peer;
}

void addresses_mark(struct policies *policies, const struct ip_addr addr[FAMILY_COUNT])
{
	for (int family = 0; family < FAMILY_COUNT; family++) {
		if (!addr_is_unset(&addr[family]))
			address_mark(policies, &addr[family]);
	}
}

struct peer *prefix_mark(struct policies *policies, const struct ip_prefix *prefix)
{
	struct peer *peer = prefix_find(policies, prefix);

	if (!peer) {
		peer = peer_new(policies, *prefix);
		peer->is_prefix = true;
		hash_add(&policies->prefixes, peer, node, prefix);
		policies->prefixes_of_length[prefix->bits]++;
	}
	peer_mark(policies, peer);
	return peer;
}

static void peer_free(struct policies *policies, struct peer *peer)
{
	peer_enqueue(policies, peer, QUEUE_NONE);
	hash_remove(peer->is_prefix ? &policies->prefixes : &policies->addresses, peer);
	policies->prefixes_of_length[peer->prefix.bits] -= peer->is_prefix;
	if (policies->scan.next_peer == peer)
		policies->scan.next_peer = peer->next;
	if (policies->verification.next_peer == peer)
		policies->verification.next_peer = peer->next;
	DL_DELETE(policies->peers, peer);
	free(peer);
}

void peers_clear(struct policies *policies)
{
	while (policies->peers)
		peer_free(policies, policies->peers);
}

/* ---- What a peer matches ---- */

/* The longest other prefix that covers a peer, or NULL. */
static const struct peer *enclosing(const struct policies *policies, const struct peer *peer)
{
	int shortest = prefix_family(&peer->prefix) == FAMILY_V4 ? ADDR_V4_OFFSET_BITS : 0;

	for (int bits = (int)peer->prefix.bits - peer->is_prefix; bits >= shortest; bits--) {
		const struct peer *found;
		struct ip_prefix outer;

		if (!policies->prefixes_of_length[bits])
			continue;
		outer = prefix_make(&peer->prefix.addr, bits - shortest);
		found = prefix_find(policies, &outer);
		if (found)
			return found;
	}
	return NULL;
}

/* The class that the dataplane finds for it now. NULL if that is one of the previous agent's. */
static struct peer_class *present_class(const struct policies *policies, const struct peer *peer)
{
	while (peer && !peer->class && !peer->has_old_entry)
		peer = enclosing(policies, peer);
	return peer ? peer->class : policies->any;
}

/* Adds the peer's old class as a match, so that only CLASS_ANY shares its id with an old class. */
static void match_old_class(struct policies *policies, const struct peer *peer, struct matches *out)
{
	while (peer && !peer->has_old_class)
		peer = enclosing(policies, peer);
	if (out->count || (peer && peer->old_class != CLASS_ANY))
		matches_add(out, policies->inherited, peer ? peer->old_class : CLASS_ANY);
}

/* Keeps the pins that the peer has, and adds those that its move calls for. */
static void match_pins(struct policies *policies, const struct peer *peer, struct matches *out)
{
	struct peer_class *present = present_class(policies, peer);

	for (struct installed_set *set = policies->sets; present && set; set = set->next) {
		const struct match *kept =
			set->pin ? matches_find(&present->matches, set->pin) : NULL;
		struct match pin;

		if (kept) {
			pin = *kept;
		} else if (set->leavers && !set->inherited &&
			   rule_set_tells_apart(&set->rules, &present->matches, out)) {
			if (!set->pin)
				members_evict(policies, set);
			pin = set_pin(policies, set, present);
		} else {
			continue;
		}
		matches_add(out, pin.selector, pin.value);
	}
}

/* Fills an empty `out`, and returns whether the peer needs an entry. */
static bool peer_matches(struct policies *policies, const struct peer *peer, struct matches *out)
{
	size_t unpinned;
	bool needed;

	if (peer->is_prefix) {
		needed = classify_prefix(&policies->classifier, &peer->prefix, out);
	} else {
		struct ip_owner owner = peer->member
						? member_owner(policies, peer->member)
						: owner_at(policies->store, &peer->prefix.addr);

		needed = classify_address(&policies->classifier, &peer->prefix.addr, &owner, out);
	}
	if (policies->inherited->active) {
		needed |= peer->has_old_class;
		match_old_class(policies, peer, out);
	}
	unpinned = out->count;
	if ((policies->leavers || policies->pins) && !peer->changed_hands && !policies->taking_over)
		match_pins(policies, peer, out);
	return needed || out->count > unpinned;
}

/* ---- Moving a peer ---- */

int peer_write(struct policies *policies, struct peer *peer, const struct peer_class *class)
{
	const struct policy_tables *tables = &policies->tables;
	enum table table = peer->is_prefix ? TABLE_PREFIXES : TABLE_PEERS;
	const void *key = peer->is_prefix ? (const void *)&peer->prefix : &peer->prefix.addr;
	int error = class ? tables->put(tables->self, table, key, class->id)
			  : tables->remove(tables->self, table, key);

	if (error)
		return table_refused(policies, table, error);
	peer->seen_in_pass = policies->verification.pass;
	return 0;
}

static int peer_move(struct policies *policies, struct peer *peer, struct peer_class *class)
{
	bool in_place =
		peer->has_old_entry ? class && class->id == peer->old_class : class == peer->class;
	int error = in_place ? 0 : peer_write(policies, peer, class);

	if (error)
		return error;
	if (class)
		class->users++;
	if (peer->class)
		class_put(policies, peer->class);
	peer->class = class;
	if (peer->has_old_entry) {
		policies->old_entry_count--;
		policies->old_entry_epoch = policies->garbage.epoch;
	}
	peer->has_old_entry = false;
	return 0;
}

/* Whether a set that is in force would get a peer wrong if it stayed in its present class. */
static bool is_misclassified(const struct policies *policies, const struct peer_class *present,
			     const struct matches *wanted)
{
	const struct peer_selector *selector;
	size_t at[2] = {};

	if (!present || policies->taking_over)
		return true;
	while ((selector = matches_next_difference(&present->matches, wanted, at))) {
		if (selector->users && selector->ready)
			return true;
	}
	return false;
}

/* Keeps out of force the new selectors that would be wrong about a peer that cannot move. */
static void fail_new_selectors(struct policies *policies, const struct peer *peer,
			       const struct peer_class *present, const struct matches *wanted)
{
	struct peer_selector *selector;
	struct ip_blocks covering = {};
	size_t at[2] = {};

	while ((selector = matches_next_difference(&present->matches, wanted, at)))
		selector->failed = true;
	/* Without an entry it follows a shorter prefix, whose class may be about to change. */
	if (!peer->class)
		classifier_find_blocks(&policies->classifier, &peer->prefix, &covering);
	for (size_t i = 0; i < covering.count; i++)
		covering.items[i].selector->failed = true;
	free(covering.items);
}

/* Queues a peer that did not fit. If its old class is now wrong, it gets CLASS_QUARANTINE. */
static void peer_set_stuck(struct policies *policies, struct peer *peer,
			   const struct matches *wanted)
{
	const struct peer_class *present = present_class(policies, peer);

	policies->peer_failure = policies->failure;
	peer_enqueue(policies, peer, QUEUE_STUCK);
	if (peer->class != policies->quarantine && is_misclassified(policies, present, wanted))
		peer_move(policies, peer, policies->quarantine);
	if (peer->class != policies->quarantine && !policies->taking_over)
		fail_new_selectors(policies, peer, present ?: policies->any, wanted);
}

int peer_classify(struct policies *policies, struct peer *peer, uint64_t deadline_ns)
{
	struct peer_class *class = NULL;
	struct matches matches = {};
	int result = RECONCILE_DONE;

	if (peer_matches(policies, peer, &matches))
		result = class_for(policies, &matches, deadline_ns, &class);
	if (result == RECONCILE_DONE)
		result = peer_move(policies, peer, class);
	if (result < 0)
		peer_set_stuck(policies, peer, &matches);
	free(matches.items);
	if (result)
		return result < 0 ? RECONCILE_DONE : result;

	peer->changed_hands = false;
	peer_enqueue(policies, peer, QUEUE_NONE);
	if (!class && !peer->member)
		peer_free(policies, peer);
	return RECONCILE_DONE;
}

int peers_classify(struct policies *policies, uint64_t deadline_ns)
{
	while (policies->dirty) {
		if (peer_classify(policies, policies->dirty, deadline_ns) ||
		    (policies->dirty && deadline_passed(deadline_ns)))
			return RECONCILE_MORE;
	}
	/* A pod that could not join in time has left its class unfinished, and will ask again. */
	return class_finish(policies, deadline_ns) == RECONCILE_MORE;
}
