/* Routing, the tunnel, masquerade, MTU and fragments. */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>

#include "test/bpf/script.h"

static void without_overlay(void)
{
	datapath_node(rig)->tunnel_ifindex = 0;
	rig_route("c", ROUTE_PODS, NULL);
	rig_route("n2", ROUTE_NODE, NULL);
	rig_route("y", ROUTE_NATIVE, NULL);
}

static void block_moves_to_n3(void)
{
	rig_route("c", ROUTE_PODS, "n3");
}

static void address_of_a_moves_to_link_b(void)
{
	rig_endpoint("a", LINK_B, RULE_SET_NONE, RULE_SET_NONE, 0);
}

static void capture_a(void)
{
	rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, ENDPOINT_CAPTURE);
}

static void tick_passes(void)
{
	rig_age(1);
}

static void port_is_new_and_ordinary(void)
{
	assert_true(frame_port >= 1024 && (frame_port < 30000 || frame_port > 32767));
	assert_int_not_equal(frame_port, 65330);
}

static void port_is_privileged(void)
{
	assert_in_range(frame_port, 1, 1023);
}

/* clang-format off */
static const struct script scripts[] = {
	SCRIPT("pods of one node talk directly",
	       SEND(FROM_A, "tcp a:40000 > b:80 S", TO_B),
	       SEND(FROM_B, "tcp b:80 > a:40000 SA", TO_A),
	       SEND(FROM_A, "tcp a:40000 > b:80 A", TO_B),
	       SEND(FROM_A, "tcp a:40000 > b:80 A size=1450", TO_B),
	       SEND(FROM_A, "udp a:5 > b:6 options", TO_B),
	       SEND(FROM_A, "gre a > b", TO_B)),
	SCRIPT("pods of two nodes talk through the tunnel",
	       SEND(FROM_A, "tcp a:40000 > c:80 S", TO_N2),
	       SEND(FROM_N2, "tcp c:80 > a:40000 SA", TO_A),
	       SEND(FROM_A, "tcp a:40000 > c:80 A size=1450", TO_N2),
	       SEND(FROM_N2, "tcp c:80 > a:40000 A size=999", TO_A),
	       THEN(tick_passes),
	       SEND(FROM_A, "tcp a:40000 > c:80 A", TO_N2),
	       SEND(FROM_N2, "udp c:5 > b:6", TO_B),
	       SEND(FROM_B, "udp b:6 > c:5", TO_N2)),
	SCRIPT("pods and nodes keep both addresses",
	       SEND(FROM_A, "tcp a:40000 > n1:22 S", UNTOUCHED),
	       SEND(HOST_TO_A, "tcp n1:22 > a:40000 SA", TO_A),
	       SEND(FROM_A, "tcp a:40000 > n2:22 S", TO_N2),
	       SEND(FROM_N2, "tcp n2:22 > a:40000 SA", TO_A),
	       SEND(HOST_TO_TUNNEL, "tcp n1:40000 > c:80 S", TO_DEVICE),
	       SEND(FROM_N2, "tcp c:80 > n1:40000 SA", UNTOUCHED)),
	SCRIPT("the host's own traffic is left alone",
	       SEND(HOST_TO_WIRE, "tcp n1:40000 > x:80 S", UNTOUCHED),
	       SEND(FROM_WIRE, "tcp x:80 > n1:40000 SA", UNTOUCHED),
	       SEND(FROM_WIRE, "udp x:5 > n1:6 routed", UNTOUCHED),
	       SEND(FROM_WIRE, "udp x:5 > n1:6 later", UNTOUCHED),
	       SEND(FROM_WIRE, "udp x:5 > n1:6 first", UNTOUCHED),
	       SEND(FROM_WIRE, "refused x > n1 : udp n1:5 > x:6", UNTOUCHED),
	       SEND(HOST_TO_WIRE, "refused n1 > x : udp x:5 > n1:6", UNTOUCHED)),
	SCRIPT("what the stack forwards into the tunnel gets a source that this node owns",
	       SEND_AS(FORWARDED_TO_TUNNEL, "tcp x:40000 > c:80 S", TO_DEVICE, "tcp n1:40000 > c:80 S world"),
	       DROP(FORWARDED_TO_TUNNEL, "tcp a:40000 > c:80 S", INVALID_SOURCE_IP),
	       DROP(FORWARDED_TO_A, "tcp b:40000 > a:80 S", INVALID_SOURCE_IP)),
	SCRIPT("a tunnelled packet from the wrong node is not delivered, even on a known flow",
	       SEND(FROM_N3, "udp c:5 > a:6", UNTOUCHED),
	       SEND(FROM_N2, "udp c:5 > a:6", TO_A),
	       SEND(FROM_N3, "udp c:5 > a:6", UNTOUCHED),
	       THEN(block_moves_to_n3),
	       SEND(FROM_N2, "udp c:5 > a:6", UNTOUCHED),
	       SEND(FROM_N3, "udp c:5 > a:6", TO_A)),
	SCRIPT("a pod's flow cannot be used from another link",
	       SEND(FROM_A, "udp a:5 > c:6", TO_N2),
	       DROP(FROM_B, "udp a:5 > c:6", INVALID_SOURCE_IP),
	       DROP(FROM_WIRE, "udp c:6 > a:5", INVALID_SOURCE_IP),
	       THEN(address_of_a_moves_to_link_b),
	       DROP(FROM_A, "udp a:5 > c:6", INVALID_SOURCE_IP),
	       SEND(FROM_N2, "udp c:6 > a:5", TO_B)),
	SCRIPT("the host hears no link-local chatter from a pod",
	       DROP(FROM_A, "udp a:5353 > everyone:5353", MULTICAST_UNSUPPORTED),
	       DROP(FROM_A, "ping a:1 > everyone", MULTICAST_UNSUPPORTED),
	       SEND(FROM_A, "redirect a > n1", DROPPED),
	       DROP(FROM_A, "udp a:5 > loopback:6", STALE_OR_UNROUTABLE_IP),
	       DROP(FROM_A, "udp a:5 > any:6", STALE_OR_UNROUTABLE_IP)),
	SCRIPT("a pod under capture is reached through the kernel's device",
	       SEND(FROM_N2, "udp c:5 > a:6", TO_A),
	       THEN(capture_a),
	       SEND(FROM_N2, "udp c:5 > a:6", UNTOUCHED),
	       SEND(FROM_B, "udp b:5 > a:6", TO_A)),
	SCRIPT("masquerade keeps the port if it can",
	       SEND_AS(FROM_A, "tcp a:40000 > x:80 S", TO_WIRE, "tcp n1:40000 > x:80 S"),
	       SEND_AS(FROM_B, "tcp b:40000 > x:80 S", TO_WIRE, "tcp n1:? > x:80 S"),
	       THEN(port_is_new_and_ordinary),
	       SEND_AS(FROM_WIRE, "tcp x:80 > n1:$ SA", TO_B, "tcp x:80 > b:40000 SA"),
	       SEND_AS(FROM_WIRE, "tcp x:80 > n1:40000 SA", TO_A, "tcp x:80 > a:40000 SA"),
	       SEND_AS(FROM_B, "tcp b:40000 > x:80 A size=333", TO_WIRE, "tcp n1:$ > x:80 A size=333")),
	SCRIPT("masquerade avoids the NodePort range and Azure's port",
	       SEND_AS(FROM_A, "udp a:31000 > x:53", TO_WIRE, "udp n1:? > x:53"),
	       THEN(port_is_new_and_ordinary),
	       SEND_AS(FROM_A, "udp a:65330 > x:53", TO_WIRE, "udp n1:? > x:53"),
	       THEN(port_is_new_and_ordinary)),
	SCRIPT("a privileged port stays privileged",
	       SEND_AS(FROM_A, "tcp a:700 > x:2049 S", TO_WIRE, "tcp n1:700 > x:2049 S"),
	       SEND_AS(FROM_B, "tcp b:700 > x:2049 S", TO_WIRE, "tcp n1:? > x:2049 S"),
	       THEN(port_is_privileged)),
	SCRIPT("a host socket that picks a masqueraded port is moved aside",
	       SEND_AS(FROM_A, "tcp a:40000 > x:80 S", TO_WIRE, "tcp n1:40000 > x:80 S"),
	       SEND_AS(HOST_TO_WIRE, "tcp n1:40000 > x:80 S", PASSED, "tcp n1:? > x:80 S"),
	       SEND_AS(FROM_WIRE, "tcp x:80 > n1:$ SA", PASSED, "tcp x:80 > n1:40000 SA"),
	       SEND_AS(FROM_WIRE, "tcp x:80 > n1:40000 SA", TO_A, "tcp x:80 > a:40000 SA")),
	SCRIPT("pings are masqueraded by their identifier",
	       SEND_AS(FROM_A, "ping a:7 > x", TO_WIRE, "ping n1:7 > x"),
	       SEND_AS(FROM_B, "ping b:7 > x", TO_WIRE, "ping n1:? > x"),
	       SEND_AS(FROM_WIRE, "pong x > n1:$", TO_B, "pong x > b:7"),
	       SEND_AS(FROM_WIRE, "expired router > n1 : ping n1:$ > x", TO_B, "expired router > b : ping b:7 > x")),
	SCRIPT_V4("UDP without a checksum stays without",
	       SEND_AS(FROM_A, "udp a:31000 > x:6 nosum", TO_WIRE, "udp n1:? > x:6 nosum")),
	SCRIPT("without an overlay pods keep their address inside the network",
	       THEN(without_overlay),
	       SEND(FROM_A, "tcp a:40000 > c:80 S size=1500", TO_WIRE),
	       SEND(FROM_WIRE, "tcp c:80 > a:40000 SA", TO_A),
	       SEND(FROM_A, "udp a:5 > n2:6", TO_WIRE),
	       SEND(FROM_A, "udp a:5 > y:6", TO_WIRE),
	       SEND(FROM_WIRE, "udp x:5 > a:6", TO_A),
	       SEND(FROM_A, "udp a:6 > x:5", TO_WIRE),
	       SEND_AS(FROM_A, "udp a:5000 > x:6", TO_WIRE, "udp n1:5000 > x:6")),
	SCRIPT("an ICMP error follows its connection, translated inside and out",
	       SEND_AS(FROM_A, "tcp a:31000 > x:80 S", TO_WIRE, "tcp n1:? > x:80 S"),
	       SEND_AS(FROM_WIRE, "toobig router > n1 mtu=1300 : tcp n1:$ > x:80 A size=1400", TO_A,
		       "toobig router > a mtu=1300 : tcp a:31000 > x:80 A size=1400"),
	       SEND_AS(FROM_A, "refused a > x : tcp x:80 > a:31000 A", TO_WIRE,
		       "refused n1 > x : tcp x:80 > n1:$ A"),
	       DROP(FROM_B, "refused b > x : tcp x:80 > a:31000 A", UNRELATED_ICMP_ERROR),
	       DROP(FROM_A, "refused a > y : tcp x:80 > a:31000 A", UNRELATED_ICMP_ERROR),
	       DROP(FROM_A, "refused a > x : refused x > a : udp a:5 > x:6", UNRELATED_ICMP_ERROR)),
	SCRIPT("the host's own errors reach a pod",
	       SEND(FROM_A, "udp a:5 > n1:6", UNTOUCHED),
	       SEND(HOST_TO_A, "refused n1 > a : udp a:5 > n1:6", TO_A),
	       SEND(HOST_TO_A, "refused n1 > a : udp a:7 > n1:8", TO_A),
	       DROP(FORWARDED_TO_A, "refused x > a : udp a:7 > x:8", UNRELATED_ICMP_ERROR)),
	SCRIPT_V4("an oversized packet that allows it is left to the kernel's device",
	       SEND(FROM_A, "udp a:5 > c:6 size=1451 nodf", TO_DEVICE)),
	SCRIPT("a segment's size counts, not its aggregate's",
	       THEN(without_overlay),
	       { FROM_A, "tcp a:5 > c:6 S size=2800", TO_WIRE, .gso_size = 1440 },
	       { FROM_A, "tcp a:5 > c:6 A size=2800", BACK, "toobig c > a mtu=1500 : tcp a:5 > c:6 A size=2800",
		 DROP_PACKET_TOO_BIG, .gso_size = 1461 }),
	SCRIPT("an SCTP batch has no segment size",
	       THEN(without_overlay),
	       { FROM_A, "sctp a:5 > c:6 size=2800", TO_WIRE, .gso_size = 0xffff }),
	SCRIPT_V4("the fabric's MTU is learned from its errors about the tunnel",
	       SEND(FROM_A, "udp a:5 > c:6 size=1450", TO_N2),
	       SEND(FROM_WIRE, "toobig router > n1 mtu=1400 : udp n1:40000 > n2:8472", UNTOUCHED),
	       THEN(tick_passes),
	       ANSWER(FROM_A, "udp a:5 > c:6 size=1450", PACKET_TOO_BIG,
		      "toobig c > a mtu=1350 : udp a:5 > c:6 size=1450"),
	       SEND(FROM_A, "udp a:5 > c:6 size=1350", TO_N2)),
	SCRIPT("fragments in order are translated alike",
	       SEND_AS(FROM_A, "udp a:31000 > x:6 first", TO_WIRE, "udp n1:? > x:6 first"),
	       SEND_AS(FROM_A, "udp a:31000 > x:6 later", TO_WIRE, "udp n1:$ > x:6 later"),
	       SEND_AS(FROM_WIRE, "udp x:6 > n1:$ first", TO_A, "udp x:6 > a:31000 first"),
	       SEND_AS(FROM_WIRE, "udp x:6 > n1:$ later", TO_A, "udp x:6 > a:31000 later")),
	SCRIPT("a fragment that overtakes the first reaches a pod's own address",
	       SEND(FROM_A, "udp a:5 > b:6 later", TO_B),
	       SEND(FROM_A, "udp a:5 > b:6 first", TO_B),
	       SEND(FROM_A, "udp a:5 > c:6 later", TO_N2)),
};
/* clang-format on */

static void masquerade_avoids_the_hosts_sockets(void)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6, .sin6_port = htons(40000) };
	AUTO(close) int udp = socket(AF_INET6, SOCK_DGRAM, 0);
	AUTO(close) int tcp = socket(AF_INET6, SOCK_STREAM, 0);

	assert_int_equal(bind(udp, (void *)&address, sizeof(address)), 0);
	assert_int_equal(bind(tcp, (void *)&address, sizeof(address)), 0);
	assert_int_equal(listen(tcp, 1), 0);
	step_run(&(struct step)SEND_AS(FROM_A, "udp a:40000 > x:6", TO_WIRE, "udp n1:? > x:6"));
	assert_int_not_equal(frame_port, 40000);
	step_run(&(struct step)SEND_AS(FROM_A, "tcp a:40000 > x:6 S", TO_WIRE, "tcp n1:? > x:6 S"));
	assert_int_not_equal(frame_port, 40000);
}

static void the_next_hop_is_cached_and_follows_a_change(void)
{
	static const uint8_t moved[6] = { 2, 0, 0, 0, 0, 0x99 };
	struct frame frame;

	assert_int_equal(step_send(FROM_A, "udp a:5 > c:6", &frame), TC_ACT_REDIRECT);
	assert_memory_equal(frame.bytes, rig_router_mac, 6);
	assert_memory_equal(frame.bytes + 6, rig_uplink_mac, 6);

	rig_ip("neighbour replace 10.224.0.1 lladdr 02:00:00:00:00:99 dev eth0\n");
	rig_age(1);
	for (int i = 0; i < 3 && memcmp(frame.bytes, moved, 6) != 0; i++)
		step_send(FROM_A, "udp a:5 > c:6", &frame);
	rig_ip("neighbour replace 10.224.0.1 lladdr 12:34:56:78:9a:bc dev eth0\n");
	assert_memory_equal(frame.bytes, moved, 6);
}

static void only_the_nodes_own_mark_skips_a_hook(void)
{
	struct rig_run run = { "weft_from_pod", LINK_A, .mark = datapath_node(rig)->handled_mark };
	struct frame frame;

	frame_build(&frame, "udp b:5 > n1:6", 64);
	assert_int_equal(rig_run(&run, &frame), TC_ACT_UNSPEC);
	assert_int_equal(run.mark, 0);
	run.mark = datapath_node(rig)->handled_mark ^ 1;
	assert_int_equal(rig_run(&run, &frame), TC_ACT_SHOT);
}

static const struct scenario scenarios[] = {
	SCENARIO(masquerade_avoids_the_hosts_sockets),
	SCENARIO(the_next_hop_is_cached_and_follows_a_change),
	SCENARIO(only_the_nodes_own_mark_skips_a_hook),
};

int main(void)
{
	return scripts_main("forwarding", scripts, ARRAY_SIZE(scripts), scenarios,
			    ARRAY_SIZE(scenarios));
}
