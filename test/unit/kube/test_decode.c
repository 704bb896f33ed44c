/* What objects mean: defaults, faults with their lines, and policies that fail closed. */
#include <errno.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/load.h"
#include "lib/base/addr.h"
#include "lib/base/intern.h"
#include "lib/config/yaml.h"

#include <cmocka.h>

#define META "metadata: {name: x}\n"
#define CLUSTER_SPEC META "spec:\n tier: Admin\n priority: 7\n subject: {namespaces: {}}\n"
#define assert_addr(addr, text) assert_string_equal(addr_text(addr), text)

/* `expected` has each term as KEY OP VALUES, in the selector's order. */
static void assert_selector(const struct selector *selector, const char *expected)
{
	static const char *const ops[] = { "in", "notin", "exists", "absent" };
	char text[200] = "";
	FILE *out = fmemopen(text, sizeof(text), "w");

	for (size_t i = 0; i < selector->count; i++) {
		const struct selector_term *term = &selector->terms[i];

		fprintf(out, "%s%s %s", i ? ", " : "", term->key, ops[term->op]);
		for (unsigned int v = 0; v < term->value_count; v++)
			fprintf(out, " %s", term->values[v]);
	}
	fclose(out);
	assert_string_equal(text, expected);
}

static const struct kube_object *made[16];
static size_t made_count;

static const void *decode_from(enum decode_source source, enum kube_kind kind, const char *text)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct parse_error error;

	if (yaml_parse(&json, text, strlen(text), &error) ||
	    kube_decode(&made[made_count], kind, json, source, &error))
		fail_msg("%s", error.message);
	return made[made_count++];
}

static const void *decode(enum kube_kind kind, const char *text)
{
	return decode_from(DECODE_FILE, kind, text);
}

static int nothing_stays_interned(void **state)
{
	while (made_count)
		kube_object_unref(made[--made_count]);
	return (int)intern_count();
}

static void a_service_gets_the_apis_defaults(void **state)
{
	const struct kube_service *service = decode(
		KUBE_SERVICE, META "spec: {clusterIP: 10.96.0.5, sessionAffinity: ClientIP, ports: "
				   "[{port: 80}, {port: 53, protocol: UDP, targetPort: dns}]}");

	assert_string_equal(service->meta.namespace, "default");
	assert_int_equal(service->type, KUBE_CLUSTER_IP);
	assert_addr(&service->cluster_ip[FAMILY_V4], "10.96.0.5");
	assert_true(addr_is_unset(&service->cluster_ip[FAMILY_V6]));
	assert_int_equal(service->affinity_timeout_s, 10800);
	assert_int_equal(service->ports[0].protocol, IPPROTO_TCP);
	assert_int_equal(service->ports[0].target_port, 80);
	assert_int_equal(service->ports[1].target_port, 0);
	assert_string_equal(service->ports[1].target_name, "dns");
	assert_false(service->external_local || service->internal_local || service->headless);
}

static void a_load_balancer_keeps_every_field(void **state)
{
	const struct kube_service *service = decode(
		KUBE_SERVICE,
		"metadata: {name: x, labels: {service.kubernetes.io/service-proxy-name: ''},\n"
		"  annotations: {service.kubernetes.io/topology-mode: Auto, other: 1}}\n"
		"spec: {type: LoadBalancer, clusterIPs: ['fd00::5', 10.96.0.5],\n"
		"  externalIPs: [192.000.02.010], loadBalancerSourceRanges: [' 10.1.2.3/8 '],\n"
		"  externalTrafficPolicy: Local, internalTrafficPolicy: Local,\n"
		"  healthCheckNodePort: 30001, trafficDistribution: PreferClose}\n"
		"status: {loadBalancer: {ingress: [{hostname: a}, {ip: 20.0.0.1, ipMode: Proxy}]}}");

	assert_addr(&service->cluster_ip[FAMILY_V6], "fd00::5");
	assert_addr(&service->external_ips[0], "192.0.2.10");
	assert_string_equal(prefix_text(&service->source_ranges[0]), "10.0.0.0/8");
	assert_int_equal(service->ingress_count, 1);
	assert_true(service->ingress[0].proxy);
	assert_true(service->external_local && service->internal_local);
	assert_true(service->other_proxy && service->topology_auto);
	assert_int_equal(service->health_check_node_port, 30001);
	assert_int_equal(service->meta.annotations.count, 1);
}

static void source_ranges_are_read_as_kube_proxy_reads_them(void **state)
{
	static const struct {
		const char *written, *meant;
		bool warns;
	} cases[] = {
		{ "::ffff:10.1.2.3/112", "10.1.0.0/16", false },
		{ "::FFFF:a01:203/128", "10.1.2.3/32", false },
		{ "0:0:0:0:0:ffff:010.001.002.003/0120", "10.1.2.0/24", false },
		{ "::ffff:0.0.0.0/96", "0.0.0.0/0", false },
		{ "::ffff:10.1.0.0/95", "::fffe:0:0/95", true },
		{ "::ffff:10.1.0.0/16", "::/16", true },
		{ "0fd00:0abcd::00001/064", "fd00:abcd::/64", false },
		{ "\\n\\t 10.1.2.3/8\\r\\n", "10.0.0.0/8", false },
		{ "\u00a010.0.0.0/8\u2003\u3000", "10.0.0.0/8", false },
		{ "10.0.0.0 /8", NULL, true },
		{ "::ffff:10.0.0.0/129", NULL, true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct kube_service *service;
		char text[200];

		snprintf(text, sizeof(text), META "spec: {loadBalancerSourceRanges: [\"%s\"]}",
			 cases[i].written);
		service = decode_from(DECODE_API, KUBE_SERVICE, text);
		assert_int_equal(service->source_range_lost, !cases[i].meant);
		assert_int_equal(service->warning != NULL, cases[i].warns);
		if (cases[i].meant)
			assert_string_equal(prefix_text(service->source_ranges), cases[i].meant);
	}
}

static void a_bad_external_address_costs_a_service_only_that_address(void **state)
{
	const struct kube_service *service = decode_from(
		DECODE_API, KUBE_SERVICE,
		META "spec: {clusterIP: '::ffff:10.96.0.5', externalIPs: [nonsense, '0fd00::1']}\n"
		     "status: {loadBalancer: {ingress: [{ip: '10.1'}, {ip: '::ffff:020.0.0.1'}]}}");

	assert_addr(&service->cluster_ip[FAMILY_V4], "10.96.0.5");
	assert_true(service->external_ip_count == 1 && service->ingress_count == 1);
	assert_addr(&service->external_ips[0], "fd00::1");
	assert_addr(&service->ingress[0].addr, "20.0.0.1");
	assert_non_null(strstr(service->warning, "externalIPs has \"nonsense\""));
}

static void an_endpoint_without_conditions_is_ready(void **state)
{
	const struct kube_slice *slice =
		decode(KUBE_SLICE,
		       "metadata: {name: x, labels: {kubernetes.io/service-name: web}}\n"
		       "addressType: IPv4\nports: [{name: a}, {name: b, port: 80}]\nendpoints:\n"
		       "- {addresses: [10.0.0.1, 10.0.0.9], targetRef: {kind: Pod, name: p}}\n"
		       "- addresses: [10.0.0.2]\n  conditions: {ready: no, terminating: yes}\n"
		       "  hints: {forZones: [{name: z1}, {name: z2}]}");

	assert_string_equal(slice->service, "web");
	assert_int_equal(slice->port_count, 1);
	assert_addr(&slice->endpoints[0].addr, "10.0.0.1");
	assert_true(slice->endpoints[0].ready && slice->endpoints[0].serving);
	assert_true(!slice->endpoints[1].ready && slice->endpoints[1].terminating);
	assert_int_equal(slice->endpoints[1].zone_hint_count, 2);
	assert_string_equal(slice->endpoints[1].hints[1], "z2");
}

static void a_pod_has_its_sidecars_ports_and_its_workload(void **state)
{
	const struct kube_pod *pod = decode_from(
		DECODE_API, KUBE_POD,
		"metadata: {name: x, labels: {pod-template-hash: abc},\n"
		"  creationTimestamp: '2001-09-09T01:46:40Z',\n"
		"  ownerReferences: [{kind: ReplicaSet, name: my-web-abc, controller: true}]}\n"
		"spec:\n containers: [{ports: [{containerPort: 1}, {containerPort: 2, name: a},\n"
		"  {containerPort: 3, hostPort: 4, hostIP: junk}]}]\n"
		" initContainers: [{ports: [{containerPort: 5, name: once}]},\n"
		"  {restartPolicy: Always, ports: [{containerPort: 6, hostPort: 7}]}]\n"
		"status: {podIP: 10.0.0.1, podIPs: [{ip: 10.0.0.1}, {ip: 'fd00::1'}]}");

	assert_int_equal(pod->meta.created_s, 1000000000);
	assert_int_equal(pod->port_count, 2);
	assert_int_equal(pod->ports[0].port, 2);
	assert_int_equal(pod->ports[1].host_port, 7);
	assert_string_equal(pod->workload_kind, "Deployment");
	assert_string_equal(pod->workload_name, "my-web");
	assert_addr(&pod->ip[FAMILY_V6], "fd00::1");
}

static void a_node_has_its_first_internal_addresses(void **state)
{
	const struct kube_node *node =
		decode(KUBE_NODE,
		       META "spec: {podCIDR: 10.244.1.0/24, taints: "
			    "[{key: ToBeDeletedByClusterAutoscaler}]}\nstatus: {addresses: ["
			    "{type: Hostname, address: x}, {type: ExternalIP, address: 1.1.1.1},"
			    "{type: InternalIP, address: 10.0.0.4}, "
			    "{type: InternalIP, address: 10.0.0.5}]}");
	const struct kube_namespace *namespace = decode(
		KUBE_NAMESPACE, "metadata: {name: x, labels: {kubernetes.io/metadata.name: z}}");

	assert_int_equal(node->address_count, 3);
	assert_addr(&node->internal_ip[FAMILY_V4], "10.0.0.4");
	assert_int_equal(node->pod_cidr_count, 1);
	assert_true(node->to_be_deleted);
	assert_string_equal(labels_get(&namespace->meta.labels, "kubernetes.io/metadata.name"),
			    "x");
}

static void policy_types_default_as_in_the_api(void **state)
{
	static const struct {
		const char *text;
		bool ingress, egress;
		size_t egress_rules;
	} cases[] = {
		{ META, true, false, 0 },
		{ META "spec: {egress: []}", true, false, 0 },
		{ META "spec: {egress: [{}]}", true, true, 1 },
		{ META "spec: {policyTypes: [Egress]}", false, true, 0 },
		{ META "spec: {policyTypes: [Ingress], egress: [{}]}", true, false, 0 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct kube_policy *policy = decode(KUBE_POLICY, cases[i].text);

		assert_int_equal(policy->specs->isolates_ingress, cases[i].ingress);
		assert_int_equal(policy->specs->isolates_egress, cases[i].egress);
		assert_int_equal(policy->specs->egress.count, cases[i].egress_rules);
	}
}

static void equal_selectors_are_one_pointer(void **state)
{
	const struct kube_policy *a = decode(
		KUBE_POLICY, META "spec: {podSelector: {matchLabels: {b: x}, matchExpressions: "
				  "[{key: a, operator: NotIn, values: [q, p, q]}]}}");
	const struct kube_policy *b = decode(
		KUBE_POLICY, META "spec: {podSelector: {matchExpressions: [{key: b, operator: In, "
				  "values: [x]}, {key: a, operator: NotIn, values: [p, q]}]}}");

	assert_ptr_equal(a->specs->subject.pods.terms, b->specs->subject.pods.terms);
	assert_true(kube_object_equal(&a->meta, &b->meta));
	assert_selector(&a->specs->subject.pods, "a notin p q, b in x");
}

static void every_operator_treats_a_missing_label_rightly(void **state)
{
	static const char *const cases[][2] = { { "In, values: [v]", "100" },
						{ "NotIn, values: [v]", "011" },
						{ "Exists", "110" },
						{ "DoesNotExist", "001" } };
	const struct kube_object *pods[] = {
		decode(KUBE_POD, "metadata: {name: x, labels: {k: v}}"),
		decode(KUBE_POD, "metadata: {name: x, labels: {k: ''}}"),
		decode(KUBE_POD, "metadata: {name: x, labels: {v: k}}"),
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct kube_policy *policy;
		char text[200];

		snprintf(text, sizeof(text),
			 META "spec: {podSelector: {matchExpressions: [{key: k, operator: %s}]}}",
			 cases[i][0]);
		policy = decode(KUBE_POLICY, text);
		for (size_t p = 0; p < ARRAY_SIZE(pods); p++)
			assert_int_equal(
				selector_matches(&policy->specs->subject.pods, &pods[p]->labels),
				cases[i][1][p] == '1');
	}
}

static void a_cluster_policy_keeps_its_peers_and_ports(void **state)
{
	const struct kube_policy *policy = decode(
		KUBE_CLUSTER_POLICY, CLUSTER_SPEC
		" egress:\n - action: Pass\n   to: [{networks: [10.0.0.0/8, '::/0']}, {nodes: {}},\n"
		"     {domainNames: [a.b]}, {pods: {podSelector: {matchLabels: {a: b}}}}]\n"
		"   protocols: [{udp: {destinationPort: {range: {start: 5, end: 9}}}}, {sctp: {}},\n"
		"     {destinationNamedPort: web}]");
	const struct kube_rule *rule = policy->specs->egress.items;

	assert_int_equal(policy->priority, 7);
	assert_int_equal(rule->action, KUBE_PASS);
	assert_int_equal(rule->peer_count, 5);
	assert_string_equal(prefix_text(&rule->peers[1].cidr), "::/0");
	assert_int_equal(rule->peers[2].kind, KUBE_PEER_NODES);
	assert_string_equal(rule->peers[3].domains[0].text, "a.b");
	assert_selector(&rule->peers[4].selector, "a in b");
	assert_true(rule->ports[0].protocol == IPPROTO_UDP && rule->ports[0].first == 5 &&
		    rule->ports[0].last == 9);
	assert_true(rule->ports[1].protocol == IPPROTO_SCTP && rule->ports[1].last == 65535);
	assert_string_equal(rule->ports[2].name, "web");
}

static void an_unreadable_rule_allows_nobody_and_spares_the_others(void **state)
{
	const struct kube_policy *policy = decode_from(
		DECODE_API, KUBE_POLICY,
		META "spec: {ingress: [{from: [{future: {}}]}, {ports: [{port: 80}]}]}");
	const struct kube_object *pod =
		decode(KUBE_POD, "metadata: {name: x, labels: {weft.io/unreadable-rule: ''}}");
	const struct kube_rule *rules = policy->specs->ingress.items;

	assert_non_null(strstr(policy->meta.error, "spec.ingress[0].from[0]"));
	assert_int_equal(rules[0].peer_count, 1);
	assert_false(selector_matches(&rules[0].peers[0].selector, &pod->labels));
	assert_int_equal(rules[1].ports[0].first, 80);
}

static void an_unreadable_cluster_rule_fails_closed(void **state)
{
	static const char *const rules[] = {
		"{action: Deny, from: [{serviceAccounts: {}}]}",
		"{action: Deny, from: [{}]}",
		"{action: Deny, from: []}",
		"{action: Log, from: [{namespaces: {}}]}",
		"{action: Deny, from: [{namespaces: {}}], protocols: [{icmp: {}}]}",
		"{action: Deny, from: [{namespaces: {}}], ports: [{namedPort: a}]}",
	};

	for (size_t i = 0; i < ARRAY_SIZE(rules); i++) {
		const struct kube_policy *policy;
		char text[300];

		snprintf(text, sizeof(text), CLUSTER_SPEC " ingress: [%s]", rules[i]);
		policy = decode_from(DECODE_API, KUBE_CLUSTER_POLICY, text);
		assert_string_not_equal(policy->meta.error, "");
		assert_int_equal(policy->specs->ingress.items[0].action, KUBE_DENY);
		assert_int_equal(policy->specs->ingress.items[0].peers[0].kind, KUBE_PEER_UNKNOWN);
		assert_int_equal(policy->specs->ingress.items[0].port_count, 0);
	}
}

static void an_unknown_field_of_a_cilium_item_fails_closed(void **state)
{
	const struct kube_policy *policy = decode_from(
		DECODE_API, KUBE_CILIUM_POLICY,
		META "spec: {endpointSelector: {}, egressDeny: [{toEntities: [moon]}],\n"
		     "  egress: [{toEntities: [all], toPort: []}, {toEntities: [all]},\n"
		     "    {toPorts: [{ports: [{port: '80'}], rules: {grpc: [{}]}}]}]}");
	const struct kube_rule *rules = policy->specs->egress.items;

	assert_non_null(strstr(policy->meta.error, "spec.egress[0].toPort: unknown field"));
	assert_true(policy->specs->isolates_egress);
	assert_int_equal(policy->specs->egress.count, 4);
	assert_int_equal(rules[0].peers[0].kind, KUBE_PEER_UNKNOWN);
	assert_int_equal(rules[1].peer_count, 0);
	assert_int_equal(rules[2].peers[0].kind, KUBE_PEER_UNKNOWN);
	assert_int_equal(rules[3].peers[0].kind, KUBE_PEER_UNKNOWN);
	assert_int_equal(rules[3].action, KUBE_DENY);
}

static void a_misspelt_kind_is_an_error(void **state)
{
	const char *text = "{apiVersion: networking.k8s.io/v1, kind: NetwrokPolicy}";
	struct manifest manifest = {};
	struct parse_error error;

	assert_int_equal(manifest_parse(&manifest, text, strlen(text), &error), -EINVAL);
	assert_non_null(strstr(error.message, "did you mean NetworkPolicy?"));
}

static void an_unreadable_subject_accepts_nothing(void **state)
{
	const struct kube_policy *policy = decode_from(
		DECODE_API, KUBE_CLUSTER_POLICY,
		META
		"spec:\n tier: Admin\n priority: 1\n subject: {namespaces: {matchLabels: {a: b},"
		" matchExpressions: [{key: c, operator: in, values: [d]}]}}\n"
		" ingress: [{action: Accept, from: [{namespaces: {}}]},"
		" {action: Pass, from: [{namespaces: {}}]}]");

	assert_selector(&policy->specs->subject.namespaces, "a in b");
	assert_int_equal(policy->specs->ingress.items[0].peers[0].kind, KUBE_PEER_UNKNOWN);
	assert_int_equal(policy->specs->ingress.items[1].action, KUBE_DENY);
	assert_int_equal(policy->specs->ingress.items[1].peers[0].kind, KUBE_PEER_PODS);
}

static void a_fault_in_a_file_names_its_line_and_field(void **state)
{
	static const char *const cases[][2] = {
		{ "kind: Service\n" META "spec:\n ports:\n - port: 70000",
		  "5 Service default/x: spec.ports[0].port: expected a whole number from 1 to 65535, "
		  "not 70000" },
		{ "kind: Service\n" META "spec:\n clusterIp: 10.0.0.1",
		  "4 Service default/x: spec.clusterIp: unknown field; did you mean \"clusterIP\"?" },
		{ "kind: Service\n" META "spec: {ports: [{port: 1, protocol: tcp}]}",
		  "3 Service default/x: spec.ports[0].protocol: expected TCP, UDP or SCTP, not \"tcp\"" },
		{ "kind: Pod\nmetadata:\n name: x\n labels:\n  v: 1.0",
		  "5 Pod: metadata.labels.v: expected a string, not a number: put it in quotes" },
		{ "kind: Pod\nmetadata: {}", "2 Pod: metadata: \"name\" is missing" },
		{ "kind: NetworkPolicy\n" META "spec:\n podSelector:\n  matchLabel: {a: b}",
		  "5 NetworkPolicy default/x: spec.podSelector.matchLabel: unknown field; did you "
		  "mean \"matchLabels\"?" },
		{ "kind: NetworkPolicy\n" META "spec:\n ingress:\n - to: []",
		  "5 NetworkPolicy default/x: spec.ingress[0].to: unknown field" },
		{ "kind: NetworkPolicy\n" META "spec:\n ingress:\n - from:\n   - podSelector:",
		  "6 NetworkPolicy default/x: spec.ingress[0].from[0]: needs either an ipBlock, or "
		  "selectors ({} selects all)" },
		{ "---\n---\napiVersion: extensions/v1beta1\nkind: NetworkPolicy\n" META,
		  "3 expected kind NetworkPolicy with apiVersion networking.k8s.io/v1, not "
		  "NetworkPolicy with extensions/v1beta1" },
		{ "kind: List\nitems:\n- " META, "3 \"kind\" is missing" },
		{ "kind: list\nitems: []", "1 expected kind List, not list" },
		{ "just words", "1 expected a Kubernetes object, not a string" },
	};
	AUTO(store_free) struct store *store = NULL;

	assert_int_equal(store_new(&store), 0);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct parse_error error;
		char said[300];

		assert_int_equal(store_load_text(store, cases[i][0], &error), -EINVAL);
		snprintf(said, sizeof(said), "%u %s", error.line, error.message);
		assert_string_equal(said, cases[i][1]);
	}
}

#define TEST(name) cmocka_unit_test_teardown(name, nothing_stays_interned)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(a_service_gets_the_apis_defaults),
		TEST(a_load_balancer_keeps_every_field),
		TEST(source_ranges_are_read_as_kube_proxy_reads_them),
		TEST(a_bad_external_address_costs_a_service_only_that_address),
		TEST(an_endpoint_without_conditions_is_ready),
		TEST(a_pod_has_its_sidecars_ports_and_its_workload),
		TEST(a_node_has_its_first_internal_addresses),
		TEST(policy_types_default_as_in_the_api),
		TEST(equal_selectors_are_one_pointer),
		TEST(every_operator_treats_a_missing_label_rightly),
		TEST(a_cluster_policy_keeps_its_peers_and_ports),
		TEST(an_unreadable_rule_allows_nobody_and_spares_the_others),
		TEST(an_unreadable_cluster_rule_fails_closed),
		TEST(an_unknown_field_of_a_cilium_item_fails_closed),
		TEST(a_misspelt_kind_is_an_error),
		TEST(an_unreadable_subject_accepts_nothing),
		TEST(a_fault_in_a_file_names_its_line_and_field),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
