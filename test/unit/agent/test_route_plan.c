/* What weft_routes should hold, for a given host, settings and cluster. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/manifest/load.h"
#include "agent/fabric/route_plan.h"
#include "lib/config/yaml.h"

#include <cmocka.h>

#define NODE(name, created, blocks, addresses)                                           \
	"---\n{apiVersion: v1, kind: Node, metadata: {name: " name                       \
	", creationTimestamp: '" created "-01-01T00:00:00Z'}, spec: {podCIDRs: [" blocks \
	"]}, status: {addresses: [" addresses "]}}\n"
#define INTERNAL(addr) "{type: InternalIP, address: '" addr "'},"
#define CLAIM(name, node)                                                                  \
	"---\n{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: " name    \
	", namespace: kube-system, labels: {weft.io/block: v4}, annotations: {"            \
	"weft.io/version: '1', weft.io/range: 10.244.0.0/16, weft.io/block-size: '24'}}, " \
	"spec: {holderIdentity: " node "}}\n"

#define SELF NODE("self", "2020", "10.244.1.0/24", INTERNAL("10.0.0.1"))
#define PEER NODE("peer", "2020", "10.244.2.0/24", INTERNAL("10.0.0.2"))
#define SERVICES(cidrs)                                                                                             \
	"---\n{apiVersion: networking.k8s.io/v1, kind: ServiceCIDR, metadata: {name: extra}, spec: {cidrs: [" cidrs \
	"]}}\n"
#define POD(namespace, name, created, node, app)                                                                         \
	"---\n{apiVersion: v1, kind: Pod, metadata: {namespace: " namespace ", name: " name                              \
									    ", labels: {app: " app                       \
									    "}, creationTimestamp: '" created            \
									    "-01-01T00:00:00Z'}, spec: {nodeName: " node \
									    "}, status: {podIP: 10.244.9.9}}\n"
#define VPN_ON(node) POD("vpn", "old", "2020", node, "vpn")
#define GATEWAY(fields) "[{namespace: vpn, podLabels: {app: vpn}, " fields "}]"
#define OFFICE GATEWAY("ranges: [192.168.0.0/24]")

struct plan_case {
	const char *behaviour;
	const char *manifests; /* NULL before they have been read */
	const char *prefix;
	const char *expected;
	const char *refusal;
	const char *native;
	const char *node_ports;
	const char *via_host;
	const char *gateways;
	bool vnet;
};

static const struct plan_case cases[] = {
	{ "the host's address serves NodePorts", SELF, "10.0.0.1", .expected = "local ports" },
	{ "loopback does not", SELF, "127.0.0.1", .expected = "local" },
	{ "the range is unassigned", SELF, "10.244.0.0/16", .expected = "unassigned" },
	{ "so is our own block", SELF, "10.244.1.0/24", .expected = "unassigned" },
	{ "a peer's block is tunnelled", PEER, "10.244.2.0/24", .expected = "pods 10.0.0.2" },
	{ "so is its address", PEER, "10.0.0.2", .expected = "node 10.0.0.2 ports" },
	{ "IPv6 is tunnelled over IPv4",
	  NODE("peer", "2020", "'fd00:1::/64'", INTERNAL("fd00::2") INTERNAL("10.0.0.2")),
	  "fd00:1::/64", .expected = "pods 10.0.0.2" },
	{ "a public address stays outside",
	  NODE("peer", "2020", "", INTERNAL("10.0.0.2") "{type: ExternalIP, address: 192.0.2.1}"),
	  "192.0.2.1", .expected = "absent" },
	{ "a claim is routed to its holder", PEER CLAIM("weft-v4-7", "peer"), "10.244.7.0/24",
	  .expected = "pods 10.0.0.2" },
	{ "a claim whose Node has gone is not", CLAIM("weft-v4-7", "peer"), "10.244.7.0/24",
	  .expected = "absent" },
	{ "a claim takes no Node's podCIDR",
	  PEER NODE("young", "2021", "", INTERNAL("10.0.0.3")) CLAIM("weft-v4-2", "young"),
	  "10.244.2.0/24", .expected = "pods 10.0.0.2" },
	{ "nor a part of one",
	  PEER NODE("wide", "2020", "10.244.4.0/22", INTERNAL("10.0.0.3"))
		  CLAIM("weft-v4-5", "peer"),
	  "10.244.5.0/24", .expected = "absent" },
	{ "a Node's address takes no pod's",
	  PEER NODE("young", "2021", "", INTERNAL("10.0.0.3") INTERNAL("10.244.2.9")), "10.244.2.9",
	  "absent", .refusal = "young: 10.244.2.9/32 is an InternalIP in the pod range" },
	{ "nor another Node's",
	  PEER NODE("young", "2021", "", INTERNAL("10.0.0.3") INTERNAL("10.0.0.2")), "10.0.0.2",
	  "node 10.0.0.2 ports", .refusal = "young: 10.0.0.2/32 is held by peer" },
	{ "the younger Node takes a block",
	  PEER NODE("young", "2021", "10.244.2.0/24", INTERNAL("10.0.0.3")), "10.244.2.0/24",
	  "pods 10.0.0.3", .refusal = "peer: 10.244.2.0/24 is held by young" },
	{ "nobody takes our block",
	  SELF NODE("young", "2021", "10.244.1.0/24", INTERNAL("10.0.0.3")), "10.244.1.0/24",
	  "unassigned", .refusal = "young: 10.244.1.0/24 is held by self" },
	{ "nor our address", NODE("stale", "2021", "", INTERNAL("10.0.0.1")), "10.0.0.1",
	  "local ports", .refusal = "stale: 10.0.0.1/32 is held by this host" },
	{ "nothing is tunnelled to ourselves",
	  NODE("stale", "2021", "10.244.9.0/24", INTERNAL("10.0.0.1")), "10.244.9.0/24", "absent",
	  .refusal = "the Node has this host's address" },
	{ "a Node needs an IPv4 address",
	  NODE("peer", "2020", "10.244.2.0/24", INTERNAL("fd00::2")), "10.244.2.0/24", "absent",
	  .refusal = "no IPv4 InternalIP" },
	{ "a block cannot swallow the host's network",
	  NODE("peer", "2020", "10.0.0.0/24", INTERNAL("10.0.0.2")), "10.0.0.0/24", "absent",
	  .refusal = "overlaps this host's own network" },
	{ "an exception is native", SELF, "10.0.0.0/8", "native", .native = "10.0.0.0/8" },
	{ "but not inside the pod range", PEER, "10.244.2.0/25", "absent",
	  .native = "10.244.2.0/25" },
	{ "all of IPv6 is not all of IPv4", SELF, "0.0.0.0/0", "outside", .native = "::/0" },
	{ "NodePorts keep to their ranges", PEER, "10.0.0.2", "node 10.0.0.2",
	  .node_ports = "10.0.0.0/31" },
	{ "without an overlay nothing is tunnelled", PEER, "10.0.0.2", "node ports", .vnet = true },
	{ "and blocks mean nothing", PEER, "10.244.2.0/24", "absent", .vnet = true },
	{ "the VNet's ranges are native", SELF, "10.0.0.0/8", "native", .vnet = true },
	{ "a NIC's spare address is unassigned", SELF, "10.0.0.7", "unassigned", .vnet = true },
	{ "but not the host's own", SELF, "10.0.0.1", "local ports", .vnet = true },
	{ "IMDS is masqueraded whatever is native", SELF, "169.254.169.254", "outside via-host",
	  .native = "169.254.169.254", .vnet = true },
	{ "before the Nodes are read, an earlier agent's routes stay", NULL, "10.244.5.0/24",
	  .expected = "pods 10.0.0.5" },
	{ "but not an address that the host has lost", NULL, "10.0.0.9", .expected = "absent" },
	{ "and afterwards they go", SELF, "10.244.5.0/24", .expected = "absent" },
	{ "a Service range is known", SELF SERVICES("10.96.0.0/16, 'fd00:96::/112'"),
	  "fd00:96::/112", .expected = "services" },
	{ "unless it holds the node's address", SELF SERVICES("10.0.0.0/16"), "10.0.0.0/16",
	  "absent", .refusal = "is the ServiceCIDR extra" },
	{ "link-local destinations go through the host", SELF, "169.254.0.0/16",
	  .expected = "outside via-host" },
	{ "in IPv6 too", SELF, "fe80::/10", .expected = "outside via-host" },
	{ "an added range stays native", SELF, "10.9.0.0/16", "native via-host",
	  .via_host = "10.9.0.0/16", .vnet = true },
	{ "and takes in narrower ranges", SELF, "192.0.2.0/24", "native via-host",
	  .native = "192.0.2.0/24", .via_host = "0.0.0.0/0" },
	{ "but not the cluster's", PEER, "10.244.2.0/24", "pods 10.0.0.2",
	  .via_host = "0.0.0.0/0" },
	{ "nor a part of them", PEER, "10.244.2.0/25", "absent", .via_host = "10.244.2.0/25" },
	{ "nor the other family", SELF, "0.0.0.0/0", "outside", .via_host = "::/0" },
	{ "a local pod has its range", SELF VPN_ON("self"), "192.168.0.0/24", "gateway",
	  .gateways = OFFICE },
	{ "a peer's is tunnelled", PEER VPN_ON("peer"), "192.168.0.0/24", "pods 10.0.0.2",
	  .gateways = OFFICE },
	{ "the oldest pod has it",
	  SELF PEER POD("vpn", "new", "2021", "self", "vpn") VPN_ON("peer"), "192.168.0.0/24",
	  "pods 10.0.0.2", .gateways = OFFICE },
	{ "no pod of another namespace or label does",
	  SELF POD("shop", "a", "2020", "self", "vpn") POD("vpn", "b", "2020", "self", "web"),
	  "192.168.0.0/24", "unassigned", .gateways = OFFICE },
	{ "without an overlay a peer's is out of reach", PEER VPN_ON("peer"), "192.168.0.0/24",
	  "unassigned", .gateways = OFFICE, .vnet = true },
	{ "unless the network routes it", PEER VPN_ON("peer"), "192.168.0.0/24", "native",
	  .gateways = GATEWAY("ranges: [192.168.0.0/24], routed: true"), .vnet = true },
	{ "a gateway gets no pod's address", SELF VPN_ON("self"), "10.244.7.0/24", "absent",
	  .gateways = GATEWAY("ranges: [10.244.7.0/24]"), .vnet = true },
	{ "nor a node's", PEER VPN_ON("self"), "10.0.0.2/31", "absent",
	  .gateways = GATEWAY("ranges: [10.0.0.2/31]") },
	{ "nor a Service's", SELF SERVICES("10.96.0.0/16") VPN_ON("self"), "10.96.1.0/24", "absent",
	  .gateways = GATEWAY("ranges: [10.96.1.0/24]") },
};

static struct ip_prefix prefix_of(const char *text)
{
	struct ip_prefix prefix = {};

	if (text)
		assert_int_equal(prefix_parse_or_addr(text, &prefix), 0);
	return prefix;
}

static void note_refusal(const struct kube_node *node, const char *why, void *out)
{
	fprintf(out, "%s: %s\n", node->meta.name, why);
}

static void describe(char *out, size_t size, const struct route_entry *entry)
{
	static const char *const kinds[] = { "outside",	   "local",  "node",	 "pods",
					     "unassigned", "native", "services", "gateway" };
	struct ip_addr tunnel = addr_from_v4(entry->value.tunnel);

	snprintf(out, size, "%s%s%s%s%s", kinds[entry->value.kind], entry->value.tunnel ? " " : "",
		 entry->value.tunnel ? addr_text(&tunnel) : "",
		 entry->value.flags & ROUTE_NODE_PORTS ? " ports" : "",
		 entry->value.flags & ROUTE_VIA_HOST ? " via-host" : "");
}

static int parse_gateways(struct gateway_ranges *out, cJSON **json, const char *text,
			  struct parse_error *error)
{
	assert_int_equal(yaml_parse(json, text, strlen(text), error), 0);
	return gateway_ranges_parse(out, *json, error);
}

static void check_case(const struct plan_case *test)
{
	struct ip_addr local[] = { prefix_of("10.0.0.1").addr, prefix_of("127.0.0.1").addr };
	struct ip_prefix range = prefix_of("10.244.0.0/16"), wanted = prefix_of(test->prefix);
	struct ip_prefix native = prefix_of(test->native), ports = prefix_of(test->node_ports);
	struct ip_addr nic[] = { local[0], prefix_of("10.0.0.7").addr };
	struct ip_prefix vnet = prefix_of("10.0.0.0/8");
	struct ip_prefix via_host = prefix_of(test->via_host);
	AUTO(cJSON_Delete) cJSON *setting = NULL;
	struct gateway_ranges gateways = {};
	struct route_entry previous[] = {
		{ prefix_of("10.0.0.9"), { .kind = ROUTE_LOCAL } },
		{ prefix_of("10.244.5.0/24"),
		  { prefix_of("10.0.0.5").addr.word[3], ROUTE_PODS, 0, 0 } },
	};
	AUTO(store_free) struct store *store = NULL;
	char found[80] = "absent", refusals[512] = "";
	struct route_inputs inputs = {
		.previous = &(struct route_list){ previous, ARRAY_SIZE(previous) },
		.node_name = "self",
		.overlay = !test->vnet,
		.local = local,
		.local_count = ARRAY_SIZE(local),
		.pod_ranges = &range,
		.pod_range_count = 1,
		.native = &native,
		.native_count = test->native != NULL,
		.vnet_ranges = &vnet,
		.vnet_range_count = test->vnet,
		.nic_addrs = nic,
		.nic_addr_count = test->vnet ? ARRAY_SIZE(nic) : 0,
		.node_port_ranges = &ports,
		.node_port_range_count = test->node_ports != NULL,
		.via_host = &via_host,
		.via_host_count = test->via_host != NULL,
		.gateways = &gateways,
		.refused = note_refusal,
		.context = fmemopen(refusals, sizeof(refusals), "w"),
	};
	struct parse_error error;
	AUTO(route_planner_free) struct route_planner *planner = NULL;
	struct route_list list;

	assert_int_equal(store_new(&store), 0);
	if (test->manifests && store_load_text(store, test->manifests, &error))
		fail_msg("%s: %s", test->behaviour, error.message);
	inputs.store = test->manifests ? store : NULL;
	assert_int_equal(parse_gateways(&gateways, &setting, test->gateways ?: "[]", &error), 0);
	gateway_ranges_choose(&gateways, store);

	assert_int_equal(route_plan_collect(&planner, &inputs), 0);
	assert_int_equal(route_plan_choose(planner, &list), 0);
	if (route_list_find(&list, &wanted))
		describe(found, sizeof(found), route_list_find(&list, &wanted));
	route_list_clear(&list);
	gateway_ranges_clear(&gateways);
	fclose(inputs.context);

	if (strcmp(found, test->expected) != 0)
		fail_msg("%s: %s is %s", test->behaviour, test->prefix, found);
	if (test->refusal ? !strstr(refusals, test->refusal) : *refusals != '\0')
		fail_msg("%s: refused \"%s\"", test->behaviour, refusals);
}

static void each_prefix_goes_to_its_rightful_holder(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		check_case(&cases[i]);
}

static void a_bad_gateways_setting_is_refused(void **state)
{
	static const char *const bad[][2] = {
		{ "{namespace: vpn}", "expected a list" },
		{ "[vpn]", "entry 1: it is a string" },
		{ "[{podLabels: {a: b}, ranges: []}]", "namespace must be a string" },
		{ "[{namespace: vpn, podLabels: {}, ranges: []}]", "cannot be empty" },
		{ "[{namespace: vpn, podLabels: {a: 1}, ranges: []}]", "the label a is a number" },
		{ GATEWAY("range: [192.168.0.0/24]"), "unknown field \"range\"" },
		{ GATEWAY("ranges: [office]"), "office is not a CIDR" },
		{ GATEWAY("ranges: [0.0.0.0/0]"), "overlaps the unspecified address" },
		{ GATEWAY("ranges: [169.254.169.254/32]"), "overlaps the link-local range" },
		{ GATEWAY("ranges: ['::/0']"), "overlaps loopback" },
		{ GATEWAY("ranges: [192.168.0.0/16, 192.168.1.0/24]"), "overlaps 192.168.0.0/16" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		AUTO(cJSON_Delete) cJSON *json = NULL;
		struct gateway_ranges ranges;
		struct parse_error error;

		assert_int_equal(parse_gateways(&ranges, &json, bad[i][0], &error), -EINVAL);
		if (!strstr(error.message, bad[i][1]))
			fail_msg("%s: %s", bad[i][0], error.message);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_prefix_goes_to_its_rightful_holder),
		cmocka_unit_test(a_bad_gateways_setting_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
