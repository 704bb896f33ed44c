/*
 * Random pods, policies, edits, restarts and crashes. After each, the tables must agree with the
 * direct evaluator; and after every single write on the way, with its old answer or its new one.
 * Nor may any write let one local pod reach another if both versions deny it.
 * WEFT_SEEDS=N runs more seeds.
 */
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lib/policy/evaluate.h"
#include "lib/base/addr.h"
#include "lib/base/text.h"
#include "test/unit/policy/dice.h"
#include "test/unit/policy/rig.h"

#undef fail
#include <cmocka.h>

#define SEEDS 4
#define STEPS 40
#define REMOTE_PODS 4

/*
 * The local pods come first. The list ends with two addresses of the host that its Node lacks, and
 * then those under which other nodes forward outside clients.
 */
static const char *const peer_texts[] = {
	"10.244.1.1",	   "10.244.1.2",      "10.244.1.3",    "10.244.1.4",  "10.244.2.1",
	"10.244.2.2",	   "10.244.2.3",      "10.244.2.4",    "10.244.9.9",  "10.250.0.9",
	"10.224.0.1",	   "10.224.0.2",      "192.0.2.1",     "2001:db8::1", "fd00:244:0:1::1",
	"fd00:244:0:2::1", "fd00:244:0:2::4", "169.254.20.10", "172.17.0.1",  "10.224.0.2",
	"2001:db8::1",
};

static const struct {
	uint8_t protocol;
	uint16_t port;
} traffic[] = {
	{ IPPROTO_TCP, 53 }, { IPPROTO_TCP, 80 }, { IPPROTO_TCP, 81 },	{ IPPROTO_TCP, 65535 },
	{ IPPROTO_UDP, 53 }, { IPPROTO_UDP, 80 }, { IPPROTO_SCTP, 80 }, { IPPROTO_ICMP, 0 },
	{ IPPROTO_ICMP, 8 }, { IPPROTO_GRE, 0 },
};

#define PEERS ARRAY_SIZE(peer_texts)
#define FIRST_FORWARDED (PEERS - 2)
#define SIDES (RIG_PODS * DIRECTION_COUNT)

/* A side is a pod and a direction. Each element has a bit for every verdict seen. */
struct verdicts {
	uint8_t of[SIDES][PEERS][ARRAY_SIZE(traffic)];
	/* A bit for each kind of traffic that both ends have passed, from one local pod to another.
	 */
	uint16_t passed[RIG_PODS][RIG_PODS];
};

struct world {
	struct rig *rig;
	struct ip_addr peers[PEERS];
	struct verdicts before, between;
	uint64_t last_lookup[SIDES][PEERS]; /* the set and class last judged in this transition */
	unsigned int seed, step;
	unsigned int totals[VERDICT_DENY + 1];
};

static uint32_t side_set(const struct world *world, size_t side)
{
	return rig_set(world->rig, side / DIRECTION_COUNT, side % DIRECTION_COUNT);
}

static bool is_forwarded(const struct world *world, size_t side, size_t peer)
{
	return peer >= FIRST_FORWARDED && side % DIRECTION_COUNT == INGRESS &&
	       !world->rig->settings.shared_pod_ranges;
}

static uint32_t decide(const struct world *world, size_t side, size_t peer, uint32_t class,
		       uint8_t protocol, uint16_t port)
{
	uint32_t set = side_set(world, side);

	if (!is_forwarded(world, side, peer))
		return rig_decide(world->rig, set, class, protocol, port);
	return rig_decide_forwarded(world->rig, set, class, addr_family(&world->peers[peer]),
				    protocol, port);
}

static void observe(const struct world *world, size_t side, size_t peer, uint32_t class,
		    struct verdicts *seen)
{
	for (size_t i = 0; i < ARRAY_SIZE(traffic); i++)
		seen->of[side][peer][i] |=
			1 << DECISION_VERDICT(decide(world, side, peer, class, traffic[i].protocol,
						     traffic[i].port));
}

static bool end_passes(const struct rig *rig, int slot, enum direction direction, uint32_t class,
		       size_t kind)
{
	return DECISION_VERDICT(rig_decide(rig, rig_set(rig, slot, direction), class,
					   traffic[kind].protocol, traffic[kind].port)) <=
	       VERDICT_AUDIT;
}

static void observe_connections(const struct world *world, struct verdicts *seen)
{
	const struct rig *rig = world->rig;
	uint32_t classes[RIG_PODS];

	for (int slot = 0; slot < RIG_PODS; slot++)
		classes[slot] = rig_class(rig, &world->peers[slot]);
	for (int from = 0; from < RIG_PODS; from++) {
		for (int to = 0; to < RIG_PODS; to++) {
			for (size_t i = 0; from != to && i < ARRAY_SIZE(traffic); i++) {
				if (!(seen->passed[from][to] & 1 << i) &&
				    end_passes(rig, from, EGRESS, classes[to], i) &&
				    end_passes(rig, to, INGRESS, classes[from], i))
					seen->passed[from][to] |= 1 << i;
			}
		}
	}
}

static void check_connections(const struct world *world, const struct verdicts *after)
{
	for (int from = 0; from < RIG_PODS; from++) {
		for (int to = 0; world->rig->pods[from].member && to < RIG_PODS; to++) {
			if (world->rig->pods[to].member &&
			    world->between.passed[from][to] &
				    ~(world->before.passed[from][to] | after->passed[from][to]))
				fail_msg(
					"seed %u, step %u: pod %d reached pod %d, which both versions deny",
					world->seed, world->step, from, to);
		}
	}
}

/* Judges again every packet that this write could concern. */
static void on_write(struct rig *rig, enum table table, const void *key)
{
	const struct rule_key *rule = table == TABLE_RULES ? key : NULL;
	struct world *world = rig->context;
	bool is_local = false;

	for (size_t side = 0; side < SIDES; side++) {
		uint32_t set = side_set(world, side);

		for (size_t peer = 0; peer < PEERS && (!rule || rule->set == set); peer++) {
			uint64_t *last = &world->last_lookup[side][peer];
			uint32_t class;

			if (table == TABLE_PEERS && !addr_equal(key, &world->peers[peer]))
				continue;
			class = rig_class(rig, &world->peers[peer]);
			if (rule ? rule->peer_class != class && rule->peer_class != CLASS_ANY
				 : *last == ((uint64_t)set << 32 | class))
				continue;
			*last = (uint64_t)set << 32 | class;
			observe(world, side, peer, class, &world->between);
			is_local |= peer < RIG_PODS;
		}
	}
	if (is_local)
		observe_connections(world, &world->between);
}

static struct flow_end end_of(const struct world *world, const struct ip_addr *addr, bool *stale)
{
	const struct rig *rig = world->rig;
	struct flow_end end = flow_end_at(rig->store, &rig->settings, addr);
	struct local_pods pods = policies_local_pods(rig->policies);
	const struct local_pod *local = local_pod_at(&pods, addr);

	*stale = local && local->stale;
	if (local)
		end.owner = local->owner;
	free(pods.items);
	return end;
}

static void check_names(const struct world *world, uint32_t decision,
			const struct evaluation *evaluation)
{
	const struct policy_ref *refs;
	size_t count = policy_decision_refs(world->rig->policies, decision, &refs);
	const struct tier_result *result;

	assert_int_equal(count > 0, evaluation->decider != KUBE_TIER_COUNT);
	if (!count)
		return;
	result = &evaluation->tiers[evaluation->decider];
	assert_int_equal(refs[0].rule,
			 result->applied ? kube_rule_index(&result->applied->rules, result->rule)
					 : POLICY_NO_RULE);
	if (result->applied)
		assert_string_equal(refs[0].name, result->applied->policy->meta.name);
}

static struct evaluation evaluate_side(const struct rig *rig, size_t side,
				       const struct flow_end *own, const struct flow_end *other,
				       size_t kind, bool forwarded)
{
	enum direction direction = side % DIRECTION_COUNT;
	struct connection connection = { direction == EGRESS ? *own : *other,
					 direction == EGRESS ? *other : *own,
					 addr_family(&other->addr),
					 traffic[kind].protocol,
					 traffic[kind].port,
					 .forwarded = forwarded };
	struct evaluation evaluation;

	evaluate(rig->store, &rig->settings, &connection, direction, &evaluation);
	return evaluation;
}

/* Unless `exact`, the tables may drop what the evaluator lets pass. */
static void check_pair(struct world *world, size_t side, size_t peer, bool exact)
{
	const struct rig *rig = world->rig;
	const struct rig_pod *pod = &rig->pods[side / DIRECTION_COUNT];
	uint32_t class = rig_class(rig, &world->peers[peer]);
	bool stale, any_passes = false;
	struct flow_end other = end_of(world, &world->peers[peer], &stale);
	struct flow_end own = end_of(world, &pod->sandbox.addr[FAMILY_V4], &stale);

	for (size_t i = 0; i < ARRAY_SIZE(traffic) && (exact || !stale); i++) {
		uint32_t decision =
			decide(world, side, peer, class, traffic[i].protocol, traffic[i].port);
		enum verdict verdict = DECISION_VERDICT(decision);
		struct evaluation evaluation =
			evaluate_side(rig, side, &own, &other, i, is_forwarded(world, side, peer));

		if (exact ? verdict != evaluation.verdict
			  : verdict <= VERDICT_AUDIT && evaluation.verdict > VERDICT_AUDIT)
			fail_msg("seed %u, step %u: side %zu, %s, %s port %u: verdict %d, not %d",
				 world->seed, world->step, side, peer_texts[peer],
				 proto_text(traffic[i].protocol), traffic[i].port, verdict,
				 evaluation.verdict);
		if (exact)
			check_names(world, decision, &evaluation);
		applied_policies_clear(&evaluation.policies);
		world->totals[verdict]++;
		any_passes |= verdict <= VERDICT_AUDIT;
	}
	if (any_passes)
		assert_true(DECISION_VERDICT(decide(world, side, peer, class, RULE_PROTO_FRAGMENT,
						    0)) <= VERDICT_AUDIT);
}

static void check_own_node(const struct world *world, int slot)
{
	const struct rig *rig = world->rig;
	bool stale;
	struct connection connection = {
		.to = end_of(world, &rig->pods[slot].sandbox.addr[FAMILY_V4], &stale),
		.from_own_node = true,
	};

	for (size_t i = 0; i < ARRAY_SIZE(traffic); i++) {
		uint32_t decision = rig_decide(rig, rig_set(rig, slot, INGRESS), CLASS_HOST,
					       traffic[i].protocol, traffic[i].port);
		struct evaluation evaluation;

		connection.protocol = traffic[i].protocol;
		connection.port = traffic[i].port;
		evaluate(rig->store, &rig->settings, &connection, INGRESS, &evaluation);
		assert_int_equal(DECISION_VERDICT(decision), evaluation.verdict);
		applied_policies_clear(&evaluation.policies);
	}
}

static void check_tables(struct world *world, bool exact)
{
	for (int slot = 0; exact && slot < RIG_PODS; slot++) {
		if (world->rig->pods[slot].member)
			check_own_node(world, slot);
	}
	for (size_t side = 0; side < SIDES; side++) {
		for (size_t peer = 0;
		     world->rig->pods[side / DIRECTION_COUNT].member && peer < PEERS; peer++)
			check_pair(world, side, peer, exact);
	}
}

/* Starts the next transition, and if `check` is set judges the one that has ended. */
static void end_transition(struct world *world, bool check)
{
	struct verdicts after = {};

	for (size_t side = 0; side < SIDES; side++) {
		for (size_t peer = 0; peer < PEERS; peer++) {
			observe(world, side, peer, rig_class(world->rig, &world->peers[peer]),
				&after);
			if (!check)
				continue;
			for (size_t i = 0; i < ARRAY_SIZE(traffic); i++) {
				if (world->between.of[side][peer][i] &
				    ~(world->before.of[side][peer][i] | after.of[side][peer][i]))
					fail_msg(
						"seed %u, step %u: side %zu, %s, traffic %zu was neither old nor new",
						world->seed, world->step, side, peer_texts[peer],
						i);
			}
		}
	}
	observe_connections(world, &after);
	if (check)
		check_connections(world, &after);
	world->before = after;
	world->between = (struct verdicts){};
	memset(world->last_lookup, 0xff, sizeof(world->last_lookup));
}

struct draft {
	FILE *out;
	char *text;
	size_t size;
};

static FILE *draft_open(struct draft *draft)
{
	draft->out = must(open_memstream(&draft->text, &draft->size));
	fputs("---\n", draft->out);
	return draft->out;
}

static void draft_apply(struct draft *draft, struct rig *rig)
{
	fclose(draft->out);
	rig_apply(rig, "%s", draft->text);
	free(draft->text);
}

static void edit_policy(struct rig *rig)
{
	const char *namespace = dice_namespaces[dice(2)];
	unsigned int index = dice(DICE_POLICIES);
	char name[] = { 'p', '0' + index, 0 };
	bool cluster_wide = dice(2);
	bool cilium = dice(2);
	struct draft draft;

	if (!dice(3)) {
		rig_delete(rig, (cilium ? KUBE_CILIUM_POLICY : KUBE_POLICY) + cluster_wide,
			   namespace, name);
		return;
	}
	if (cilium && !dice(3))
		dice_referenced_object(draft_open(&draft));
	else if (cilium)
		dice_cilium_policy(draft_open(&draft), cluster_wide ? NULL : namespace, index);
	else if (cluster_wide)
		dice_cluster_policy(draft_open(&draft), index);
	else
		dice_policy(draft_open(&draft), namespace, index);
	draft_apply(&draft, rig);
}

/* Remote pods draw their addresses, so they also take each other's, and those of local pods. */
static void edit_remote_pod(struct rig *rig)
{
	unsigned int index = dice(REMOTE_PODS), host = 1 + dice(4), block = dice(6) ? 2 : 1;
	const char *namespace = dice_namespaces[index % DICE_NAMESPACES];
	char name[] = { 'r', '0' + index, 0 }, v4[32], v6[32];
	struct draft draft;

	if (!dice(5)) {
		rig_delete(rig, KUBE_POD, namespace, name);
		return;
	}
	snprintf(v4, sizeof(v4), "10.244.%u.%u", block, host);
	snprintf(v6, sizeof(v6), "fd00:244:0:%u::%u", block, host);
	dice_pod(draft_open(&draft), namespace, name, v4, v6);
	draft_apply(&draft, rig);
}

static void edit_local_pod(struct world *world, int slot)
{
	const char *namespace = dice_namespaces[slot % 2];
	char name[] = { 'l', '0' + slot, 0 }, error[POLICY_ERROR_MAX];
	struct rig *rig = world->rig;
	struct draft draft;

	dice_pod(draft_open(&draft), namespace, name, NULL, NULL);
	draft_apply(&draft, rig);
	if (rig->pods[slot].member && dice(4))
		return;
	if (rig->pods[slot].member)
		rig_leave(rig, slot);
	else if (rig_join(rig, slot, namespace, name, NULL, error))
		assert_non_null(strstr(error, "does not fit"));
	end_transition(world, false);
}

static void edit_namespace(struct rig *rig)
{
	struct draft draft;

	dice_namespace(draft_open(&draft), dice_namespaces[dice(DICE_NAMESPACES)]);
	draft_apply(&draft, rig);
}

static void edit(struct world *world)
{
	unsigned int choice = dice(12);
	struct rig *rig = world->rig;
	struct draft draft;

	if (choice < 5) {
		edit_policy(rig);
	} else if (choice < 8) {
		edit_remote_pod(rig);
	} else if (choice < 10) {
		edit_local_pod(world, dice(RIG_PODS));
	} else if (choice < 11) {
		dice_node(draft_open(&draft), dice(2));
		draft_apply(&draft, rig);
	} else {
		edit_namespace(rig);
	}
}

/* The last namespace starts without an object, as when its pods are seen first. */
static void world_start(struct world *world, unsigned int seed)
{
	struct draft draft;

	dice_seed(seed);
	world->rig = rig_new();
	world->rig->settings.audit_annotations = seed % 2;
	world->rig->settings.audit_cilium = seed % 5 == 4;
	world->rig->settings.shared_pod_ranges = seed % 3 == 0;
	world->rig->settings.node_name = "node0";
	world->rig->settings.host_addrs = &world->peers[PEERS - 2];
	world->rig->settings.host_addr_count = 2;
	world->rig->context = world;
	world->rig->written = on_write;
	world->seed = seed;
	for (size_t i = 0; i < PEERS; i++)
		world->peers[i] = rig_addr(peer_texts[i]);
	rig_stop(world->rig);
	rig_start(world->rig);
	for (int i = 0; i < DICE_NAMESPACES - 1; i++) {
		dice_namespace(draft_open(&draft), dice_namespaces[i]);
		draft_apply(&draft, world->rig);
	}
	for (int slot = 0; slot < RIG_PODS; slot++) {
		edit_local_pod(world, slot);
		edit_remote_pod(world->rig);
	}
	end_transition(world, false);
}

/* At rest, a restart writes nothing; and once the pods have gone, so has every entry. */
static void world_finish(struct world *world)
{
	struct rig *rig = world->rig;
	unsigned int writes;

	rig->written = NULL;
	rig_rest(rig);
	check_tables(world, true);
	/* A set that came back while its id was still an inherited set's has another id. */
	rig_stop(rig);
	rig_start(rig);
	rig_rest(rig);
	writes = rig->writes;
	assert_int_equal(rig_repair(rig), 0);
	rig_stop(rig);
	rig_start(rig);
	rig_rest(rig);
	assert_int_equal(rig->writes, writes);

	for (int slot = 0; slot < RIG_PODS; slot++)
		rig_leave(rig, slot);
	rig_rest(rig);
	for (enum table table = 0; table < TABLE_COUNT; table++)
		assert_int_equal(rig_count(rig, table), 0);
	rig_free(rig);
}

static void run_seeds(void (*step)(struct world *world), int64_t seeds)
{
	struct world world = {};

	text_parse_int(getenv("WEFT_SEEDS") ?: "", 1, INT32_MAX, &seeds);
	for (unsigned int seed = 1; seed <= seeds; seed++) {
		world_start(&world, seed);
		for (world.step = 0; world.step < STEPS; world.step++)
			step(&world);
		memset(world.rig->capacity, 0, sizeof(world.rig->capacity));
		world_finish(&world);
	}
	for (size_t i = 0; i < ARRAY_SIZE(world.totals); i++)
		assert_true(world.totals[i] > 100);
}

static void edit_step(struct world *world)
{
	edit(world);
	for (unsigned int ticks = dice(3); ticks; ticks--)
		rig_tick(world->rig);
	check_tables(world, true);
	end_transition(world, true);
}

static void every_write_of_an_edit_gives_the_old_verdict_or_the_new(void **state)
{
	run_seeds(edit_step, SEEDS);
}

/* As after a lost watch, several changes arrive together. */
static void batch_step(struct world *world)
{
	struct rig *rig = world->rig;
	struct draft draft;
	FILE *out = draft_open(&draft);

	dice_cluster_policy(out, dice(DICE_POLICIES));
	fputs("\n---\n", out);
	dice_policy(out, dice_namespaces[dice(2)], dice(DICE_POLICIES));
	fputs("\n---\n", out);
	dice_namespace(out, dice_namespaces[dice(DICE_NAMESPACES)]);
	fputs("\n---\n", out);
	dice_pod(out, dice_namespaces[0], "r0", "10.244.2.1", "fd00:244:0:2::1");
	draft_apply(&draft, rig);
	check_tables(world, true);
	end_transition(world, true);
	edit_step(world);
}

static void every_write_of_a_batch_gives_the_old_verdict_or_the_new(void **state)
{
	run_seeds(batch_step, 1);
}

/* One policy over both directions of every pod, so that an edit often swaps the end that denies. */
static void swap_step(struct world *world)
{
	struct draft draft;

	if (!dice(3))
		edit_namespace(world->rig);
	else if (!dice(4))
		edit_local_pod(world, dice(RIG_PODS));
	else {
		dice_two_ended_policy(draft_open(&draft));
		draft_apply(&draft, world->rig);
	}
	rig_tick(world->rig);
	check_tables(world, true);
	end_transition(world, true);
}

static void an_edit_closes_one_end_of_a_connection_before_it_opens_the_other(void **state)
{
	run_seeds(swap_step, 2);
}

/* Makes the evaluator's present verdicts acceptable during this transition. */
static void accept_version(struct world *world)
{
	uint16_t passes[RIG_PODS][DIRECTION_COUNT][PEERS] = {};
	const struct rig *rig = world->rig;
	bool stale;

	for (size_t side = 0; side < SIDES; side++) {
		const struct rig_pod *pod = &rig->pods[side / DIRECTION_COUNT];
		struct flow_end own = end_of(world, &pod->sandbox.addr[FAMILY_V4], &stale);

		for (size_t peer = 0; pod->member && peer < PEERS; peer++) {
			struct flow_end other = end_of(world, &world->peers[peer], &stale);

			for (size_t i = 0; i < ARRAY_SIZE(traffic); i++) {
				struct evaluation evaluation =
					evaluate_side(rig, side, &own, &other, i, false);

				world->before.of[side][peer][i] |= 1 << evaluation.verdict;
				passes[side / DIRECTION_COUNT][side % DIRECTION_COUNT][peer] |=
					(evaluation.verdict <= VERDICT_AUDIT) << i;
				applied_policies_clear(&evaluation.policies);
			}
		}
	}
	for (int from = 0; from < RIG_PODS; from++) {
		for (int to = 0; to < RIG_PODS; to++)
			world->before.passed[from][to] |=
				passes[from][EGRESS][to] & passes[to][INGRESS][from];
	}
}

static void run_a_little(struct rig *rig)
{
	if (!dice(4))
		rig_tick(rig);
	for (unsigned int steps = dice(1 << dice(10)); steps; steps--)
		rig_step(rig);
}

/*
 * Edits arrive while earlier ones are half applied. Each kind has its own watch, so only edits of
 * one kind have an order that the verdicts must respect.
 */
static void overlap_step(struct world *world)
{
	struct rig *rig = world->rig;
	unsigned int kind = dice(3);

	rig->paused = true;
	for (unsigned int edits = 2 + dice(3); edits; edits--) {
		if (kind == 0)
			edit_policy(rig);
		else if (kind == 1)
			edit_namespace(rig);
		else
			(dice(2) ? edit_policy : dice(2) ? edit_remote_pod : edit_namespace)(rig);
		if (kind < 2)
			accept_version(world);
		run_a_little(rig);
	}
	rig->paused = false;
	rig_reconcile(rig);
	check_tables(world, true);
	end_transition(world, kind < 2);
}

static void every_write_of_overlapping_edits_gives_the_verdict_of_one_of_them(void **state)
{
	run_seeds(overlap_step, 2);
}

/* Each pod has a policy of its own, so an edit leaves some plans valid and outdates others. */
static void edit_own_policy(struct rig *rig, int slot)
{
	rig_apply(
		rig,
		"apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\n"
		"metadata: {namespace: %s, name: own%d}\n"
		"spec: {podSelector: {matchLabels: {slot: s%d}}, ingress: [{ports: [{port: %u}]}],\n"
		"       egress: [{ports: [{port: %u}]}]}",
		dice_namespaces[slot % 2], slot, slot, 80 + dice(2), 80 + dice(2));
}

static void overlapping_swap_step(struct world *world)
{
	struct rig *rig = world->rig;

	for (int slot = 0; !world->step && slot < RIG_PODS; slot++) {
		rig_apply(rig,
			  "apiVersion: v1\nkind: Pod\n"
			  "metadata: {namespace: %s, name: l%d, labels: {slot: s%d}}",
			  dice_namespaces[slot % 2], slot, slot);
		edit_own_policy(rig, slot);
		end_transition(world, false);
	}
	rig->paused = true;
	for (unsigned int edits = 2 + dice(4); edits; edits--) {
		edit_own_policy(rig, dice(RIG_PODS));
		accept_version(world);
		for (unsigned int steps = dice(1 << dice(6)); steps; steps--)
			rig_step(rig);
	}
	rig->paused = false;
	rig_rest(rig);
	check_tables(world, true);
	end_transition(world, true);
}

static void overlapping_edits_pass_no_connection_that_each_of_them_denies(void **state)
{
	struct world world = {};

	world_start(&world, 1);
	for (; world.step < STEPS; world.step++)
		overlapping_swap_step(&world);
	world_finish(&world);
}

/* The agent dies part of the way through an update, or is down for several. */
static void restart_step(struct world *world)
{
	struct rig *rig = world->rig;

	edit_step(world);
	if (dice(2))
		return;
	if (dice(2)) {
		rig->dies_at = rig->writes + 1 + dice(40);
		edit_policy(rig);
		rig_rest(rig);
		rig_stop(rig);
	} else {
		rig_stop(rig);
		if (dice(2))
			edit_namespace(rig);
		for (unsigned int edits = dice(4); edits; edits--)
			edit_policy(rig);
	}
	if (!dice(3)) {
		rig->dies_at = rig->writes + 1 + dice(80);
		rig_start(rig);
		rig_stop(rig);
	}
	rig_start(rig);
	check_tables(world, true);
	end_transition(world, true);
}

static void every_write_of_a_restart_gives_the_old_verdict_or_the_new(void **state)
{
	run_seeds(restart_step, SEEDS);
}

/* As a watch of one node does. The caller owns a reference to each pod that was there. */
static void hide_remote_pods(struct rig *rig, const struct kube_object *hidden[REMOTE_PODS])
{
	store_set_all_pods(rig->store, false);
	for (unsigned int i = 0; i < REMOTE_PODS; i++) {
		const char *namespace = dice_namespaces[i % DICE_NAMESPACES];
		const char name[] = { 'r', '0' + i, 0 };
		const struct kube_object *pod = store_get(rig->store, KUBE_POD, namespace, name);

		hidden[i] = pod ? kube_object_ref(pod) : NULL;
		rig_delete(rig, KUBE_POD, namespace, name);
	}
}

static void list_remote_pods(struct rig *rig, const struct kube_object *hidden[REMOTE_PODS])
{
	for (unsigned int i = 0; i < REMOTE_PODS; i++) {
		if (hidden[i])
			assert_int_equal(store_put(rig->store, hidden[i]), 0);
		kube_object_unref(hidden[i]);
		rig_flush(rig);
		rig_tick(rig);
	}
}

/* An agent that did not ask for the pods must have been right without them. */
static void widen(struct world *world, const struct kube_object *hidden[REMOTE_PODS])
{
	struct rig *rig = world->rig;
	bool asked;

	rig_rest(rig);
	asked = store_pod_needs(rig->store);
	list_remote_pods(rig, hidden);
	if (!asked)
		check_tables(world, true);
	store_set_all_pods(rig->store, true);
	rig_flush(rig);
	check_tables(world, true);
	end_transition(world, true);
}

static void delete_policies(struct world *world)
{
	for (enum kube_kind kind = KUBE_POLICY; kind <= KUBE_CILIUM_CLUSTER_POLICY; kind++) {
		for (const struct kube_object *policy;
		     (policy = store_first(world->rig->store, kind));)
			rig_delete(world->rig, kind, policy->namespace, policy->name);
	}
	rig_rest(world->rig);
	assert_int_equal(store_pod_needs(world->rig->store), 0);
	end_transition(world, false);
}

/* The watch narrows whenever it may, and a new agent always starts with its own node's pods. */
static void scope_step(struct world *world)
{
	const struct kube_object *hidden[REMOTE_PODS];
	struct rig *rig = world->rig;
	bool restarts;

	if (!dice(4))
		delete_policies(world);
	else
		edit_step(world);
	restarts = store_pod_needs(rig->store) || !dice(3);
	if (restarts)
		rig_stop(rig);
	hide_remote_pods(rig, hidden);
	if (dice(4))
		edit_policy(rig);
	else
		edit_namespace(rig);
	if (!restarts && !dice(3))
		rig_stop(rig);
	if (!rig->policies)
		rig_start(rig);
	widen(world, hidden);
}

static void every_write_of_a_change_of_scope_gives_the_old_verdict_or_the_new(void **state)
{
	run_seeds(scope_step, 3);
}

static void overflow_step(struct world *world)
{
	struct rig *rig = world->rig;
	struct policy_stats stats;

	rig->written = NULL;
	rig->capacity[TABLE_RULES] = 40 + 30 * (world->seed % 8);
	rig->capacity[TABLE_PREFIXES] = world->seed % 3 ? 0 : 8;
	rig->capacity[TABLE_PEERS] = world->seed % 2 ? 0 : 9 + world->seed % 7;
	edit(world);
	if (!dice(8)) {
		rig_stop(rig);
		edit_policy(rig);
		rig_start(rig);
	}
	rig_tick(rig);
	policies_stats(rig->policies, &stats);
	check_tables(world, !stats.problem[0]);
}

static void full_tables_never_widen_access_and_recover(void **state)
{
	run_seeds(overflow_step, SEEDS);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(an_edit_closes_one_end_of_a_connection_before_it_opens_the_other),
		cmocka_unit_test(every_write_of_an_edit_gives_the_old_verdict_or_the_new),
		cmocka_unit_test(every_write_of_a_batch_gives_the_old_verdict_or_the_new),
		cmocka_unit_test(every_write_of_overlapping_edits_gives_the_verdict_of_one_of_them),
		cmocka_unit_test(overlapping_edits_pass_no_connection_that_each_of_them_denies),
		cmocka_unit_test(every_write_of_a_restart_gives_the_old_verdict_or_the_new),
		cmocka_unit_test(every_write_of_a_change_of_scope_gives_the_old_verdict_or_the_new),
		cmocka_unit_test(full_tables_never_widen_access_and_recover),
	};

	return cmocka_run_group_tests_name("policy, at random", tests, NULL, NULL);
}
