/*
 * Gives addresses and prefixes their classes: the writer of weft_peers and weft_prefixes. An
 * address has an entry, and a record here, only while the class of its prefix will not do. So
 * labels that no rule of this node reads cost nothing.
 *
 * Pins. One change can alter both a pod's rules and its peers' labels, as when a namespace is
 * relabelled. Whichever were written first, the old rules would meet the new labels or the reverse,
 * and might pass what both versions deny. So while pods are leaving a set, a peer that moves gets
 * one more match, a pin, which tells that set alone to go on treating it as of its previous class.
 * Every pod on a pinned set moves to a new one, and the pins go when the set does. A local pod that
 * is relabelled pins every set that would notice, so that binding.c can order the two ends of its
 * connections.
 *
 * Full tables. A peer whose class does not fit is quarantined: every rule that denies applies, and
 * no other. If even its entry does not fit, packets find the entry of a shorter prefix. Where that
 * could widen access, that prefix is quarantined instead, as the peer's guard. The guard of last
 * resort is the whole address family, for which weft_prefixes always has room.
 */
#include <errno.h>

#include "agent/policy/state.h"
#include "lib/base/addr.h"

/*
 * One for each family's guard, and one that stays free, because before Linux 6.13 a full trie
 * refuses even to replace a value.
 */
#define RESERVED_PREFIXES (FAMILY_COUNT + 1)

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

/* What the previous agent knew about the address no longer holds. */
struct peer *address_changed(struct policies *policies, const struct ip_addr *addr)
{
	struct peer *peer = address_mark(policies, addr);

	peer->has_old_class = false;
	peer->has_new_owner = policies->started;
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
static struct peer *enclosing(const struct policies *policies, const struct peer *peer)
{
	int shortest = prefix_family(&peer->prefix) == FAMILY_V4 ? ADDR_V4_OFFSET_BITS : 0;

	for (int bits = (int)peer->prefix.bits - peer->is_prefix; bits >= shortest; bits--) {
		struct peer *found;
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

static bool has_entry(const struct peer *peer)
{
	return peer->class || peer->has_old_entry;
}

/* The prefix whose entry packets find if the peer has none, or NULL. */
static struct peer *fallback(const struct policies *policies, const struct peer *peer)
{
	struct peer *outer = enclosing(policies, peer);

	while (outer && !has_entry(outer))
		outer = enclosing(policies, outer);
	return outer;
}

/* The class that the dataplane finds for it now. NULL if that is one of the previous agent's. */
static struct peer_class *present_class(const struct policies *policies, const struct peer *peer)
{
	if (!has_entry(peer))
		peer = fallback(policies, peer);
	return peer ? peer->class : policies->any;
}

uint32_t peer_old_class(const struct policies *policies, const struct peer *peer)
{
	while (peer && !peer->has_old_class)
		peer = enclosing(policies, peer);
	return peer ? peer->old_class : CLASS_ANY;
}

/* Adds the peer's old class as a match, so that only CLASS_ANY shares its id with an old class. */
static void match_old_class(struct policies *policies, const struct peer *peer, struct matches *out)
{
	uint32_t old_class = peer_old_class(policies, peer);

	if (out->count || old_class != CLASS_ANY)
		matches_add(out, policies->inherited, old_class);
}

/*
 * Inherited sets have no selectors to test a new owner against. In a pod range, a pod has the class
 * of unknown pods for them. Any other must be quarantined from them, if they deny by selector.
 */
static bool is_new_to_inherited(const struct policies *policies, const struct peer *peer,
				const struct ip_owner *owner)
{
	bool is_new =
		peer->has_new_owner || (policies->inherited_sets_stay && !peer->has_old_class);

	return policies->inherited->restricts && is_new &&
	       (owner->node ||
		(owner->namespace && !settings_cover(&policies->settings, &peer->prefix)));
}

/* Whether the set may follow the peer's move only by binding its pods to a successor. */
static bool must_pin(const struct policies *policies, const struct installed_set *set,
		     const struct peer *peer)
{
	if (set->leavers)
		return true;
	return peer->member && peer->class != policies->quarantine &&
	       members_can_leave(policies, set) &&
	       members_may_have_sets(policies, !set->rules.direction);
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
		} else if ((set->leavers || peer->member) && !set->inherited &&
			   rule_set_tells_apart(&set->rules, &present->matches, out) &&
			   must_pin(policies, set, peer)) {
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
	struct ip_owner owner = {};
	size_t unpinned;
	bool needed;

	if (peer->is_prefix) {
		needed = classify_prefix(&policies->classifier, &peer->prefix, out);
	} else {
		owner = peer->member ? member_owner(policies, peer->member)
				     : owner_at(policies->store, &peer->prefix.addr);
		owner.is_host = settings_host_has(&policies->settings, &peer->prefix.addr, &owner);
		needed = classify_address(&policies->classifier, &peer->prefix.addr, &owner, out);
	}
	if (policies->inherited->active && is_new_to_inherited(policies, peer, &owner)) {
		needed = true;
		matches_add(out, policies->inherited, CLASS_QUARANTINE);
	} else if (policies->inherited->active) {
		needed |= peer->has_old_class;
		match_old_class(policies, peer, out);
	}
	unpinned = out->count;
	if ((policies->leavers || policies->pins || peer->member) && !peer->changed_hands &&
	    !policies->taking_over)
		match_pins(policies, peer, out);
	return needed || out->count > unpinned;
}

/* ---- Moving a peer ---- */

static bool needs_reserved_room(const struct policies *policies, const struct peer *peer)
{
	const struct policy_tables *tables = &policies->tables;

	return peer->is_prefix && !has_entry(peer) && prefix_length(&peer->prefix) &&
	       tables->count(tables->self, TABLE_PREFIXES) + RESERVED_PREFIXES >=
		       tables->capacity(tables->self, TABLE_PREFIXES);
}

int peer_write(struct policies *policies, struct peer *peer, const struct peer_class *class)
{
	const struct policy_tables *tables = &policies->tables;
	enum table table = peer->is_prefix ? TABLE_PREFIXES : TABLE_PEERS;
	const void *key = peer->is_prefix ? (const void *)&peer->prefix : &peer->prefix.addr;
	int error = -ENOSPC;

	if (!class)
		error = tables->remove(tables->self, table, key);
	else if (!needs_reserved_room(policies, peer))
		error = tables->put(tables->self, table, key, class->id);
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

/* ---- Peers that do not fit ---- */

void guard_release(struct policies *policies, struct peer *guard)
{
	if (--guard->guarded == 0)
		peer_mark(policies, guard);
}

/* `guard` may be NULL. */
static void peer_set_guard(struct policies *policies, struct peer *peer, struct peer *guard)
{
	if (guard && guard->guarded++ == 0)
		peer_mark(policies, guard);
	if (peer->guard)
		guard_release(policies, peer->guard);
	peer->guard = guard;
}

/* Whether a peer would escape a Deny, a Pass or an exception if it were classed as `outer`. */
static bool would_escape(const struct policies *policies, const struct peer *outer,
			 const struct matches *wanted)
{
	const struct peer_selector *selector;
	struct matches given = {};
	bool escapes = false;
	size_t at[2] = {};

	if (outer)
		classify_prefix(&policies->classifier, &outer->prefix, &given);
	while ((selector = matches_next_difference(&given, wanted, at))) {
		if (selector->users && (selector->ready || policies->taking_over))
			escapes |= matches_find(wanted, selector) ? selector->restricts
								  : selector->has_networks;
	}
	free(given.items);
	return escapes;
}

/* The guard that a stuck peer needs, or NULL. */
static struct peer *guard_for(struct policies *policies, const struct peer *peer,
			      const struct matches *wanted)
{
	struct ip_prefix family = prefix_make(&peer->prefix.addr, 0);
	struct peer *outer = fallback(policies, peer);

	if (has_entry(peer) || !prefix_length(&peer->prefix) ||
	    !would_escape(policies, outer, wanted))
		return NULL;
	return outer ?: prefix_mark(policies, &family);
}

/* A new entry hides a guard from the peers that it covers, so it first becomes their guard. */
static void take_over_guard(struct policies *policies, struct peer *prefix)
{
	const struct peer *guard = fallback(policies, prefix);

	if (!guard || !guard->guarded || peer_move(policies, prefix, policies->quarantine))
		return;
	for (struct peer *peer = policies->peers; peer; peer = peer->next) {
		if (peer != prefix && peer->guard == guard &&
		    prefix_covers(&prefix->prefix, &peer->prefix))
			peer_set_guard(policies, peer, prefix);
	}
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
	/* A pod that is asking to join is refused, so it sends nothing. */
	if (peer->member && peer->member->candidate_until)
		return;
	if (peer->class != policies->quarantine && !policies->taking_over)
		fail_new_selectors(policies, peer, present ?: policies->any, wanted);
	peer_set_guard(policies, peer, guard_for(policies, peer, wanted));
}

int peer_classify(struct policies *policies, struct peer *peer, uint64_t deadline_ns)
{
	struct peer_class *class = NULL;
	struct matches matches = {};
	bool needed = peer_matches(policies, peer, &matches);
	int result = RECONCILE_DONE;

	if (needed && peer->is_prefix && !has_entry(peer))
		take_over_guard(policies, peer);
	if (peer->guarded)
		class = policies->quarantine;
	else if (needed)
		result = class_for(policies, &matches, deadline_ns, &class);
	if (result == RECONCILE_DONE)
		result = peer_move(policies, peer, class);
	if (result < 0)
		peer_set_stuck(policies, peer, &matches);
	free(matches.items);
	if (result)
		return result < 0 ? RECONCILE_DONE : result;

	peer->changed_hands = false;
	peer_set_guard(policies, peer, NULL);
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
