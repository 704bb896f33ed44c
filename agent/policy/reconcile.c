/* Runs the phases that state.h describes, and reports how they stand. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/policy/state.h"

/* Ticks between attempts at what did not fit. */
#define RETRY_TICKS 3

/* How often between two ticks garbage may be collected early, to make room. */
#define RECLAIMS_PER_TICK 3

static int plan(struct policies *policies, uint64_t deadline_ns)
{
	/* The first round only gives peers their classes for the sets that are in force. */
	if (!policies->taking_over && members_plan(policies, deadline_ns))
		return RECONCILE_MORE;
	/* At most once in a round, or very many stuck peers would keep it from ever ending. */
	while (policies->retry_due && policies->stuck)
		peer_mark(policies, policies->stuck);
	policies->retry_due = false;
	return RECONCILE_DONE;
}

static int classify(struct policies *policies, uint64_t deadline_ns)
{
	if (peers_classify(policies, deadline_ns))
		return RECONCILE_MORE;
	scan_end(policies);
	sets_end_scan(policies);
	return RECONCILE_DONE;
}

static int write_sets(struct policies *policies, uint64_t deadline_ns)
{
	sets_write(policies, deadline_ns);
	return RECONCILE_DONE;
}

/*
 * Tells the store whether policy needs other nodes' pods. Sets that were inherited without those
 * pods have no entries for them, and so do not need them.
 */
static void declare_pod_need(struct policies *policies)
{
	bool needed = policies->inherited->users && store_has_all_pods(policies->store);

	for (const struct installed_set *set = policies->sets; set; set = set->next)
		needed |= set->rules.selects_pods;
	for (const struct policy_member *member = policies->members; member; member = member->next)
		needed |= member->waiting || member->plan.waiting;
	store_need_all_pods(policies->store, POD_NEED_POLICY, needed);
	store_need_all_pods(policies->store, POD_NEED_TAKEOVER, false);
}

static bool has_inherited_set(const struct policy_member *member)
{
	return (member->set[INGRESS] && member->set[INGRESS]->inherited) ||
	       (member->set[EGRESS] && member->set[EGRESS]->inherited);
}

static int bind_members(struct policies *policies, uint64_t deadline_ns)
{
	bool all_settled = true;

	if (policies->taking_over) {
		takeover_end(policies);
		return RECONCILE_DONE;
	}
	if (members_bind(policies, deadline_ns))
		return RECONCILE_MORE;
	sets_free_abandoned(policies);
	declare_pod_need(policies);
	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		all_settled &= member->settled || member->candidate_until;
		if (member->settled && has_inherited_set(member))
			takeover_guard_inherited(policies);
	}
	policies->in_force |= all_settled;
	if (members_are_settled(policies))
		policies->edited = 0;
	return RECONCILE_DONE;
}

static int collect(struct policies *policies, uint64_t deadline_ns)
{
	if (!policies->joining)
		garbage_step(policies, deadline_ns);
	return RECONCILE_DONE;
}

/* A phase that returns RECONCILE_MORE is called again before the next one starts. */
static int (*const phases[])(struct policies *policies, uint64_t deadline_ns) = {
	plan, scan_step, classify, write_sets, bind_members, collect,
};

int round_run(struct policies *policies, uint64_t deadline_ns)
{
	while (phases[policies->phase](policies, deadline_ns) == RECONCILE_DONE) {
		policies->phase = (policies->phase + 1) % ARRAY_SIZE(phases);
		if (policies->phase == 0)
			return RECONCILE_DONE;
		if (deadline_passed(deadline_ns))
			break;
	}
	return RECONCILE_MORE;
}

bool policies_are_in_force(const struct policies *policies)
{
	return policies->in_force;
}

bool policies_are_applied(const struct policies *policies)
{
	return policies->in_force && !policies->dirty && !policies->garbage.reclaim_cycles &&
	       !(policies->retry_due && policies->stuck) && members_are_settled(policies);
}

static bool has_work(const struct policies *policies)
{
	return !policies->in_force || policies->dirty || policies->unscanned.count ||
	       policies->new_class || policies->retry_due || !members_are_settled(policies) ||
	       garbage_has_work(policies);
}

int policies_step(struct policies *policies, uint64_t deadline_ns)
{
	policies->join_ns = 0;
	if (!policies->started) {
		int error;

		if (!store_synced(policies->store, POLICY_KINDS) || takeover_must_wait(policies))
			return RECONCILE_DONE;
		error = takeover_begin(policies);
		if (error)
			return error;
		policies->started = policies->taking_over = true;
	}
	while (round_run(policies, deadline_ns) == RECONCILE_DONE) {
		if (!has_work(policies))
			return RECONCILE_DONE;
		if (deadline_passed(deadline_ns))
			break;
	}
	return RECONCILE_MORE;
}

void policies_wake(void *context)
{
	const struct policies *policies = context;

	policies->waker.wake(policies->waker.context);
}

void policies_tick(struct policies *policies)
{
	struct policy_member *member, *next;

	policies->ticks++;
	DL_FOREACH_SAFE(policies->members, member, next) {
		if (member->candidate_until == policies->ticks)
			member_free(policies, member);
	}
	policies->garbage.due = true;
	policies->garbage.reclaims_left = RECLAIMS_PER_TICK;
	if (policies->ticks % RETRY_TICKS == 0)
		failures_retry(policies);
	policies_wake(policies);
}

/* ---- Reports ---- */

void failure_describe(const struct policies *policies, const struct failure *failure,
		      char out[POLICY_ERROR_MAX])
{
	const struct policy_tables *tables = &policies->tables;
	const char *name = table_name(failure->table);

	if (failure->error == -E2BIG && failure->table == TABLE_PATTERNS) {
		snprintf(out, POLICY_ERROR_MAX,
			 "the DNS name patterns of one pod's policies overlap in too many ways");
		return;
	}
	if (failure->error != -ENOSPC) {
		snprintf(out, POLICY_ERROR_MAX, "writing to the table of %s failed: %s", name,
			 strerror(-failure->error));
		return;
	}
	snprintf(out, POLICY_ERROR_MAX,
		 "network policy does not fit within tables.%s, which is %u entries", name,
		 tables->capacity(tables->self, failure->table));
}

void policies_enforce_cilium(struct policies *policies)
{
	policies->settings.audit_cilium = false;
}

const struct policy_settings *policies_settings(const struct policies *policies)
{
	return &policies->settings;
}

size_t policy_decision_refs(const struct policies *policies, uint32_t decision,
			    const struct policy_ref **refs)
{
	return decisions_refs(&policies->decisions, DECISION_RULE(decision), refs);
}

void policies_stats(const struct policies *policies, struct policy_stats *out)
{
	const struct installed_set *set;
	const struct peer *peer;

	*out = (struct policy_stats){
		.classes = policies->classes_by_matches.count,
		.making_room = policies->garbage.reclaim_cycles,
	};
	DL_COUNT(policies->sets, set, out->sets);
	DL_COUNT2(policies->stuck, peer, out->stuck_peers, queue_next);
	if (out->stuck_peers)
		failure_describe(policies, &policies->peer_failure, out->problem);

	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		if (member->candidate_until)
			continue;
		out->members++;
		out->waiting_members += member->waiting != 0;
		out->selected_members += member->set[INGRESS] || member->set[EGRESS];
		if (!member->failure.error || out->stale_members++)
			continue;
		out->stale_namespace = member->sandbox.namespace;
		out->stale_name = member->sandbox.name;
		failure_describe(policies, &member->failure, out->problem);
	}
}

struct local_pods policies_local_pods(const struct policies *policies)
{
	struct local_pods pods = {};

	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		struct local_pod pod = { member_owner(policies, member), member->sandbox.name,
					 .stale = member->failure.error };

		memcpy(pod.addr, member->sandbox.addr, sizeof(pod.addr));
		if (!member->candidate_until)
			must_push(&pods, pod);
	}
	return pods;
}

/* ---- Start and end ---- */

int policies_new(struct policies **out, struct store *store, const struct policy_settings *settings,
		 const struct policy_tables *tables, struct policy_waker waker)
{
	AUTO(policies_free) struct policies *policies = must(calloc(1, sizeof(*policies)));
	struct store_subscriber subscriber = { POLICY_KINDS, changes_note, policies_wake,
					       policies };
	int error;

	policies->store = store;
	policies->settings = *settings;
	policies->settings.host_addrs = NULL;
	policies->settings.host_addr_count = 0;
	policies->tables = *tables;
	policies->waker = waker;
	policies->rule_table.kernel = &policies->tables;
	policies->garbage.reclaims_left = RECLAIMS_PER_TICK;
	classifier_init(&policies->classifier, store, &policies->settings);
	policies->inherited =
		peer_selector_get(&policies->classifier.selectors,
				  &(struct peer_selector_key){ .kind = SELECT_INHERITED });
	policies->quarantine = class_new(policies, CLASS_QUARANTINE, &(struct matches){});
	policies->any = class_new(policies, CLASS_ANY, &(struct matches){});
	policies->host = class_new(policies, CLASS_HOST, &(struct matches){});
	policies->quarantine->users = policies->any->users = policies->host->users = 1;

	policies_set_host_addrs(policies, settings->host_addrs, settings->host_addr_count);

	error = store_subscribe(store, &subscriber);
	if (error)
		return error;
	*out = take(policies);
	return 0;
}

void policies_free(struct policies *policies)
{
	if (!policies)
		return;
	store_unsubscribe(policies->store, policies);
	while (policies->members)
		member_free(policies, policies->members);
	snapshot_drop(policies);
	peers_clear(policies);
	/* From the end, since a bridge comes after the sets that it refers to. */
	while (policies->sets)
		set_free(policies, policies->sets->prev);
	while (policies->classes)
		class_free(policies, policies->classes);
	scan_end(policies);
	policies->scan.selectors = policies->unscanned;
	scan_end(policies);
	peer_selector_put(&policies->classifier.selectors, policies->inherited);
	classifier_clear(&policies->classifier);
	decisions_clear(&policies->decisions);
	rule_table_clear(&policies->rule_table);
	free((void *)policies->settings.host_addrs);
	free(policies);
}
