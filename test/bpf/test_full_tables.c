/* Overfilling the fixed-size tables that the dataplane itself writes. */
#include <arpa/inet.h>
#include <linux/pkt_cls.h>
#include <sched.h>
#include <stdio.h>

#include "agent/datapath/internal.h"
#include "test/bpf/script.h"

#define SET_IN 1

/* Eviction is only roughly in order of age. */
#define OVERFILL 3

static uint32_t capacity_of(const char *name)
{
	return bpf_map__max_entries(bpf_object__find_map_by_name(rig->object, name));
}

static void a_admits_port_6(void)
{
	rig_endpoint("a", LINK_A, SET_IN, RULE_SET_NONE, 0);
	rig_rule(SET_IN, "b", IPPROTO_UDP, 6, DECISION(VERDICT_ALLOW, 7));
}

static int refresh(const void *key, const void *value, void *fd)
{
	struct fragment_value fresh = *(const struct fragment_value *)value;

	fresh.seen_tick = clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT;
	if (fresh.sport != htons(5000))
		return 0;
	return bpf_map_update_elem(*(int *)fd, key, &fresh, BPF_EXIST);
}

static void fragments_overflow(void)
{
	struct table_state remembered = { .fd = object_map_fd(rig, "weft_fragments"),
					  .key_size = sizeof(struct fragment_key),
					  .value_size = sizeof(struct fragment_value) };

	for (uint32_t id = 100; id < 100 + OVERFILL * capacity_of("weft_fragments"); id++) {
		struct frame frame;
		size_t at;

		frame_build(&frame, "udp b:9 > c:9 first", 64);
		at = frame_family == FAMILY_V4 ? ETHERNET_SIZE + 4 : frame.l4_off - 2;
		frame.bytes[at] = id >> 8;
		frame.bytes[at + 1] = id;
		assert_int_equal(step_send_frame(FROM_B, &frame, 0), TC_ACT_REDIRECT);
	}
	/* On a slow machine the flood outlasts the time for which a datagram is remembered. */
	assert_int_equal(map_each(&remembered, refresh, &remembered.fd), 0);
}

static void forget_fragments(void)
{
	rig_empty_map("weft_fragments");
}

static void path_mtus_overflow(void)
{
	for (uint32_t i = 0; i < OVERFILL * capacity_of("weft_path_mtu"); i++) {
		char node[32], packet[128];
		struct frame frame;

		snprintf(node, sizeof(node), "10.226.%u.%u", i >> 8, i & 0xff);
		snprintf(packet, sizeof(packet),
			 "toobig router > n1 mtu=600 : udp n1:40000 > %s:8472", node);
		rig_route(node, ROUTE_NODE, node);
		assert_int_equal(step_send(FROM_WIRE, packet, &frame), TC_ACT_UNSPEC);
	}
}

static void tick_passes(void)
{
	rig_age(1);
}

/* clang-format off */
static const struct script scripts[] = {
	SCRIPT("one pod's flood of fragments costs no other sender a datagram",
	       SEND_AS(FROM_A, "udp a:5000 > x:6 first", TO_WIRE, "udp n1:5000 > x:6 first"),
	       THEN(fragments_overflow),
	       SEND_AS(FROM_A, "udp a:5000 > x:6 later", TO_WIRE, "udp n1:5000 > x:6 later"),
	       SEND_AS(FROM_WIRE, "udp x:6 > n1:5000 first", TO_A, "udp x:6 > a:5000 first"),
	       SEND_AS(FROM_WIRE, "udp x:6 > n1:5000 later", TO_A, "udp x:6 > a:5000 later")),
	SCRIPT("evicting a denied datagram admits none of it",
	       THEN(a_admits_port_6),
	       DROP(FROM_B, "udp b:5 > a:7 first", POLICY_DENIED),
	       THEN(forget_fragments),
	       DROP(FROM_B, "udp b:5 > a:7 later", FIRST_LOGICAL_DATAGRAM_FRAGMENT_NOT_FOUND),
	       DROP(FROM_B, "udp b:5 > a:7 first", POLICY_DENIED),
	       SEND(FROM_B, "udp b:5 > a:6 first", TO_A),
	       SEND(FROM_B, "udp b:5 > a:6 later", TO_A)),
	SCRIPT_V4("an evicted path MTU is learned again",
	       SEND(FROM_WIRE, "toobig router > n1 mtu=1400 : udp n1:40000 > n2:8472", UNTOUCHED),
	       THEN(path_mtus_overflow),
	       SEND(FROM_A, "udp a:5 > c:6 size=1450", TO_N2),
	       SEND(FROM_WIRE, "toobig router > n1 mtu=1400 : udp n1:40000 > n2:8472", UNTOUCHED),
	       THEN(tick_passes),
	       ANSWER(FROM_A, "udp a:5 > c:6 size=1450", PACKET_TOO_BIG,
		      "toobig c > a mtu=1350 : udp a:5 > c:6 size=1450")),
};
/* clang-format on */

int main(void)
{
	cpu_set_t here;

	/* A CPU's newest entries are out of reach of the others' evictions. */
	CPU_ZERO(&here);
	CPU_SET(sched_getcpu(), &here);
	if (sched_setaffinity(0, sizeof(here), &here))
		return 1;
	return scripts_main("full tables", scripts, ARRAY_SIZE(scripts), NULL, 0);
}
