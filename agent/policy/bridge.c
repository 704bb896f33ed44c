/*
 * One pass can change both a pod's rules and its peers' labels, as when a namespace is relabelled.
 * Whichever were written first, the old rules would meet the new labels or the reverse, and might
 * pass what both versions deny. So such a pod crosses a bridge: a copy of its old set that goes on
 * judging each peer by the class that it had.
 *
 *   1. The pod is bound to the bridge, which changes nothing.
 *   2. Peers move to classes that give their new answers and also name their previous class.
 *   3. The pod is bound to its new set, and the previous classes are forgotten.
 */
#include "agent/policy/state.h"

static void note_lost_answers(const struct answer *from, size_t from_count, const struct answer *to,
			      size_t to_count, bool *moves)
{
	for (size_t i = 0; i < from_count; i++) {
		if (!from[i].atom->users ||
		    (to_count && bsearch(&from[i], to, to_count, sizeof(*to), answer_compare)))
			continue;
		from[i].atom->moves = true;
		*moves = true;
	}
}

/* An address without an entry has the class of its region. */
static struct peer_class *present_class(struct policies *policies, const struct holder *holder)
{
	struct peer_class *class = holder->class;

	if (class || holder->has_old_entry)
		return class;
	policies->answers.count = 0;
	regions_answer(policies, holder, true);
	vector_sort_unique(&policies->answers, answer_compare);
	return class_for(policies, &policies->answers, &class) ? NULL : class;
}

/* Marks the queued addresses whose answers are about to change, and the atoms that they concern. */
static void find_movers(struct policies *policies)
{
	const struct answers *new = &policies->answers;

	for (struct atom *atom = policies->atoms; atom; atom = atom->hh.next)
		atom->moves = false;
	for (struct holder *holder = policies->dirty; holder; holder = holder->next) {
		struct peer_class *old = holder->claims ? NULL : present_class(policies, holder);
		bool moves = false;

		if (!old)
			continue;
		holder->previous = old;
		holder_answer(policies, holder);
		note_lost_answers(old->answers, old->count, new->items, new->count, &moves);
		note_lost_answers(new->items, new->count, old->answers, old->count, &moves);
		if (moves)
			vector_push(&policies->movers, holder);
		else
			holder->previous = NULL;
	}
}

static void forget_movers(struct policies *policies)
{
	for (size_t i = 0; i < policies->movers.count; i++) {
		policies->movers.items[i]->previous = NULL;
		holder_touch(policies, policies->movers.items[i]);
	}
	policies->movers.count = 0;
}

static bool needs_bridge(struct policies *policies, const struct policy_member *member,
			 enum direction direction)
{
	const struct rule_set *set = member->set[direction];

	for (size_t i = 0; set && !set->inherited && i < set->atoms.count; i++) {
		if (set->atoms.items[i]->moves)
			return member_wants(policies, member, direction) != set;
	}
	return false;
}

/* NULL if it does not fit. Unless it is asked for again, it goes with the next garbage. */
static struct rule_set *bridge_for(struct policies *policies, struct rule_set *set)
{
	struct rule_set *bridge = set->bridge;

	if (!bridge) {
		bridge = set_new_bare(policies, set_spare_id(policies, set->id));
		bridge->original = set;
		if (set_write(policies, bridge)) {
			set_free(policies, bridge);
			return NULL;
		}
		bridge->active = true;
		set->bridge = bridge;
		set->users++;
	}
	bridge->idle_epoch = policies->epoch;
	return bridge;
}

static bool board(struct policies *policies, struct policy_member *member, enum direction direction)
{
	const struct rule_set *bridge;

	if (!needs_bridge(policies, member, direction))
		return false;
	bridge = bridge_for(policies, member->set[direction]);
	return bridge && member_bind_copy(policies, member, direction, bridge->id) == 0;
}

static bool may_change_sets(const struct policy_member *member)
{
	return member->dirty && (member->set[INGRESS] || member->set[EGRESS]);
}

void bridges_enter(struct policies *policies)
{
	struct policy_member *member = policies->members;
	bool boarded = false;

	while (member && !may_change_sets(member))
		member = member->next;
	if (!member)
		return;

	find_movers(policies);
	for (; member && policies->movers.count; member = member->next) {
		for (int direction = 0; member->dirty && direction < DIRECTION_COUNT; direction++)
			boarded |= board(policies, member, direction);
	}
	if (boarded)
		policies->tables.quiesce(policies->tables.self);
	else
		forget_movers(policies);
}

void bridges_leave(struct policies *policies)
{
	if (!policies->movers.count)
		return;
	policies->tables.quiesce(policies->tables.self);
	forget_movers(policies);
	holders_settle(policies, SETTLE_TRY);
}

void bridge_release(struct policies *policies, const struct rule_set *bridge)
{
	bridge->original->bridge = NULL;
	bridge->original->users--;
	bridge->original->idle_epoch = policies->epoch;
}
