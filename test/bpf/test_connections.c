/* The life of a connection: its phases, counts, reports and expiry. */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>

#include "test/bpf/flows.h"

#define TIMER_WAIT_MS 60000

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
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 A data=300");
	received += send_packet(FROM_N2, "tcp c:6 > a:5 A ack=1301 data=1000");
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 FA seq=1301 ack=2001");
	received += send_packet(FROM_N2, "tcp c:6 > a:5 FA seq=2001 ack=1302");
	sent += send_packet(FROM_A, "tcp a:5 > svc:80 A seq=1302 ack=2002");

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

	complete_handshake();
	assert_int_equal(expires_by(TIMEOUT_TCP_OPEN).reason, END_IDLE);

	complete_handshake();
	send_packet(FROM_N2, "tcp c:6 > a:5 FA");
	assert_int_equal(expires_by(TIMEOUT_TCP_CLOSING).reason, END_FIN);

	complete_handshake();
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
	complete_handshake();
	send_packet(FROM_A, "tcp a:5 > c:6 R");
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	assert_int_equal(only_event(EVENT_END).packets[0], 3);
	assert_int_equal(expires_by(TIMEOUT_TCP_OPENING).packets[0], 1);
}

static void a_closed_connection_gives_up_its_masqueraded_port(void)
{
	send_packet(FROM_A, "tcp a:40000 > x:80 S");
	send_packet(FROM_WIRE, "tcp x:80 > n1:40000 RA");
	rig_age(1);
	step_run(&(struct step)SEND_AS(FROM_B, "tcp b:40000 > x:80 S", TO_WIRE,
				       "tcp n1:40000 > x:80 S"));
	assert_int_equal(rig_conn_entries(), 2);
}

static void a_long_connection_is_reported_once_a_period(void)
{
	datapath_node(rig)->report_ticks = 1000;
	complete_handshake();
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

static int delete_original(const void *key, const void *value, void *context)
{
	const struct conn_value *conn = value;

	return conn->flags & CONN_REPLY ? 0 : table_delete(rig, TABLE_CONNS, key);
}

static void an_entry_without_its_reverse_is_swept(void)
{
	send_packet(FROM_A, "udp a:5 > c:6");
	assert_int_equal(table_each(rig, TABLE_CONNS, delete_original, NULL), 0);
	rig_age(400);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 0);
}

/* The link of pod b is one that does not exist. */
static void a_deleted_pods_connections_go_at_the_next_sweep(void)
{
	struct endpoint_value gone = { .ifindex = 9999 };
	struct ip_addr b = host_named("b");

	assert_int_equal(table_put(rig, TABLE_ENDPOINTS, &b, &gone), 0);
	send_packet(FROM_N2, "tcp c:5 > b:6 S");
	complete_handshake();
	datapath_advance(rig);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 4);

	assert_int_equal(table_delete(rig, TABLE_ENDPOINTS, &b), 0);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 2);
	assert_int_equal(only_event(EVENT_END).reason, END_REPLACED);
}

static void a_lost_endpoint_entry_ends_no_connection(void)
{
	struct ip_addr a = host_named("a");

	complete_handshake();
	assert_int_equal(table_delete(rig, TABLE_ENDPOINTS, &a), 0);
	datapath_advance(rig);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 2);
}

static void entries_expire_with_no_agent_to_sweep(void)
{
	uint64_t deadline = monotonic_ms() + TIMER_WAIT_MS;

	datapath_node(rig)->sweep_ticks = 1;
	rig_sweep();
	/* More than one slice of the timer's. */
	for (unsigned int port = 1; port <= 600; port++)
		send_formatted(FROM_A, "udp a:%u > c:6", port);
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	rig_age(400);
	while (rig_conn_entries() > 2 && monotonic_ms() < deadline)
		usleep(50000);
	assert_int_equal(rig_conn_entries(), 2);
	datapath_node(rig)->sweep_ticks = 3600;
	rig_sweep();
}

static const struct scenario scenarios[] = {
	SCENARIO(a_connection_is_reported_at_its_start_and_end_with_exact_counts),
	SCENARIO(each_phase_has_its_own_timeout),
	SCENARIO(traffic_one_way_keeps_both_entries),
	SCENARIO(an_expired_entry_admits_no_reply),
	SCENARIO(a_new_syn_ends_a_closed_connection),
	SCENARIO(a_closed_connection_gives_up_its_masqueraded_port),
	SCENARIO(a_long_connection_is_reported_once_a_period),
	SCENARIO(dns_payloads_are_reported_without_the_tunnel),
	SCENARIO(an_entry_without_its_reverse_is_swept),
	SCENARIO(a_deleted_pods_connections_go_at_the_next_sweep),
	SCENARIO(a_lost_endpoint_entry_ends_no_connection),
	SCENARIO(entries_expire_with_no_agent_to_sweep),
};

int main(void)
{
	return scripts_main("connections", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
