/* Every drop reason, provoked, and policy. */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "test/bpf/flows.h"
#include "test/bpf/names.h"

#define SET_IN 1
#define SET_OUT 2
#define ALLOW DECISION(VERDICT_ALLOW, 7)
#define PLAIN ((struct frontend_value){})

static void isolate_a(void)
{
	rig_endpoint("a", LINK_A, SET_IN, SET_OUT, 0);
}

static void allow_b_in_and_c_out(void)
{
	rig_rule(SET_IN, "b", IPPROTO_TCP, 80, ALLOW);
	rig_rule(SET_OUT, "c", IPPROTO_TCP, 8080, ALLOW);
}

static void allow_all_but_b(void)
{
	rig_rule(SET_IN, NULL, 0, 0, ALLOW);
	rig_rule(SET_IN, "b", 0, 0, DECISION(VERDICT_DENY, 9));
}

static void allow_n2_in(void)
{
	rig_rule(SET_IN, "n2", 0, 0, ALLOW);
}

static void allow_the_world_port_81(void)
{
	struct rule_key key = { RULE_BITS_CLASS, SET_IN,
				.variant = frame_family == FAMILY_V4 ? VARIANT_FORWARDED_V4
								     : VARIANT_FORWARDED_V6 };
	uint32_t isolated = DECISION(VERDICT_ISOLATED, 0), allow = ALLOW;

	assert_int_equal(table_put(rig, TABLE_RULES, &key, &isolated), 0);
	key.bits = RULE_BITS_PORT;
	key.proto = IPPROTO_UDP;
	key.port[1] = 81;
	assert_int_equal(table_put(rig, TABLE_RULES, &key, &allow), 0);
	datapath_commit(rig);
}

static void deny_a_itself(void)
{
	rig_rule(SET_IN, "a", 0, 0, DECISION(VERDICT_DENY, 9));
}

static void allow_fragments_in(void)
{
	rig_rule(SET_IN, "b", RULE_PROTO_FRAGMENT, 0, ALLOW);
}

static void send_a_to_x_by_no_gateway(void)
{
	struct egress_key key = { EGRESS_SOURCE_BITS + ADDR_BITS,
				  egress_source(rig_ifindex[LINK_A], frame_family),
				  host_named("x") };
	struct egress_choice choice = { .id = EGRESS_ID_MAX };

	assert_int_equal(table_put(rig, TABLE_EGRESS, &key, &choice), 0);
	datapath_commit(rig);
}

static void reject(void)
{
	datapath_node(rig)->flags |= NODE_REJECT_DENIED;
}

static void block_imds(void)
{
	rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, ENDPOINT_NO_IMDS);
	datapath_node(rig)->flags |= NODE_BLOCK_IMDS;
}

static void services(void)
{
	struct source_key source = { 32 + ADDR_BITS, 1, host_named("y") };

	rig_service("svc", 80, IPPROTO_TCP, "c:8080", PLAIN);
	rig_service("svc", 81, IPPROTO_TCP, "a:8080", PLAIN);
	rig_service("svc", 82, IPPROTO_TCP, "", PLAIN);
	rig_service("svc", 83, IPPROTO_UDP, "n2:8472", PLAIN);
	rig_service("svc", 84, IPPROTO_SCTP, "c:8080", PLAIN);
	rig_service("lb", 80, IPPROTO_TCP, "b:8080", (struct frontend_value){ .source_set = 1 });
	assert_int_equal(table_put(rig, TABLE_SOURCES, &source, ""), 0);
}

static void platform_services(void)
{
	rig_service("svc", 80, IPPROTO_TCP, "168.63.129.16:32526", PLAIN);
	rig_service("svc", 81, IPPROTO_TCP, "169.254.169.254:80", PLAIN);
}

static void table_is_all_established(void)
{
	rig->usage->counts.established = RIG_FLOWS;
}

static void a_is_at_its_quota(void)
{
	rig->usage->counts.established = RIG_FLOWS * 7 / 8;
	rig->usage->counts.bucket_established[BUCKET_CLIENT_POD + rig_ifindex[LINK_A]] =
		RIG_FLOWS * 7 / 8;
}

static void service_range(void)
{
	rig_route("svc2", ROUTE_SERVICES, NULL);
}

static void node_lacks_the_family(void)
{
	datapath_node(rig)->uplink[0].addr[frame_family] = (struct ip_addr){};
}

static void encrypted_path(const char *host, enum route_kind kind, uint8_t flags)
{
	struct route_value path = { host_v4("n2"), kind, flags, 0 };
	struct ip_addr addr = host_named(host);
	struct ip_prefix key = prefix_of_addr(&addr);

	assert_int_equal(table_put(rig, TABLE_ENCRYPTED, &key, &path), 0);
	datapath_advance(rig);
}

static void allow_cleartext_without_a_key(void)
{
	datapath_node(rig)->encryption = ENCRYPTION_OPTIONAL;
	encrypted_path("n2", ROUTE_NODE, 0);
	encrypted_path("10.224.0.12", ROUTE_NODE, 0);
	encrypted_path("c", ROUTE_PODS, 0);
	encrypted_path("y", ROUTE_UNASSIGNED, 0);
	rig_service("lb", 81, IPPROTO_TCP, "n2:8080", PLAIN);
	rig_service("lb", 82, IPPROTO_UDP, "c:8080", PLAIN);
}

static void require_encryption(void)
{
	allow_cleartext_without_a_key();
	datapath_node(rig)->encryption = ENCRYPTION_REQUIRED;
}

static void learn_key(void)
{
	encrypted_path("10.224.0.12", ROUTE_NODE, PATH_ENCRYPTED);
}

/* clang-format off */
static const struct script scripts[] = {
	SCRIPT("without its egress gateway, a flow does not leave by its own node",
	       SEND_AS(FROM_A, "udp a:5000 > x:6", TO_WIRE, "udp n1:5000 > x:6"),
	       THEN(send_a_to_x_by_no_gateway),
	       DROP(FROM_A, "udp a:5000 > x:6", NO_EGRESS_GATEWAY),
	       DROP(FROM_A, "tcp a:5000 > x:6 S", NO_EGRESS_GATEWAY),
	       SEND_AS(FROM_A, "udp a:5000 > y:6", TO_WIRE, "udp n1:5000 > y:6"),
	       THEN(isolate_a), DROP(FROM_A, "udp a:5001 > x:6", POLICY_DENIED)),
	SCRIPT("without a key nothing of a pod's or a Service's goes to another node",
	       THEN(require_encryption),
	       DROP(FROM_A, "udp a:5 > c:6", NO_ENCRYPTION_KEY),
	       DROP(FROM_A, "udp a:5 > n2:6", NO_ENCRYPTION_KEY),
	       DROP(FROM_A, "udp a:5 > n3:6", NO_ENCRYPTION_KEY),
	       DROP(HOST_TO_TUNNEL, "udp n1:5 > c:6", NO_ENCRYPTION_KEY),
	       DROP(HOST_TO_WIRE, "udp n1:7 > c:6", NO_ENCRYPTION_KEY),
	       DROP(FROM_WIRE, "tcp x:5 > lb:81 S", NO_ENCRYPTION_KEY),
	       DROP(HOST_TO_WIRE, "refused n1 > n2 : udp n2:5 > n1:8472", NO_ENCRYPTION_KEY),
	       SEND(HOST_TO_WIRE, "udp n1:5 > n2:6", UNTOUCHED),
	       DROP(HOST_TO_WIRE, "udp n1:5 > y:6", NO_ENCRYPTION_KEY),
	       SEND_AS(FROM_A, "udp a:5 > x:6", TO_WIRE, "udp n1:? > x:6")),
	SCRIPT("the host sends nothing to what may be a pod, until that has sent cleartext",
	       THEN(require_encryption),
	       DROP(HOST_TO_WIRE, "udp n1:5 > y:53", NO_ENCRYPTION_KEY),
	       DROP(HOST_TO_WIRE, "tcp n1:5 > y:443 S", NO_ENCRYPTION_KEY),
	       DROP(FROM_WIRE, "udp y:5 > a:6", UNENCRYPTED_TRAFFIC),
	       DROP(HOST_TO_WIRE, "tcp n1:5 > y:443 A", NO_ENCRYPTION_KEY),
	       SEND(FROM_WIRE, "tcp y:5 > n1:22 S", UNTOUCHED),
	       SEND(HOST_TO_WIRE, "tcp n1:22 > y:5 SA", UNTOUCHED),
	       SEND(HOST_TO_WIRE, "udp n1:5 > y:53", UNTOUCHED)),
	SCRIPT("cleartext that should have been encrypted is refused",
	       THEN(require_encryption),
	       DROP(FROM_N2, "udp c:5 > a:6", UNENCRYPTED_TRAFFIC),
	       DROP(FROM_DEVICE, "udp c:5 > a:6", UNENCRYPTED_TRAFFIC),
	       DROP(FROM_WIRE, "udp c:5 > n1:6", UNENCRYPTED_TRAFFIC),
	       DROP(FROM_WIRE, "udp c:5 > n1:6 later", UNENCRYPTED_TRAFFIC),
	       DROP(FROM_WIRE, "udp n2:5 > a:6", UNENCRYPTED_TRAFFIC),
	       DROP(FROM_WIRE, "udp y:5 > a:6", UNENCRYPTED_TRAFFIC),
	       SEND(FROM_WIRE, "udp n2:5 > n1:6", UNTOUCHED),
	       SEND(FROM_WIRE, "udp y:5 > n1:6", UNTOUCHED)),
	SCRIPT("a connection from before encryption is refused too, and XDP leaves it to tc",
	       THEN(allow_cleartext_without_a_key),
	       SEND_AS(FROM_WIRE, "udp x:5 > lb:82", TO_N2, "udp n1:? > c:8080 world"),
	       SEND(FROM_DEVICE, "udp c:8080 > n1:$", DROPPED),
	       THEN(require_encryption),
	       DROP(FROM_WIRE, "udp x:5 > lb:82", NO_ENCRYPTION_KEY),
	       SEND(XDP_FROM_WIRE, "udp x:5 > lb:82", UNTOUCHED),
	       SEND(XDP_FROM_N2, "udp c:8080 > n1:$", UNTOUCHED),
	       DROP(FROM_N2, "udp c:8080 > n1:$", UNENCRYPTED_TRAFFIC)),
	SCRIPT_V4("an old pod's TCP is told the MTU of the encrypted path",
	       THEN(require_encryption), THEN(learn_key),
	       ANSWER(FROM_A, "tcp a:5 > c:6 A size=1391", PACKET_TOO_BIG,
		      "toobig c > a mtu=1390 : tcp a:5 > c:6 A size=1391")),
	SCRIPT("a pod cannot forge its source",
	       DROP(FROM_A, "udp b:5 > c:6", INVALID_SOURCE_IP),
	       DROP(FROM_A, "udp n1:5 > x:6", INVALID_SOURCE_IP),
	       DROP(FROM_A, "udp b:5 > c:6 later", INVALID_SOURCE_IP),
	       DROP(FROM_A, "refused b > c : udp c:5 > b:6", INVALID_SOURCE_IP)),
	SCRIPT("an isolated pod gets and sends only what is allowed, and the replies",
	       THEN(isolate_a), THEN(allow_b_in_and_c_out), THEN(services),
	       DROP(FROM_B, "tcp b:5 > a:81 S", POLICY_DENIED),
	       DROP(FROM_B, "udp b:5 > a:80", POLICY_DENIED),
	       DROP(FROM_B, "ping b:80 > a", POLICY_DENIED),
	       DROP(FROM_DEVICE, "tcp c:5 > a:80 S", POLICY_DENIED),
	       DROP(FROM_A, "tcp a:5 > d:8080 S", POLICY_DENIED),
	       DROP(FROM_A, "tcp a:5 > d:8080 A", POLICY_DENIED),
	       SEND(FROM_B, "tcp b:5 > a:80 S", TO_A),
	       SEND(FROM_A, "tcp a:80 > b:5 SA", TO_B),
	       SEND_AS(FROM_A, "tcp a:5 > svc:80 S", TO_N2, "tcp a:5 > c:8080 S"),
	       SEND_AS(FROM_N2, "tcp c:8080 > a:5 SA", TO_A, "tcp svc:80 > a:5 SA")),
	SCRIPT("a peer's own rule comes before the rule for everyone",
	       THEN(isolate_a), THEN(allow_all_but_b),
	       DROP(FROM_B, "udp b:5 > a:6", POLICY_DENY),
	       SEND(FROM_N2, "udp c:5 > a:6", TO_A)),
	SCRIPT("the node gets in from any address, but what it forwards does not",
	       THEN(isolate_a),
	       SEND(HOST_TO_A, "tcp y:5 > a:80 S", TO_A),
	       SEND(FROM_A, "tcp a:80 > y:5 SA", UNTOUCHED),
	       DROP(FORWARDED_TO_A, "tcp n1:5 > a:80 S", POLICY_DENIED)),
	SCRIPT("a revoked connection stops both ways, and goes on if it is allowed again",
	       SEND(FROM_B, "tcp b:5 > a:80 S", TO_A),
	       SEND(FROM_A, "tcp a:80 > b:5 SA", TO_B),
	       SEND(FROM_B, "tcp b:5 > a:80 A", TO_A),
	       THEN(isolate_a),
	       DROP(FROM_A, "tcp a:80 > b:5 A", POLICY_DENIED),
	       DROP(FROM_B, "tcp b:5 > a:80 A", POLICY_DENIED),
	       THEN(allow_b_in_and_c_out),
	       SEND(FROM_A, "tcp a:80 > b:5 A", TO_B)),
	SCRIPT("a pod reaches itself through a Service unless a rule denies it",
	       THEN(isolate_a), THEN(services),
	       SEND_AS(FROM_A, "tcp a:5000 > svc:81 S", TO_A, "tcp n1:5000 > a:8080 S"),
	       THEN(deny_a_itself),
	       DROP(FROM_A, "tcp a:5001 > svc:81 S", POLICY_DENY)),
	SCRIPT("a denial can be answered",
	       THEN(isolate_a), THEN(reject),
	       ANSWER(FROM_B, "tcp b:5 > a:80 S", POLICY_DENIED, "tcp a:80 > b:5 RA seq=0 ack=1001"),
	       ANSWER(FROM_A, "udp a:5 > x:6", POLICY_DENIED, "prohibited x > a : udp a:5 > x:6"),
	       DROP(FROM_B, "tcp b:5 > a:80 R", POLICY_DENIED)),
	SCRIPT("no fragment reaches a denied port",
	       THEN(isolate_a),
	       DROP(FROM_B, "udp b:5 > a:6 later", FIRST_LOGICAL_DATAGRAM_FRAGMENT_NOT_FOUND),
	       THEN(allow_fragments_in),
	       SEND(FROM_B, "udp b:5 > a:6 later", TO_A),
	       DROP(FROM_B, "udp b:5 > a:6 first", POLICY_DENIED),
	       DROP(FROM_B, "udp b:5 > a:6 later", POLICY_DENIED),
	       DROP(FROM_B, "udp b:5 > x:6 later", FIRST_LOGICAL_DATAGRAM_FRAGMENT_NOT_FOUND)),
	SCRIPT("a forwarded client is its node until the rules tell them apart, and stays the world",
	       THEN(isolate_a), THEN(allow_n2_in),
	       SEND(FROM_N2, "udp n2:5 > a:80 world", TO_A),
	       SEND(FROM_N2, "udp n2:6 > a:80", TO_A),
	       THEN(allow_the_world_port_81),
	       DROP(FROM_A, "udp a:80 > n2:5", POLICY_DENIED),
	       DROP(FROM_DEVICE, "udp n2:5 > a:80 world", POLICY_DENIED),
	       SEND(FROM_N2, "udp n2:6 > a:80", TO_A),
	       SEND(FROM_N2, "udp n2:7 > a:81 world", TO_A),
	       SEND(FROM_A, "udp a:81 > n2:7", TO_N2),
	       SEND(FROM_N2, "udp n2:8 > a:80 world", UNTOUCHED),
	       DROP(FROM_DEVICE, "udp n2:8 > a:80 world", POLICY_DENIED),
	       DROP(FROM_DEVICE, "udp n2:9 > a:80 first world", POLICY_DENIED),
	       SEND(FROM_DEVICE, "udp n2:10 > a:81 world", DROPPED),
	       SEND(FROM_DEVICE, "udp n2:11 > a:80", DROPPED)),
	SCRIPT("source routes are refused",
	       DROP(FROM_A, "udp a:5 > b:6 routed", INVALID_PACKET_DROPPED),
	       DROP(FORWARDED_TO_A, "udp x:5 > a:6 routed", INVALID_PACKET_DROPPED)),
	SCRIPT("addresses that lead nowhere",
	       DROP(FROM_A, "udp a:5 > vacant:6", STALE_OR_UNROUTABLE_IP),
	       DROP(FROM_DEVICE, "udp c:5 > x:6", STALE_OR_UNROUTABLE_IP),
	       DROP(FROM_A, "udp a:5 > nowhere:6", FIB_LOOKUP_FAILED)),
	SCRIPT("established connections leave no room for another",
	       THEN(a_is_at_its_quota),
	       DROP(FROM_A, "tcp a:5 > c:6 S", CONNECTION_QUOTA_EXCEEDED),
	       SEND(FROM_B, "tcp b:5 > c:6 S", TO_N2),
	       THEN(table_is_all_established),
	       DROP(FROM_B, "tcp b:6 > c:6 S", CT_MAP_INSERTION_FAILED)),
	SCRIPT("what a Service refuses",
	       THEN(services),
	       ANSWER(FROM_A, "tcp a:5 > svc:82 S", SERVICE_BACKEND_NOT_FOUND, "tcp svc:82 > a:5 RA seq=0 ack=1001"),
	       ANSWER(FROM_A, "tcp a:5 > svc:80 A size=200", CONNECTION_NOT_FOUND, "tcp svc:80 > a:5 R seq=1001"),
	       DROP(FROM_A, "sctp a:5 > svc:84 first", PORT_TRANSLATION_UNSUPPORTED),
	       DROP(FROM_WIRE, "tcp x:5000 > lb:80 S", DENIED_BY_LB_SRC_RANGE_CHECK),
	       SEND_AS(FROM_WIRE, "tcp y:5000 > lb:80 S", TO_B, "tcp n1:5000 > b:8080 S")),
	SCRIPT("an unallocated address of the Service range is refused to pods and to the host",
	       THEN(service_range),
	       ANSWER(FROM_A, "tcp a:5 > svc2:80 S", SERVICE_NOT_FOUND, "tcp svc2:80 > a:5 RA seq=0 ack=1001"),
	       ANSWER(FROM_A, "udp a:5 > svc2:53", SERVICE_NOT_FOUND, "refused svc2 > a : udp a:5 > svc2:53"),
	       ANSWER(HOST_TO_WIRE, "tcp n1:5 > svc2:80 S", SERVICE_NOT_FOUND, "tcp svc2:80 > n1:5 RA seq=0 ack=1001")),
	SCRIPT("multicast is counted",
	       DROP(FROM_A, "gre a > everyone", MULTICAST_UNSUPPORTED)),
	SCRIPT_V4("so is broadcast",
	       DROP(FROM_A, "udp any:68 > 255.255.255.255:67", MULTICAST_UNSUPPORTED)),
	SCRIPT("source NAT with no port or no address",
	       SEND_AS(FROM_A, "gre a > x", TO_WIRE, "gre n1 > x"),
	       DROP(FROM_B, "gre b > x", NO_MAPPING_FOR_NAT_MASQUERADE),
	       THEN(node_lacks_the_family),
	       DROP(FROM_A, "udp a:5 > x:6", NO_MAPPING_FOR_NAT_MASQUERADE)),
	SCRIPT("the sender hears of a spent hop limit or an oversized packet",
	       ANSWER(FROM_A, "udp a:5 > c:6 ttl=1", TTL_EXCEEDED, "expired n1 > a : udp a:5 > c:6 ttl=1"),
	       ANSWER(FROM_A, "ping a:5 > c size=1451", PACKET_TOO_BIG, "toobig c > a mtu=1450 : ping a:5 > c size=1451")),
	SCRIPT("the tunnel admits only the sources that its sender owns",
	       DROP(FROM_DEVICE, "udp b:5 > a:6", TUNNEL_SOURCE_MISMATCH),
	       DROP(FROM_DEVICE, "udp n3:5 > a:6", TUNNEL_SOURCE_MISMATCH),
	       DROP(FROM_DEVICE, "udp x:5 > n1:6", TUNNEL_SOURCE_MISMATCH)),
	SCRIPT("no pod reaches a tunnel port",
	       THEN(services),
	       DROP(FROM_A, "udp a:5 > n1:8472", TUNNEL_PORT_BLOCKED),
	       DROP(FROM_A, "udp a:5 > n2:8472", TUNNEL_PORT_BLOCKED),
	       DROP(FROM_A, "udp a:5 > x:8472", TUNNEL_PORT_BLOCKED),
	       DROP(FROM_WIRE, "udp x:5 > svc:83", TUNNEL_PORT_BLOCKED),
	       SEND(FROM_A, "udp a:5 > c:8472", TO_N2)),
	SCRIPT_V4("the wireserver's HTTP ports are closed to pods, and its DNS is open",
	       THEN(platform_services),
	       DROP(FROM_A, "tcp a:5 > 168.63.129.16:80 S", WIRESERVER_BLOCKED),
	       DROP(FROM_A, "tcp a:5 > 168.63.129.16:80 A options", WIRESERVER_BLOCKED),
	       DROP(FROM_A, "tcp a:5 > svc:80 S", WIRESERVER_BLOCKED),
	       DROP(FROM_WIRE, "tcp x:5 > svc:80 S", WIRESERVER_BLOCKED),
	       DROP(FORWARDED_TO_WIRE, "tcp n1:5 > 168.63.129.16:80 S", WIRESERVER_BLOCKED),
	       SEND_AS(FROM_A, "tcp a:5000 > 168.63.129.16:53 S", TO_WIRE, "tcp n1:5000 > 168.63.129.16:53 S"),
	       SEND(HOST_TO_WIRE, "tcp n1:5 > 168.63.129.16:80 S", UNTOUCHED)),
	SCRIPT_V4("IMDS can be closed to a pod",
	       THEN(platform_services), THEN(block_imds),
	       DROP(FROM_A, "tcp a:5 > 169.254.169.254:80 S", IMDS_BLOCKED),
	       DROP(FROM_A, "tcp a:5 > svc:81 S", IMDS_BLOCKED),
	       DROP(FROM_WIRE, "tcp x:5 > svc:81 S", IMDS_BLOCKED),
	       DROP(FORWARDED_TO_WIRE, "tcp n1:5 > 169.254.169.254:80 S", IMDS_BLOCKED),
	       SEND_AS(FROM_B, "tcp b:5000 > 169.254.169.254:80 S", TO_WIRE, "tcp n1:5000 > 169.254.169.254:80 S")),
	SCRIPT("the kernel will not shrink an aggregate of no known kind",
	       { FROM_N2, "tcp c:5 > a:6 S size=1000", .drop = DROP_PACKET_REWRITE_FAILED, .gso_size = 500 }),
	SCRIPT("an ICMP error about nothing",
	       DROP(FROM_WIRE, "refused x > a : udp a:5 > x:6", UNRELATED_ICMP_ERROR)),
};
/* clang-format on */

static void expect_drop(enum entrance from, struct frame *frame, enum drop why)
{
	uint64_t before = rig_counters().drop_packets[why];

	assert_int_equal(step_send_frame(from, frame, 0), TC_ACT_SHOT);
	assert_int_equal(rig_counters().drop_packets[why], before + 1);
}

static void other_ethernet_protocols_are_dropped(void)
{
	struct frame frame;

	frame_build(&frame, "udp a:5 > b:6", 64);
	frame.bytes[12] = 0x81;
	frame.bytes[13] = 0x00;
	expect_drop(FROM_A, &frame, DROP_UNSUPPORTED_L3_PROTOCOL);
}

static void headers_that_mislead_are_dropped(void)
{
	struct ip_addr mapped = addr_from_v4(host_v4("a"));
	struct frame frame;

	frame_build(&frame, "tcp a:5 > b:6 S", 64);
	frame.size--;
	expect_drop(FROM_A, &frame, DROP_INVALID_PACKET_DROPPED);

	/* A first fragment that ends before the ports, which the frame's padding seems to hold. */
	frame_build(&frame, "udp a:5 > b:6 first", 64);
	frame.bytes[ETHERNET_SIZE + (frame_family == FAMILY_V4 ? 3 : 5)] -= 32;
	expect_drop(FROM_A, &frame, DROP_INVALID_PACKET_DROPPED);

	frame_build(&frame, "udp a:5 > b:6", 64);
	if (frame_family == FAMILY_V4)
		frame.bytes[ETHERNET_SIZE + 9] = RULE_PROTO_FRAGMENT;
	else
		memcpy(frame.bytes + ETHERNET_SIZE + 8, &mapped, sizeof(mapped));
	expect_drop(FROM_A, &frame, DROP_INVALID_PACKET_DROPPED);
}

/* Nothing takes packets out of this queue. */
static void a_full_bandwidth_queue_drops_only_the_flow_that_fills_it(void)
{
	struct shaper_value shaper = { .config = { .entrance = 1, .limit = 2, .stall_ticks = 60 } };
	uint32_t key = shaper_key(rig_ifindex[LINK_A], SHAPER_EGRESS);
	uint64_t before = rig_counters().drop_packets[DROP_BANDWIDTH_EXCEEDED];
	struct rig_run run = { .program = "weft_shape_out", .link = LINK_A };
	struct frame frame;
	int ahead = 0;

	assert_int_equal(table_put(rig, TABLE_SHAPERS, &key, &shaper), 0);
	frame_build(&frame, "udp a:5 > b:6", 64);
	for (int i = 0; i < 3; i++, run.mark = 0)
		assert_int_equal(rig_run(&run, &frame), i < 2 ? TC_ACT_REDIRECT : TC_ACT_SHOT);
	assert_int_equal(rig_counters().drop_packets[DROP_BANDWIDTH_EXCEEDED], before + 1);

	/* Other flows go ahead until their share is spent. One in 512 has the first's hash. */
	for (int port = 1000; port < 1200; port++, run.mark = 0) {
		char text[32];

		snprintf(text, sizeof(text), "udp a:%d > b:6", port);
		frame_build(&frame, text, 64);
		ahead += rig_run(&run, &frame) == TC_ACT_REDIRECT;
	}
	assert_in_range(ahead, SHAPER_PRIORITY_MAX / 2, SHAPER_PRIORITY_MAX);
}

static void queries_are_held_to_the_allowed_names(void)
{
	struct message query = query_for("example.org");

	names_allow("example.com");
	names_filter("example.com");
	assert_int_equal(send_bytes(FROM_A, query.bytes, query.size, NULL, "udp a:5 > c:53"),
			 DROP_DNS_QUERY_DENIED);
	assert_int_equal(send_bytes(FROM_A, query.bytes, 5, NULL, "udp a:5 > c:53"),
			 DROP_DNS_UNREADABLE);
}

static void a_syn_that_vanishes_in_the_hosts_stack_is_reported_once(void)
{
	struct ip_addr imds = host_named("169.254.169.254");
	struct ip_prefix range = prefix_of_addr(&imds);
	uint64_t before = rig_counters().drop_packets[DROP_DROPPED_BY_HOST];
	struct frame frame;

	if (frame_family != FAMILY_V4)
		return;
	assert_int_equal(table_put(rig, TABLE_ROUTES, &range,
				   &(struct route_value){ .flags = ROUTE_VIA_HOST }),
			 0);
	datapath_node(rig)->report_ticks = 1000;
	step_send(FROM_A, "tcp a:5 > 169.254.169.254:80 S", &frame);
	step_send(FROM_A, "tcp a:5 > 169.254.169.254:80 S", &frame);
	if (entrance_exists(A_FORWARDED_TO_WIRE)) {
		step_send(FROM_A, "tcp a:6 > 169.254.169.254:80 S", &frame);
		step_send(A_FORWARDED_TO_WIRE, "tcp a:6 > 169.254.169.254:80 S", &frame);
	}
	step_send(FROM_A, "tcp a:7 > n1:80 S", &frame);
	rig_age(2);
	rig_sweep();
	rig_sweep();
	assert_int_equal(ntohs(only_event(EVENT_DROP).key.tuple.sport), 5);
	assert_int_equal(rig_counters().drop_packets[DROP_DROPPED_BY_HOST], before + 2);
}

static void every_reason_has_been_provoked(void)
{
	struct counters counters = rig_counters();

	for (enum drop why = 1; why < DROP_COUNT; why++)
		if (!counters.drop_packets[why] || !counters.drop_bytes[why])
			fail_msg("nothing provokes drop reason %d", why);
}

static const struct scenario scenarios[] = {
	SCENARIO(other_ethernet_protocols_are_dropped),
	SCENARIO(headers_that_mislead_are_dropped),
	SCENARIO(a_full_bandwidth_queue_drops_only_the_flow_that_fills_it),
	SCENARIO(queries_are_held_to_the_allowed_names),
	SCENARIO(a_syn_that_vanishes_in_the_hosts_stack_is_reported_once),
	SCENARIO(every_reason_has_been_provoked),
};

int main(void)
{
	return scripts_main("drops", scripts, ARRAY_SIZE(scripts), scenarios,
			    ARRAY_SIZE(scenarios));
}
