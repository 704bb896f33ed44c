#include "test/bpf/flows.h"

#include <linux/pkt_cls.h>
#include <stdio.h>

#define PACKET_TEXT_MAX 128

size_t send_packet(enum entrance from, const char *packet)
{
	struct frame frame;

	if (step_send(from, packet, &frame) != TC_ACT_REDIRECT)
		fail_msg("not sent on: %s", packet);
	frame_build(&frame, packet, 64);
	return frame.size;
}

void send_formatted(enum entrance from, const char *format, ...)
{
	char packet[PACKET_TEXT_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(packet, sizeof(packet), format, arguments);
	va_end(arguments);
	send_packet(from, packet);
}

uint16_t leaves_from_port(enum entrance from, const char *format, ...)
{
	char packet[PACKET_TEXT_MAX];
	struct frame frame;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(packet, sizeof(packet), format, arguments);
	va_end(arguments);
	if (step_send(from, packet, &frame) == TC_ACT_SHOT)
		fail_msg("dropped: %s", packet);
	return frame.bytes[frame.l4_off] << 8 | frame.bytes[frame.l4_off + 1];
}

struct flow_event only_event(enum event_type type)
{
	struct dns_event event;

	assert_int_equal(rig_events(type, &event, 1), 1);
	return event.flow;
}

void complete_handshake(void)
{
	send_packet(FROM_A, "tcp a:5 > c:6 S");
	send_packet(FROM_N2, "tcp c:6 > a:5 SA");
	send_packet(FROM_A, "tcp a:5 > c:6 A");
}

struct flow_event expires_by(enum conn_timeout timeout)
{
	uint32_t ticks = datapath_node(rig)->timeout_ticks[timeout];

	assert_counts_are_right();
	rig_age(ticks - 50);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 2);
	assert_int_equal(table_count(rig, TABLE_CONNS), 2);
	rig_age(51);
	rig_sweep();
	assert_int_equal(rig_conn_entries(), 0);
	return only_event(EVENT_END);
}

static int tally(const void *key, const void *value, void *counts)
{
	const struct conn_value *conn = value;

	if (!(conn->flags & CONN_REPLY))
		counts_add(counts, &conn->owner, conn->state, 1);
	return 0;
}

void assert_counts_are_right(void)
{
	static struct conn_counts counts;

	counts = (struct conn_counts){};
	assert_int_equal(table_each(rig, TABLE_CONNS, tally, &counts), 0);
	assert_int_equal(datapath_usage(rig)->counts.evictable, counts.evictable);
	assert_int_equal(datapath_usage(rig)->counts.established, counts.established);
	assert_memory_equal(&datapath_usage(rig)->counts, &counts, sizeof(counts));
	assert_int_equal(rig_conn_entries(), 2 * (counts.evictable + counts.established));
}
