/* The health of TCP connections: what counts as trouble, and when it is reported. */
#include <stdio.h>
#include <string.h>

#include "test/bpf/flows.h"

#define SEGMENTS_MAX 8

/* What a's peer c sends starts with "<". The word "tick" lets time pass. */
static const struct health_case {
	const char *behaviour;
	const char *segments[SEGMENTS_MAX];
	struct tcp_counts a, c;
} cases[] = {
	{ "data in order",
	  .segments = { "A data=100", "A seq=1101 data=100", "<A ack=1201", "A seq=1201" } },
	{ "the last segment again", .segments = { "A data=100", "A data=100", "A data=100" },
	  .a.retransmits = 2 },
	{ "a run of segments again, and then new data",
	  .segments = { "A data=100", "A seq=1101 data=100", "A data=100", "A seq=1101 data=100",
			"A seq=1201 data=100" },
	  .a.retransmits = 2 },
	{ "a recovery that outlasts the tick",
	  .segments = { "A data=300", "A data=100", "tick", "A seq=1101 data=100", "tick",
			"A seq=1201 data=100" },
	  .a.retransmits = 3 },
	{ "an ACK between retransmissions",
	  .segments = { "A data=200", "A data=100", "A seq=1201", "A seq=1101 data=100" },
	  .a.retransmits = 2 },
	{ "a GSO packet counts as its segments",
	  .segments = { "A data=950 gso=100", "A data=950 gso=100" }, .a.retransmits = 10 },
	{ "only the old part of a GRO packet counts",
	  .segments = { "<A data=250 gso=100", "<A data=900 gso=100" }, .c.retransmits = 3 },
	{ "a FIN adds no segment",
	  .segments = { "FA data=200 gso=100", "FA data=200 gso=100", "FA seq=1201" },
	  .a.retransmits = 3 },
	{ "a local sender's segments overtake each other",
	  .segments = { "A seq=1101 data=100", "A seq=1301 data=100", "A data=100",
			"A seq=1201 data=100" } },
	{ "one that was overtaken comes twice",
	  .segments = { "A seq=1101 data=100", "A data=100", "A data=100" }, .a.retransmits = 1 },
	{ "a remote sender fills a gap", .segments = { "<A seq=1101 data=100", "<A data=100" },
	  .c.retransmits = 1 },
	{ "keep-alives without data",
	  .segments = { "A seq=1000", "<A", "tick", "A seq=1000", "A data=100" } },
	{ "keep-alives with a byte",
	  .segments = { "<A seq=1000 data=1", "A", "<A seq=1000 data=1" } },
	{ "one byte that is not acknowledged", .segments = { "A data=1", "A data=1" },
	  .a.retransmits = 1 },
	{ "a window closes twice", .segments = { "<A win=0", "<A win=0", "<A", "<A", "<A win=0" },
	  .c.zero_windows = 2 },
	{ "window probes with and without a byte",
	  .segments = { "A win=0", "<A seq=1000", "<A data=1", "A win=0", "<A data=1" },
	  .a.zero_windows = 1 },
	{ "a reset has no window", .segments = { "<R" } },
	{ "a forged segment far ahead",
	  .segments = { "<A seq=2000000000 data=100", "<A data=100", "<A seq=1101 data=100" } },
	{ "one that is near misleads only until the next tick",
	  .segments = { "<A seq=900000 data=100", "tick", "<A data=100", "<A seq=1101 data=100",
			"<A seq=1201 data=100" },
	  .c.retransmits = 1 },
};

static void send_segment(const char *segment)
{
	const char *gso = strstr(segment, "gso=");
	bool reply = *segment == '<';
	struct frame frame;
	char packet[128];

	snprintf(packet, sizeof(packet), "tcp %s %s", reply ? "c:6 > a:5" : "a:5 > c:6",
		 segment + reply);
	frame_build(&frame, packet, 64);
	step_send_frame(reply ? FROM_N2 : FROM_A, &frame, gso ? strtoul(gso + 4, NULL, 10) : 0);
}

static struct health_event only_report(enum event_type type)
{
	struct health_event report;
	struct dns_event event;

	assert_int_equal(rig_events(type, &event, 1), 1);
	memcpy(&report, &event, sizeof(report));
	return report;
}

static struct health_event final_report(void)
{
	rig_age(datapath_node(rig)->timeout_ticks[TIMEOUT_TCP_OPEN] + 100000);
	rig_sweep();
	return only_report(EVENT_END);
}

static uint64_t tick_now(void)
{
	return clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT;
}

/* A real tick changes what some cases count, so a case that one interrupts is run again. */
static struct health_event run_case(const struct health_case *test)
{
	uint64_t tick;

	do {
		rig_reset();
		tick = tick_now();
		complete_handshake();
		for (const char *const *segment = test->segments; *segment; segment++)
			strcmp(*segment, "tick") ? send_segment(*segment) : rig_age(1);
	} while (tick != tick_now());
	return final_report();
}

static void segments_are_counted_as_their_sender_would(void)
{
	for (const struct health_case *test = cases; test < cases + ARRAY_SIZE(cases); test++) {
		struct health_event report = run_case(test);
		const struct tcp_counts *got = report.total;

		if (memcmp(&got[0], &test->a, sizeof(*got)) ||
		    memcmp(&got[1], &test->c, sizeof(*got)))
			fail_msg("%s: retransmits %u/%u, zero windows %u/%u", test->behaviour,
				 got[0].retransmits, got[1].retransmits, got[0].zero_windows,
				 got[1].zero_windows);
	}
}

static void sequence_numbers_wrap(void)
{
	send_segment("S seq=4294967195");
	send_segment("<SA ack=4294967196");
	send_segment("A seq=4294967196 data=60");
	send_segment("A seq=4294967256 data=60");
	send_segment("A seq=20 data=60");
	send_segment("A seq=4294967256 data=120 gso=60");
	send_segment("A seq=80 data=60");
	assert_int_equal(final_report().total[0].retransmits, 2);
}

static void a_repeated_syn_counts_but_a_new_one_does_not(void)
{
	struct health_event report;

	send_segment("S seq=5000");
	send_segment("S");
	send_segment("S");
	send_segment("<SA");
	send_segment("<SA");
	send_segment("A data=100");
	report = final_report();
	assert_int_equal(report.total[0].retransmits, 1);
	assert_int_equal(report.total[1].retransmits, 1);
}

static void xdp_leaves_trouble_to_tc(void)
{
	rig_service("n1", 30080, IPPROTO_TCP, "c:6", (struct frontend_value){});
	step_run(&(struct step)SEND_AS(FROM_WIRE, "tcp x:40000 > n1:30080 S", TO_N2,
				       "tcp n1:? > c:6 S world"));
	step_run(&(struct step)SEND(FROM_DEVICE, "tcp c:6 > n1:$ SA", DROPPED));
	send_packet(FROM_WIRE, "tcp x:40000 > n1:30080 A data=100");
	step_run(&(struct step)SEND(XDP_FROM_WIRE, "tcp x:40000 > n1:30080 A data=100", UNTOUCHED));
	step_run(&(struct step)SEND(XDP_FROM_WIRE, "tcp x:40000 > n1:30080 A seq=1101 win=0",
				    UNTOUCHED));
	assert_int_equal(step_send(XDP_FROM_WIRE, "tcp x:40000 > n1:30080 A seq=1101 data=100",
				   &(struct frame){}),
			 XDP_TX);
}

static void each_failure_has_its_name(void)
{
	static const struct {
		struct health_case segments;
		enum tcp_failure failure;
	} ends[] = {
		{ { .segments = { "S", "<RA" } }, FAILURE_REFUSED },
		{ { .segments = { "S", "S" } }, FAILURE_UNANSWERED },
		{ { .segments = { "S", "<SA", "A", "R" } }, FAILURE_CLIENT_RESET },
		{ { .segments = { "S", "<SA", "A", "<R" } }, FAILURE_SERVER_RESET },
		{ { .segments = { "S", "<SA", "A", "<R seq=900000" } }, FAILURE_NONE },
		{ { .segments = { "S", "<SA", "A", "FA", "<FA ack=1002", "R seq=1002" } },
		  FAILURE_NONE },
		/* A health check that only wants the SYN-ACK, and segments of no connection. */
		{ { .segments = { "S", "<SA", "R" } }, FAILURE_NONE },
		{ { .segments = { "A", "<R" } }, FAILURE_NONE },
		{ { .segments = { "A" } }, FAILURE_NONE },
	};

	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		for (const char *const *segment = ends[i].segments.segments; *segment; segment++)
			send_segment(*segment);
		assert_int_equal(final_report().failure, ends[i].failure);
	}
}

static void a_connection_that_was_picked_up_midway_has_no_handshake(void)
{
	send_segment("A");
	send_segment("<A");
	send_segment("A");
	assert_int_equal(final_report().flow.handshake_us, 0);
}

static void assert_sweep_is_silent(uint32_t ticks)
{
	rig_age(ticks);
	rig_sweep();
	assert_int_equal(rig_events(EVENT_UPDATE, NULL, 0), 0);
}

static struct health_event swept_report(uint32_t ticks)
{
	rig_age(ticks);
	rig_sweep();
	return only_report(EVENT_UPDATE);
}

static void a_silent_connection_is_reported_and_each_count_only_once(void)
{
	struct health_event report;

	datapath_node(rig)->report_ticks = 100;
	complete_handshake();
	send_segment("A data=100");
	send_segment("A data=100");
	assert_sweep_is_silent(50);
	report = swept_report(60);
	assert_int_equal(report.unreported[0].retransmits, 1);
	assert_true(report.flow.handshake_us && !report.connect_reported);
	assert_sweep_is_silent(100);

	send_segment("<A ack=1101 win=0");
	report = only_report(EVENT_UPDATE);
	assert_int_equal(report.total[0].retransmits, 1);
	assert_int_equal(report.unreported[0].retransmits, 0);
	assert_int_equal(report.unreported[1].zero_windows, 1);
	assert_true(report.connect_reported);
	assert_int_equal(final_report().unreported[1].zero_windows, 0);
}

static void a_failed_connect_is_reported_once_the_client_has_given_up(void)
{
	struct health_event report;

	datapath_node(rig)->report_ticks = 1000;
	send_segment("S");
	assert_sweep_is_silent(2);
	rig_age(8);
	send_segment("S");
	assert_sweep_is_silent(20);
	report = swept_report(20);
	assert_true(report.failure == FAILURE_UNANSWERED && !report.connect_reported);
	assert_sweep_is_silent(5);
	report = final_report();
	assert_true(report.failure == FAILURE_UNANSWERED && report.connect_reported);
}

static const struct scenario scenarios[] = {
	SCENARIO(segments_are_counted_as_their_sender_would),
	SCENARIO(sequence_numbers_wrap),
	SCENARIO(a_repeated_syn_counts_but_a_new_one_does_not),
	SCENARIO(xdp_leaves_trouble_to_tc),
	SCENARIO(each_failure_has_its_name),
	SCENARIO(a_connection_that_was_picked_up_midway_has_no_handshake),
	SCENARIO(a_silent_connection_is_reported_and_each_count_only_once),
	SCENARIO(a_failed_connect_is_reported_once_the_client_has_given_up),
};

int main(void)
{
	return scripts_main("health", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
