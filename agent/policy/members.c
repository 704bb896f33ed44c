/*
 * Plans which rule sets each local pod should have, and binds it to them when binding.c says so.
 *
 * A plan is carried out even if the policies change again meanwhile, and only then is the next one
 * made. So any number of edits costs one more update, and no stream of edits can starve a pod.
 *
 * binding.c can order the two ends of a connection only if their plans are for one version of the
 * store. So while any plan is outdated, no pod that could open something gets a newer one. And
 * planning that takes several slices reads a snapshot of the policies, which no edit can disturb.
 */
#include "agent/policy/state.h"
#include "lib/base/intern.h"

#define MIRROR_ANNOTATION "kubernetes.io/config.mirror"

/* A static pod's sandbox has the UID that its mirror carries in an annotation. */
static bool pod_is_sandbox(const struct kube_pod *pod, const struct policy_sandbox *sandbox)
{
	return !sandbox->uid[0] || !pod->meta.uid[0] || pod->meta.uid == sandbox->uid ||
	       labels_get(&pod->meta.annotations, MIRROR_ANNOTATION) == sandbox->uid;
}

bool pods_look_alike(const struct kube_pod *a, const struct kube_pod *b)
{
	return a && b && a->meta.labels.items == b->meta.labels.items && a->ports == b->ports &&
	       a->service_account == b->service_account;
}

bool member_refresh(const struct policies *policies, struct policy_member *member)
{
	const struct policy_sandbox *sandbox = &member->sandbox;
	const struct kube_pod *pod = store_pod(policies->store, sandbox->namespace, sandbox->name);
	bool differs = !pods_look_alike(pod, member->pod);

	if (!pod || !pod_is_sandbox(pod, sandbox))
		return false;
	kube_object_ref(&pod->meta);
	if (member->pod)
		kube_object_unref(&member->pod->meta);
	member->pod = pod;
	return differs;
}

struct ip_owner member_owner(const struct policies *policies, const struct policy_member *member)
{
	return owner_of_pod(policies->store, member->sandbox.namespace, member->pod);
}

bool member_lost_labels(const struct policies *policies, const struct policy_member *member)
{
	const struct policy_sandbox *sandbox = &member->sandbox;

	if (!member->pod)
		return sandbox->forgotten;
	return !store_namespace(policies->store, sandbox->namespace) &&
	       member->pod != store_pod(policies->store, sandbox->namespace, sandbox->name);
}

struct installed_set *member_wants(struct policies *policies, const struct policy_member *member,
				   enum direction direction)
{
	struct ip_owner owner = member_owner(policies, member);
	struct policy_settings settings = policies->settings;

	if (member->set[direction] && member_lost_labels(policies, member))
		return member->set[direction];
	/* A new pod must not miss a policy that was made before it. */
	if (policies->has_snapshot && !member->candidate_until)
		settings.snapshot = &policies->snapshot;
	return set_for(policies, &settings, &owner, direction);
}

static void set_leaving(struct policies *policies, struct policy_member *member,
			enum direction direction, bool leaving)
{
	int change = leaving - member->leaving[direction];

	if (member->set[direction])
		member->set[direction]->leavers += change;
	policies->leavers += change;
	member->leaving[direction] = leaving;
}

/* A pod that could not leave its set the last time is not expected to now. */
static void update_leaving(struct policies *policies, struct policy_member *member)
{
	bool can_leave = !member->failure.error && !member->waiting;

	for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
		const struct installed_set *set = member->set[direction];
		bool planned = member->has_plan && member->plan.set[direction] != set;

		set_leaving(policies, member, direction,
			    set && can_leave && (member->dirty || planned));
	}
}

static void drop_plan(struct policies *policies, struct policy_member *member)
{
	set_assign(policies, &member->plan.set[INGRESS], NULL);
	set_assign(policies, &member->plan.set[EGRESS], NULL);
	set_assign(policies, &member->plan.bridge, NULL);
	member->plan.failure = (struct failure){};
	member->has_plan = false;
	member->plan.waiting = 0;
	update_leaving(policies, member);
}

static void snapshot_take(struct policies *policies)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (!(KUBE_BIT(kind) & KUBE_POLICY_KINDS))
			continue;
		for (const struct kube_object *object = store_first(policies->store, kind); object;
		     object = store_next(object))
			must_push(&policies->snapshot, kube_as_policy(kube_object_ref(object)));
	}
	policies->has_snapshot = true;
}

void snapshot_drop(struct policies *policies)
{
	if (!policies->has_snapshot)
		return;
	while (policies->snapshot.count)
		kube_object_unref(&policies->snapshot.items[--policies->snapshot.count]->meta);
	free(take(policies->snapshot.items));
	for (struct policy_member *member = policies->members; member; member = member->next)
		member->edited_late = false;
	policies->has_snapshot = false;
}

void member_edited(struct policies *policies, struct policy_member *member)
{
	member->dirty = true;
	member->edited_late = policies->has_snapshot && !member->candidate_until;
	update_leaving(policies, member);
}

/* The snapshot has only policies, so it cannot hide any other change. */
void member_mark(struct policies *policies, struct policy_member *member)
{
	if (!member->candidate_until) {
		snapshot_drop(policies);
		policies->edited = 1u << INGRESS | 1u << EGRESS;
	}
	member_edited(policies, member);
}

void member_replan(struct policies *policies, struct policy_member *member)
{
	member_mark(policies, member);
	member->settled = false;
	drop_plan(policies, member);
}

bool members_can_leave(const struct policies *policies, const struct installed_set *set)
{
	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		if (member->set[set->rules.direction] == set && !member->candidate_until &&
		    !member->failure.error && !member->waiting &&
		    !member_lost_labels(policies, member))
			return true;
	}
	return false;
}

bool members_may_have_sets(const struct policies *policies, enum direction direction)
{
	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		if (member->set[direction] || member->plan.set[direction] || member->dirty)
			return true;
	}
	return false;
}

void members_evict(struct policies *policies, const struct installed_set *set)
{
	enum direction direction = set->rules.direction;

	for (struct policy_member *member = policies->members; member; member = member->next) {
		if ((member->has_plan ? member->plan.set : member->set)[direction] == set)
			member_replan(policies, member);
	}
}

struct policy_member *member_new(struct policies *policies, const struct policy_sandbox *sandbox)
{
	struct policy_member *member = must(calloc(1, sizeof(*member)));

	member->sandbox.namespace = must(intern(sandbox->namespace ?: ""));
	member->sandbox.name = must(intern(sandbox->name ?: ""));
	member->sandbox.uid = must(intern(sandbox->uid ?: ""));
	member->dirty = true;
	member->pass = policies->passes;
	member_refresh(policies, member);
	DL_APPEND(policies->members, member);
	return member;
}

void member_free(struct policies *policies, struct policy_member *member)
{
	member->dirty = false;
	drop_plan(policies, member);
	set_assign(policies, &member->set[INGRESS], NULL);
	set_assign(policies, &member->set[EGRESS], NULL);
	set_assign(policies, &member->interim[INGRESS], NULL);
	set_assign(policies, &member->interim[EGRESS], NULL);
	if (policies->next_to_plan == member)
		policies->next_to_plan = member->next;
	DL_DELETE(policies->members, member);
	if (member->pod)
		kube_object_unref(&member->pod->meta);
	intern_unref(member->sandbox.namespace);
	intern_unref(member->sandbox.name);
	intern_unref(member->sandbox.uid);
	free(member);
}

/* ---- Planning ---- */

static bool needs_plan(const struct policies *policies, const struct policy_member *member)
{
	return !member->has_plan &&
	       (member->dirty || (member->waiting && store_has_all_pods(policies->store)));
}

static void member_plan(struct policies *policies, struct policy_member *member)
{
	member->has_references = false;
	for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
		struct installed_set *set = member_wants(policies, member, direction);

		member->has_references |= set && set->rules.has_references;
		if (set_lacks_pods(policies, set)) {
			member->plan.waiting |= 1u << direction;
			set = member->set[direction];
		} else if (set) {
			/* A stuck peer may have been harmless only while nothing denied it. */
			policies->retry_due |= set->state == SET_NEW && set->rules.restricts;
			set_start(policies, set);
		}
		set_assign(policies, &member->plan.set[direction], set);
	}
	member->plan.pass = policies->passes;
	member->has_plan = true;
	member->dirty = member->edited_late;
	update_leaving(policies, member);
}

static bool is_outdated(const struct policy_member *member)
{
	return member->dirty && !member->candidate_until;
}

static bool has_outdated_plan(const struct policy_member *member)
{
	return is_outdated(member) && member->has_plan;
}

bool member_lost_plan(const struct policy_member *member)
{
	return is_outdated(member) && !member->has_plan && !member->settled;
}

static bool any_member(const struct policies *policies,
		       bool (*test)(const struct policy_member *member))
{
	const struct policy_member *member = policies->members;

	while (member && !test(member))
		member = member->next;
	return member;
}

static void drop_outdated_plans(struct policies *policies)
{
	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (has_outdated_plan(member))
			drop_plan(policies, member);
	}
}

static int plan_from(struct policies *policies, struct policy_member *member, uint64_t deadline_ns)
{
	for (; member; member = member->next) {
		bool may_open =
			!member->candidate_until && (member->set[INGRESS] || member->set[EGRESS]);

		if (!needs_plan(policies, member) || (may_open && policies->plans_wait))
			continue;
		member_plan(policies, member);
		policies->next_to_plan = member->next;
		if (member->next && deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	policies->next_to_plan = NULL;
	return RECONCILE_DONE;
}

int members_plan(struct policies *policies, uint64_t deadline_ns)
{
	bool is_first_slice = !policies->planning, had_snapshot = policies->has_snapshot;

	if (is_first_slice) {
		policies->passes++;
		if (any_member(policies, member_lost_plan))
			drop_outdated_plans(policies);
		policies->plans_wait = any_member(policies, has_outdated_plan);
	}
	policies->planning =
		plan_from(policies, policies->next_to_plan ?: policies->members, deadline_ns);
	if (policies->planning) {
		if (is_first_slice && !policies->plans_wait)
			snapshot_take(policies);
		return RECONCILE_MORE;
	}
	snapshot_drop(policies);
	if (had_snapshot || policies->plans_wait || !any_member(policies, is_outdated))
		return RECONCILE_DONE;

	/* Something else changed between two slices. The pods that are behind are planned in one.
	 */
	drop_outdated_plans(policies);
	return plan_from(policies, policies->members, NO_DEADLINE);
}

/* ---- Binding ---- */

static int write_binding(struct policies *policies, struct policy_member *member,
			 struct installed_set *const sets[DIRECTION_COUNT])
{
	const struct policy_sandbox *sandbox = &member->sandbox;
	struct policy_binding binding = {
		.ingress_set = sets[INGRESS] ? sets[INGRESS]->id : RULE_SET_NONE,
		.egress_set = sets[EGRESS] ? sets[EGRESS]->id : RULE_SET_NONE,
	};
	int error = 0;

	if (namespace_loses_imds(&policies->settings, sandbox->namespace))
		binding.flags = ENDPOINT_NO_IMDS;
	if (sets[EGRESS])
		binding.flags |= sets[EGRESS]->inherited ? member->binding.flags & POLICY_NAME_FLAGS
							 : sets[EGRESS]->names.flags;
	if (!member->candidate_until && (binding.ingress_set != member->binding.ingress_set ||
					 binding.egress_set != member->binding.egress_set ||
					 binding.flags != member->binding.flags))
		error = sandbox->rebind(sandbox->owner, &binding);
	if (!error)
		member->binding = binding;
	return error;
}

void member_bind_interim(struct policies *policies, struct policy_member *member,
			 struct installed_set *ingress, struct installed_set *egress)
{
	struct installed_set *const sets[] = { [INGRESS] = ingress, [EGRESS] = egress };

	if (write_binding(policies, member, sets))
		return;
	set_assign(policies, &member->interim[INGRESS], ingress);
	set_assign(policies, &member->interim[EGRESS], egress);
}

void member_bind(struct policies *policies, struct policy_member *member)
{
	int error = write_binding(policies, member, member->plan.set);

	for (int direction = 0; !error && direction < DIRECTION_COUNT; direction++) {
		set_leaving(policies, member, direction, false);
		set_assign(policies, &member->interim[direction], NULL);
		set_assign(policies, &member->set[direction], member->plan.set[direction]);
	}
	member->failure = error ? (struct failure){ error, TABLE_ENDPOINTS } : member->plan.failure;
	member->waiting = member->plan.waiting;
	if (!member->candidate_until)
		member->pass = member->plan.pass;
	member->settled = true;
	drop_plan(policies, member);
}

bool members_are_settled(const struct policies *policies)
{
	for (const struct policy_member *member = policies->members; member;
	     member = member->next) {
		if (member->has_plan || needs_plan(policies, member))
			return false;
	}
	return true;
}
