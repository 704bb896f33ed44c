/* Traffic through the host's stack, pods that route for others, and pods' routine multicast. */
#include <linux/pkt_cls.h>
#include <netinet/in.h>

#include "test/bpf/script.h"

#define SET_IN 1
#define SET_OUT 2
#define ALLOW DECISION(VERDICT_ALLOW, 7)

static void put_route(struct ip_addr addr, enum route_kind kind, uint8_t flags)
{
	struct route_value value = { .kind = kind, .flags = flags };
	struct ip_prefix key = prefix_of_addr(&addr);

	assert_int_equal(table_put(rig, TABLE_ROUTES, &key, &value), 0);
	datapath_advance(rig);
}

static void x_via_host(void)
{
	put_route(host_named("x"), ROUTE_OUTSIDE, ROUTE_VIA_HOST);
	put_route(host_named("169.254.169.254"), ROUTE_OUTSIDE, ROUTE_VIA_HOST);
}

static void isolate_a(void)
{
	rig_endpoint("a", LINK_A, SET_IN, SET_OUT, 0);
}

static void allow_x_out(void)
{
	rig_rule(SET_OUT, "x", 0, 0, ALLOW);
}

static void block_imds_for_a(void)
{
	rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, ENDPOINT_NO_IMDS);
}

static void block_imds_but_for_a(void)
{
	datapath_node(rig)->flags |= NODE_BLOCK_IMDS;
}

static void give_to_a(const char *host, uint32_t flags)
{
	struct gateway_value value = { host_named("a"), flags };
	struct ip_addr addr = host_named(host);
	struct ip_prefix key = prefix_of_addr(&addr);

	assert_int_equal(table_put(rig, TABLE_GATEWAYS, &key, &value), 0);
	datapath_advance(rig);
}

static void a_routes_for_y(void)
{
	give_to_a("y", 0);
	rig_route("y", ROUTE_GATEWAY, NULL);
}

static void network_carries_y(void)
{
	give_to_a("y", GATEWAY_ROUTED);
}

static void a_is_given_cluster_addresses(void)
{
	give_to_a("b", 0);
	give_to_a("c", 0);
	give_to_a("n2", 0);
}

static void y_is_withdrawn(void)
{
	rig_route("y", ROUTE_OUTSIDE, NULL);
}

static void x_is_native(void)
{
	rig_route("x", ROUTE_NATIVE, NULL);
}

/* clang-format off */
static const struct script scripts[] = {
	SCRIPT("a flow crosses the stack both ways, and is masqueraded after it",
	       THEN(x_via_host),
	       SEND(FROM_A, "tcp a:40000 > x:80 S", UNTOUCHED),
	       SEND_AS(A_FORWARDED_TO_WIRE, "tcp a:40000 > x:80 S", PASSED, "tcp n1:40000 > x:80 S"),
	       SEND_AS(FROM_WIRE, "tcp x:80 > n1:40000 SA", PASSED, "tcp x:80 > a:40000 SA"),
	       SEND(FORWARDED_TO_A, "tcp x:80 > a:40000 SA", TO_A),
	       THEN(x_via_host),
	       SEND(FROM_A, "tcp a:40000 > x:80 A", UNTOUCHED),
	       SEND_AS(A_FORWARDED_TO_WIRE, "tcp a:40000 > x:80 A", PASSED, "tcp n1:40000 > x:80 A")),
	SCRIPT("only what came by the pod's own link is masqueraded",
	       SEND(A_FORWARDED_TO_WIRE, "tcp b:40000 > x:80 S", UNTOUCHED)),
	SCRIPT("an established connection keeps its route",
	       SEND_AS(FROM_A, "tcp a:40000 > x:80 S", TO_WIRE, "tcp n1:40000 > x:80 S"),
	       THEN(x_via_host),
	       SEND_AS(FROM_WIRE, "tcp x:80 > n1:40000 SA", TO_A, "tcp x:80 > a:40000 SA"),
	       SEND_AS(FROM_A, "tcp a:40000 > x:80 A", TO_WIRE, "tcp n1:40000 > x:80 A")),
	SCRIPT("egress policy applies before the stack and after it",
	       THEN(x_via_host), THEN(isolate_a),
	       DROP(FROM_A, "udp a:5 > x:6", POLICY_DENIED),
	       THEN(allow_x_out),
	       SEND(FROM_A, "udp a:5 > x:6", UNTOUCHED),
	       DROP(A_FORWARDED_TO_WIRE, "udp a:5 > y:6", POLICY_DENIED)),
	SCRIPT("a tunnel port cannot be reached through the stack",
	       THEN(x_via_host),
	       DROP(FROM_A, "udp a:5 > x:8472", TUNNEL_PORT_BLOCKED)),
	SCRIPT_V4("the pod's own IMDS setting applies before the stack and after it",
	       THEN(x_via_host), THEN(block_imds_but_for_a),
	       SEND(FROM_A, "tcp a:5000 > 169.254.169.254:80 S", UNTOUCHED),
	       SEND_AS(A_FORWARDED_TO_WIRE, "tcp a:5000 > 169.254.169.254:80 S", PASSED, "tcp n1:5000 > 169.254.169.254:80 S"),
	       THEN(block_imds_for_a),
	       DROP(FROM_A, "tcp a:5001 > 169.254.169.254:80 S", IMDS_BLOCKED),
	       DROP(A_FORWARDED_TO_WIRE, "tcp a:5001 > 169.254.169.254:80 S", IMDS_BLOCKED),
	       DROP(A_FORWARDED_TO_WIRE, "tcp a:5001 > 168.63.129.16:80 S", WIRESERVER_BLOCKED)),
	SCRIPT("a gateway sends from its range, and gets what is sent to it",
	       THEN(a_routes_for_y),
	       SEND(FROM_A, "tcp y:5 > b:80 S", TO_B),
	       SEND(FROM_B, "tcp b:80 > y:5 SA", TO_A),
	       SEND(FROM_A, "tcp y:5 > c:80 S", TO_N2),
	       SEND(FROM_B, "udp b:5 > y:6", TO_A),
	       SEND_AS(FROM_A, "udp y:5000 > x:6", TO_WIRE, "udp n1:5000 > x:6"),
	       SEND_AS(FROM_WIRE, "udp x:6 > n1:5000", TO_A, "udp x:6 > y:5000"),
	       DROP(FROM_A, "udp a:5 > y:6", STALE_OR_UNROUTABLE_IP),
	       THEN(y_is_withdrawn),
	       DROP(FROM_A, "tcp y:5 > b:80 A", INVALID_SOURCE_IP)),
	SCRIPT("nobody else sends from the range, and the gateway from no cluster address",
	       THEN(a_routes_for_y), THEN(a_is_given_cluster_addresses),
	       DROP(FROM_B, "udp y:5 > c:6", INVALID_SOURCE_IP),
	       DROP(FROM_WIRE, "udp y:5 > b:6", INVALID_SOURCE_IP),
	       DROP(FROM_A, "udp x:5 > c:6", INVALID_SOURCE_IP),
	       DROP(FROM_A, "udp b:5 > d:6", INVALID_SOURCE_IP),
	       DROP(FROM_A, "udp c:5 > b:6", INVALID_SOURCE_IP),
	       DROP(FROM_A, "udp n2:5 > b:6", INVALID_SOURCE_IP)),
	SCRIPT("the gateway's policy covers its range",
	       THEN(a_routes_for_y), THEN(isolate_a),
	       DROP(FROM_A, "udp y:5 > b:6", POLICY_DENIED),
	       DROP(FROM_B, "udp b:5 > y:6", POLICY_DENIED)),
	SCRIPT("the network sees the gateway's address, unless it carries the range",
	       THEN(a_routes_for_y), THEN(x_is_native),
	       SEND_AS(FROM_A, "udp y:5000 > x:6", TO_WIRE, "udp a:5000 > x:6"),
	       THEN(x_is_native),
	       SEND_AS(FROM_WIRE, "udp x:6 > a:5000", TO_A, "udp x:6 > y:5000"),
	       THEN(network_carries_y),
	       SEND(FROM_A, "udp y:5001 > x:6", TO_WIRE),
	       SEND(FROM_WIRE, "udp x:7 > y:8", TO_A),
	       SEND(FROM_A, "udp y:8 > x:7", TO_WIRE)),
	SCRIPT("a gateway reports a smaller MTU, but only for what it was sent",
	       THEN(a_routes_for_y),
	       SEND(FROM_N2, "udp c:5 > b:6", TO_B),
	       SEND(FROM_B, "udp b:5 > y:6", TO_A),
	       SEND_AS(FROM_A, "toobig a > b mtu=1300 : udp b:5 > y:6", TO_B, "toobig y > b mtu=1300 : udp b:5 > y:6"),
	       DROP(FROM_A, "toobig a > b mtu=1300 : udp b:6 > y:6", UNRELATED_ICMP_ERROR),
	       DROP(FROM_A, "toobig a > c mtu=1300 : udp c:5 > b:6", UNRELATED_ICMP_ERROR)),
};
/* clang-format on */

/* The number is an IP protocol for IPv4, and an ICMP type for IPv6. */
static bool multicast_is_counted(uint8_t number)
{
	uint64_t before = rig_counters().drop_packets[DROP_MULTICAST_UNSUPPORTED];
	struct frame frame;

	frame_build(&frame, "ping a:1 > everyone", 64);
	frame.bytes[frame_family == FAMILY_V4 ? ETHERNET_SIZE + 9 : frame.l4_off] = number;
	assert_int_equal(step_send_frame(FROM_A, &frame, 0), TC_ACT_SHOT);
	return rig_counters().drop_packets[DROP_MULTICAST_UNSUPPORTED] > before;
}

static void routine_multicast_is_no_drop(void)
{
	/* The three messages of MLD, its second version, and neighbour discovery. */
	static const uint8_t routine[] = { 130, 131, 132, 143, 133, 135, 136 };
	const uint8_t router_advertisement = 134, vrrp = 112;

	if (frame_family == FAMILY_V4) {
		assert_false(multicast_is_counted(IPPROTO_IGMP));
		assert_true(multicast_is_counted(vrrp));
		return;
	}
	for (size_t i = 0; i < ARRAY_SIZE(routine); i++)
		assert_false(multicast_is_counted(routine[i]));
	assert_true(multicast_is_counted(router_advertisement));
}

static const struct scenario scenarios[] = {
	SCENARIO(routine_multicast_is_no_drop),
};

int main(void)
{
	return scripts_main("shared node", scripts, ARRAY_SIZE(scripts), scenarios,
			    ARRAY_SIZE(scenarios));
}
