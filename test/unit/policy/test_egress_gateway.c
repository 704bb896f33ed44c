/* What egress gateway policies mean. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/kube/manifest/load.h"
#include "lib/policy/egress_gateway.h"

#include <cmocka.h>

#define NODE(name, number, labels)                                                      \
	"---\n{apiVersion: v1, kind: Node, metadata: {name: " name ", labels: {" labels \
	"}}, status: {addresses: [{type: InternalIP, address: 10.0.0." number "}]}}\n"
#define CLUSTER                                                                               \
	NODE("home", "1", "zone: a")                                                          \
	NODE("gw2", "3", "pool: gw")                                                          \
	NODE("gw1", "2", "pool: gw")                                                          \
	NODE("gw3", "4", "pool: gw")                                                          \
	"---\n{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: x}}}\n" \
	"---\n{apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: web, "            \
	"labels: {app: web}}, spec: {nodeName: home}}\n"
#define SPEC(name, spec)                                                                          \
	"---\n{apiVersion: cilium.io/v2, kind: CiliumEgressGatewayPolicy, metadata: {name: " name \
	"}, spec: {" spec "}}\n"
#define POOL "{nodeSelector: {matchLabels: {pool: gw}}}"
#define ALL_PODS "selectors: [{podSelector: {}}], "
#define ALL_IPV4 "destinationCIDRs: [0.0.0.0/0], "
#define RANGES(name, to, except)                                                  \
	SPEC(name, ALL_PODS "destinationCIDRs: [" to "], excludedCIDRs: [" except \
			    "], egressGateway: " POOL)
#define SELECTING(selectors) \
	SPEC("a", "selectors: [" selectors "], " ALL_IPV4 "egressGateway: " POOL)

static const struct {
	const char *behaviour;
	const char *policies;
	const char *to;
	const char *expected; /* the policy, or "" */
} routes[] = {
	{ "a destination", RANGES("a", "192.0.2.0/24", ""), "192.0.2.1", "a" },
	{ "another address", RANGES("a", "192.0.2.0/24", ""), "192.0.3.1", "" },
	{ "::/0 is not IPv4", RANGES("a", "'::/0'", ""), "192.0.2.1", "" },
	{ "::/0 beside IPv4", RANGES("a", "'::/0', 0.0.0.0/0", "'2001:db8::/64'"), "2002::1", "a" },
	{ "an exclusion", RANGES("a", "192.0.0.0/8", "192.0.2.0/24"), "192.0.2.1", "" },
	{ "one of the same size", RANGES("a", "192.0.2.0/24", "192.0.2.0/24"), "192.0.2.1", "" },
	{ "a destination within one", RANGES("a", "192.0.2.0/24", "192.0.0.0/8"), "192.0.2.1",
	  "a" },
	{ "an exclusion is only its own policy's",
	  RANGES("a", "192.0.0.0/16", "192.0.2.0/24") RANGES("b", "192.0.0.0/8", ""), "192.0.2.1",
	  "b" },
	{ "the narrowest wins", RANGES("a", "0.0.0.0/0", "") RANGES("b", "192.0.0.0/8", ""),
	  "192.0.2.1", "b" },
	{ "and then the first", RANGES("b", "0.0.0.0/0", "") RANGES("a", "0.0.0.0/0", ""),
	  "192.0.2.1", "a" },
	{ "the pod range is exempt", RANGES("a", "0.0.0.0/0", ""), "10.0.5.5", "" },
	{ "unless a part is named", RANGES("a", "10.0.5.0/24", ""), "10.0.5.5", "a" },
	{ "a node always is", RANGES("a", "10.0.0.0/24", ""), "10.0.0.2", "" },
	{ "so is IMDS", RANGES("a", "0.0.0.0/0", ""), "169.254.169.254", "" },
	{ "Cilium's keys",
	  SELECTING(
		  "{podSelector: {matchLabels: {'k8s:app': web, io.kubernetes.pod.namespace: shop}}}"),
	  "192.0.2.1", "a" },
	{ "another namespace",
	  SELECTING("{podSelector: {matchLabels: {io.kubernetes.pod.namespace: x}}}"), "192.0.2.1",
	  "" },
	{ "a namespace's labels", SELECTING("{namespaceSelector: {matchLabels: {team: x}}}"),
	  "192.0.2.1", "a" },
	{ "both must hold",
	  SELECTING("{namespaceSelector: {matchLabels: {team: z}}, podSelector: {}}"), "192.0.2.1",
	  "" },
	{ "any selector will do",
	  SELECTING("{podSelector: {matchLabels: {app: db}}}, {podSelector: {}}"), "192.0.2.1",
	  "a" },
	{ "the pod's node", SELECTING("{podSelector: {}, nodeSelector: {matchLabels: {zone: a}}}"),
	  "192.0.2.1", "a" },
	{ "another node", SELECTING("{podSelector: {}, nodeSelector: {matchLabels: {zone: b}}}"),
	  "192.0.2.1", "" },
	{ "no selector", SELECTING(""), "192.0.2.1", "" },
};

static struct store *load(const char *policies)
{
	AUTO(free) char *text = NULL;
	struct parse_error error;
	struct store *store;

	assert_true(asprintf(&text, "%s%s", CLUSTER, policies) > 0);
	assert_int_equal(store_new(&store), 0);
	if (store_load_text(store, text, &error))
		fail_msg("%s", error.message);
	return store;
}

static const struct kube_egress_policy *policy_named(const struct store *store, const char *name)
{
	return kube_as_egress_policy(store_get(store, KUBE_EGRESS_POLICY, "", name));
}

static void each_address_takes_the_right_policy(void **state)
{
	struct ip_prefix pods;
	const struct policy_settings settings = { .pod_ranges = &pods, .pod_range_count = 1 };

	assert_int_equal(prefix_parse("10.0.0.0/16", &pods), 0);
	for (size_t i = 0; i < ARRAY_SIZE(routes); i++) {
		AUTO(store_free) struct store *store = load(routes[i].policies);
		AUTO(cJSON_Delete) cJSON *path = cJSON_CreateObject();
		const struct kube_pod *pod = store_pod(store, "shop", "web");
		struct ip_owner owner = owner_of_pod(store, pod->meta.namespace, pod);
		const char *found;
		struct ip_addr to;

		assert_int_equal(addr_parse(routes[i].to, &to), 0);
		egress_explain(store, &settings, NULL, &owner, &to, path);
		found = json_string(path, "egressGateway.policy", "");
		if (strcmp(found, routes[i].expected) != 0)
			fail_msg("%s: the policy is \"%s\"", routes[i].behaviour, found);
	}
}

static void a_faulty_file_is_refused_with_the_cause(void **state)
{
	static const char *const cases[][2] = {
		{ SELECTING("{nodeSelector: {}}"), "needs a podSelector" },
		{ RANGES("a", "192.0.2.0/33", ""), "destinationCIDRs[0]" },
		{ SPEC("a", ALL_PODS ALL_IPV4), "egressGateway" },
		{ SPEC("a", ALL_PODS ALL_IPV4 "egressGateway: {}"), "nodeSelector" },
		{ SPEC("a", ALL_PODS ALL_IPV4 "egressGateway: " POOL ", excludedCidrs: []"),
		  "excludedCidrs" },
		{ SPEC("a", ALL_PODS ALL_IPV4
		       "egressGateways: [{nodeSelector: {}, egressIP: 10.0.0.9, interface: eth0}]"),
		  "both" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(store_free) struct store *store = NULL;
		struct parse_error error = {};

		assert_int_equal(store_new(&store), 0);
		if (!store_load_text(store, cases[i][0], &error) ||
		    !strstr(error.message, cases[i][1]))
			fail_msg("expected %s: %s", cases[i][1], error.message);
	}
}

static void set_health(struct egress_candidates *all, const char *node, enum egress_health health)
{
	for (size_t i = 0; i < all->count; i++)
		if (strcmp(all->items[i].node->meta.name, node) == 0)
			all->items[i].health = health;
}

static void an_entry_means_its_first_healthy_node(void **state)
{
	AUTO(store_free) struct store *store = load(RANGES("a", "0.0.0.0/0", ""));
	struct egress_candidates all = {};

	egress_candidates_find(store, policy_named(store, "a"), &all);
	assert_string_equal(egress_choose(&all, "shop", "web")->node->meta.name, "gw1");
	set_health(&all, "gw1", EGRESS_SILENT);
	assert_string_equal(egress_choose(&all, "shop", "web")->node->meta.name, "gw2");
	set_health(&all, "gw3", EGRESS_ANSWERS);
	assert_string_equal(egress_choose(&all, "shop", "web")->node->meta.name, "gw3");
	set_health(&all, "gw2", EGRESS_SILENT);
	set_health(&all, "gw3", EGRESS_SILENT);
	assert_null(egress_choose(&all, "shop", "web"));
	free(all.items);
}

static void losing_a_gateway_moves_only_its_own_pods(void **state)
{
	AUTO(store_free)
	struct store *store =
		load(SPEC("a", ALL_PODS ALL_IPV4 "egressGateways: [" POOL "," POOL "," POOL "]"));
	struct egress_candidates all = {};
	int moved = 0;

	egress_candidates_find(store, policy_named(store, "a"), &all);
	for (int i = 0; i < 900; i++) {
		const char *before;
		char name[16];

		snprintf(name, sizeof(name), "web-%d", i);
		set_health(&all, "gw1", EGRESS_UNPROBED);
		before = egress_choose(&all, "shop", name)->node->meta.name;
		set_health(&all, "gw1", EGRESS_SILENT);
		if (strcmp(before, "gw1") == 0)
			moved++;
		else
			assert_string_equal(egress_choose(&all, "shop", name)->node->meta.name,
					    before);
	}
	assert_in_range(moved, 250, 350);
	free(all.items);
}

/* The id is sent between nodes, so no release may change it. */
static void of_two_policies_with_one_id_only_the_first_has_gateways(void **state)
{
	AUTO(store_free)
	struct store *store =
		load(RANGES("p4779", "0.0.0.0/0", "") RANGES("p8475", "0.0.0.0/0", ""));
	struct egress_candidates first = {}, second = {};

	assert_int_equal(egress_policy_id(policy_named(store, "p4779")), 0x800453);
	assert_int_equal(egress_policy_id(policy_named(store, "p8475")), 0x800453);
	egress_candidates_find(store, policy_named(store, "p4779"), &first);
	egress_candidates_find(store, policy_named(store, "p8475"), &second);
	assert_int_equal(first.count, 3);
	assert_int_equal(second.count, 0);
	free(first.items);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_address_takes_the_right_policy),
		cmocka_unit_test(a_faulty_file_is_refused_with_the_cause),
		cmocka_unit_test(an_entry_means_its_first_healthy_node),
		cmocka_unit_test(losing_a_gateway_moves_only_its_own_pods),
		cmocka_unit_test(of_two_policies_with_one_id_only_the_first_has_gateways),
	};

	return cmocka_run_group_tests_name("egress gateway", tests, NULL, NULL);
}
