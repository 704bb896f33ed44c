/* TCP tracking: which sequence numbers change the state, and tuples reserved for TIME_WAIT. */
#include <linux/pkt_cls.h>

#include "test/bpf/flows.h"

static void close_both_ways(void)
{
	complete_handshake();
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	send_packet(FROM_N2, "tcp c:6 > a:5 FA ack=1002");
	send_packet(FROM_A, "tcp a:5 > c:6 A seq=1002 ack=1002");
	rig_age(1);
}

static void a_close_that_lost_a_packet_outlasts_the_back_off(void)
{
	close_both_ways();
	expires_by(TIMEOUT_TCP_CLOSED);

	close_both_ways();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA ack=1002");
	send_packet(FROM_A, "tcp a:5 > c:6 A seq=1002 ack=1002");
	assert_int_equal(expires_by(TIMEOUT_TCP_OPENING).reason, END_FIN);

	complete_handshake();
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	send_packet(FROM_N2, "tcp c:6 > a:5 FA ack=1002 data=100");
	expires_by(TIMEOUT_TCP_OPENING);

	close_both_ways();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA ack=1002");
	send_packet(FROM_A, "tcp a:5 > c:6 R seq=1002");
	expires_by(TIMEOUT_TCP_CLOSED);
}

static void c_closes_first(void)
{
	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	send_packet(FROM_A, "tcp a:5 > c:6 FA ack=1002");
}

static struct flow_event has_ended(void)
{
	assert_int_equal(rig_conn_entries(), 0);
	assert_counts_are_right();
	return only_event(EVENT_END);
}

static void a_connection_ends_as_its_last_ack_enters_a_pod(void)
{
	struct flow_event end;

	c_closes_first();
	send_packet(FROM_N2, "tcp c:6 > a:5 A seq=1002 ack=1002");
	has_ended();

	rig_service("svc", 80, IPPROTO_TCP, "b:8080", (struct frontend_value){});
	send_packet(FROM_A, "tcp a:5 > svc:80 S");
	send_packet(FROM_B, "tcp b:8080 > a:5 SA");
	send_packet(FROM_A, "tcp a:5 > svc:80 FA");
	send_packet(FROM_B, "tcp b:8080 > a:5 FA ack=1002");
	assert_int_equal(leaves_from_port(FROM_A, "tcp a:5 > svc:80 A seq=1002 ack=1002"), 5);
	end = has_ended();
	assert_int_equal(end.reason, END_FIN);
	assert_int_equal(end.packets[0], 3);
	assert_int_equal(end.packets[1], 2);
}

static void a_segment_behind_the_last_ack_is_no_flow_and_no_drop(void)
{
	static const char late[] = "tcp a:5 > c:6 A ack=1002";
	struct counters before, after;
	struct frame frame;

	c_closes_first();
	send_packet(FROM_N2, "tcp c:6 > a:5 A seq=1002 ack=1002");
	has_ended();
	before = rig_counters();
	assert_int_equal(step_send(FROM_A, late, &frame), TC_ACT_STOLEN);
	step_send(FROM_N2, "tcp c:6 > a:5 A seq=1002 ack=1001", &frame);
	after = rig_counters();
	assert_memory_equal(after.drop_packets, before.drop_packets, sizeof(after.drop_packets));
	assert_int_equal(rig_conn_entries(), 0);

	/* The tuple is free for a new connection at once. */
	c_closes_first();
	send_packet(FROM_N2, "tcp c:6 > a:5 A seq=1002 ack=1002");
	has_ended();

	/* A pod that has lost the last ACK after all soon gets its FIN through. */
	for (size_t i = 0; i < ENDED_SLOTS; i++)
		rig->usage->ended[i] -= 2;
	assert_int_equal(step_send(FROM_A, "tcp a:5 > c:6 FA ack=1002", &frame), TC_ACT_REDIRECT);
}

static void b_calls_and_closes_first(const char *server)
{
	send_formatted(FROM_B, "tcp b:5 > %s:6 S", server);
	send_formatted(FROM_A, "tcp %s:6 > b:5 SA", server);
	send_formatted(FROM_B, "tcp b:5 > %s:6 FA", server);
	send_formatted(FROM_A, "tcp %s:6 > b:5 FA ack=1002", server);
	send_formatted(FROM_B, "tcp b:5 > %s:6 A seq=1002 ack=1002", server);
}

static void a_connection_stays_while_more_of_it_may_come(void)
{
	static const char last_ack[] = "tcp c:6 > a:5 A seq=1002 ack=1002";
	struct ip_addr y = host_named("y");
	struct ip_prefix range = prefix_of_addr(&y);
	struct gateway_value gateway = { .pod = host_named("a") };

	c_closes_first();
	send_packet(FROM_N2, "tcp c:6 > a:5 A seq=1002 ack=1001");
	send_packet(FROM_N2, "tcp c:6 > a:5 A seq=90000 ack=1002");
	expires_by(TIMEOUT_TCP_CLOSED);

	/* Each copy of a FIN is acknowledged. */
	c_closes_first();
	send_packet(FROM_A, "tcp a:5 > c:6 FA ack=1002");
	send_packet(FROM_N2, last_ack);
	expires_by(TIMEOUT_TCP_OPENING);

	/* When the FINs cross, so do their ACKs. */
	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	send_packet(FROM_N2, last_ack);
	assert_int_equal(rig_conn_entries(), 2);
	rig_reset();

	/* A bandwidth limit may drop the ACK. */
	rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, ENDPOINT_SHAPED);
	b_calls_and_closes_first("a");
	expires_by(TIMEOUT_TCP_CLOSED);
	rig_reset();

	/* So may the network behind a gateway. */
	assert_int_equal(table_put(rig, TABLE_GATEWAYS, &range, &gateway), 0);
	rig_route("y", ROUTE_GATEWAY, NULL);
	b_calls_and_closes_first("y");
	expires_by(TIMEOUT_TCP_CLOSED);
}

static void a_reset_counts_only_with_a_number_that_the_receiver_could_expect(void)
{
	static const struct {
		uint32_t seq;
		bool counts;
	} cases[] = {
		{ 1001, true }, { 1200, true },	   { 1501, true },	  { 1502, false },
		{ 900, false }, { 101001, false }, { 0x80001000, false },
	};

	for (size_t i = 0; i < 2 * ARRAY_SIZE(cases); i++) {
		uint32_t seq = cases[i / 2].seq;

		complete_handshake();
		if (i % 2) {
			send_packet(FROM_A, "tcp a:5 > c:6 A data=500");
			send_formatted(FROM_A, "tcp a:5 > c:6 R seq=%u", seq);
			send_packet(FROM_N2, "tcp c:6 > a:5 R seq=7");
		} else {
			send_packet(FROM_N2, "tcp c:6 > a:5 A data=500");
			send_formatted(FROM_N2, "tcp c:6 > a:5 R seq=%u", seq);
		}
		rig_age(datapath_node(rig)->timeout_ticks[TIMEOUT_TCP_CLOSED] + 1);
		rig_sweep();
		assert_int_equal(rig_conn_entries(), cases[i / 2].counts ? 0 : 2);
		rig_reset();
	}
}

static void a_reset_is_disproved_by_its_sender_or_by_a_challenge(void)
{
	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 R");
	send_packet(FROM_N2, "tcp c:6 > a:5 A");
	expires_by(TIMEOUT_TCP_OPEN);

	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 A data=500");
	send_packet(FROM_N2, "tcp c:6 > a:5 R seq=1200");
	send_packet(FROM_A, "tcp a:5 > c:6 A ack=1501");
	expires_by(TIMEOUT_TCP_UNACKNOWLEDGED);

	/* This segment only crossed the reset. */
	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 R");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	expires_by(TIMEOUT_TCP_CLOSED);
}

static void a_fin_out_of_order_counts_once_it_is_acknowledged(void)
{
	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA seq=3000000000");
	send_packet(FROM_A, "tcp a:5 > c:6 FA seq=90000");
	send_packet(FROM_N2, "tcp c:6 > a:5 A");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	expires_by(TIMEOUT_TCP_OPEN);

	complete_handshake();
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	send_packet(FROM_N2, "tcp c:6 > a:5 FA seq=1501 ack=1002");
	send_packet(FROM_N2, "tcp c:6 > a:5 A ack=1002 data=500");
	send_packet(FROM_A, "tcp a:5 > c:6 A seq=1002 ack=1502");
	expires_by(TIMEOUT_TCP_CLOSED);
}

static void a_fast_open_server_may_finish_before_the_handshake_does(void)
{
	send_packet(FROM_A, "tcp a:5 > c:6 S data=100");
	send_packet(FROM_N2, "tcp c:6 > a:5 SA seq=3000000000 ack=1101");
	send_packet(FROM_N2, "tcp c:6 > a:5 FA seq=3000000001 ack=1101 data=200");
	send_packet(FROM_A, "tcp a:5 > c:6 FA seq=1101 ack=3000000202");
	send_packet(FROM_N2, "tcp c:6 > a:5 A seq=3000000202 ack=1102");
	has_ended();
}

static void only_a_client_that_heard_the_server_opens_a_connection(void)
{
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	send_packet(FROM_A, "tcp a:5 > c:6 R");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	expires_by(TIMEOUT_TCP_OPENING);

	send_packet(FROM_A, "tcp a:5 > c:6 S");
	send_packet(FROM_N2, "tcp c:6 > a:5 SA seq=2000000");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	assert_int_equal(datapath_usage(rig)->counts.established, 0);
	expires_by(TIMEOUT_TCP_OPENING);
}

static void a_connection_whose_peer_stops_acknowledging_expires_early(void)
{
	complete_handshake();
	rig_age(1);
	send_packet(FROM_A, "tcp a:5 > c:6 A data=100");
	expires_by(TIMEOUT_TCP_UNACKNOWLEDGED);

	complete_handshake();
	rig_age(1);
	send_packet(FROM_N2, "tcp c:6 > a:5 A data=100");
	expires_by(TIMEOUT_TCP_UNACKNOWLEDGED);

	complete_handshake();
	rig_age(1);
	send_packet(FROM_A, "tcp a:5 > c:6 A data=100");
	send_packet(FROM_N2, "tcp c:6 > a:5 A ack=1101");
	expires_by(TIMEOUT_TCP_OPEN);
}

/* Leaves the server in TIME_WAIT, expecting 1002, and the table empty. */
static void x_closes_first(void)
{
	rig_reset();
	send_packet(FROM_A, "tcp a:40000 > x:80 S ts=500");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 SA");
	send_packet(FROM_A, "tcp a:40000 > x:80 A");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 FA");
	send_packet(FROM_A, "tcp a:40000 > x:80 FA ack=1002 ts=600");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 A seq=1002 ack=1002");
	has_ended();
}

static void a_tuple_in_time_wait_is_reused_only_if_the_peer_would_accept_it(void)
{
	static const struct {
		enum entrance from;
		const char *syn;
		bool keeps_port;
	} cases[] = {
		{ FROM_B, "tcp b:40000 > x:80 S seq=5000 ts=700", true },
		{ FROM_B, "tcp b:40000 > x:80 S seq=5000", true },
		{ FROM_B, "tcp b:40000 > x:80 S seq=5000 ts=550", false },
		{ FROM_B, "tcp b:40000 > x:80 S seq=1002 ts=700", false },
		{ FROM_B, "tcp b:40000 > x:80 S seq=4000000000", false },
		{ FROM_B, "tcp b:40000 > x:81 S seq=7", true },
		{ FROM_A, "tcp a:40000 > x:80 S seq=7", true },
		{ HOST_TO_WIRE, "tcp n1:40000 > x:80 S seq=7", false },
		{ HOST_TO_WIRE, "tcp n1:40000 > x:80 S seq=5000", true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		x_closes_first();
		if ((leaves_from_port(cases[i].from, "%s", cases[i].syn) == 40000) !=
		    cases[i].keeps_port)
			fail_msg("the wrong port for %s", cases[i].syn);
	}
}

/* With these ports, the twins' keys have hashes whose low 16 bits are the same. */
static void only_its_own_client_may_ignore_a_tuple_in_time_wait(void)
{
	rig_service("any", 30080, IPPROTO_TCP, "x:80", (struct frontend_value){});
	send_packet(FROM_WIRE, "tcp twin1:40000 > n1:30080 S");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 SA");
	send_packet(FROM_WIRE, "tcp twin1:40000 > n1:30080 A");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 FA");
	send_packet(FROM_WIRE, "tcp twin1:40000 > n1:30080 FA ack=1002");
	expires_by(TIMEOUT_TCP_CLOSED);
	assert_int_not_equal(leaves_from_port(FROM_WIRE, "tcp twin2:40000 > n1:30080 S seq=7"),
			     40000);
	assert_int_equal(leaves_from_port(FROM_WIRE, "tcp twin1:40000 > n1:30080 S seq=7"), 40000);
}

static void a_client_that_closed_first_frees_its_tuple_once_the_last_ack_has_arrived(void)
{
	send_packet(FROM_A, "tcp a:40000 > x:80 S");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 SA");
	send_packet(FROM_A, "tcp a:40000 > x:80 FA");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 FA ack=1002");
	send_packet(FROM_A, "tcp a:40000 > x:80 A seq=1002 ack=1002");
	assert_int_not_equal(leaves_from_port(FROM_B, "tcp b:40000 > x:80 S seq=7"), 40000);
	send_packet(FROM_B, "tcp b:40000 > x:80 R seq=8");
	rig_age(1);
	assert_int_equal(leaves_from_port(FROM_B, "tcp b:40000 > x:80 S seq=7"), 40000);
}

static void two_services_with_one_backend_do_not_share_a_tuple_in_time_wait(void)
{
	rig_service("svc", 80, IPPROTO_TCP, "b:8080", (struct frontend_value){});
	rig_service("svc2", 80, IPPROTO_TCP, "b:8080", (struct frontend_value){});
	send_packet(FROM_A, "tcp a:40000 > svc:80 S");
	send_packet(FROM_B, "tcp b:8080 > a:40000 SA");
	send_packet(FROM_A, "tcp a:40000 > svc:80 A");
	send_packet(FROM_B, "tcp b:8080 > a:40000 FA");
	send_packet(FROM_A, "tcp a:40000 > svc:80 FA ack=1002");
	send_packet(FROM_B, "tcp b:8080 > a:40000 A seq=1002 ack=1002");
	rig_age(2);
	assert_int_not_equal(leaves_from_port(FROM_A, "tcp a:40000 > svc2:80 S seq=7"), 40000);
}

/* clang-format off */
static const struct script scripts[] = {
	SCRIPT("a pod does not take a tuple that the host has left in TIME_WAIT",
	       SEND(HOST_TO_WIRE, "tcp n1:40000 > x:80 FA seq=9000", UNTOUCHED),
	       SEND_AS(FROM_A, "tcp a:40000 > x:80 S", TO_WIRE, "tcp n1:? > x:80 S"),
	       SEND(FROM_WIRE, "tcp x:80 > n1:40000 A", UNTOUCHED)),
	SCRIPT("a pod does not take the replies to the host's ping",
	       SEND(HOST_TO_WIRE, "ping n1:7 > x", UNTOUCHED),
	       SEND_AS(FROM_A, "ping a:7 > x", TO_WIRE, "ping n1:? > x"),
	       SEND(FROM_WIRE, "pong x > n1:7", UNTOUCHED)),
	SCRIPT("a pod does not take the replies to a flow that netfilter translates",
	       SEND(FORWARDED_TO_WIRE, "udp n1:40000 > x:6", UNTOUCHED),
	       SEND_AS(FROM_A, "udp a:40000 > x:6", TO_WIRE, "udp n1:? > x:6"),
	       SEND(FROM_WIRE, "udp x:6 > n1:40000", UNTOUCHED)),
	SCRIPT("the host's tunnel to a peer comes before a pod's",
	       SEND_AS(FROM_A, "gre a > x", TO_WIRE, "gre n1 > x"),
	       SEND(HOST_TO_WIRE, "gre n1 > x", UNTOUCHED),
	       SEND(FROM_WIRE, "gre x > n1", UNTOUCHED),
	       DROP(FROM_A, "gre a > x", NO_MAPPING_FOR_NAT_MASQUERADE),
	       SEND_AS(FROM_A, "gre a > y", TO_WIRE, "gre n1 > y")),
};
/* clang-format on */

static const struct scenario scenarios[] = {
	SCENARIO(a_close_that_lost_a_packet_outlasts_the_back_off),
	SCENARIO(a_connection_ends_as_its_last_ack_enters_a_pod),
	SCENARIO(a_segment_behind_the_last_ack_is_no_flow_and_no_drop),
	SCENARIO(a_connection_stays_while_more_of_it_may_come),
	SCENARIO(a_reset_counts_only_with_a_number_that_the_receiver_could_expect),
	SCENARIO(a_reset_is_disproved_by_its_sender_or_by_a_challenge),
	SCENARIO(a_fin_out_of_order_counts_once_it_is_acknowledged),
	SCENARIO(a_fast_open_server_may_finish_before_the_handshake_does),
	SCENARIO(only_a_client_that_heard_the_server_opens_a_connection),
	SCENARIO(a_connection_whose_peer_stops_acknowledging_expires_early),
	SCENARIO(a_tuple_in_time_wait_is_reused_only_if_the_peer_would_accept_it),
	SCENARIO(only_its_own_client_may_ignore_a_tuple_in_time_wait),
	SCENARIO(a_client_that_closed_first_frees_its_tuple_once_the_last_ack_has_arrived),
	SCENARIO(two_services_with_one_backend_do_not_share_a_tuple_in_time_wait),
};

int main(void)
{
	return scripts_main("tcp", scripts, ARRAY_SIZE(scripts), scenarios, ARRAY_SIZE(scenarios));
}
