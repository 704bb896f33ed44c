/* Which key and which device carry a packet to each address, for a given cluster and handshakes. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "agent/fabric/encryption/plan.h"
#include "lib/base/text.h"
#include "lib/kube/manifest/load.h"

#include <cmocka.h>

#define KEY_A "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
#define KEY_B "//////////////////////////////////////////8="
#define KEY_C "CCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCA="

#define NODE(name, created, addr)                                  \
	"---\n{apiVersion: v1, kind: Node, metadata: {name: " name \
	", creationTimestamp: '" created                           \
	"-01-01T00:00:00Z'}, status: {addresses: [{type: InternalIP, address: " addr "}]}}\n"
#define HELD_LEASE(node, holder, annotations)                                                   \
	"---\n{apiVersion: coordination.k8s.io/v1, kind: Lease, spec: {holderIdentity: " holder \
	"},"                                                                                    \
	" metadata: {name: weft-key-" node                                                      \
	", labels: {weft.io/block: ''}, annotations: {" annotations "}}}\n"
#define LEASE(node, more) \
	HELD_LEASE(node, node, "weft.io/version: '1', weft.io/port: '8473', " more)
#define ONE_KEY(key) "weft.io/current-key: '0', weft.io/key-0: '" key "'"
#define PEER NODE("peer", "2020", "10.0.0.2")
#define KEYED PEER LEASE("peer", ONE_KEY(KEY_A))
#define CLAIMING(addresses) PEER LEASE("peer", ONE_KEY(KEY_A) ", weft.io/addresses: " addresses)

enum device_state {
	ABSENT,
	SILENT,
	SHAKEN, /* it has had a handshake with KEY_A at 10.0.0.2 */
};

struct path_case {
	const char *behaviour;
	const char *manifests;
	const char *prefix;
	const char *expected; /* the kind, the node, and this node's slot > the other's */
	const char *fault;    /* of the last node by name */
	bool transition;
	enum device_state devices[WIREGUARD_SLOTS]; /* slot 1 is the newer */
};

/* clang-format off */
static const struct path_case cases[] = {
	{ "a published key is used at once", KEYED, "10.0.0.2", "node 10.0.0.2 0>0", .devices = { SILENT } },
	{ "a node without a key has no path", PEER, "10.0.0.2", "node 10.0.0.2 none", .fault = "no key" },
	{ "a transition waits for a handshake", KEYED, "10.0.0.2", "node 10.0.0.2 none",
	  .transition = true, .devices = { SILENT } },
	{ "and then encrypts", KEYED, "10.0.0.2", "node 10.0.0.2 0>0",
	  .transition = true, .devices = { SHAKEN } },
	{ "but sends no cleartext to a node that refuses it",
	  PEER LEASE("peer", ONE_KEY(KEY_A) ", weft.io/cleartext: refused"), "10.0.0.2",
	  "node 10.0.0.2 0>0", .transition = true, .devices = { SILENT } },
	{ "the old key serves until the peer knows the new one", KEYED, "10.0.0.2",
	  "node 10.0.0.2 0>0", .devices = { SHAKEN, SILENT } },
	{ "and no longer", KEYED, "10.0.0.2", "node 10.0.0.2 1>0", .devices = { SHAKEN, SHAKEN } },
	{ "a peer's new key is used at once",
	  PEER LEASE("peer", "weft.io/current-key: '1', weft.io/key-0: " KEY_A ", weft.io/key-1: " KEY_C),
	  "10.0.0.2", "node 10.0.0.2 0>1", .devices = { SHAKEN } },
	{ "a Lease counts only for the node that it is named after",
	  PEER HELD_LEASE("other", "peer", "weft.io/version: '1', weft.io/port: '1', " ONE_KEY(KEY_A)),
	  "10.0.0.2", "node 10.0.0.2 none", .fault = "no key" },
	{ "a newer format is not guessed at", PEER HELD_LEASE("peer", "peer", "weft.io/version: '2'"),
	  "10.0.0.2", "node 10.0.0.2 none", .fault = "newer format" },
	{ "a short key is refused", PEER LEASE("peer", ONE_KEY("AAEC")), "10.0.0.2",
	  "node 10.0.0.2 none", .fault = "malformed" },
	{ "the current slot must have a key", PEER LEASE("peer", "weft.io/current-key: '1', weft.io/key-0: " KEY_A),
	  "10.0.0.2", "node 10.0.0.2 none", .fault = "malformed" },
	{ "a copied key stays with the node that has used it",
	  KEYED NODE("copier", "2019", "10.0.0.3") LEASE("copier", ONE_KEY(KEY_A)), "10.0.0.2",
	  "node 10.0.0.2 0>0", .devices = { SHAKEN } },
	{ "a replaced Node loses its address", KEYED NODE("new", "2021", "10.0.0.2")
	  "---\n{apiVersion: v1, kind: Node, metadata: {name: peer}, "
	  "spec: {taints: [{key: node.kubernetes.io/unreachable}]}, "
	  "status: {addresses: [{type: InternalIP, address: 10.0.0.2}]}}\n", "10.0.0.2",
	  "node 10.0.0.2 none", .fault = "another Node" },
	{ "a node cannot take another's second address",
	  KEYED NODE("sly", "2021", "250.0.0.2") LEASE("sly", ONE_KEY(KEY_C)), "250.0.0.2",
	  "node 250.0.0.2 none", .fault = "older Node" },
	{ "a published address leads to its node", CLAIMING("10.0.0.20 x 10.0.0.21"), "10.0.0.21",
	  "pods 10.0.0.2 0>0", .devices = { SILENT } },
	{ "any other of the subnet may be a pod's", KEYED, "10.0.0.0/16", "unassigned", .devices = { SILENT } },
	{ "no node can claim outside the subnet", CLAIMING("168.63.129.16"), "168.63.129.16", "absent",
	  .devices = { SILENT } },
	{ "nor what is excepted", CLAIMING("10.0.255.1"), "10.0.255.1", "absent", .devices = { SILENT } },
	{ "nor this node's address", CLAIMING("10.0.0.1") NODE("self", "2020", "10.0.0.1"), "10.0.0.1",
	  "absent", .devices = { SILENT } },
	{ "nor the API server's", CLAIMING("10.0.0.4")
	  "---\n{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints:"
	  " [{addresses: [10.0.0.4]}], metadata: {name: kubernetes, labels:"
	  " {kubernetes.io/service-name: kubernetes}}}", "10.0.0.4", "outside", .devices = { SILENT } },
	{ "an address that two claim goes to neither", CLAIMING("10.0.0.20")
	  NODE("rival", "2021", "10.0.0.3") LEASE("rival", ONE_KEY(KEY_C) ", weft.io/addresses: 10.0.0.20"),
	  "10.0.0.20", "pods", .devices = { SILENT } },
};
/* clang-format on */

static void describe(char *out, size_t size, const struct route_entry *entry)
{
	static const char *const kinds[] = { [ROUTE_OUTSIDE] = "outside",
					     [ROUTE_NODE] = "node",
					     [ROUTE_PODS] = "pods",
					     [ROUTE_UNASSIGNED] = "unassigned" };
	struct route_value value = entry ? entry->value : (struct route_value){};
	struct ip_addr node = addr_from_v4(value.tunnel);

	if (!value.tunnel)
		snprintf(out, size, "%s", entry ? kinds[value.kind] : "absent");
	else if (!value.flags)
		snprintf(out, size, "%s %s none", kinds[value.kind], addr_text(&node));
	else
		snprintf(out, size, "%s %s %d>%d", kinds[value.kind], addr_text(&node),
			 !!(value.flags & PATH_LOCAL_SLOT), !!(value.flags & PATH_REMOTE_SLOT));
}

static void check_case(const struct path_case *test)
{
	struct wireguard_peer shaken = { .allowed = CONSTANT_HTONL(0x0a000002), .handshake_s = 1 };
	AUTO(store_free) struct store *store = NULL;
	struct device devices[WIREGUARD_SLOTS] = {};
	struct ip_prefix range, except, wanted;
	struct plan_inputs inputs = { .node_name = "self",
				      .namespace = "default",
				      .devices = devices,
				      .current = test->devices[1] != ABSENT,
				      .required = !test->transition,
				      .pod_ranges = &range,
				      .pod_range_count = 1,
				      .except = &except,
				      .except_count = 1 };
	struct wireguard_peers peers = {};
	struct members members = {};
	struct route_list list = {};
	struct parse_error error;
	const char *fault;
	char found[80];

	assert_int_equal(wireguard_key_parse(KEY_A, &shaken.key), 0);
	for (unsigned int slot = 0; slot < WIREGUARD_SLOTS; slot++)
		devices[slot] = (struct device){ .slot = slot,
						 .created_s = test->devices[slot],
						 .state.peers = { &shaken,
								  test->devices[slot] == SHAKEN } };
	assert_int_equal(prefix_parse("10.0.0.0/16", &range), 0);
	assert_int_equal(prefix_parse("10.0.255.0/24", &except), 0);
	assert_int_equal(prefix_parse_or_addr(test->prefix, &wanted), 0);
	assert_int_equal(store_new(&store), 0);
	if (store_load_text(store, test->manifests, &error))
		fail_msg("%s: %s", test->behaviour, error.message);
	inputs.store = store;

	assert_int_equal(plan_members(&inputs, &members, &peers), 0);
	assert_int_equal(plan_paths(&inputs, &members, &list), 0);
	describe(found, sizeof(found), route_list_find(&list, &wanted));
	fault = members.items[members.count - 1].fault;
	if (strcmp(found, test->expected) != 0 || !fault != !test->fault ||
	    (fault && !strstr(fault, test->fault)))
		fail_msg("%s: got \"%s\" and the fault \"%s\"", test->behaviour, found,
			 fault ?: "");
	route_list_clear(&list);
	members_clear(&members);
	free(peers.items);
}

static void each_address_gets_the_right_path(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		check_case(&cases[i]);
}

/* ---- Planning only what has changed ---- */

#define RANDOM_NODES 6

struct result {
	struct members members;
	struct wireguard_peers peers;
	struct route_list table;
};

static void plan_afresh(const struct plan_inputs *inputs, struct result *result,
			struct route_list *out)
{
	members_clear(&result->members);
	result->peers.count = 0;
	assert_int_equal(plan_members(inputs, &result->members, &result->peers), 0);
	assert_int_equal(plan_paths(inputs, &result->members, out), 0);
}

/* Usually the node's own number, and sometimes another's. */
static unsigned int own_or_other(unsigned int node, unsigned int *seed)
{
	return rand_r(seed) % 25 ? node : (unsigned int)rand_r(seed) % RANDOM_NODES;
}

static struct wireguard_key key_of(unsigned int node, unsigned int which)
{
	return (struct wireguard_key){ { 1 + node, which } };
}

/* Gives the manifest of a node's Node or Lease, which may be none. */
static void draw_object(char *out, size_t size, unsigned int node, bool lease, unsigned int *seed)
{
	struct wireguard_key key = key_of(own_or_other(node, seed), rand_r(seed) % 2);
	unsigned int slot = rand_r(seed) % 2, address = own_or_other(node, seed);

	if (rand_r(seed) % 5 == 0)
		*out = '\0';
	else if (lease)
		snprintf(out, size,
			 LEASE("n%1$u",
			       "weft.io/current-key: '%2$u', weft.io/key-%2$u: '%3$s', "
			       "weft.io/addresses: 10.0.0.1%1$u 10.0.%4$u.%5$u 10.0.0.1%4$u"),
			 node, slot, wireguard_key_text(&key), address, 100 + rand_r(seed) % 3);
	else
		snprintf(out, size, NODE("n%1$u", "202%1$u", "%2$u.0.0.1%3$u"), node,
			 rand_r(seed) % 25 ? 10 : 250, address);
}

static void assert_same_plan(const struct result *a, const struct result *b)
{
	assert_int_equal(a->table.count, b->table.count);
	assert_memory_equal(a->table.entries, b->table.entries,
			    a->table.count * sizeof(*a->table.entries));
	assert_int_equal(a->peers.count, b->peers.count);
	for (size_t i = 0; i < a->peers.count; i++) {
		assert_int_equal(wireguard_key_compare(&a->peers.items[i], &b->peers.items[i]), 0);
		assert_int_equal(a->peers.items[i].allowed, b->peers.items[i].allowed);
	}
	assert_int_equal(a->members.count, b->members.count);
	for (size_t i = 0; i < a->members.count; i++)
		assert_string_equal(a->members.items[i].fault ?: "",
				    b->members.items[i].fault ?: "");
}

/* As a pass does. Returns whether it could do without a plan of the whole cluster. */
static bool follow_change(struct plan_inputs *inputs, const char *name, struct result *held)
{
	struct result whole = {};
	struct route_list table = {};
	int err = plan_member(inputs, name, &held->members, &held->peers);

	inputs->previous = &held->table;
	plan_afresh(inputs, &whole, &whole.table);
	if (!err)
		err = plan_changed_paths(inputs, &held->members, &table);
	if (err == -EAGAIN) {
		route_list_clear(&table);
		plan_afresh(inputs, held, &table);
	}
	if (err != -EALREADY) {
		route_list_clear(&held->table);
		held->table = table;
	}
	assert_same_plan(held, &whole);
	members_clear(&whole.members);
	free(whole.peers.items);
	route_list_clear(&whole.table);
	return err != -EAGAIN;
}

static void following_each_change_equals_planning_afresh(void **state)
{
	struct wireguard_peer shaken[RANDOM_NODES];
	struct device devices[WIREGUARD_SLOTS] = { { .created_s = 1,
						     .state.peers.items = shaken } };
	struct ip_prefix range;
	struct plan_inputs inputs = { .node_name = "self",
				      .namespace = "default",
				      .devices = devices,
				      .pod_ranges = &range,
				      .pod_range_count = 1 };
	char objects[2 * RANDOM_NODES][512] = {}, name[8];
	unsigned int seed = 1, followed = 0, steps = 1000;
	struct result held = {};

	assert_int_equal(prefix_parse("10.0.0.0/16", &range), 0);
	for (unsigned int step = 0; step < steps; step++) {
		unsigned int changed = rand_r(&seed) % ARRAY_SIZE(objects);
		AUTO(store_free) struct store *store = NULL;
		char text[sizeof(objects)] = "";
		struct parse_error error;

		/* Handshakes come and go, but never decide between two claims to one key. */
		for (unsigned int node = 0; node < RANDOM_NODES; node++)
			shaken[node] = (struct wireguard_peer){ .key = key_of(node, 0),
								.handshake_s = rand_r(&seed) % 8 };
		devices[0].state.peers.count = RANDOM_NODES;
		draw_object(objects[changed], sizeof(*objects), changed / 2, changed % 2, &seed);
		for (size_t i = 0; i < ARRAY_SIZE(objects); i++)
			text_append(text, sizeof(text), "%s", objects[i]);
		assert_int_equal(store_new(&store), 0);
		assert_int_equal(store_load_text(store, text, &error), 0);
		inputs.store = store;
		snprintf(name, sizeof(name), "n%u", changed / 2);
		followed += follow_change(&inputs, name, &held);
	}
	assert_in_range(followed, steps / 3, steps - 50);
	members_clear(&held.members);
	free(held.peers.items);
	route_list_clear(&held.table);
}

static void keys_are_read_and_written_as_wg_does(void **state)
{
	static const char *const bad[] = {
		"",
		"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8= ",
		"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8",
		"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh9=",
		"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=",
	};
	struct wireguard_key key;

	assert_int_equal(wireguard_key_parse(KEY_A, &key), 0);
	for (size_t i = 0; i < WIREGUARD_KEY_SIZE; i++)
		assert_int_equal(key.bytes[i], i);
	memset(&key, 0xff, sizeof(key));
	assert_string_equal(wireguard_key_text(&key), KEY_B);
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_int_equal(wireguard_key_parse(bad[i], &key), -EINVAL);
}

static void a_padded_packet_fits_the_uplink(void **state)
{
	assert_int_equal(wireguard_pod_mtu(1500), 1390);
	assert_int_equal(wireguard_pod_mtu(3900), 3790);
	for (uint32_t mtu = 1280; mtu <= 9000; mtu++) {
		uint32_t padded = (wireguard_pod_mtu(mtu) + TUNNEL_OVERHEAD + 15) / 16 * 16;

		assert_in_range(padded + WIREGUARD_OVERHEAD, mtu - 15, mtu);
	}
}

/* The context has no socket, so this would crash if it tried to remove the peer. */
static void an_unwanted_peer_stays_until_its_packets_have_drained(void **state)
{
	struct wireguard_peer peer = {};
	struct device device = { .state.peers = { &peer, 1 } };
	struct device_context context = {};

	assert_int_equal(
		device_prune_peers(&context, &device, &(struct wireguard_peers){}, UINT64_MAX), 0);
	assert_int_equal(device.state.peers.count, 1);
	assert_true(peer.remove_at_ms > monotonic_ms());
	assert_int_equal(device_prune_peers(&context, &device, &device.state.peers, UINT64_MAX), 0);
	assert_int_equal(peer.remove_at_ms, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_address_gets_the_right_path),
		cmocka_unit_test(following_each_change_equals_planning_afresh),
		cmocka_unit_test(keys_are_read_and_written_as_wg_does),
		cmocka_unit_test(an_unwanted_peer_stays_until_its_packets_have_drained),
		cmocka_unit_test(a_padded_packet_fits_the_uplink),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
