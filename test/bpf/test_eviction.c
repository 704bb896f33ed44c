/*
 * A full connection table: established connections stay, new flows find room, a flood costs only
 * the flooder, and no pod can take the whole table.
 */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <stdio.h>

#include "agent/datapath/internal.h"
#include "test/bpf/flows.h"

#define FLOOD (2 * RIG_FLOWS)

static bool has_flow(const char *pod, uint16_t port, uint8_t proto)
{
	struct conn_key key = {
		.tuple = { host_named(pod), host_named("c"), htons(port), htons(6) },
		.proto = proto,
		.scope = rig_ifindex[pod[0] == 'a' ? LINK_A : LINK_B],
	};
	struct conn_value conn;

	return table_get(rig, TABLE_CONNS, &key, &conn) == 0;
}

static enum entrance link_of(const char *pod)
{
	return pod[0] == 'a' ? FROM_A : FROM_B;
}

/* Returns false if the SYN is refused. */
static bool connects(const char *pod, unsigned int port)
{
	struct frame frame;
	char syn[64];

	snprintf(syn, sizeof(syn), "tcp %s:%u > c:6 S", pod, port);
	if (step_send(link_of(pod), syn, &frame) != TC_ACT_REDIRECT)
		return false;
	send_formatted(FROM_N2, "tcp c:6 > %s:%u SA", pod, port);
	send_formatted(link_of(pod), "tcp %s:%u > c:6 A", pod, port);
	return true;
}

static void exchange(const char *pod, unsigned int port)
{
	send_formatted(link_of(pod), "udp %s:%u > c:6", pod, port);
	send_formatted(FROM_N2, "udp c:6 > %s:%u", pod, port);
}

static void a_flood_costs_the_flooder_its_oldest_flows_and_nobody_else_any(void)
{
	struct counters before = rig_counters();

	assert_true(connects("a", 1));
	exchange("a", 1);
	rig_age(3);
	exchange("a", 1);
	for (unsigned int port = 1; port <= 100; port++)
		send_formatted(FROM_B, "udp b:%u > c:6", port);
	rig_age(3);

	for (unsigned int port = 2; port <= FLOOD; port++)
		if (port % 2)
			exchange("a", port);
		else
			send_formatted(FROM_A, "tcp a:%u > c:6 S", port);

	assert_true(has_flow("a", 1, IPPROTO_TCP) && has_flow("a", 1, IPPROTO_UDP));
	for (unsigned int port = 1; port <= 100; port++)
		assert_true(has_flow("b", port, IPPROTO_UDP));
	for (unsigned int port = 2; port <= FLOOD; port++)
		if (port < RIG_FLOWS || port > FLOOD - RIG_FLOWS * 3 / 4)
			assert_int_equal(has_flow("a", port, port % 2 ? IPPROTO_UDP : IPPROTO_TCP),
					 port > RIG_FLOWS);
	assert_in_range(rig_counters().evictions[EVICTION_ANSWERED] -
				before.evictions[EVICTION_ANSWERED],
			RIG_FLOWS / 2, RIG_FLOWS * 5 / 8);
	assert_counts_are_right();
}

static void a_newcomer_takes_room_from_a_flooder_that_has_fallen_silent(void)
{
	for (unsigned int port = 1; port <= RIG_FLOWS; port++)
		send_formatted(FROM_A, "udp a:%u > c:6", port);
	for (unsigned int port = 1; port <= RIG_FLOWS / 3; port++)
		send_formatted(FROM_B, "udp b:%u > c:6", port);
	assert_true(has_flow("b", 1, IPPROTO_UDP));

	/* Then they share the table. */
	for (unsigned int port = RIG_FLOWS; port <= FLOOD; port++)
		send_formatted(FROM_B, "udp b:%u > c:6", port);
	assert_true(has_flow("a", RIG_FLOWS - RIG_FLOWS * 3 / 8, IPPROTO_UDP));
	assert_false(has_flow("a", RIG_FLOWS / 2, IPPROTO_UDP));
	assert_counts_are_right();
}

static void forged_sources_do_not_pass_for_many_small_senders(void)
{
	rig_service("lb", 80, IPPROTO_TCP, "b:80",
		    (struct frontend_value){ .flags = FRONTEND_KEEP_SOURCE });
	for (unsigned int port = 1; port <= 30; port++)
		send_formatted(FROM_A, "udp a:%u > c:6", port);
	for (unsigned int i = 0; i < FLOOD; i++) {
		struct frame frame;

		frame_build(&frame, "tcp x:5 > lb:80 S", 64);
		frame.bytes[ETHERNET_SIZE + (frame_family == FAMILY_V4 ? 14 : 22)] = i >> 8;
		frame.bytes[ETHERNET_SIZE + (frame_family == FAMILY_V4 ? 15 : 23)] = i;
		assert_int_equal(step_send_frame(FROM_WIRE, &frame, 0), TC_ACT_REDIRECT);
	}
	assert_true(has_flow("a", 1, IPPROTO_UDP));
}

static void one_pod_cannot_take_the_last_of_the_table(void)
{
	unsigned int held = 0, more = 0;

	while (connects("a", held + 1))
		held++;
	assert_int_equal(held, RIG_FLOWS * 7 / 8);
	step_run(&(struct step)DROP(FROM_A, "tcp a:9999 > c:6 S", CONNECTION_QUOTA_EXCEEDED));

	/* The remaining entries are still evicted and reused, for the greedy pod too. */
	for (unsigned int port = 1; port <= RIG_FLOWS; port++)
		exchange("a", port);
	while (connects("b", more + 1))
		more++;
	assert_int_equal(more, RIG_FLOWS / 8 * 7 / 8);
	for (unsigned int port = 1; port <= held; port++)
		assert_true(has_flow("a", port, IPPROTO_TCP));
	assert_counts_are_right();
}

static void nor_can_one_that_begins_all_its_handshakes_at_once(void)
{
	unsigned int count = RIG_FLOWS * 15 / 16, refused = 0;

	for (unsigned int port = 1; port <= count; port++) {
		send_formatted(FROM_A, "tcp a:%u > c:6 S", port);
		send_formatted(FROM_N2, "tcp c:6 > a:%u SA", port);
	}
	for (unsigned int port = 1; port <= count; port++) {
		struct frame frame;
		char ack[64];

		snprintf(ack, sizeof(ack), "tcp a:%u > c:6 A", port);
		refused += step_send(FROM_A, ack, &frame) == TC_ACT_SHOT;
	}
	assert_in_range(refused, 1, 8);
	assert_true(connects("b", 1));
}

static void finished_connections_make_room_however_long_they_lasted(void)
{
	for (unsigned int port = 1; port <= RIG_FLOWS * 3 / 4; port++)
		assert_true(connects("a", port));
	rig_sweep();
	for (unsigned int port = 1; port <= RIG_FLOWS * 3 / 4; port++)
		send_formatted(FROM_A, "tcp a:%u > c:6 R", port);
	for (unsigned int port = 1; port <= RIG_FLOWS * 3 / 4; port++)
		assert_true(connects("b", port));
	assert_false(has_flow("a", 1, IPPROTO_TCP));
	assert_counts_are_right();
}

static void reused_ports_do_not_fill_the_table_with_streams(void)
{
	for (unsigned int first = 1; first < FLOOD; first += RIG_FLOWS / 4) {
		for (int round = 0; round < 2; round++) {
			for (unsigned int port = first; port < first + RIG_FLOWS / 4; port++)
				exchange(port % 2 ? "a" : "b", port);
			rig_age(3);
		}
	}
	assert_in_range(datapath_usage(rig)->counts.streams, RIG_FLOWS / 3, RIG_FLOWS / 2);
	assert_counts_are_right();
}

static void busy_streams_beyond_a_pods_share_do_not_keep_others_out(void)
{
	for (unsigned int port = 1; port <= RIG_FLOWS; port++) {
		exchange("a", port);
		if (port % (RIG_FLOWS / 32))
			continue;
		rig_age(3);
		for (unsigned int last = 0; last < RIG_FLOWS / 32; last++)
			exchange("a", port - last);
		rig_age(0);
	}
	for (unsigned int port = 1; port <= 200; port++) {
		rig_age(0);
		assert_true(connects("b", port));
	}
	assert_counts_are_right();
}

static void a_flow_through_the_stack_is_still_its_pods(void)
{
	const struct conn_counts *counts = &datapath_usage(rig)->counts;
	struct frame frame;

	if (!entrance_exists(A_FORWARDED_TO_WIRE))
		return;
	step_send(A_FORWARDED_TO_WIRE, "udp a:5000 > x:6", &frame);
	assert_int_equal(counts->sender_evictable[SENDER_POD + rig_ifindex[LINK_A]], 1);
	assert_int_equal(counts->sender_evictable[SENDER_HOST], 0);
}

static int count_page(const void *key, const void *value, void *context)
{
	++*(uint32_t *)context;
	return 0;
}

static uint32_t queue_pages_in_use(void)
{
	struct table_state pages = { .fd = object_map_fd(rig, "weft_tickets"),
				     .key_size = sizeof(struct queue_page_key),
				     .value_size = sizeof(struct queue_page) };
	uint32_t count = 0;

	assert_int_equal(map_each(&pages, count_page, &count), 0);
	return count;
}

static void stale_queue_keys_do_not_pile_up(void)
{
	uint32_t at_rest;

	rig_sweep();
	at_rest = queue_pages_in_use();
	send_packet(FROM_A, "udp a:1 > c:6");
	for (int i = 0; i < FLOOD; i++) {
		assert_true(connects("a", 5));
		send_packet(FROM_A, "tcp a:5 > c:6 R");
	}
	assert_in_range(queue_pages_in_use(), 1, at_rest + 6);
	assert_true(has_flow("a", 1, IPPROTO_UDP));

	for (unsigned int port = 1; port <= RIG_FLOWS; port++)
		send_formatted(FROM_B, "udp b:%u > c:6", port);
	rig_age(400);
	rig_sweep();
	assert_in_range(queue_pages_in_use(), 1, at_rest + 12);
}

/* Privileged ports are replaced from a range of 424, which is small enough to run out here. */
static void source_ports_make_room_as_the_table_does(void)
{
	uint64_t evicted = rig_counters().evictions[EVICTION_UNANSWERED];

	for (unsigned int port = 1; port <= 30; port++)
		rig_service("svc", port, IPPROTO_UDP, "x:6", (struct frontend_value){});
	assert_int_equal(leaves_from_port(FROM_B, "udp b:700 > x:6"), 700);
	for (unsigned int i = 0; i < 900; i++) {
		if (i % 100 == 0)
			rig_age(3);
		assert_in_range(
			leaves_from_port(FROM_A, "udp a:%u > svc:%u", 700 + i / 30, 1 + i % 30),
			600, 1023);
	}
	assert_true(rig_counters().evictions[EVICTION_UNANSWERED] - evicted > 900 - 424);
	step_run(&(struct step)SEND_AS(FROM_WIRE, "udp x:6 > n1:700", TO_B, "udp x:6 > b:700"));
	assert_counts_are_right();
}

static int find_reply(const void *key, const void *value, void *found)
{
	if (((const struct conn_value *)value)->flags & CONN_REPLY)
		*(struct conn_key *)found = *(const struct conn_key *)key;
	return 0;
}

/* A reservation counts from the last SYN-ACK, so a slow machine must not let that grow old. */
static void flood_until_the_only_flow_is_evicted(void)
{
	struct conn_value reply;
	struct conn_key key = {};
	unsigned int port = 0;

	assert_int_equal(table_each(rig, TABLE_CONNS, find_reply, &key), 0);
	while (table_get(rig, TABLE_CONNS, &key, &reply) == 0 && port++ < RIG_FLOWS) {
		reply.reply.last_ns = clock_ns(CLOCK_MONOTONIC_COARSE);
		assert_int_equal(table_put(rig, TABLE_CONNS, &key, &reply), 0);
		send_formatted(FROM_A, "udp a:%u > c:6", port);
	}
	assert_in_range(port, RIG_FLOWS / 2, RIG_FLOWS);
}

static void assert_an_evicted_handshake_keeps_its_tuple(int syn_acks)
{
	assert_int_equal(leaves_from_port(FROM_A, "tcp a:40000 > x:80 S"), 40000);
	for (int sent = 0; sent < syn_acks; sent++)
		send_packet(FROM_WIRE, "tcp x:80 > n1:40000 SA");
	flood_until_the_only_flow_is_evicted();
	step_run(&(struct step)SEND(FROM_WIRE, "tcp x:80 > n1:40000 SA", UNTOUCHED));
	assert_int_not_equal(leaves_from_port(FROM_B, "tcp b:40000 > x:80 S"), 40000);
}

static void an_evicted_handshake_keeps_its_tuple_while_the_server_may(void)
{
	assert_an_evicted_handshake_keeps_its_tuple(7);
}

static void a_handshake_evicted_before_any_retransmission_keeps_its_tuple(void)
{
	assert_an_evicted_handshake_keeps_its_tuple(1);
}

static void the_sweep_corrects_a_count_that_has_drifted(void)
{
	complete_handshake();
	exchange("b", 1);
	rig->usage->counts.established += 3;
	rig->usage->counts.sender_evictable[SENDER_HOST] -= 2;
	rig_sweep();
	assert_counts_are_right();
}

static void outside_clients_leave_affinity_for_pods(void)
{
	rig_service("lb", 80, IPPROTO_UDP, "b:80",
		    (struct frontend_value){ .affinity_seconds = 600 });
	rig->usage->affinity_capacity = 8;
	rig->usage->affinities = 6;
	send_packet(FROM_WIRE, "udp x:5 > lb:80");
	send_packet(FROM_WIRE, "udp y:5 > lb:80");
	send_packet(FROM_A, "udp a:5 > lb:80");
	rig->usage->affinity_capacity = table_capacity(rig, TABLE_AFFINITY);
	rig_sweep();
	assert_int_equal(table_count(rig, TABLE_AFFINITY), 2);
}

static void a_flood_of_refused_packets_leaves_others_their_answers(void)
{
	struct frame frame;
	int tries = 0;

	rig_service("svc", 80, IPPROTO_UDP, "", (struct frontend_value){});
	/* A slow machine may never reach the rate limit, and then there is nothing to check. */
	while (step_send(FROM_A, "udp a:5 > svc:80", &frame) == TC_ACT_REDIRECT && tries++ < 6000)
		;
	assert_int_equal(step_send(FROM_B, "udp b:5 > svc:80", &frame), TC_ACT_REDIRECT);
}

static const struct scenario scenarios[] = {
	SCENARIO(a_flood_costs_the_flooder_its_oldest_flows_and_nobody_else_any),
	SCENARIO(a_newcomer_takes_room_from_a_flooder_that_has_fallen_silent),
	SCENARIO(forged_sources_do_not_pass_for_many_small_senders),
	SCENARIO(one_pod_cannot_take_the_last_of_the_table),
	SCENARIO(nor_can_one_that_begins_all_its_handshakes_at_once),
	SCENARIO(finished_connections_make_room_however_long_they_lasted),
	SCENARIO(reused_ports_do_not_fill_the_table_with_streams),
	SCENARIO(busy_streams_beyond_a_pods_share_do_not_keep_others_out),
	SCENARIO(a_flow_through_the_stack_is_still_its_pods),
	SCENARIO(stale_queue_keys_do_not_pile_up),
	SCENARIO(source_ports_make_room_as_the_table_does),
	SCENARIO(an_evicted_handshake_keeps_its_tuple_while_the_server_may),
	SCENARIO(a_handshake_evicted_before_any_retransmission_keeps_its_tuple),
	SCENARIO(the_sweep_corrects_a_count_that_has_drifted),
	SCENARIO(outside_clients_leave_affinity_for_pods),
	SCENARIO(a_flood_of_refused_packets_leaves_others_their_answers),
};

int main(void)
{
	return scripts_main("eviction", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
