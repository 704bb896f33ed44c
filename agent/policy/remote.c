/* Decides when policy needs the pods of other nodes, and what has to wait for them. */
#include "agent/policy/state.h"

/* A pod that was turned away is tried again well within this time. */
#define REFUSAL_TICKS 2

bool set_lacks_pods(const struct policies *policies, const struct rule_set *set)
{
	return set && set->asks_about_pods && !store_has_all_pods(policies->store);
}

static bool member_lacks_pods(struct policies *policies, const struct policy_member *member)
{
	return set_lacks_pods(policies, member_wants(policies, member, INGRESS)) ||
	       set_lacks_pods(policies, member_wants(policies, member, EGRESS));
}

static int is_stranger(const void *key, const void *value, void *context)
{
	const struct policies *policies = context;
	const struct holder *holder = address_find(policies, key);
	struct party party = party_at(policies->store, key);

	return !(holder && holder->member) && !party.pod && !party.node;
}

/*
 * Even if no present policy asks about pods, the previous agent's rules may. They hold until their
 * successors are in force, and would lose every peer that the store does not know.
 */
bool remote_delays_takeover(struct policies *policies)
{
	const struct policy_tables *tables = &policies->tables;
	bool needed = store_pod_needs(policies->store) & 1u << POD_NEED_TAKEOVER;

	if (store_has_all_pods(policies->store))
		return false;
	for (struct policy_member *member = policies->members; member && !needed;
	     member = member->next) {
		member_refresh(policies, member);
		needed = member_lacks_pods(policies, member);
	}
	sets_free_inactive(policies);
	needed = needed || tables->each(tables->self, TABLE_PEERS, is_stranger, policies);
	store_need_all_pods(policies->store, POD_NEED_TAKEOVER, needed);
	return needed;
}

bool remote_delays_join(struct policies *policies, const struct policy_member *member)
{
	bool needed = member_lacks_pods(policies, member);

	sets_free_inactive(policies);
	if (needed) {
		policies->refused_until = policies->ticks + REFUSAL_TICKS;
		remote_declare(policies);
	}
	return needed;
}

void remote_wake_members(struct policies *policies)
{
	if (!store_has_all_pods(policies->store))
		return;
	for (struct policy_member *member = policies->members; member; member = member->next)
		member->dirty |= member->waiting;
}

/* What was taken over without other nodes' pods has no entries for them, and can do without. */
void remote_declare(struct policies *policies)
{
	bool needed = policies->ticks < policies->refused_until ||
		      (policies->inherited->users && store_has_all_pods(policies->store));

	for (const struct rule_set *set = policies->sets; set && !needed; set = set->hh.next)
		needed = set->asks_about_pods;
	for (const struct policy_member *member = policies->members; member && !needed;
	     member = member->next)
		needed = member->waiting;
	store_need_all_pods(policies->store, POD_NEED_POLICY, needed);
	store_need_all_pods(policies->store, POD_NEED_TAKEOVER, false);
}
