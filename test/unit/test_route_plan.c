/* What weft_routes should hold, for a given host, settings and cluster. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "agent/cluster/load.h"
#include "agent/node/route_plan.h"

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

struct plan_case {
	const char *behaviour;
	const char *manifests; /* NULL before they have been read */
	const char *prefix;
	const char *expected;
	const char *refusal;
	const char *native;
	const char *node_ports;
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
	{ "IMDS is masqueraded whatever is native", SELF, "169.254.169.254", "outside",
	  .native = "169.254.169.254", .vnet = true },
	{ "before the Nodes are read, an earlier agent's routes stay", NULL, "10.244.5.0/24",
	  .expected = "pods 10.0.0.5" },
	{ "but not an address that the host has lost", NULL, "10.0.0.9", .expected = "absent" },
	{ "and afterwards they go", SELF, "10.244.5.0/24", .expected = "absent" },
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
	static const char *const kinds[] = { "outside", "local",      "node",
					     "pods",	"unassigned", "native" };
	struct ip_addr tunnel = addr_from_v4(entry->value.tunnel);

	snprintf(out, size, "%s%s%s%s", kinds[entry->value.kind], entry->value.tunnel ? " " : "",
		 entry->value.tunnel ? addr_text(&tunnel) : "",
		 entry->value.flags & ROUTE_NODE_PORTS ? " ports" : "");
}

static void check_case(const struct plan_case *test)
{
	struct ip_addr local[] = { prefix_of("10.0.0.1").addr, prefix_of("127.0.0.1").addr };
	struct ip_prefix range = prefix_of("10.244.0.0/16"), wanted = prefix_of(test->prefix);
	struct ip_prefix native = prefix_of(test->native), ports = prefix_of(test->node_ports);
	struct ip_addr nic[] = { local[0], prefix_of("10.0.0.7").addr };
	struct ip_prefix vnet = prefix_of("10.0.0.0/8");
	struct route_entry held[] = {
		{ prefix_of("10.0.0.9"), { .kind = ROUTE_LOCAL } },
		{ prefix_of("10.244.5.0/24"),
		  { prefix_of("10.0.0.5").addr.word[3], ROUTE_PODS, 0, 0 } },
	};
	AUTO(store_free) struct store *store = NULL;
	char found[80] = "absent", refusals[512] = "";
	struct route_inputs inputs = {
		.held = &(struct route_list){ held, ARRAY_SIZE(held) },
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
		.refused = note_refusal,
		.context = fmemopen(refusals, sizeof(refusals), "w"),
	};
	struct parse_error error;
	struct route_list list;

	assert_int_equal(store_new(&store), 0);
	if (test->manifests && store_load_text(store, test->manifests, &error))
		fail_msg("%s: %s", test->behaviour, error.message);
	inputs.store = test->manifests ? store : NULL;

	assert_int_equal(route_plan(&list, &inputs), 0);
	if (route_list_find(&list, &wanted))
		describe(found, sizeof(found), route_list_find(&list, &wanted));
	route_list_clear(&list);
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

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_prefix_goes_to_its_rightful_holder),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
