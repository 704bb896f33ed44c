/*
 * Binds members to their planned sets, closing before it opens.
 *
 * A connection between two local pods is judged by the egress set of one and the ingress set of the
 * other. If an edit opens one end and closes the other, binding the first before the second would
 * pass what both versions deny, and no order of pods suits every connection. So such members wait
 * for each other, and then change in three steps, within one turn of the loop:
 *
 *	1. Each ingress closes. It takes a bridge: a set that passes what both versions pass.
 *	2. Each egress takes its new set.
 *	3. Each ingress takes its new set.
 */
#include "agent/policy/state.h"

static bool changes(const struct policy_member *member, enum direction direction)
{
	return member->has_plan && !member->candidate_until &&
	       member->plan.set[direction] != member->set[direction];
}

/* No set at all allows everything. */
static bool may_open(const struct policy_member *member, enum direction direction)
{
	return changes(member, direction) && member->set[direction];
}

static bool may_close(const struct policy_member *member, enum direction direction)
{
	return changes(member, direction) && member->plan.set[direction];
}

static bool is_opener(const struct policy_member *member)
{
	return may_open(member, INGRESS) || may_open(member, EGRESS);
}

struct census {
	unsigned int opening[DIRECTION_COUNT], closing[DIRECTION_COUNT];
	bool has_unplanned;
};

static struct census take_census(const struct policies *policies)
{
	struct census census = {};

	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
			census.opening[direction] += may_open(member, direction);
			census.closing[direction] += may_close(member, direction);
		}
		census.has_unplanned |= member_lost_plan(member);
	}
	return census;
}

/* Whether it may open a connection whose other end another member has yet to close. */
static bool is_entangled(const struct census *census, const struct policy_member *member)
{
	return (may_open(member, INGRESS) && census->closing[EGRESS] > may_close(member, EGRESS)) ||
	       (may_open(member, EGRESS) && census->closing[INGRESS] > may_close(member, INGRESS));
}

/* Plans made after it asked are not waited for twice, so no stream of edits keeps a pod out. */
bool candidate_is_entangled(const struct policies *policies, const struct policy_member *candidate)
{
	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		if (member->candidate_until || member->pass > candidate->pass)
			continue;
		for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
			if (policies->edited & 1u << !direction &&
			    (may_close(member, direction) ||
			     (member->dirty && policies->edited & 1u << direction)))
				return true;
		}
	}
	return false;
}

/* A direction whose new set has failed keeps its old one. */
static bool plan_is_ready(struct policies *policies, struct policy_member *member)
{
	bool ready = true;

	for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
		struct installed_set **planned = &member->plan.set[direction];

		if (*planned && (*planned)->state == SET_FAILED) {
			member->plan.failure = (*planned)->failure;
			set_assign(policies, planned, member->set[direction]);
		}
		ready &= !*planned || (*planned)->state == SET_COMPLETE;
	}
	return ready;
}

/*
 * Once a member waits only for others, every opener waits with it. Those that went ahead would get
 * new plans, and under a stream of edits the moment when all are ready might never come.
 */
static bool is_gathering(struct policies *policies, const struct census *census)
{
	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (is_entangled(census, member) && plan_is_ready(policies, member))
			return true;
	}
	return false;
}

/* While a member waits for other nodes' pods, so does whatever might open its connections. */
static void spread_waiting(struct policies *policies)
{
	for (const struct policy_member *waiter = policies->members; waiter;
	     waiter = waiter->next) {
		unsigned int waiting = waiter->has_plan ? waiter->plan.waiting : waiter->waiting;

		for (struct policy_member *member = policies->members;
		     waiting && !waiter->candidate_until && member; member = member->next) {
			for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
				if (member == waiter || !(waiting & 1u << !direction) ||
				    !may_open(member, direction))
					continue;
				member->plan.waiting |= 1u << direction;
				set_assign(policies, &member->plan.set[direction],
					   member->set[direction]);
			}
		}
	}
}

/* Returns whether every bridge has been written, or has failed. */
static bool prepare_bridges(struct policies *policies, const struct census *census)
{
	bool ready = true;

	for (struct policy_member *member = policies->members; member; member = member->next) {
		struct installed_set *bridge = NULL;

		if (census->opening[EGRESS] && census->closing[EGRESS] &&
		    may_open(member, INGRESS) && may_close(member, INGRESS))
			bridge = set_bridge(policies, member->set[INGRESS],
					    member->plan.set[INGRESS]);
		set_assign(policies, &member->plan.bridge, bridge);
		ready &= !bridge || bridge->state == SET_COMPLETE || bridge->state == SET_FAILED;
	}
	return ready;
}

/* The member's ingress set while the egress sets change. */
static struct installed_set *interim_ingress(const struct census *census,
					     const struct policy_member *member)
{
	if (member->plan.bridge && member->plan.bridge->state == SET_COMPLETE)
		return member->plan.bridge;
	if (member->set[INGRESS] && census->closing[EGRESS])
		return member->set[INGRESS];
	return member->plan.set[INGRESS];
}

/* A write that fails is tried again, and reported, by the last step. */
static void bind_together(struct policies *policies, const struct census *census)
{
	struct policy_member *member;

	DL_FOREACH(policies->members, member) {
		if (changes(member, INGRESS))
			member_bind_interim(policies, member, interim_ingress(census, member),
					    member->set[EGRESS]);
	}
	DL_FOREACH(policies->members, member) {
		if (changes(member, EGRESS))
			member_bind_interim(policies, member, interim_ingress(census, member),
					    member->plan.set[EGRESS]);
	}
	DL_FOREACH(policies->members, member) {
		if (changes(member, INGRESS) || changes(member, EGRESS))
			member_bind(policies, member);
	}
}

int members_bind(struct policies *policies, uint64_t deadline_ns)
{
	bool all_ready = true, any_left = false, openers_held;
	struct policy_member *member;
	struct census census;

	/* Twice, since those that begin to wait hold back the other direction in their turn. */
	for (int i = 0; i < DIRECTION_COUNT && !store_has_all_pods(policies->store); i++)
		spread_waiting(policies);
	census = take_census(policies);
	openers_held = census.has_unplanned || is_gathering(policies, &census);
	DL_FOREACH(policies->members, member) {
		bool ready = member->has_plan && plan_is_ready(policies, member);

		if (!ready || (is_opener(member) && openers_held)) {
			all_ready &=
				ready || !(changes(member, INGRESS) || changes(member, EGRESS));
			any_left |= ready;
			continue;
		}
		member_bind(policies, member);
		if (member->next && deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	if (!any_left || !all_ready || census.has_unplanned)
		return RECONCILE_DONE;
	census = take_census(policies);
	if (prepare_bridges(policies, &census))
		bind_together(policies, &census);
	return RECONCILE_DONE;
}
