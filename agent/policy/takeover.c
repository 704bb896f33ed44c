/*
 * Takes over the tables that an earlier agent left. Ids are made from content, so with nothing
 * changed every set and class is recognized and nothing is written.
 *
 * A set that is not recognized is inherited: it stays in force as bare cells, and each address's
 * old class becomes one more answer in its new one. From there it is replaced like any other set,
 * or kept as the last good one if its successor does not fit.
 */
#include <string.h>

#include "agent/policy/state.h"

static void note_old_entry(struct policies *policies, struct holder *holder, const void *value)
{
	memcpy(&holder->old_class, value, sizeof(holder->old_class));
	policies->old_entry_count += !holder->has_old_entry;
	holder->has_old_entry = true;
	holder->has_old_class = true;
}

static int read_address(const void *key, const void *value, void *context)
{
	struct policies *policies = context;
	struct holder *holder = address_touch(policies, key);
	struct party party = party_at(policies->store, key);

	note_old_entry(policies, holder, value);
	holder->has_old_class = holder->member || party.pod || party.node;
	return 0;
}

static int read_region(const void *key, const void *value, void *context)
{
	note_old_entry(context, region_touch(context, key), value);
	return 0;
}

static uint32_t bound_id(const struct policy_member *member, enum direction direction)
{
	return direction == INGRESS ? member->binding.ingress_set : member->binding.egress_set;
}

/* Copies a set's old rules under another id, in the table and in old_rules. */
static int copy_old_rules(struct policies *policies, uint32_t from, uint32_t to)
{
	struct entries *rules = &policies->old_rules;
	int error = 0;

	for (size_t i = 0, count = rules->count; i < count && !error; i++) {
		struct entry entry = rules->items[i];

		if (entry.key.set != from)
			continue;
		entry.key.set = to;
		error = policies->tables.put(policies->tables.self, TABLE_RULES, &entry.key,
					     entry.decision);
		if (!error)
			vector_push(rules, entry);
	}
	vector_sort(rules, entry_compare);
	return error;
}

static bool is_leaving(struct policies *policies, const struct policy_member *member,
		       enum direction direction, const struct rule_set *set)
{
	return bound_id(member, direction) == set->id &&
	       member_wants(policies, member, direction) != set;
}

/*
 * A recognized set follows its peers' new labels at once, which must not meet the old rules of a
 * pod that is about to leave it. Such pods get a copy, to be inherited.
 */
static void part_from_set(struct policies *policies, struct policy_member *first,
			  enum direction direction)
{
	const struct rule_set *set = set_by_id(policies, bound_id(first, direction));
	uint32_t copy;

	if (!set || !set->atoms.count || !is_leaving(policies, first, direction, set))
		return;
	copy = set_spare_id(policies, set->id);
	if (copy_old_rules(policies, set->id, copy))
		return;
	for (struct policy_member *member = first; member; member = member->next) {
		if (is_leaving(policies, member, direction, set))
			member_bind_copy(policies, member, direction, copy);
	}
	policies->tables.quiesce(policies->tables.self);
}

static void adopt(struct policies *policies, struct policy_member *member, enum direction direction,
		  uint32_t id)
{
	struct rule_set *set;

	if (id == RULE_SET_NONE)
		return;
	set = set_by_id(policies, id) ?: set_inherit(policies, id);
	member->set[direction] = set;
	if (set->users++)
		return;
	set_ask(policies, set);
	/* Its cells are there already, unless the table itself is new. */
	if (set_write(policies, set))
		log_warn("the rules of pod %s/%s could not be put back: it is isolated for now",
			 member->sandbox.namespace, member->sandbox.name);
	set->active = true;
}

int takeover_begin(struct policies *policies)
{
	const struct policy_tables *tables = &policies->tables;
	struct policy_member *member;
	int error = rules_read(policies);

	if (!error)
		error = tables->each(tables->self, TABLE_PEERS, read_address, policies);
	if (!error)
		error = tables->each(tables->self, TABLE_PREFIXES, read_region, policies);
	if (error)
		return fail_errno(error, "reading the policy tables");
	policies->unswept = policies->old_rules.count > 0;
	policies->old_entry_epoch = policies->epoch;

	for (const struct kube_object *pod = store_first(policies->store, KUBE_POD); pod;
	     pod = store_next(pod))
		namespace_note_pods(policies, pod->namespace);

	/* Every wanted set first: one pod may be bound to the set that another now needs. */
	DL_FOREACH(policies->members, member) {
		member_refresh(policies, member);
		member_touch(policies, member);
		member_wants(policies, member, INGRESS);
		member_wants(policies, member, EGRESS);
	}
	DL_FOREACH(policies->members, member) {
		part_from_set(policies, member, INGRESS);
		part_from_set(policies, member, EGRESS);
	}
	DL_FOREACH(policies->members, member) {
		adopt(policies, member, INGRESS, member->binding.ingress_set);
		adopt(policies, member, EGRESS, member->binding.egress_set);
	}
	for (struct atom *atom = policies->atoms; atom; atom = atom->hh.next)
		atom->fresh = false;
	return 0;
}

bool takeover_can_sweep(const struct policies *policies)
{
	return policies->unswept && !policies->old_entry_count;
}
