/*
 * Frees the sets and classes that nobody uses. A packet may have read an id just before its last
 * user gave it up, so each collection first waits for a grace period, and takes only what was idle
 * before that began. A collection starts at every tick, and at once if a table is full.
 */
#include "agent/policy/state.h"

/* Freeing a set or a pin can leave classes unused, and only a later collection frees those. */
#define RECLAIM_CYCLES 4

/* A pinned set that still has pods, none of which can leave, must follow its peers again. */
static bool set_is_garbage(const struct installed_set *set)
{
	return !set->users || (set->pin && !set->leavers);
}

static bool class_is_garbage(const struct policies *policies, const struct peer_class *class)
{
	return !class->users && class != policies->new_class;
}

static bool can_sweep(const struct policies *policies)
{
	return policies->rule_table.has_leftovers && !policies->old_entry_count;
}

bool garbage_exists(const struct policies *policies)
{
	for (const struct installed_set *set = policies->sets; set; set = set->next) {
		if (set_is_garbage(set))
			return true;
	}
	for (const struct peer_class *class = policies->classes; class; class = class->next) {
		if (class_is_garbage(policies, class))
			return true;
	}
	return can_sweep(policies) || policies->rule_table.released;
}

static int collect(struct policies *policies, uint64_t deadline_ns)
{
	uint64_t epoch = policies->garbage.epoch;
	struct peer_class *class, *next_class;
	struct installed_set *set, *next_set;

	DL_FOREACH_SAFE(policies->sets, set, next_set) {
		if (!set_is_garbage(set) || set->idle_epoch >= epoch)
			continue;
		if (set->users)
			set_unpin(policies, set);
		else
			set_free(policies, set);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	DL_FOREACH_SAFE(policies->classes, class, next_class) {
		if (!class_is_garbage(policies, class) || class->idle_epoch >= epoch)
			continue;
		class_free(policies, class);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	if (can_sweep(policies) && policies->old_entry_epoch < epoch)
		rule_table_sweep(&policies->rule_table);
	policies->garbage.period = 0;
	return RECONCILE_DONE;
}

void failures_retry(struct policies *policies)
{
	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (member->failure.error && !member->has_plan)
			member_edited(policies, member);
	}
	policies->retry_due = true;
}

static bool grace_is_over(const struct policies *policies)
{
	return policies->tables.grace_has_passed(policies->tables.self, policies->garbage.period);
}

bool garbage_has_work(const struct policies *policies)
{
	const struct garbage *garbage = &policies->garbage;

	if (policies->rule_table.released || garbage->table_refused || policies->automata_freed ||
	    policies->automata_cursor.started)
		return true;
	return garbage->period ? grace_is_over(policies) : garbage->due || garbage->reclaim_cycles;
}

static void begin_collection(struct policies *policies)
{
	struct garbage *garbage = &policies->garbage;

	if (!garbage->due && !garbage->reclaim_cycles)
		return;
	garbage->due = false;
	if (garbage_exists(policies) && garbage->reclaim_cycles != 1) {
		garbage->epoch++;
		garbage->period = policies->tables.grace_begin(policies->tables.self);
		garbage->reclaim_cycles -= garbage->reclaim_cycles > 0;
	} else if (garbage->reclaim_cycles) {
		garbage->reclaim_cycles = 0;
		failures_retry(policies);
	}
}

int garbage_step(struct policies *policies, uint64_t deadline_ns)
{
	struct garbage *garbage = &policies->garbage;

	if (garbage->table_refused && garbage->reclaims_left && !garbage->reclaim_cycles &&
	    garbage_exists(policies)) {
		garbage->reclaims_left--;
		garbage->reclaim_cycles = RECLAIM_CYCLES;
	}
	garbage->table_refused = false;

	if (garbage->period && grace_is_over(policies) && collect(policies, deadline_ns))
		return RECONCILE_MORE;
	if (rule_table_delete_released(&policies->rule_table, deadline_ns) ||
	    automata_sweep(policies, deadline_ns))
		return RECONCILE_MORE;
	/* Retiring a selector leaves more classes unused, so that comes first. */
	if (!garbage->period && !policies->unscanned.count)
		begin_collection(policies);
	return RECONCILE_DONE;
}
