/* The life of a connection: its phases, counts, reports and expiry. */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>

#include "test/bpf/script.h"

#define DEPUTY_WAIT_MS 60000

static size_t send_packet(enum entrance from, const char *packet)
{
	struct frame frame;

	assert_int_equal(step_send(from, packet, &frame), TC_ACT_REDIRECT);
	frame_build(&frame, packet, 64);
	return frame.size;
}

static struct flow_event only_event(enum event_type type)
{
	struct dns_event event;

	assert_int_equal(rig_events(type, &event, 1), 1);
	return event.flow;
}

static void shake_hands(void)
{
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	send_packet(FROM_N2, "tcp c:6 > a:5 SA");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
}

/* Checks that the one connection outlasts most of this timeout, but not all of it. */
static struct flow_event expires_by(enum conn_timeout timeout)
{
	uint32_t ticks = datapath_node(rig)->timeout_ticks[timeout];

	rig_age(ticks - 50);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 2);
	assert_int_equal(table_count(rig, TABLE_CONNS), 2);
	rig_age(51);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 0);
	return only_event(EVENT_END);
}

static void a_connection_is_reported_at_its_start_and_end_with_exact_counts(void)
{
	size_t sent, received;
	struct flow_event event;
	struct ip_addr c = host_named("c");

	rig_service("svc", 80, IPPROTO_TCP, "c:6", (struct frontend_value){});
	rig_endpoint("a", LINK_A, RULE_SET_NONE, 1, 0);
	rig_rule(1, "c", IPPROTO_TCP, 6, DECISION(VERDICT_AUDIT, 77));
	sent = send_packet(FROM_A, "tcp a:5 > svc:80 S");
	event = only_event(EVENT_START);
	assert_int_equal(ntohs(event.key.tuple.dport), 80);
	assert_true(addr_equal(&event.out.daddr, &c));
	assert_int_equal(event.flags, CONN_SERVICE | CONN_NAT);
	assert_int_equal(event.egress, DECISION(VERDICT_AUDIT, 77));

	received = send_packet(FROM_N2, "tcp c:6 > a:5 SA");
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 A");
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 A size=300");
	received += send_packet(FROM_N2, "tcp c:6 > a:5 A size=1000");
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 FA");
	received += send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 A");

	event = expires_by(TIMEOUT_TCP_CLOSED);
	assert_int_equal(event.reason, END_FIN);
	assert_int_equal(event.packets[0], 5);
	assert_int_equal(event.packets[1], 3);
	assert_int_equal(event.bytes[0], sent);
	assert_int_equal(event.bytes[1], received);
	assert_true(event.handshake_us > 0);
}

static void each_phase_has_its_own_timeout(void)
{
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	expires_by(TIMEOUT_TCP_OPENING);

	send_packet(FROM_A, "tcp a:5 > c:6 S");
	assert_int_equal(expires_by(TIMEOUT_TCP_OPENING).reason, END_UNANSWERED);

	shake_hands();
	assert_int_equal(expires_by(TIMEOUT_TCP_OPEN).reason, END_IDLE);

	shake_hands();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	assert_int_equal(expires_by(TIMEOUT_TCP_CLOSING).reason, END_FIN);

	shake_hands();
	send_packet(FROM_N2, "tcp c:6 > a:5 R");
	assert_int_equal(expires_by(TIMEOUT_TCP_CLOSED).reason, END_RESET);

	send_packet(FROM_A, "udp a:5 > c:6");
	send_packet(FROM_N2, "udp c:6 > a:5");
	assert_int_equal(expires_by(TIMEOUT_DATAGRAM).reason, END_IDLE);

	send_packet(FROM_A, "udp a:5 > c:6");
	send_packet(FROM_N2, "udp c:6 > a:5");
	rig_age(3);
	send_packet(FROM_A, "udp a:5 > c:6");
	expires_by(TIMEOUT_DATAGRAM_OPEN);
}

static void close_both_ways(void)
{
	shake_hands();
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	rig_age(1);
}

static void a_close_that_lost_a_packet_outlasts_the_back_off(void)
{
	close_both_ways();
	send_packet(FROM_N2, "tcp c:6 > a:5 A size=1000");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	assert_int_equal(expires_by(TIMEOUT_TCP_OPENING).reason, END_FIN);

	close_both_ways();
	send_packet(FROM_A, "tcp a:5 > c:6 FA");
	expires_by(TIMEOUT_TCP_OPENING);

	close_both_ways();
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	expires_by(TIMEOUT_TCP_CLOSED);

	close_both_ways();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	send_packet(FROM_A, "tcp a:5 > c:6 R");
	expires_by(TIMEOUT_TCP_CLOSED);
}

static void a_sender_that_carries_on_disproves_its_reset(void)
{
	shake_hands();
	send_packet(FROM_N2, "tcp c:6 > a:5 R");
	rig_age(1);
	send_packet(FROM_N2, "tcp c:6 > a:5 A");
	expires_by(TIMEOUT_TCP_OPEN);
}

static void an_unanswered_flow_cannot_talk_itself_open(void)
{
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	send_packet(FROM_A, "tcp a:5 > c:6 R");
	rig_age(1);
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	expires_by(TIMEOUT_TCP_CLOSED);
}

static void traffic_one_way_keeps_both_entries(void)
{
	send_packet(FROM_A, "udp a:5 > c:6");
	for (int i = 0; i < 5; i++) {
		rig_age(250);
		send_packet(FROM_N2, "udp c:6 > a:5");
		rig_sweep();
	}
	assert_int_equal(rig_events(EVENT_END, NULL, 0), 0);
	assert_int_equal(rig_conn_entries(), 2);
}

static void an_expired_entry_admits_no_reply(void)
{
	rig_endpoint("a", LINK_A, 1, RULE_SET_NONE, 0);
	send_packet(FROM_A, "udp a:5 > b:6");
	rig_age(301);
	step_run(&(struct step)DROP(FROM_B, "udp b:6 > a:5", POLICY_DENIED));
	assert_int_equal(rig_conn_entries(), 0);
}

static void a_new_syn_ends_a_closed_connection(void)
{
	shake_hands();
	send_packet(FROM_A, "tcp a:5 > c:6 R");
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	assert_int_equal(only_event(EVENT_END).packets[0], 3);
	assert_int_equal(expires_by(TIMEOUT_TCP_OPENING).packets[0], 1);
}

static void a_closed_connection_gives_up_its_masqueraded_port(void)
{
	send_packet(FROM_A, "tcp a:40000 > x:80 S");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 RA");
	step_run(&(struct step)SEND_AS(FROM_B, "tcp b:40000 > x:80 S", TO_WIRE,
				       "tcp n1:40000 > x:80 S"));
	assert_int_equal(rig_conn_entries(), 2);
}

static void a_long_connection_is_reported_once_a_period(void)
{
	datapath_node(rig)->report_ticks = 1000;
	shake_hands();
	rig_age(500);
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	assert_int_equal(rig_events(EVENT_UPDATE, NULL, 0), 0);
	rig_age(600);
	send_packet(FROM_N2, "tcp c:6 > a:5 A");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
	assert_int_equal(only_event(EVENT_UPDATE).packets[1], 2);
}

static void dns_payloads_are_reported_without_the_tunnel(void)
{
	struct dns_event events[3];
	struct frame answer;

	rig_service("svc", 53, IPPROTO_UDP, "c:1053", (struct frontend_value){});
	send_packet(FROM_A, "udp a:5 > svc:53 size=90");
	send_packet(FROM_N2, "udp c:1053 > a:5 size=1400");
	send_packet(FROM_A, "udp a:53 > c:6 size=90");
	assert_int_equal(rig_events(EVENT_DNS, events, ARRAY_SIZE(events)), 2);
	assert_int_equal(events[0].flow.flags & CONN_REPLY, 0);
	assert_int_equal(events[1].flow.flags & CONN_REPLY, CONN_REPLY);
	frame_build(&answer, "udp c:1053 > a:5 size=1400", 64);
	assert_memory_equal(events[1].payload, answer.bytes + answer.l4_off + 8, DNS_PAYLOAD_MAX);
}

static int delete_forward(const void *key, const void *value, void *context)
{
	const struct conn_value *conn = value;

	return conn->flags & CONN_REPLY ? 0 : table_delete(rig, TABLE_CONNS, key);
}

static void an_entry_without_its_twin_is_swept(void)
{
	send_packet(FROM_A, "udp a:5 > c:6");
	assert_int_equal(table_each(rig, TABLE_CONNS, delete_forward, NULL), 0);
	rig_age(400);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 0);
}

static void entries_expire_with_no_agent_to_sweep(void)
{
	uint64_t deadline = monotonic_ms() + DEPUTY_WAIT_MS;

	datapath_node(rig)->deputy_ticks = 1;
	rig_sweep();
	send_packet(FROM_A, "udp a:5 > c:6");
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	rig_age(400);
	while (rig_conn_entries() > 2 && monotonic_ms() < deadline)
		usleep(50000);
	assert_int_equal(rig_conn_entries(), 2);
	datapath_node(rig)->deputy_ticks = 3600;
	rig_sweep();
}

static const struct scenario scenarios[] = {
	SCENARIO(a_connection_is_reported_at_its_start_and_end_with_exact_counts),
	SCENARIO(each_phase_has_its_own_timeout),
	SCENARIO(a_close_that_lost_a_packet_outlasts_the_back_off),
	SCENARIO(a_sender_that_carries_on_disproves_its_reset),
	SCENARIO(an_unanswered_flow_cannot_talk_itself_open),
	SCENARIO(traffic_one_way_keeps_both_entries),
	SCENARIO(an_expired_entry_admits_no_reply),
	SCENARIO(a_new_syn_ends_a_closed_connection),
	SCENARIO(a_closed_connection_gives_up_its_masqueraded_port),
	SCENARIO(a_long_connection_is_reported_once_a_period),
	SCENARIO(dns_payloads_are_reported_without_the_tunnel),
	SCENARIO(an_entry_without_its_twin_is_swept),
	SCENARIO(entries_expire_with_no_agent_to_sweep),
};

int main(void)
{
	return scripts_main("connections", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
