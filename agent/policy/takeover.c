/*
 * Takes over the tables that an earlier agent left. Ids are made from content, so with nothing
 * changed every set and class is recognized and nothing is written.
 *
 * A set that is not recognized is inherited: it stays in force as bare entries, and each address's
 * old class becomes one more match in its new one. From there it is replaced like any other set,
 * or kept as the last good one if its successor does not fit.
 *
 * The tables are read in one go, since this happens once, before the agent is ready.
 */
#include <errno.h>
#include <string.h>

#include "agent/policy/state.h"
#include "lib/base/addr.h"

#define FOUND (-EEXIST)

/* Stands for any class that is not one of the fixed ones. */
#define CLASS_UNSTORED UINT32_MAX

static int read_table(struct policies *policies, enum table table, table_visit_fn *read)
{
	const struct policy_tables *tables = &policies->tables;
	struct table_cursor cursor = {};
	int result;

	do
		result = tables->scan(tables->self, table, &cursor, read, policies);
	while (result > 0);
	return result;
}

static bool has_owner(const struct policies *policies, const struct ip_addr *addr)
{
	const struct peer *peer = address_find(policies, addr);
	struct ip_owner owner = owner_at(policies->store, addr);

	return (peer && peer->member) || owner.pod || owner.node ||
	       settings_host_has(&policies->settings, addr, &owner);
}

static int find_ownerless(const void *key, const void *value, void *policies)
{
	return has_owner(policies, key) ? 0 : FOUND;
}

/*
 * Even if no present policy selects pods, the previous agent's rules may. They apply until their
 * successors are in force, and would lose every peer that the store does not know.
 */
bool takeover_must_wait(struct policies *policies)
{
	bool needed = store_pod_needs(policies->store) & 1u << POD_NEED_TAKEOVER;

	if (store_has_all_pods(policies->store))
		return false;
	for (struct policy_member *member = policies->members; member && !needed;
	     member = member->next) {
		member_refresh(policies, member);
		for (int direction = 0; direction < DIRECTION_COUNT; direction++)
			needed |=
				set_lacks_pods(policies, member_wants(policies, member, direction));
	}
	sets_free_abandoned(policies);
	if (!needed)
		needed = read_table(policies, TABLE_PEERS, find_ownerless) != 0;
	store_need_all_pods(policies->store, POD_NEED_TAKEOVER, needed);
	return needed;
}

static void note_old_entry(struct policies *policies, struct peer *peer, const void *value)
{
	memcpy(&peer->old_class, value, sizeof(peer->old_class));
	policies->old_entry_count += !peer->has_old_entry;
	peer->has_old_entry = true;
	peer->has_old_class = peer->is_prefix || has_owner(policies, &peer->prefix.addr);
}

static int read_address(const void *key, const void *value, void *context)
{
	struct policies *policies = context;

	policies->old_entries_cover_owners |= store_node_by_addr(policies->store, key) != NULL;
	note_old_entry(policies, address_mark(policies, key), value);
	return 0;
}

static int read_prefix(const void *key, const void *value, void *policies)
{
	struct peer *peer = prefix_mark(policies, key);

	note_old_entry(policies, peer, value);
	/* It may be a guard, so it stays in quarantine until the stuck peers have been found. */
	peer->guarded = peer->old_class == CLASS_QUARANTINE;
	return 0;
}

static uint32_t bound_id(const struct policy_member *member, enum direction direction)
{
	return direction == INGRESS ? member->binding.ingress_set : member->binding.egress_set;
}

static bool is_bound(const struct policies *policies, uint32_t id)
{
	const struct policy_member *member = policies->members;

	while (member && bound_id(member, INGRESS) != id && bound_id(member, EGRESS) != id)
		member = member->next;
	return member;
}

/* Whether the set's entries for a class are those that it would get for these matches. */
static bool has_block(const struct installed_set *set, const struct rule_entries *old_entries,
		      uint32_t class, const struct matches *matches)
{
	struct rule_entries old = {}, new = {};
	bool same;

	if (class != CLASS_ANY)
		rule_entries_of_class(old_entries, class, &old);
	if (matches->count) {
		rule_set_compile(&set->rules, CLASS_UNSTORED, matches, &new);
		set_names_compile(&set->rules, &set->names, CLASS_UNSTORED, matches, &new);
	}
	for (size_t i = 0; i < new.count; i++) {
		new.items[i].key.set = set->id;
		new.items[i].key.peer_class = class;
	}
	array_sort(new.items, new.count, rule_entry_compare);
	same = old.count == new.count &&
	       (!old.count || memcmp(old.items, new.items, old.count * sizeof(*old.items)) == 0);
	free(old.items);
	free(new.items);
	return same;
}

/* Whether the set would treat some local pod otherwise than its entries do. */
static bool sees_new_labels(const struct policies *policies, const struct installed_set *set)
{
	ARRAY(, uint64_t) checked = {};
	struct rule_entries entries = {};
	bool differs = false;

	rule_table_copy_set(&policies->rule_table, set->id, &entries);
	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		struct ip_owner owner = member_owner(policies, member);

		for (int family = 0; family < FAMILY_COUNT && !differs; family++) {
			const struct peer *peer =
				address_find(policies, &member->sandbox.addr[family]);
			struct matches matches = {};
			uint64_t pair;
			size_t i = 0;

			if (!peer)
				continue;
			classify_for_set(&set->rules, &peer->prefix.addr, &owner, &matches);
			pair = digest_number(matches_digest(&matches),
					     peer_old_class(policies, peer));
			while (i < checked.count && checked.items[i] != pair)
				i++;
			if (i == checked.count) {
				must_push(&checked, pair);
				differs = !has_block(set, &entries, peer_old_class(policies, peer),
						     &matches);
			}
			free(matches.items);
		}
	}
	free(checked.items);
	free(entries.items);
	return differs;
}

/* Such a set would open or close a local connection by itself, and binding.c must order that. */
static void inherit_if_relabelled(struct policies *policies)
{
	struct installed_set *set, *next;

	DL_FOREACH_SAFE(policies->sets, set, next) {
		uint32_t id = set->id;

		if (set->inherited || !set->rules.selects_pods || !is_bound(policies, id) ||
		    !sees_new_labels(policies, set))
			continue;
		set_free(policies, set);
		set_inherit(policies, id);
	}
}

/*
 * A recognized set follows its peers' new labels at once, which must not meet the old rules of a
 * pod that is about to leave it. So one such pod is enough for a set to be inherited.
 */
static void recognize(struct policies *policies, const struct policy_member *member,
		      enum direction direction)
{
	const struct installed_set *wanted = member_wants(policies, member, direction);
	uint32_t id = bound_id(member, direction);
	struct installed_set *bound = set_by_id(policies, id);

	if (id == RULE_SET_NONE || member_lost_labels(policies, member) ||
	    (bound && (bound == wanted || bound->inherited)))
		return;
	if (bound)
		set_free(policies, bound);
	set_inherit(policies, id);
}

static void adopt(struct policies *policies, struct policy_member *member, enum direction direction)
{
	uint32_t id = bound_id(member, direction);
	struct installed_set *set = set_by_id(policies, id);

	if (id == RULE_SET_NONE)
		return;
	if (!set)
		set = set_inherit(policies, id);
	member->set[direction] = set;
	if (set->users++)
		return;
	set_start(policies, set);
	set->state = SET_COMPLETE;
	/* Its entries are there already, unless the table itself is new. */
	for (const struct peer_class *class = policies->classes; class; class = class->next) {
		if (automaton_write(policies, set, NO_DEADLINE) == 0 &&
		    block_write(policies, set, class, NO_DEADLINE) == 0)
			continue;
		log_warn("the rules of pod %s/%s could not be put back: it is isolated for now",
			 member->sandbox.namespace, member->sandbox.name);
		set->lacks_blocks = true;
		break;
	}
}

int takeover_begin(struct policies *policies)
{
	struct policy_member *member;
	int error = read_table(policies, TABLE_PEERS, read_address);

	if (!error)
		error = read_table(policies, TABLE_PREFIXES, read_prefix);
	if (!error)
		error = rule_table_load(&policies->rule_table);
	if (error)
		return fail_errno(error, "reading the policy tables");

	DL_FOREACH(policies->members, member) {
		member_refresh(policies, member);
		recognize(policies, member, INGRESS);
		recognize(policies, member, EGRESS);
	}
	inherit_if_relabelled(policies);
	DL_FOREACH(policies->members, member) {
		adopt(policies, member, INGRESS);
		adopt(policies, member, EGRESS);
		member_mark(policies, member);
	}
	sets_free_abandoned(policies);
	return 0;
}

void takeover_end(struct policies *policies)
{
	for (struct peer *peer = policies->peers; peer; peer = peer->next) {
		if (peer->is_prefix && peer->old_class == CLASS_QUARANTINE)
			guard_release(policies, peer);
	}
	policies->taking_over = false;
	policies->automata_freed = true;
}

/* Whoever appeared while there was no agent has no old entry, and must escape no Deny for it. */
void takeover_guard_inherited(struct policies *policies)
{
	if (policies->inherited_sets_stay || !policies->old_entries_cover_owners ||
	    !policies->inherited->restricts)
		return;
	policies->inherited_sets_stay = true;
	nodes_mark(policies);
	for (const struct kube_object *pod = store_first(policies->store, KUBE_POD); pod;
	     pod = store_next(pod)) {
		for (int family = 0; family < FAMILY_COUNT; family++) {
			struct ip_prefix single = prefix_of_addr(&kube_as_pod(pod)->ip[family]);

			if (!addr_is_unset(&single.addr) &&
			    !settings_cover(&policies->settings, &single))
				address_mark(policies, &single.addr);
		}
	}
}
