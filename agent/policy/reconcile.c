/* Local pods, and the passes that bring the tables up to date. model.h explains their order. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/policy/state.h"
#include "lib/base/intern.h"

/* Ticks between attempts at what did not fit. */
#define RETRY_TICKS 3

struct party member_party(const struct policies *policies, const struct policy_member *member)
{
	return party_of_pod(policies->store, member->sandbox.namespace, member->pod);
}

/* Whether the labels that chose its policies have gone with their objects. */
static bool lost_its_labels(const struct policies *policies, const struct policy_member *member)
{
	const struct policy_sandbox *sandbox = &member->sandbox;

	if (!member->pod)
		return sandbox->forgotten;
	return !store_namespace(policies->store, sandbox->namespace) &&
	       member->pod != store_pod(policies->store, sandbox->namespace, sandbox->name);
}

struct rule_set *member_wants(struct policies *policies, const struct policy_member *member,
			      enum direction direction)
{
	struct party party = member_party(policies, member);

	if (member->set[direction] && lost_its_labels(policies, member))
		return member->set[direction];
	return set_for(policies, &party, direction);
}

int member_bind_copy(struct policies *policies, struct policy_member *member,
		     enum direction direction, uint32_t id)
{
	struct policy_binding binding = member->binding;
	int error;

	*(direction == INGRESS ? &binding.ingress_set : &binding.egress_set) = id;
	error = member->sandbox.rebind(member->sandbox.owner, &binding);
	policies->changed = true;
	if (!error)
		member->binding = binding;
	return error;
}

static void member_use(struct policies *policies, struct policy_member *member,
		       enum direction direction, struct rule_set *set)
{
	struct rule_set *old = member->set[direction];

	if (set)
		set->users++;
	if (old) {
		old->users--;
		old->idle_epoch = policies->epoch;
	}
	member->set[direction] = set;
}

/* A direction whose new set does not fit, or has to wait for pods, keeps its old one. */
static void member_update(struct policies *policies, struct policy_member *member)
{
	const struct policy_sandbox *sandbox = &member->sandbox;
	struct rule_set *sets[DIRECTION_COUNT];
	struct policy_binding binding = {};

	member->dirty = member->waiting = false;
	member->failure = (struct failure){};
	for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
		struct rule_set *set = member_wants(policies, member, direction);

		if (set_lacks_pods(policies, set)) {
			member->waiting = true;
			set = member->set[direction];
		} else if (set && set_activate(policies, set)) {
			member->failure = set->failure;
			set = member->set[direction];
		}
		sets[direction] = set;
	}
	binding.ingress_set = sets[INGRESS] ? sets[INGRESS]->id : RULE_SET_NONE;
	binding.egress_set = sets[EGRESS] ? sets[EGRESS]->id : RULE_SET_NONE;
	if (namespace_loses_imds(&policies->settings, sandbox->namespace))
		binding.flags = ENDPOINT_NO_IMDS;

	if (!member->joining && (binding.ingress_set != member->binding.ingress_set ||
				 binding.egress_set != member->binding.egress_set ||
				 binding.flags != member->binding.flags)) {
		int error = sandbox->rebind(sandbox->owner, &binding);

		policies->changed = true;
		if (error) {
			member->failure = (struct failure){ error, TABLE_ENDPOINTS };
			return;
		}
	}
	member->binding = binding;
	member_use(policies, member, INGRESS, sets[INGRESS]);
	member_use(policies, member, EGRESS, sets[EGRESS]);
}

/* Returns how many of the queued members and holders found no room. */
static size_t run_pass(struct policies *policies)
{
	struct policy_member *member;
	struct holder *holder;
	size_t left = 0, stuck;

	bridges_enter(policies);
	holders_settle(policies, SETTLE_TRY);
	DL_FOREACH(policies->members, member) {
		if (!member->dirty)
			continue;
		member_update(policies, member);
		left += member->failure.error != 0;
	}
	bridges_leave(policies);
	/* A set that failed was kept so that the other pods that want it would not try again. */
	sets_free_inactive(policies);
	DL_COUNT(policies->stuck, holder, stuck);
	return left + stuck;
}

static void queue_failures(struct policies *policies)
{
	for (struct policy_member *member = policies->members; member; member = member->next)
		member->dirty |= member->failure.error != 0;
	holders_touch_stuck(policies);
}

/* Collects garbage now instead of at a tick. A bridge holds a set, and a set its classes. */
static bool reclaim(struct policies *policies)
{
	int rounds = 0;

	for (; rounds < 3 && garbage_exists(policies); rounds++) {
		policies->tables.quiesce(policies->tables.self);
		policies->epoch++;
		garbage_collect(policies);
	}
	return rounds > 0;
}

static void make_room(struct policies *policies, size_t left)
{
	size_t before = SIZE_MAX;

	while (left && left < before && reclaim(policies)) {
		before = left;
		queue_failures(policies);
		left = run_pass(policies);
	}
}

static void update(struct policies *policies)
{
	uint64_t refusals = policies->refusals;
	bool had_old_entries;
	size_t left;

	if (!policies->started) {
		if (!store_synced(policies->store, POLICY_KINDS) ||
		    remote_delays_takeover(policies) || takeover_begin(policies))
			return;
		policies->started = true;
	}
	remote_wake_members(policies);
	left = run_pass(policies);
	if (policies->refusals != refusals) {
		make_room(policies, left);
		had_old_entries = policies->old_entry_count;
		holders_touch_stuck(policies);
		holders_settle(policies, SETTLE_LAST_RESORT);
		/* That released the previous agent's classes, whose room may be enough. */
		if (had_old_entries)
			make_room(policies, SIZE_MAX - 1);
	}
	if (policies->changed)
		policies->tables.advance(policies->tables.self);
	policies->changed = false;
	remote_declare(policies);
}

static void on_batch(void *context)
{
	update(context);
}

void policies_tick(struct policies *policies)
{
	if (policies->started) {
		garbage_collect(policies);
		policies->epoch++;
		if (++policies->ticks % RETRY_TICKS == 0)
			queue_failures(policies);
	}
	update(policies);
}

static void describe(const struct policies *policies, const struct failure *failure,
		     char out[POLICY_ERROR_MAX])
{
	const struct policy_tables *tables = &policies->tables;
	const char *name = table_name(failure->table);

	if (failure->error != -ENOSPC) {
		snprintf(out, POLICY_ERROR_MAX, "writing to the table of %s failed: %s", name,
			 strerror(-failure->error));
		return;
	}
	snprintf(out, POLICY_ERROR_MAX,
		 "network policy does not fit within tables.%s, which is %u entries", name,
		 tables->capacity(tables->self, failure->table));
}

/* Not yet one of policies->members. */
static struct policy_member *candidate_new(const struct policies *policies,
					   const struct policy_sandbox *sandbox)
{
	struct policy_member *member = must(calloc(1, sizeof(*member)));

	member->sandbox = *sandbox;
	member->sandbox.namespace = must(intern(sandbox->namespace ?: ""));
	member->sandbox.name = must(intern(sandbox->name ?: ""));
	member->sandbox.uid = must(intern(sandbox->uid ?: ""));
	if (sandbox->last_pod)
		member->pod = kube_as_pod(kube_object_ref(&take(member->sandbox.last_pod)->meta));
	member_refresh(policies, member);
	return member;
}

static void candidate_free(struct policy_member *member)
{
	if (member->pod)
		kube_object_unref(&member->pod->meta);
	intern_unref(member->sandbox.namespace);
	intern_unref(member->sandbox.name);
	intern_unref(member->sandbox.uid);
	free(member);
}

static struct policy_member *member_new(struct policies *policies,
					const struct policy_sandbox *sandbox)
{
	struct policy_member *member = candidate_new(policies, sandbox);

	member->dirty = true;
	DL_APPEND(policies->members, member);
	for (int family = 0; family < FAMILY_COUNT; family++) {
		struct holder *holder;

		if (addr_is_unset(&sandbox->addr[family]))
			continue;
		holder = address_touch(policies, &sandbox->addr[family]);
		holder->member = member;
		holder->has_old_class = false;
	}
	return member;
}

static void member_free(struct policies *policies, struct policy_member *member)
{
	for (int family = 0; family < FAMILY_COUNT; family++) {
		struct holder *holder = address_find(policies, &member->sandbox.addr[family]);

		if (!holder || holder->member != member)
			continue;
		holder->member = NULL;
		holder->has_old_class = false;
		holder_touch(policies, holder);
	}
	member_use(policies, member, INGRESS, NULL);
	member_use(policies, member, EGRESS, NULL);
	DL_DELETE(policies->members, member);
	candidate_free(member);
}

static struct failure join_failure(const struct policies *policies,
				   const struct policy_member *member)
{
	for (int family = 0; family < FAMILY_COUNT; family++) {
		const struct holder *holder = address_find(policies, &member->sandbox.addr[family]);

		if (holder && holder->queue == QUEUE_STUCK)
			return policies->peer_failure;
	}
	return member->failure;
}

int policy_may_join(struct policies *policies, const struct policy_sandbox *sandbox,
		    char error[POLICY_ERROR_MAX])
{
	struct policy_member *candidate;
	bool delayed;

	if (!policies->started)
		update(policies);
	if (!policies->started) {
		snprintf(error, POLICY_ERROR_MAX, "the cluster's policies have not been read yet");
		return -EAGAIN;
	}
	if (store_has_all_pods(policies->store))
		return 0;

	candidate = candidate_new(policies, sandbox);
	delayed = remote_delays_join(policies, candidate);
	candidate_free(candidate);
	if (!delayed)
		return 0;
	snprintf(error, POLICY_ERROR_MAX,
		 "the pod's policy selects pods of other nodes, which have not been read yet");
	return -EAGAIN;
}

int policy_join(struct policies *policies, const struct policy_sandbox *sandbox,
		struct policy_member **out, struct policy_binding *binding,
		char error[POLICY_ERROR_MAX])
{
	struct policy_member *member;
	struct failure failure;

	if (policy_may_join(policies, sandbox, error))
		return -EAGAIN;

	member = member_new(policies, sandbox);
	member->joining = true;
	update(policies);
	member->joining = false;

	failure = join_failure(policies, member);
	if (failure.error) {
		describe(policies, &failure, error);
		policy_leave(policies, member);
		return failure.error;
	}
	*binding = member->binding;
	*out = member;
	return 0;
}

int policy_restore(struct policies *policies, const struct policy_sandbox *sandbox,
		   const struct policy_binding *current, struct policy_member **out)
{
	*out = member_new(policies, sandbox);
	(*out)->binding = *current;
	return 0;
}

void policy_leave(struct policies *policies, struct policy_member *member)
{
	if (!member)
		return;
	member_free(policies, member);
	if (policies->started)
		update(policies);
}

size_t policy_decision_refs(const struct policies *policies, uint32_t decision,
			    const struct policy_ref **refs)
{
	return decisions_refs(&policies->decisions, DECISION_RULE(decision), refs);
}

void policies_stats(const struct policies *policies, struct policy_stats *out)
{
	const struct holder *holder;

	*out = (struct policy_stats){
		.synced = policies->started,
		.sets = HASH_CNT(by_id, policies->sets_by_id),
		.classes = HASH_COUNT(policies->classes),
	};
	DL_COUNT(policies->stuck, holder, out->stuck_peers);
	if (out->stuck_peers)
		describe(policies, &policies->peer_failure, out->problem);

	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		out->members++;
		out->waiting_members += member->waiting;
		out->selected_members += member->set[INGRESS] || member->set[EGRESS];
		if (!member->failure.error || out->stale_members++)
			continue;
		out->stale_namespace = member->sandbox.namespace;
		out->stale_name = member->sandbox.name;
		describe(policies, &member->failure, out->problem);
	}
}

struct local_pods policies_local_pods(const struct policies *policies)
{
	struct local_pods pods = {};

	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		struct local_pod pod = { member_party(policies, member), member->sandbox.name,
					 .stale = member->failure.error };

		memcpy(pod.addr, member->sandbox.addr, sizeof(pod.addr));
		vector_push(&pods, pod);
	}
	return pods;
}

int policies_new(struct policies **out, struct store *store, const struct policy_settings *settings,
		 const struct policy_tables *tables)
{
	AUTO(policies_free) struct policies *policies = must(calloc(1, sizeof(*policies)));
	struct store_subscriber subscriber = { POLICY_KINDS, changes_note, on_batch, policies };
	int error;

	policies->store = store;
	policies->atoms_version = 1;
	policies->settings = *settings;
	policies->tables = *tables;
	policies->unknown = atom_get(policies, &(struct atom_key){ .kind = ATOM_UNKNOWN });
	policies->inherited = atom_get(policies, &(struct atom_key){ .kind = ATOM_INHERITED });
	policies->previous = atom_get(policies, &(struct atom_key){ .kind = ATOM_PREVIOUS });
	policies->quarantine = class_new(policies, CLASS_QUARANTINE, &(struct answers){});
	policies->any = class_new(policies, CLASS_ANY, &(struct answers){});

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
	holders_clear(policies);
	namespaces_clear(policies);
	while (policies->sets_by_id)
		set_free(policies, policies->sets_by_id);
	for (struct peer_class *class = policies->classes; class; class = class->hh.next)
		class->previous = NULL;
	while (policies->classes_by_id)
		class_free(policies, policies->classes_by_id);
	atom_put(policies, policies->unknown);
	atom_put(policies, policies->inherited);
	atom_put(policies, policies->previous);
	decisions_clear(&policies->decisions);
	free(policies->movers.items);
	free(policies->any_namespace.atoms.items);
	free(policies->old_rules.items);
	free(policies->sources.items);
	free(policies->answers.items);
	free(policies->covering.items);
	free(policies->cell.items);
	free(policies);
}
