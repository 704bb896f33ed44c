/* What the reconciler promises about pods, limits and costs, case by case. */
#include <errno.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "test/unit/policy/rig.h"

#undef fail
#include <cmocka.h>

#define MANY_PODS 20000

#define ALLOW_CLIENTS "ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]"

static void put_namespace(struct rig *rig, const char *name, const char *metadata)
{
	rig_apply(rig, "apiVersion: v1\nkind: Namespace\nmetadata: {name: %s, %s}", name, metadata);
}

static void put_pod(struct rig *rig, const char *name, const char *metadata, const char *address)
{
	rig_apply(rig,
		  "apiVersion: v1\nkind: Pod\nmetadata: {namespace: shop, name: %s, %s}\n"
		  "status: {podIP: '%s'}",
		  name, metadata, address);
}

static void put_policy(struct rig *rig, const char *metadata, const char *spec)
{
	rig_apply(rig,
		  "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\n"
		  "metadata: {namespace: shop, %s}\nspec: {%s}",
		  metadata, spec);
}

static void put_cluster_policy(struct rig *rig, const char *name, const char *tier,
			       const char *rules)
{
	rig_apply(rig,
		  "apiVersion: policy.networking.k8s.io/v1alpha2\nkind: ClusterNetworkPolicy\n"
		  "metadata: {name: %s}\n"
		  "spec: {tier: %s, priority: 1, subject: {namespaces: {}}, %s}",
		  name, tier, rules);
}

/* Allows clients on port 81, and anyone on so many scattered ports. */
static void put_wide_policy(struct rig *rig, int ports)
{
	AUTO(free) char *spec = NULL;
	size_t size;
	FILE *out = open_memstream(&spec, &size);

	fputs("ingress: [{ports: [", out);
	for (int i = 0; i < ports; i++)
		fprintf(out, "{port: %d}, ", 1000 + 2 * i);
	fputs("]}, {ports: [{port: 81}], from: [{podSelector: {matchLabels: {app: client}}}]}]",
	      out);
	fclose(out);
	put_policy(rig, "name: web", spec);
}

static void join(struct rig *rig, int slot, const char *name, const char *uid)
{
	char error[POLICY_ERROR_MAX];

	assert_int_equal(rig_join(rig, slot, "shop", name, uid, error), 0);
}

static uint32_t decision(const struct rig *rig, enum direction direction, const char *peer,
			 uint16_t port)
{
	struct ip_addr addr = rig_addr(peer);

	return rig_decide(rig, rig_set(rig, 0, direction), rig_class(rig, &addr), IPPROTO_TCP,
			  port);
}

#define assert_in(rig, peer, port, verdict) \
	assert_int_equal(DECISION_VERDICT(decision(rig, INGRESS, peer, port)), VERDICT_##verdict)
#define assert_out(rig, peer, port, verdict) \
	assert_int_equal(DECISION_VERDICT(decision(rig, EGRESS, peer, port)), VERDICT_##verdict)

static struct policy_stats stats_of(const struct rig *rig)
{
	struct policy_stats stats;

	policies_stats(rig->policies, &stats);
	return stats;
}

static void restart(struct rig *rig)
{
	rig_stop(rig);
	rig_start(rig);
}

/* shop/web is local, in slot 0; shop/client is remote, at 10.244.2.1. */
static int set_up(void **state)
{
	struct rig *rig = rig_new();

	put_namespace(rig, "shop", "");
	put_pod(rig, "web", "uid: w, labels: {app: web}", "");
	put_pod(rig, "client", "labels: {app: client}", "10.244.2.1");
	join(rig, 0, "web", "w");
	*state = rig;
	return 0;
}

static int tear_down(void **state)
{
	rig_free(*state);
	return 0;
}

static void without_policies_nothing_is_written(void **state)
{
	assert_int_equal(((struct rig *)*state)->writes, 0);
}

static void a_pod_waits_until_the_store_has_synced(void **state)
{
	struct policy_tables tables = rig_tables(*state);
	AUTO(store_free) struct store *store = NULL;
	AUTO(policies_free) struct policies *policies = NULL;
	char error[POLICY_ERROR_MAX];

	assert_int_equal(store_new(&store), 0);
	store_mark_synced(store, KUBE_ALL_KINDS & ~KUBE_BIT(KUBE_CLUSTER_POLICY));
	assert_int_equal(policies_new(&policies, store, &(struct policy_settings){}, &tables,
				      rig_waker(*state)),
			 0);
	assert_int_equal(policy_join(policies, &(struct policy_sandbox){}, NULL, NULL, error),
			 -EAGAIN);
}

static void pods_with_the_same_policies_share_a_set(void **state)
{
	struct rig *rig = *state;
	unsigned int writes;

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_pod(rig, "other", "labels: {unread: label}", "");
	writes = rig->writes;
	join(rig, 1, "other", NULL);
	assert_int_equal(rig_set(rig, 1, INGRESS), rig_set(rig, 0, INGRESS));
	assert_int_equal(rig->writes, writes);
}

static void one_rule_over_many_unique_pods_is_one_class(void **state)
{
	struct rig *rig = *state;
	unsigned int writes;

	for (int i = 0; i < MANY_PODS; i++)
		rig_apply(rig,
			  "apiVersion: v1\nkind: Pod\nmetadata: {namespace: n%d, name: p%d, "
			  "labels: {job: j%d}}\nstatus: {podIP: 10.244.%d.%d}",
			  i % 50, i, i, 10 + i / 250, 1 + i % 250);
	assert_int_equal(rig->writes, 0);
	put_policy(rig, "name: web", "ingress: [{from: [{namespaceSelector: {}}]}]");
	assert_in(rig, "10.244.50.7", 80, ALLOW);
	assert_in(rig, "10.244.200.7", 80, ISOLATED);
	assert_int_equal(stats_of(rig).classes, 1);
	assert_int_equal(rig_count(rig, TABLE_RULES), 2);

	writes = rig->writes;
	put_pod(rig, "late", "", "10.244.200.7");
	assert_int_equal(rig->writes, writes + 1);
}

static void a_local_sandbox_outranks_a_stale_status(void **state)
{
	struct rig *rig = *state;

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_pod(rig, "client", "labels: {app: client}", "10.244.1.2");
	assert_in(rig, "10.244.1.2", 80, ALLOW);
	put_pod(rig, "stranger", "", "");
	join(rig, 1, "stranger", NULL);
	assert_in(rig, "10.244.1.2", 80, ISOLATED);
}

static bool block_is_claimed(const struct kube_pod *pod, const struct ip_addr *addr,
			     const void *store)
{
	return store_count(store, KUBE_LEASE);
}

static void a_pod_is_a_peer_only_while_its_node_has_the_block(void **state)
{
	static struct pod_address_check check = { .may_have = block_is_claimed };
	struct rig *rig = *state;

	check.context = rig->store;
	store_check_pod_addresses(rig->store, &check);
	rig_apply(rig,
		  "apiVersion: v1\nkind: Pod\nspec: {nodeName: far}\nstatus: {podIP: 10.244.2.1}\n"
		  "metadata: {namespace: shop, name: client, labels: {app: client}}");
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	assert_in(rig, "10.244.2.1", 80, ISOLATED);
	rig_apply(rig,
		  "apiVersion: coordination.k8s.io/v1\nkind: Lease\nspec: {holderIdentity: far}\n"
		  "metadata: {namespace: weft, name: weft-v4-2, labels: {weft.io/block: ''}}");
	assert_in(rig, "10.244.2.1", 80, ALLOW);
	rig_delete(rig, KUBE_LEASE, "weft", "weft-v4-2");
	assert_in(rig, "10.244.2.1", 80, ISOLATED);
}

static void a_sandbox_takes_no_labels_from_a_namesake(void **state)
{
	struct rig *rig = *state;

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_pod(rig, "twin", "uid: new, labels: {app: client}", "");
	join(rig, 1, "twin", "old");
	assert_in(rig, "10.244.1.2", 80, ISOLATED);
	put_pod(rig, "twin",
		"uid: mirror, labels: {app: client}, annotations: {kubernetes.io/config.mirror: old}",
		"");
	assert_in(rig, "10.244.1.2", 80, ALLOW);
}

static void deleting_a_pod_object_does_not_free_its_sandbox(void **state)
{
	struct rig *rig = *state;

	put_policy(rig, "name: web",
		   "podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]");
	rig_delete(rig, KUBE_POD, "shop", "web");
	put_policy(rig, "name: unrelated", "podSelector: {matchLabels: {app: other}}");
	assert_out(rig, "192.0.2.1", 80, ISOLATED);
}

static void a_forgotten_sandbox_without_a_pod_keeps_its_sets(void **state)
{
	struct rig *rig = *state;

	put_policy(rig, "name: web", "podSelector: {matchLabels: {app: web}}, " ALLOW_CLIENTS);
	rig_delete(rig, KUBE_POD, "shop", "web");
	rig->pods[0].sandbox.forgotten = true;
	restart(rig);
	rig_rest(rig);
	assert_in(rig, "10.244.2.1", 80, ALLOW);
	assert_in(rig, "192.0.2.1", 80, ISOLATED);
}

/* Cuts the pods of namespaces with this label off from each other. */
static void put_stage_policy(struct rig *rig, const char *stage)
{
	rig_apply(
		rig,
		"apiVersion: policy.networking.k8s.io/v1alpha2\nkind: ClusterNetworkPolicy\n"
		"metadata: {name: %s}\n"
		"spec: {tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {stage: %s}}},"
		"ingress: [{action: Deny, from: [{namespaces: {matchLabels: {stage: %s}}}]}]}",
		stage, stage, stage);
}

static void a_sandbox_that_outlives_its_namespace_keeps_its_sets(void **state)
{
	struct rig *rig = *state;

	put_namespace(rig, "shop", "labels: {stage: test}");
	put_stage_policy(rig, "test");
	rig_delete(rig, KUBE_POD, "shop", "web");
	rig_delete(rig, KUBE_NAMESPACE, "", "shop");
	assert_in(rig, "10.244.2.9", 80, DENY);
}

static void assert_client_is_denied(struct rig *rig, enum table table, const void *key)
{
	assert_in(rig, "10.244.2.1", 80, DENY);
}

static void relabelling_a_namespace_never_passes_what_both_labels_deny(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];

	put_namespace(rig, "shop", "labels: {stage: test}");
	put_namespace(rig, "other", "labels: {stage: live}");
	put_stage_policy(rig, "test");
	put_stage_policy(rig, "live");
	assert_int_equal(rig_join(rig, 1, "other", "web", NULL, error), 0);
	rig->written = assert_client_is_denied;
	put_namespace(rig, "shop", "labels: {stage: live}");
	rig_rest(rig);

	/* The next agent recognizes the set that shop/web must leave, since other/web stays. */
	rig_stop(rig);
	put_namespace(rig, "shop", "labels: {stage: test}");
	rig_start(rig);
	rig_rest(rig);
	assert_int_not_equal(rig_set(rig, 0, INGRESS), rig_set(rig, 1, INGRESS));
	assert_int_equal(stats_of(rig).sets, 2);
}

static void assert_db_misses_web(struct rig *rig, enum table table, const void *key)
{
	struct ip_addr web = rig_addr("10.244.1.1");
	uint32_t egress =
		rig_decide(rig, rig_set(rig, 1, EGRESS), rig_class(rig, &web), IPPROTO_TCP, 80);

	assert_false(DECISION_VERDICT(egress) == VERDICT_ALLOW &&
		     DECISION_VERDICT(decision(rig, INGRESS, "10.244.1.2", 80)) == VERDICT_ALLOW);
}

static void labels_that_changed_without_an_agent_close_before_they_open(void **state)
{
	struct rig *rig = *state;

	put_pod(rig, "db", "", "");
	join(rig, 1, "db", NULL);
	put_policy(rig, "name: ends",
		   "ingress: [{from: [{podSelector: {matchLabels: {side: a}}}]}],"
		   "egress: [{to: [{podSelector: {matchLabels: {side: b}}}]}]");
	for (int round = 0; round < 3; round++) {
		const char *labels = round % 2 ? "labels: {side: a}" : "labels: {side: b}";

		rig_stop(rig);
		put_pod(rig, "web", labels, "");
		put_pod(rig, "db", labels, "");
		rig->written = assert_db_misses_web;
		rig_start(rig);
		assert_int_equal(DECISION_VERDICT(decision(rig, INGRESS, "10.244.1.2", 80)),
				 round % 2 ? VERDICT_ALLOW : VERDICT_ISOLATED);
	}
}

static void a_new_pod_waits_until_its_local_peers_have_closed(void **state)
{
	struct policy_sandbox sandbox = { .namespace = "shop",
					  .name = "db",
					  .addr = { rig_addr("10.244.1.2") } };
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];
	struct policy_binding binding;
	struct policy_member *member;
	int steps = 0;

	put_pod(rig, "db", "labels: {app: db}", "");
	put_policy(rig, "name: db", "podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]");
	rig->paused = true;
	put_policy(
		rig, "name: web",
		"podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: 81}, {port: 83}]}, {from: [{podSelector: {matchLabels: {app: client}}}]}]");
	rig_delete(rig, KUBE_POLICY, "shop", "db");

	/* A set that has had a slice gets none from a joining pod, just as a large one. */
	for (uint32_t rules = rig_count(rig, TABLE_RULES);
	     rig_count(rig, TABLE_RULES) == rules && rig_step(rig);)
		continue;
	while (policy_join(rig->policies, &sandbox, &member, &binding, error)) {
		assert_in_range(++steps, 0, 1000);
		rig_step(rig);
	}
	assert_int_equal(binding.egress_set, RULE_SET_NONE);
	assert_in(rig, "10.244.1.2", 80, ISOLATED);
	policy_leave(rig->policies, member);
}

static void an_edit_during_planning_leaves_it_in_slices(void **state)
{
	struct rig *rig = *state;
	char name[16], text[64], spec[96];

	for (int slot = 1; slot < RIG_PODS; slot++) {
		snprintf(name, sizeof(name), "p%d", slot);
		snprintf(text, sizeof(text), "labels: {own: %s}", name);
		put_pod(rig, name, text, "");
		snprintf(text, sizeof(text), "name: %s", name);
		snprintf(spec, sizeof(spec), "podSelector: {matchLabels: {own: %s}}", name);
		put_policy(rig, text, spec);
		join(rig, slot, name, NULL);
	}
	rig->paused = true;
	put_policy(rig, "name: all", "ingress: [{ports: [{port: 80}]}]");
	rig_step(rig);
	put_policy(rig, "name: all", "ingress: [{ports: [{port: 81}]}]");
	for (size_t sets = stats_of(rig).sets; rig_step(rig); sets = stats_of(rig).sets)
		assert_in_range(stats_of(rig).sets, 0, sets + 1);
	for (int slot = 0; slot < RIG_PODS; slot++)
		assert_int_equal(DECISION_VERDICT(rig_decide(rig, rig_set(rig, slot, INGRESS),
							     CLASS_ANY, IPPROTO_TCP, 81)),
				 VERDICT_ALLOW);
}

static void an_unknown_pod_matches_what_denies_and_nothing_that_allows(void **state)
{
	struct rig *rig = *state;

	put_cluster_policy(
		rig, "guard", "Admin",
		"ingress: [{action: Deny, from: [{namespaces: {matchLabels: {bad: x}}}]}]");
	assert_in(rig, "10.244.2.1", 80, ALLOW);
	assert_in(rig, "192.0.2.1", 80, ALLOW);
	assert_in(rig, "10.244.2.9", 80, DENY);
	put_pod(rig, "late", "", "10.244.2.9");
	assert_in(rig, "10.244.2.9", 80, ALLOW);
}

static void a_block_of_one_family_never_matches_the_other(void **state)
{
	struct rig *rig = *state;

	put_policy(rig, "name: web",
		   "ingress: [{from: [{ipBlock: {cidr: '::/0'}}]}],"
		   "egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0}}]}]");
	assert_in(rig, "2001:db8::1", 80, ALLOW);
	assert_in(rig, "192.0.2.1", 80, ISOLATED);
	assert_out(rig, "192.0.2.1", 80, ALLOW);
	assert_out(rig, "2001:db8::1", 80, ISOLATED);
}

static void a_dry_run_changes_no_outcome(void **state)
{
	struct rig *rig = *state;

	put_policy(rig, "name: trial, annotations: {weft.io/audit: 'true'}", ALLOW_CLIENTS);
	assert_in(rig, "192.0.2.1", 80, ISOLATED);
	rig->settings.audit_annotations = true;
	restart(rig);
	assert_in(rig, "192.0.2.1", 80, AUDIT);
	assert_in(rig, "10.244.2.1", 80, ALLOW);

	put_cluster_policy(rig, "floor", "Baseline",
			   "ingress: [{action: Deny, from: [{namespaces: {}}]}]");
	assert_in(rig, "10.244.2.1", 80, DENY);
	put_policy(rig, "name: closed", "");
	assert_in(rig, "10.244.2.1", 80, ISOLATED);
}

static void auditing_a_namespace_spares_only_the_admin_tier(void **state)
{
	struct rig *rig = *state;

	rig->settings.audit_annotations = true;
	restart(rig);
	put_namespace(rig, "shop", "annotations: {weft.io/audit: 'true'}");
	put_policy(rig, "name: closed", "");
	put_cluster_policy(rig, "guard", "Admin",
			   "egress: [{action: Deny, to: [{networks: [192.0.2.1/32]}]}]");
	put_cluster_policy(rig, "floor", "Baseline",
			   "egress: [{action: Deny, to: [{networks: [192.0.2.0/24]}]}]");
	assert_in(rig, "10.244.2.1", 80, AUDIT);
	assert_out(rig, "192.0.2.2", 80, AUDIT);
	assert_out(rig, "192.0.2.1", 80, DENY);
}

static void a_set_that_does_not_fit_leaves_the_last_good_one_live(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];

	rig->capacity[TABLE_RULES] = 64;
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_wide_policy(rig, 100);
	assert_int_equal(stats_of(rig).stale_members, 1);
	assert_non_null(strstr(stats_of(rig).problem, "tables.rules, which is 64 entries"));
	assert_in(rig, "10.244.2.1", 80, ALLOW);
	assert_in(rig, "192.0.2.1", 1000, ISOLATED);

	put_pod(rig, "second", "labels: {app: client}", "10.244.2.2");
	put_pod(rig, "client", "labels: {app: former}", "10.244.2.1");
	assert_in(rig, "10.244.2.2", 80, ALLOW);
	assert_in(rig, "10.244.2.1", 80, ISOLATED);
	assert_int_equal(rig_join(rig, 1, "shop", "new", NULL, error), -ENOSPC);
	assert_int_equal(rig_join(rig, 1, "elsewhere", "new", NULL, error), 0);

	put_wide_policy(rig, 10);
	assert_int_equal(stats_of(rig).stale_members, 0);
	assert_in(rig, "192.0.2.1", 1000, ALLOW);
}

static void the_last_good_set_outlives_the_agent_but_not_an_address(void **state)
{
	struct rig *rig = *state;

	rig->capacity[TABLE_RULES] = 64;
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_wide_policy(rig, 100);
	for (int i = 0; i < 2; i++) {
		restart(rig);
		rig_rest(rig);
		assert_in(rig, "10.244.2.1", 80, ALLOW);
		assert_in(rig, "192.0.2.1", 1000, ISOLATED);
	}
	rig_delete(rig, KUBE_POD, "shop", "client");
	put_pod(rig, "heir", "", "10.244.2.1");
	assert_in(rig, "10.244.2.1", 80, ISOLATED);
}

static void peers_that_do_not_fit_are_refused_until_load_falls(void **state)
{
	struct rig *rig = *state;

	rig->capacity[TABLE_PEERS] = 1;
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_pod(rig, "second", "labels: {app: client}", "10.244.2.2");
	assert_in(rig, "10.244.2.2", 80, ISOLATED);
	assert_non_null(strstr(stats_of(rig).problem, "tables.peers, which is 1 entries"));
	rig_delete(rig, KUBE_POD, "shop", "client");
	rig_rest(rig);
	assert_in(rig, "10.244.2.2", 80, ALLOW);
	assert_string_equal(stats_of(rig).problem, "");
}

static void a_peer_whose_new_class_does_not_fit_loses_its_old_one(void **state)
{
	struct rig *rig = *state;

	rig->capacity[TABLE_RULES] = 12;
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_policy(rig, "name: guests",
		   "ingress: [{from: [{podSelector: {matchLabels: {app: guest}}}],"
		   "ports: [{port: 1001, endPort: 8190}]}]");
	put_pod(rig, "client", "labels: {app: guest}", "10.244.2.1");
	assert_int_equal(stats_of(rig).stuck_peers, 1);
	assert_in(rig, "10.244.2.1", 80, ISOLATED);

	rig->capacity[TABLE_RULES] = 0;
	rig_rest(rig);
	assert_in(rig, "10.244.2.1", 2000, ALLOW);
}

static void put_node(struct rig *rig, const char *name, const char *address, const char *range)
{
	rig_apply(rig,
		  "apiVersion: v1\nkind: Node\nmetadata: {name: %s}\nspec: {podCIDRs: [%s]}\n"
		  "status: {addresses: [{type: InternalIP, address: %s}]}",
		  name, range, address);
}

#define DENY_NODES "egress: [{action: Deny, to: [{nodes: {}}]}]"

static void assert_node_is_denied(struct rig *rig, enum table table, const void *key)
{
	assert_out(rig, "10.224.0.2", 80, DENY);
}

static void a_pod_range_that_does_not_fit_escapes_no_deny(void **state)
{
	struct rig *rig = *state;

	put_cluster_policy(
		rig, "guard", "Admin",
		"ingress: [{action: Deny, from: [{namespaces: {matchLabels: {bad: x}}}]}]");
	rig->capacity[TABLE_PREFIXES] = rig_count(rig, TABLE_PREFIXES) + 3;
	for (int i = 0; i < 4; i++) {
		char name[] = { 'n', '0' + i, 0 }, range[32];

		snprintf(range, sizeof(range), "10.250.%d.0/24", i);
		put_node(rig, name, "10.224.0.1", range);
	}
	assert_in(rig, "10.250.3.9", 80, DENY);
	assert_in(rig, "10.244.2.1", 80, ALLOW);

	rig->capacity[TABLE_PREFIXES] = 0;
	rig_rest(rig);
	assert_in(rig, "10.250.3.9", 80, DENY);
	assert_in(rig, "192.0.2.1", 80, ALLOW);
}

static void an_address_that_does_not_fit_escapes_no_deny(void **state)
{
	struct rig *rig = *state;

	rig->capacity[TABLE_PEERS] = 1;
	put_node(rig, "first", "10.224.0.1", "");
	put_cluster_policy(rig, "guard", "Admin", DENY_NODES);
	put_node(rig, "second", "10.224.0.2", "");
	assert_out(rig, "10.224.0.2", 80, DENY);

	/* Nor does it when the prefix that it falls back on comes or goes, or in a restart. */
	rig->written = assert_node_is_denied;
	put_policy(rig, "name: web", "ingress: [{from: [{ipBlock: {cidr: 10.224.0.0/16}}]}]");
	rig_rest(rig);
	assert_out(rig, "192.0.2.1", 80, ALLOW);
	restart(rig);
	rig_delete(rig, KUBE_POLICY, "shop", "web");
	rig_rest(rig);
	restart(rig);
	rig_delete(rig, KUBE_NODE, "", "first");
	rig_rest(rig);
	assert_int_equal(rig_count(rig, TABLE_PREFIXES), 0);
	assert_string_equal(stats_of(rig).problem, "");
}

static void an_address_that_does_not_fit_costs_others_nothing_until_it_is_denied(void **state)
{
	struct rig *rig = *state;

	rig->capacity[TABLE_PEERS] = 1;
	put_node(rig, "first", "10.224.0.1", "");
	put_cluster_policy(rig, "guard", "Admin",
			   "egress: [{action: Accept, to: [{nodes: {}}]},"
			   "{action: Deny, to: [{networks: [192.0.2.0/24]}]}]");
	put_node(rig, "second", "10.224.0.2", "");
	assert_out(rig, "198.51.100.1", 80, ALLOW);
	put_cluster_policy(rig, "guard", "Admin", DENY_NODES);
	assert_out(rig, "10.224.0.2", 80, DENY);
}

static void a_pod_that_is_refused_has_no_prefix_quarantined(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];
	unsigned int writes;

	put_cluster_policy(rig, "guard", "Admin",
			   "ingress: [{action: Deny, from: [{namespaces: {}}]}]");
	rig->capacity[TABLE_PEERS] = rig_count(rig, TABLE_PEERS);
	writes = rig->writes;
	assert_int_equal(rig_join(rig, 1, "shop", "new", NULL, error), -ENOSPC);
	/* Only two attempts at its address: for its class, and for quarantine. */
	assert_int_equal(rig->writes, writes + 2);
}

static void a_new_address_escapes_no_deny_of_an_inherited_set(void **state)
{
	struct rig *rig = *state;

	put_cluster_policy(rig, "guard", "Admin", DENY_NODES);
	put_policy(rig, "name: out", "egress: [{ports: [{port: 80}]}]");
	rig->capacity[TABLE_RULES] = rig_count(rig, TABLE_RULES) + 4;
	put_policy(rig, "name: out",
		   "egress: [{ports: [{port: 1, endPort: 8190}, {port: 9001, endPort: 60000}]}]");
	restart(rig);
	assert_int_equal(stats_of(rig).stale_members, 1);
	put_node(rig, "second", "10.224.0.2", "");
	assert_out(rig, "10.224.0.2", 80, DENY);
	assert_out(rig, "192.0.2.1", 80, ALLOW);
}

static void a_node_that_came_without_an_agent_escapes_no_deny_of_an_inherited_set(void **state)
{
	struct rig *rig = *state;

	put_node(rig, "third", "10.224.0.3", "");
	put_cluster_policy(rig, "guard", "Admin",
			   "egress: [{action: Deny, to: [{nodes: {matchLabels: {pool: vault}}}]}]");
	put_policy(rig, "name: out", "egress: [{ports: [{port: 80}]}]");
	rig->capacity[TABLE_RULES] = rig_count(rig, TABLE_RULES) + 4;
	put_policy(rig, "name: out",
		   "egress: [{ports: [{port: 1, endPort: 8190}, {port: 9001, endPort: 60000}]}]");
	rig_stop(rig);
	rig_apply(rig,
		  "apiVersion: v1\nkind: Node\nmetadata: {name: second, labels: {pool: vault}}\n"
		  "status: {addresses: [{type: InternalIP, address: 10.224.0.2}]}");
	rig_start(rig);
	assert_int_equal(stats_of(rig).stale_members, 1);
	assert_out(rig, "10.224.0.2", 80, DENY);
	assert_out(rig, "10.224.0.3", 80, ALLOW);
	assert_out(rig, "192.0.2.1", 80, ALLOW);
}

static void retrying_peers_that_do_not_fit_starves_no_update(void **state)
{
	struct rig *rig = *state;
	char name[32], address[32];

	rig->capacity[TABLE_PEERS] = 1;
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	for (int i = 2; i < 20; i++) {
		snprintf(name, sizeof(name), "client%d", i);
		snprintf(address, sizeof(address), "10.244.2.%d", i);
		put_pod(rig, name, "labels: {app: client}", address);
	}
	rig->paused = true;
	put_policy(rig, "name: closed", "policyTypes: [Egress]");
	for (int steps = 0; rig_set(rig, 0, EGRESS) == RULE_SET_NONE; steps++) {
		assert_in_range(steps, 0, 2000);
		rig_tick(rig);
		rig_step(rig);
	}
}

static void rules_that_cannot_be_put_back_are_reported_and_tried_again(void **state)
{
	struct rig *rig = *state;

	put_wide_policy(rig, 100);
	rig_stop(rig);
	rig_empty(rig, TABLE_RULES);
	rig->capacity[TABLE_RULES] = 64;
	rig_start(rig);
	assert_int_equal(stats_of(rig).stale_members, 1);
	rig->capacity[TABLE_RULES] = 0;
	rig_rest(rig);
	assert_in(rig, "192.0.2.1", 1000, ALLOW);
}

static void a_decision_keeps_its_names_after_its_policy_has_gone(void **state)
{
	struct rig *rig = *state;
	const struct policy_ref *refs;
	uint32_t isolated;

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_policy(rig, "name: closed", "");
	isolated = decision(rig, INGRESS, "192.0.2.1", 80);
	restart(rig);
	rig_delete(rig, KUBE_POLICY, "shop", "web");
	rig_rest(rig);
	assert_int_equal(policy_decision_refs(rig->policies, isolated, &refs), 2);
	assert_string_equal(refs[0].name, "closed");
	assert_string_equal(refs[1].name, "web");
	assert_int_equal(refs[1].rule, POLICY_NO_RULE);
}

static void repair_undoes_what_others_wrote(void **state)
{
	struct rig *rig = *state;
	struct policy_tables tables = rig_tables(rig);
	struct ip_addr client = rig_addr("10.244.2.1"), stranger = rig_addr("192.0.2.1");
	struct rule_key key = { .bits = RULE_BITS_CLASS };

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	key.set = rig_set(rig, 0, INGRESS);
	tables.put(rig, TABLE_RULES, &key, DECISION(VERDICT_ALLOW, 0));
	tables.put(rig, TABLE_PEERS, &stranger, rig_class(rig, &client));
	tables.remove(rig, TABLE_PEERS, &client);

	assert_int_equal(rig_repair(rig), 1 << TABLE_RULES | 1 << TABLE_PEERS);
	assert_in(rig, "10.244.2.1", 80, ALLOW);
	assert_in(rig, "192.0.2.1", 80, ISOLATED);
	assert_int_equal(rig_repair(rig), 0);
}

static void a_restart_corrects_what_others_wrote_meanwhile(void **state)
{
	struct rig *rig = *state;
	struct policy_tables tables = rig_tables(rig);
	struct rule_key key = { .bits = RULE_BITS_CLASS };

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	rig_stop(rig);
	key.set = rig_set(rig, 0, INGRESS);
	tables.put(rig, TABLE_RULES, &key, DECISION(VERDICT_ALLOW, 0));
	key.bits = RULE_BITS_PROTO;
	key.proto = IPPROTO_TCP;
	tables.put(rig, TABLE_RULES, &key, DECISION(VERDICT_ALLOW, 0));

	rig_start(rig);
	assert_in(rig, "192.0.2.1", 80, ISOLATED);
	assert_int_equal(rig_repair(rig), 0);
}

static void narrow(struct rig *rig)
{
	store_set_all_pods(rig->store, false);
	rig_delete(rig, KUBE_POD, "shop", "client");
}

static void widen(struct rig *rig)
{
	put_pod(rig, "client", "labels: {app: client}", "10.244.2.1");
	store_set_all_pods(rig->store, true);
	rig_flush(rig);
}

static void only_rules_about_pods_on_a_local_pod_need_other_nodes_pods(void **state)
{
	static const struct {
		const char *spec;
		bool needs;
	} cases[] = {
		{ "policyTypes: [Ingress, Egress]", false },
		{ "ingress: [{from: [{ipBlock: {cidr: 10.244.0.0/16}}]}]", false },
		{ "ingress: [{ports: [{port: http}]}]", false },
		{ "podSelector: {matchLabels: {app: client}}, " ALLOW_CLIENTS, false },
		{ ALLOW_CLIENTS, true },
		{ "egress: [{to: [{namespaceSelector: {}}]}]", true },
		{ "egress: [{ports: [{port: http}]}]", true },
	};
	struct rig *rig = *state;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		put_policy(rig, "name: web", cases[i].spec);
		assert_int_equal(store_pod_needs(rig->store), cases[i].needs << POD_NEED_POLICY);
		rig_delete(rig, KUBE_POLICY, "shop", "web");
		rig_rest(rig);
		assert_int_equal(store_pod_needs(rig->store), 0);
	}
}

static void rules_about_pods_wait_for_all_of_them(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];
	unsigned int writes;

	narrow(rig);
	put_policy(rig, "name: web", "ingress: [{from: [{ipBlock: {cidr: 10.244.2.0/24}}]}]");
	writes = rig->writes;
	put_policy(rig, "name: web", ALLOW_CLIENTS);
	put_pod(rig, "other", "", "");
	assert_int_equal(rig_join(rig, 1, "shop", "other", NULL, error), -EAGAIN);
	rig_rest(rig);
	assert_int_equal(rig->writes, writes);
	assert_int_equal(stats_of(rig).waiting_members, 1);
	assert_int_equal(store_pod_needs(rig->store), 1u << POD_NEED_POLICY);

	widen(rig);
	assert_in(rig, "10.244.2.1", 80, ALLOW);
	assert_in(rig, "10.244.2.2", 80, ISOLATED);
	assert_int_equal(stats_of(rig).waiting_members, 0);
	join(rig, 1, "other", NULL);
}

static void a_pod_that_cannot_join_asks_for_the_pods_for_a_while(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];

	narrow(rig);
	put_policy(rig, "name: db", "podSelector: {matchLabels: {app: db}}, " ALLOW_CLIENTS);
	put_pod(rig, "db", "labels: {app: db}", "");
	assert_int_equal(store_pod_needs(rig->store), 0);
	assert_int_equal(rig_join(rig, 1, "shop", "db", NULL, error), -EAGAIN);
	rig_tick(rig);
	assert_int_equal(store_pod_needs(rig->store), 1u << POD_NEED_POLICY);
	rig_rest(rig);
	assert_int_equal(store_pod_needs(rig->store), 0);
}

static void old_rules_about_pods_are_not_taken_over_without_them(void **state)
{
	struct rig *rig = *state;
	unsigned int writes;

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	rig_stop(rig);
	narrow(rig);
	put_policy(rig, "name: web", "ingress: [{from: [{ipBlock: {cidr: 10.244.2.0/24}}]}]");
	writes = rig->writes;
	rig_start(rig);
	rig_rest(rig);
	assert_int_equal(rig->writes, writes);
	assert_int_equal(store_pod_needs(rig->store), 1u << POD_NEED_TAKEOVER);

	widen(rig);
	assert_in(rig, "10.244.2.2", 80, ALLOW);
	rig_rest(rig);
	assert_int_equal(store_pod_needs(rig->store), 0);
}

/* ---- Work is counted here, not timed ---- */

#define WIDE_PORTS 2000

static void no_step_makes_more_than_one_write(void **state)
{
	struct rig *rig = *state;
	unsigned int before;

	rig->paused = true;
	for (int ports = WIDE_PORTS; ports <= WIDE_PORTS + 1; ports++) {
		put_wide_policy(rig, ports);
		for (before = rig->writes; rig_step(rig); before = rig->writes)
			assert_in_range(rig->writes - before, 0, 1);
	}
	rig_tick(rig);
	for (before = rig->writes; rig_step(rig); before = rig->writes)
		assert_in_range(rig->writes - before, 0, 1);
	assert_true(rig->writes > 3 * WIDE_PORTS);
}

static void verification_is_sliced_and_blames_nobody_for_updates(void **state)
{
	struct rig *rig = *state;
	unsigned int repaired, calls = 0;
	int result;

	put_wide_policy(rig, WIDE_PORTS);
	do {
		rig->reads = 0;
		result = policies_verify(rig->policies, calls == 0, 0, &repaired);
		assert_in_range(rig->reads, 0, WIDE_PORTS / 10);
		if (++calls == 20) {
			put_wide_policy(rig, WIDE_PORTS + 1);
			put_pod(rig, "second", "labels: {app: client}", "10.244.2.2");
			rig_rest(rig);
		}
	} while (result == RECONCILE_MORE);
	assert_int_equal(result, RECONCILE_DONE);
	assert_true(calls > 20);
	assert_int_equal(repaired, 0);
}

static void step_until_writes(struct rig *rig, unsigned int writes)
{
	while (rig->writes < writes)
		assert_true(rig_step(rig));
}

static void a_small_deny_overtakes_a_large_update(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];

	assert_int_equal(rig_join(rig, 1, "other", "db", NULL, error), 0);
	rig->paused = true;
	put_wide_policy(rig, WIDE_PORTS);
	step_until_writes(rig, 100);
	rig_apply(rig, "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\n"
		       "metadata: {namespace: other, name: deny}\nspec: {}");
	while (rig_set(rig, 1, INGRESS) == RULE_SET_NONE)
		assert_true(rig_step(rig));
	assert_in_range(rig->writes, 100, 120);
}

static void only_a_pod_that_needs_a_large_set_waits_for_it(void **state)
{
	struct rig *rig = *state;
	char error[POLICY_ERROR_MAX];
	int err;

	rig->paused = true;
	put_wide_policy(rig, WIDE_PORTS);
	step_until_writes(rig, 100);
	assert_int_equal(rig_join(rig, 1, "shop", "new", NULL, error), -EAGAIN);
	while ((err = rig_join(rig, 2, "other", "db", NULL, error)) == -EAGAIN)
		assert_true(rig_step(rig));
	assert_int_equal(err, 0);
	assert_in_range(rig->writes, 100, 120);

	rig->paused = false;
	join(rig, 1, "new", NULL);
	assert_int_equal(rig_set(rig, 1, INGRESS), rig_set(rig, 0, INGRESS));
}

/* Each deletion arrives by itself, with one step after it. */
static void a_bulk_delete_costs_a_few_updates_and_not_one_each(void **state)
{
	const unsigned int count = 200;
	struct rig *rig = *state;
	char name[32], spec[64];
	unsigned int writes;

	rig->paused = true;
	for (unsigned int i = 0; i < count; i++) {
		snprintf(name, sizeof(name), "name: p%u", i);
		snprintf(spec, sizeof(spec), "ingress: [{ports: [{port: %u}]}]", 1000 + 2 * i);
		put_policy(rig, name, spec);
	}
	while (rig_step(rig))
		continue;
	writes = rig->writes;
	for (unsigned int i = 0; i < count; i++) {
		snprintf(name, sizeof(name), "p%u", i);
		rig_delete(rig, KUBE_POLICY, "shop", name);
		rig_step(rig);
	}
	rig->paused = false;
	rig_rest(rig);
	assert_int_equal(rig_count(rig, TABLE_RULES), 0);
	assert_in_range(rig->writes - writes, count, 4 * count);
}

static void a_stream_of_edits_does_not_starve_a_pod(void **state)
{
	struct rig *rig = *state;

	rig->paused = true;
	for (int edits = 0; rig_set(rig, 0, INGRESS) == RULE_SET_NONE; edits++) {
		assert_in_range(edits, 0, 500);
		put_wide_policy(rig, 10 + edits);
		rig_step(rig);
	}
}

static void put_wide_egress(struct rig *rig, const char *app, int first, int ports)
{
	AUTO(free) char *spec = NULL;
	char metadata[32];
	size_t size;
	FILE *out = open_memstream(&spec, &size);

	fprintf(out, "podSelector: {matchLabels: {app: %s}}, policyTypes: [Egress], ", app);
	fputs("egress: [{ports: [", out);
	for (int i = 0; i < ports; i++)
		fprintf(out, "{port: %d}, ", first + 2 * i);
	fputs("]}]", out);
	fclose(out);
	snprintf(metadata, sizeof(metadata), "name: %s", app);
	put_policy(rig, metadata, spec);
}

/* The two streams are out of step, so at no moment are the sets of both written. */
static void edits_of_egress_do_not_starve_an_ingress_that_opens(void **state)
{
	struct rig *rig = *state;

	put_pod(rig, "a", "labels: {app: a}", "10.244.1.2");
	put_pod(rig, "b", "labels: {app: b}", "10.244.1.3");
	put_policy(rig, "name: web", "podSelector: {matchLabels: {app: web}}");
	join(rig, 1, "a", NULL);
	join(rig, 2, "b", NULL);
	assert_in(rig, "192.0.2.1", 80, ISOLATED);

	rig->paused = true;
	for (int edit = 0; edit < 200 && rig_set(rig, 0, INGRESS) != RULE_SET_NONE; edit++) {
		put_wide_egress(rig, "a", 1000 + edit, 11);
		put_wide_egress(rig, "b", 2000 + edit, 17);
		if (edit == 5)
			rig_delete(rig, KUBE_POLICY, "shop", "web");
		for (int step = 0; step < 10; step++)
			rig_step(rig);
	}
	assert_in(rig, "192.0.2.1", 80, ALLOW);
}

static void old_entries_stay_until_packets_have_left_them(void **state)
{
	struct rig *rig = *state;
	uint32_t entries;

	put_policy(rig, "name: web", ALLOW_CLIENTS);
	entries = rig_count(rig, TABLE_RULES);
	rig->packets_linger = true;
	rig_delete(rig, KUBE_POLICY, "shop", "web");
	rig_rest(rig);
	assert_int_equal(rig_count(rig, TABLE_RULES), entries);

	/* The wait holds up nothing else. */
	put_policy(rig, "name: closed", "");
	assert_in(rig, "10.244.2.1", 80, ISOLATED);
	rig->packets_linger = false;
	rig_rest(rig);
	assert_int_equal(rig_count(rig, TABLE_RULES), 1);
}

static void a_peer_may_appear_after_any_step_of_an_update(void **state)
{
	bool interrupted = true;

	for (unsigned int steps = 0; interrupted; steps++) {
		struct rig *rig;

		tear_down(state);
		set_up(state);
		rig = *state;
		rig->paused = true;
		put_policy(rig, "name: web",
			   "ingress: [{from: [{podSelector: {matchLabels: {app: guest}}}]}]");
		for (unsigned int i = 0; i < steps && interrupted; i++)
			interrupted = rig_step(rig);
		rig->paused = false;
		put_pod(rig, "guest", "labels: {app: guest}", "10.244.2.2");
		assert_in(rig, "10.244.2.2", 80, ALLOW);
	}
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(without_policies_nothing_is_written),
		TEST(a_pod_waits_until_the_store_has_synced),
		TEST(pods_with_the_same_policies_share_a_set),
		TEST(one_rule_over_many_unique_pods_is_one_class),
		TEST(a_local_sandbox_outranks_a_stale_status),
		TEST(a_pod_is_a_peer_only_while_its_node_has_the_block),
		TEST(a_sandbox_takes_no_labels_from_a_namesake),
		TEST(deleting_a_pod_object_does_not_free_its_sandbox),
		TEST(a_forgotten_sandbox_without_a_pod_keeps_its_sets),
		TEST(a_sandbox_that_outlives_its_namespace_keeps_its_sets),
		TEST(relabelling_a_namespace_never_passes_what_both_labels_deny),
		TEST(labels_that_changed_without_an_agent_close_before_they_open),
		TEST(a_new_pod_waits_until_its_local_peers_have_closed),
		TEST(an_edit_during_planning_leaves_it_in_slices),
		TEST(an_unknown_pod_matches_what_denies_and_nothing_that_allows),
		TEST(a_block_of_one_family_never_matches_the_other),
		TEST(a_dry_run_changes_no_outcome),
		TEST(auditing_a_namespace_spares_only_the_admin_tier),
		TEST(a_set_that_does_not_fit_leaves_the_last_good_one_live),
		TEST(the_last_good_set_outlives_the_agent_but_not_an_address),
		TEST(peers_that_do_not_fit_are_refused_until_load_falls),
		TEST(a_peer_whose_new_class_does_not_fit_loses_its_old_one),
		TEST(a_pod_range_that_does_not_fit_escapes_no_deny),
		TEST(an_address_that_does_not_fit_escapes_no_deny),
		TEST(an_address_that_does_not_fit_costs_others_nothing_until_it_is_denied),
		TEST(a_pod_that_is_refused_has_no_prefix_quarantined),
		TEST(a_new_address_escapes_no_deny_of_an_inherited_set),
		TEST(a_node_that_came_without_an_agent_escapes_no_deny_of_an_inherited_set),
		TEST(retrying_peers_that_do_not_fit_starves_no_update),
		TEST(rules_that_cannot_be_put_back_are_reported_and_tried_again),
		TEST(a_decision_keeps_its_names_after_its_policy_has_gone),
		TEST(repair_undoes_what_others_wrote),
		TEST(a_restart_corrects_what_others_wrote_meanwhile),
		TEST(only_rules_about_pods_on_a_local_pod_need_other_nodes_pods),
		TEST(rules_about_pods_wait_for_all_of_them),
		TEST(a_pod_that_cannot_join_asks_for_the_pods_for_a_while),
		TEST(old_rules_about_pods_are_not_taken_over_without_them),
		TEST(no_step_makes_more_than_one_write),
		TEST(verification_is_sliced_and_blames_nobody_for_updates),
		TEST(a_small_deny_overtakes_a_large_update),
		TEST(only_a_pod_that_needs_a_large_set_waits_for_it),
		TEST(a_bulk_delete_costs_a_few_updates_and_not_one_each),
		TEST(a_stream_of_edits_does_not_starve_a_pod),
		TEST(edits_of_egress_do_not_starve_an_ingress_that_opens),
		TEST(old_entries_stay_until_packets_have_left_them),
		TEST(a_peer_may_appear_after_any_step_of_an_update),
	};

	return cmocka_run_group_tests_name("policy reconciler", tests, NULL, NULL);
}
