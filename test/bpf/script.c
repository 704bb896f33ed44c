#include "test/bpf/script.h"

#include <arpa/inet.h>
#include <linux/bpf.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "weft/link.h"

#define INJECTION_WAIT_MS 10000

static const uint8_t gateway_mac[6] = GATEWAY_MAC;
static const uint8_t tunnel_source_mac[6] = { 0xee, 0x77, 0x65, 0x66, 0x74, 0x02 };

static const struct entrance_info {
	struct rig_run run;
	const uint8_t *dest_mac, *source_mac;
	const char *tunnelled_by;
} entrances[] = {
	[FROM_A] = { { "weft_from_pod", .link = LINK_A }, gateway_mac, rig_a_mac, NULL },
	[FROM_B] = { { "weft_from_pod", .link = LINK_B }, gateway_mac, rig_b_mac, NULL },
	[FROM_WIRE] = { { .program = "weft_from_uplink" }, rig_uplink_mac, rig_router_mac, NULL },
	[FROM_N2] = { { .program = "weft_from_uplink" }, rig_uplink_mac, rig_router_mac, "n2" },
	[FROM_N3] = { { .program = "weft_from_uplink" }, rig_uplink_mac, rig_router_mac, "n3" },
	[FROM_DEVICE] = { { .program = "weft_from_tunnel" }, rig_uplink_mac, rig_router_mac, "n2" },
	[HOST_TO_A] = { { "weft_to_pod", .link = LINK_A }, rig_a_mac, gateway_mac, NULL },
	[HOST_TO_WIRE] = { { .program = "weft_to_uplink" }, rig_router_mac, rig_uplink_mac, NULL },
	[HOST_TO_TUNNEL] = { { "weft_to_tunnel", .link = LINK_TUNNEL },
			     gateway_mac,
			     gateway_mac,
			     NULL },
	[FORWARDED_TO_A] = { { "weft_to_pod", LINK_A, .forwarded = true },
			     rig_a_mac,
			     gateway_mac,
			     NULL },
	[A_FORWARDED_TO_WIRE] = { { "weft_to_uplink", LINK_UPLINK, .forwarded = true,
				    .came_by = LINK_A },
				  rig_router_mac,
				  rig_uplink_mac,
				  NULL },
	[FORWARDED_TO_WIRE] = { { "weft_to_uplink", LINK_UPLINK, .forwarded = true },
				rig_router_mac,
				rig_uplink_mac,
				NULL },
	[FORWARDED_TO_TUNNEL] = { { "weft_to_tunnel", LINK_TUNNEL, .forwarded = true },
				  gateway_mac,
				  gateway_mac,
				  NULL },
	[XDP_FROM_WIRE] = { { .program = "weft_xdp" }, rig_uplink_mac, rig_router_mac, NULL },
	[XDP_FROM_N2] = { { .program = "weft_xdp" }, rig_uplink_mac, rig_router_mac, "n2" },
	[XDP_FROM_N3] = { { .program = "weft_xdp" }, rig_uplink_mac, rig_router_mac, "n3" },
};

bool entrance_exists(enum entrance from)
{
	struct utsname kernel;

	assert_int_equal(uname(&kernel), 0);
	return !entrances[from].run.forwarded || strverscmp(kernel.release, "5.16") >= 0;
}

const char *entrance_program(enum entrance from)
{
	const char *name = entrances[from].run.program;

	return rig_hook(name) ? TC_PROGRAM : name;
}

static bool from_host(enum entrance from)
{
	return from >= HOST_TO_A && from <= FORWARDED_TO_TUNNEL;
}

static bool from_xdp(enum entrance from)
{
	return from >= XDP_FROM_WIRE;
}

static void set_macs(struct frame *frame, const uint8_t *dest, const uint8_t *source)
{
	memcpy(frame->bytes, dest, 6);
	memcpy(frame->bytes + 6, source, 6);
}

static void add_outer_headers(enum entrance from, struct frame *frame)
{
	if (entrances[from].tunnelled_by)
		frame_wrap(frame, entrances[from].tunnelled_by, "n1", TUNNEL_PORT_MIN);
	set_macs(frame, entrances[from].dest_mac, entrances[from].source_mac);
}

static uint64_t tick(void)
{
	return clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT;
}

/* XDP passes the first packet of a tick to tc, so no tick may begin during the step. */
static int run_xdp(struct rig_run *run, struct frame *frame)
{
	for (;;) {
		uint64_t before = tick();
		int action;

		rig_age(0);
		action = rig_run(run, frame);
		if (action != XDP_PASS || tick() == before)
			return action;
	}
}

int step_send_frame(enum entrance from, struct frame *frame, uint32_t gso_size)
{
	struct rig_run run = entrances[from].run;

	add_outer_headers(from, frame);
	run.gso_size = gso_size;
	if (from == FROM_DEVICE) {
		rig_inject(frame);
		return TC_ACT_SHOT;
	}
	return from_xdp(from) ? run_xdp(&run, frame) : rig_run(&run, frame);
}

int step_send(enum entrance from, const char *in, struct frame *out)
{
	frame_build(out, in, 64);
	return step_send_frame(from, out, 0);
}

static uint16_t get16(const uint8_t *at)
{
	return at[0] << 8 | at[1];
}

static void build_expected(struct frame *expected, const struct step *step,
			   const struct frame *actual)
{
	bool routed = step->to >= TO_A && step->to <= TO_DEVICE && !from_host(step->from);
	AUTO(free) char *text = strdup(step->out ?: step->in);
	char *any_port = strchr(text, '?');

	if (any_port) {
		*any_port = '$';
		frame_build(expected, text, 64);
		frame_port = get16(actual->bytes + expected->l4_off + (text[0] == 'p' ? 4 : 0) +
				   (step->to == TO_N2 ? TUNNEL_OVERHEAD : 0));
	}
	frame_build(expected, text, routed ? 63 : 64);
}

static void address_expected(struct frame *expected, const struct step *step,
			     const struct frame *actual)
{
	const struct entrance_info *entrance = &entrances[step->from];
	uint16_t outer_port = get16(actual->bytes + ETHERNET_SIZE + 20);

	switch (step->to) {
	case TO_A:
	case TO_B:
		set_macs(expected, step->to == TO_A ? rig_a_mac : rig_b_mac, gateway_mac);
		break;
	case TO_N2:
		assert_in_range(outer_port, TUNNEL_PORT_MIN,
				TUNNEL_PORT_MIN + TUNNEL_PORT_COUNT - 1);
		frame_wrap(expected, "n1", "n2", outer_port);
		/* fall through */
	case TO_WIRE:
		/* The kernel fills in the MACs of a tick's first packet, after the program. */
		if (memcmp(actual->bytes, entrance->dest_mac, 6) == 0)
			set_macs(expected, entrance->dest_mac, entrance->source_mac);
		else
			set_macs(expected, rig_router_mac, rig_uplink_mac);
		break;
	case TO_DEVICE:
		set_macs(expected, gateway_mac, tunnel_source_mac);
		expected->bytes[11] |= expected->from_world;
		break;
	case TO_LOOPBACK:
		set_macs(expected, (uint8_t[6]){}, entrance->source_mac);
		break;
	case TO_HOST:
		set_macs(expected, rig_uplink_mac, entrance->source_mac);
		break;
	case BACK:
		set_macs(expected, entrance->source_mac, entrance->dest_mac);
		break;
	default:
		add_outer_headers(step->from, expected);
	}
}

/* The checksum of a quoted packet means nothing, but the error's own must cover it. */
static void check_bytes(struct frame *expected, const struct frame *actual)
{
	if (expected->quoted_check_off) {
		memcpy(expected->bytes + expected->quoted_check_off,
		       actual->bytes + expected->quoted_check_off, 2);
		memcpy(expected->bytes + expected->l4_off + 2, actual->bytes + expected->l4_off + 2,
		       2);
	}
	assert_int_equal(actual->size, expected->size);
	assert_memory_equal(actual->bytes, expected->bytes, expected->size);
	if (expected->quoted_check_off)
		assert_true(frame_icmp_sums(expected));
}

static int expected_action(const struct step *step)
{
	bool passes =
		step->to == UNTOUCHED || step->to == PASSED ||
		(step->to == TO_A && (step->from == HOST_TO_A || step->from == FORWARDED_TO_A)) ||
		(step->to == TO_DEVICE &&
		 (step->from == HOST_TO_TUNNEL || step->from == FORWARDED_TO_TUNNEL));

	if (from_xdp(step->from))
		return passes ? XDP_PASS : XDP_TX;
	if (step->to == DROPPED)
		return TC_ACT_SHOT;
	return passes ? TC_ACT_UNSPEC : TC_ACT_REDIRECT;
}

static void check_drop(const struct step *step, const struct counters *before)
{
	uint64_t deadline = monotonic_ms() + INJECTION_WAIT_MS;
	struct counters after = rig_counters();
	struct dns_event event;

	while (step->from == FROM_DEVICE && step->drop && monotonic_ms() < deadline &&
	       after.drop_packets[step->drop] == before->drop_packets[step->drop])
		after = rig_counters();
	for (enum drop why = 1; why < DROP_COUNT; why++)
		if (after.drop_packets[why] - before->drop_packets[why] != (why == step->drop))
			fail_msg("%s: drop reason %d was %s", step->in, why,
				 why == step->drop ? "not counted" : "counted");
	if (!step->drop)
		return;
	while (!rig_events(EVENT_DROP, &event, 1))
		assert_true(step->from == FROM_DEVICE && monotonic_ms() < deadline);
	assert_int_equal(event.flow.reason, step->drop);
}

/* An injected packet that is not dropped shows only in its connection's count. */
static void await_packet(uint64_t packets_before)
{
	uint64_t deadline = monotonic_ms() + INJECTION_WAIT_MS;

	while (rig_conn_packets() == packets_before)
		assert_true(monotonic_ms() < deadline);
}

static const char *current_packet;

void step_run(const struct step *step)
{
	uint64_t packets_before = rig_conn_packets();
	struct counters before = rig_counters();
	struct frame actual, expected;
	int action;

	if (step->from == CHANGE) {
		step->change();
		return;
	}
	if (!entrance_exists(step->from)) {
		print_message("this kernel cannot run: %s, forwarded\n", step->in);
		return;
	}
	current_packet = step->in;
	frame_build(&actual, step->in, 64);
	action = step_send_frame(step->from, &actual, step->gso_size);
	if (step->from == FROM_DEVICE && !step->drop)
		await_packet(packets_before);
	check_drop(step, &before);
	assert_int_equal(action, expected_action(step));
	if (step->to != DROPPED) {
		build_expected(&expected, step, &actual);
		address_expected(&expected, step, &actual);
		check_bytes(&expected, &actual);
	}
	current_packet = NULL;
}

static int name_failed_packet(void **state)
{
	if (current_packet)
		print_error("in %s, at: %s\n", family_name(frame_family), take(current_packet));
	return 0;
}

static void run_script(void **state)
{
	const struct script *script = *state;

	for (frame_family = 0; frame_family < (script->only_v4 ? 1 : FAMILY_COUNT);
	     frame_family++) {
		rig_reset();
		for (size_t i = 0; i < STEPS_MAX && script->steps[i].from; i++)
			step_run(&script->steps[i]);
	}
}

static void run_scenario(void **state)
{
	const struct scenario *scenario = *state;

	for (frame_family = 0; frame_family < FAMILY_COUNT; frame_family++) {
		rig_reset();
		scenario->run();
	}
}

int scripts_main(const char *group, const struct script *scripts, size_t script_count,
		 const struct scenario *scenarios, size_t scenario_count)
{
	AUTO(free) struct CMUnitTest *tests = calloc(script_count + scenario_count, sizeof(*tests));
	size_t count = 0;

	if (!tests)
		return 1;
	for (size_t i = 0; i < script_count; i++)
		tests[count++] = (struct CMUnitTest){ scripts[i].name, run_script, NULL,
						      name_failed_packet, (void *)&scripts[i] };
	for (size_t i = 0; i < scenario_count; i++)
		tests[count++] = (struct CMUnitTest){ scenarios[i].name, run_scenario, NULL,
						      name_failed_packet, (void *)&scenarios[i] };
	return _cmocka_run_group_tests(group, tests, count, rig_open, rig_close);
}
