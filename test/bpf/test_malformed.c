/* Generated malformed packets, through every program that reads packets. */
#include <arpa/inet.h>
#include <linux/bpf.h>
#include <linux/pkt_cls.h>
#include <stdio.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "test/bpf/script.h"
#include "weft/bandwidth.h"
#include "weft/link.h"

#define ROUNDS 600 /* for each path */
#define DROP_WAIT_MS 10000
#define SET_CLOSED 1
#define QUEUE_PACKETS 10

/* Pod a is isolated in both directions. */
static const struct path {
	enum entrance from;
	const char *source, *destination;
	int passes;	   /* the action that leaves it to the kernel, or else a drop */
	bool skips_policy; /* so a packet may create a conntrack entry */
} paths[] = {
	{ FROM_B, "b", "a", TC_ACT_SHOT, false },
	{ FROM_A, "a", "x", TC_ACT_SHOT, false },
	{ FROM_A, "a", "n1", TC_ACT_SHOT, false },
	{ FROM_A, "a", "c", TC_ACT_SHOT, false },
	{ FORWARDED_TO_A, "x", "a", TC_ACT_SHOT, false },
	{ FROM_WIRE, "x", "a", TC_ACT_UNSPEC, false },
	{ FROM_N2, "c", "a", TC_ACT_UNSPEC, false },
	{ FROM_DEVICE, "c", "a", TC_ACT_SHOT, false },
	{ FROM_DEVICE, "x", "b", TC_ACT_SHOT, false },
	{ HOST_TO_WIRE, "n1", "x", TC_ACT_UNSPEC, false },
	{ FORWARDED_TO_TUNNEL, "a", "c", TC_ACT_SHOT, false },
	{ XDP_FROM_WIRE, "x", "a", XDP_PASS, false },
	{ XDP_FROM_N2, "c", "a", XDP_PASS, false },
	{ HOST_TO_TUNNEL, "n1", "c", TC_ACT_UNSPEC, true },
	{ HOST_TO_A, "n1", "a", TC_ACT_UNSPEC, true },
};

/* The protocol, the source's port, and what follows the destination. */
static const char *const seeds[][3] = {
	{ "tcp", ":5", ":80 S" },
	{ "tcp", ":5", ":80 A options" },
	{ "udp", ":5", ":53 size=90" },
	{ "udp", ":5", ":6 first options" },
	{ "udp", ":5", ":6 later" },
	{ "udp", ":5", ":6 routed" },
	{ "ping", ":5", "" },
	{ "sctp", ":5", ":84" },
	{ "toobig", "", " mtu=600 : tcp a:80 > b:5 A options" },
	{ "refused", "", " : refused a > b : udp b:5 > a:6" },
};

static unsigned short dice[3];

static size_t roll(size_t sides)
{
	return nrand48(dice) % sides;
}

static void add16(uint8_t *at, size_t amount)
{
	size_t sum = (at[0] << 8 | at[1]) + amount;

	at[0] = sum >> 8;
	at[1] = sum;
}

/* Opens a gap of zeroes after the fixed IP header, and counts it in the packet's length. */
static uint8_t *widen(struct frame *frame, size_t size)
{
	bool v4 = frame_family == FAMILY_V4;
	size_t at = ETHERNET_SIZE + (v4 ? 20 : 40);

	memmove(frame->bytes + at + size, frame->bytes + at, frame->size - at);
	frame->size += size;
	add16(frame->bytes + ETHERNET_SIZE + (v4 ? 2 : 4), size);
	return memset(frame->bytes + at, 0, size);
}

static void add_options(struct frame *frame)
{
	size_t words = roll(16 - (frame->bytes[ETHERNET_SIZE] & 0xf));
	uint8_t *options = widen(frame, 4 * words);

	frame->bytes[ETHERNET_SIZE] += words;
	for (size_t i = 0; i < 4 * words; i++)
		options[i] = roll(4) ? 1 : roll(12);
}

static void add_extension_chain(struct frame *frame)
{
	static const uint8_t kinds[] = { IPPROTO_DSTOPTS, IPPROTO_DSTOPTS, IPPROTO_HOPOPTS,
					 IPPROTO_FRAGMENT, IPPROTO_AH };
	uint8_t *next = frame->bytes + ETHERNET_SIZE + 6;

	for (size_t count = roll(10); count; count--) {
		*widen(frame, 8) = *next;
		*next = kinds[roll(ARRAY_SIZE(kinds))];
	}
}

/* Makes it a fragment of the seeds' own datagram, at an offset within their headers. */
static void overlap(struct frame *frame)
{
	uint8_t *ip = frame->bytes + ETHERNET_SIZE, *header;

	if (frame_family == FAMILY_V4) {
		memcpy(ip + 4, (uint8_t[]){ 0, 7, roll(2) << 5, roll(4) }, 4);
		return;
	}
	header = widen(frame, 8);
	memcpy(header, (uint8_t[]){ ip[6], 0, 0, roll(4) << 3 | roll(2), 0, 0, 0, 7 }, 8);
	ip[6] = IPPROTO_FRAGMENT;
}

/* Changes anything after the Ethernet header but the addresses, so that policy still applies. */
static void mangle(struct frame *frame, bool tunnelled)
{
	size_t addrs = ETHERNET_SIZE + (frame_family == FAMILY_V4 ? 12 : 8);
	size_t addrs_end = addrs + (frame_family == FAMILY_V4 ? 8 : 32);

	if (!roll(4))
		overlap(frame);
	if (!roll(4))
		(frame_family == FAMILY_V4 ? add_options : add_extension_chain)(frame);
	for (size_t changes = roll(5); changes; changes--) {
		size_t at = ETHERNET_SIZE + roll(frame->size - ETHERNET_SIZE);

		if (at < addrs || at >= addrs_end)
			frame->bytes[at] = roll(roll(2) ? 256 : 64);
	}
	/* A test run refuses a frame without a whole IP header, unless it is inside another. */
	if (!roll(4))
		frame->size -= roll(frame->size - (tunnelled ? ETHERNET_SIZE : addrs_end));
}

static uint64_t drops(void)
{
	struct counters counters = rig_counters();
	uint64_t sum = 0;

	for (enum drop why = 1; why < DROP_COUNT; why++)
		sum += counters.drop_packets[why];
	return sum;
}

/* What goes through the kernel's device has no result but its count. */
static bool one_drop_follows(uint64_t before)
{
	uint64_t deadline = monotonic_ms() + DROP_WAIT_MS;

	while (drops() == before && monotonic_ms() < deadline)
		continue;
	return drops() == before + 1;
}

static void send_malformed(const struct path *path)
{
	for (int round = 0; round < ROUNDS && entrance_exists(path->from); round++) {
		const char *const *seed = seeds[roll(ARRAY_SIZE(seeds))];
		uint64_t before = drops();
		struct frame frame;
		char packet[128];
		int action;

		snprintf(packet, sizeof(packet), "%s %s%s > %s%s", seed[0], path->source, seed[1],
			 path->destination, seed[2]);
		frame_build(&frame, packet, 64);
		mangle(&frame, path->from == FROM_N2 || path->from == XDP_FROM_N2);
		action = step_send_frame(path->from, &frame, 0);
		if (path->from == FROM_DEVICE && !one_drop_follows(before))
			fail_msg("round %d, from %s: not one drop", round, packet);
		/* The host is answered if its packet cannot go on. */
		if (action != TC_ACT_SHOT && action != path->passes &&
		    !(path->skips_policy && action == TC_ACT_REDIRECT && drops() == before + 1))
			fail_msg("round %d, from %s: action %d", round, packet, action);
	}
}

static void send_malformed_on_paths(bool skips_policy)
{
	memcpy(dice, (unsigned short[]){ 1, 2, frame_family }, sizeof(dice));
	rig_endpoint("a", LINK_A, SET_CLOSED, SET_CLOSED, 0);
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
		if (paths[i].skips_policy == skips_policy)
			send_malformed(&paths[i]);
}

static void no_malformed_packet_gets_to_or_from_an_isolated_pod(void)
{
	send_malformed_on_paths(false);
	assert_int_equal(rig_conn_entries(), 0);
}

static int is_not_the_hosts(const void *key, const void *value, void *context)
{
	return !(((const struct conn_value *)value)->flags & CONN_FROM_NODE);
}

static void the_hosts_malformed_packets_create_only_its_own_connections(void)
{
	send_malformed_on_paths(true);
	assert_int_not_equal(rig_counters().drop_packets[DROP_INVALID_PACKET_DROPPED], 0);
	assert_int_not_equal(rig_conn_entries(), 0);
	assert_int_equal(table_each(rig, TABLE_CONNS, is_not_the_hosts, NULL), 0);
	assert_int_equal(step_send(FROM_A, "udp a:7000 > n1:7000", &(struct frame){}), TC_ACT_SHOT);
}

static void xdp_sends_a_known_flow_only_to_its_backend(void)
{
	struct ip_addr backend = host_named("c");
	size_t daddr_off = TUNNEL_OVERHEAD + ETHERNET_SIZE + (frame_family == FAMILY_V4 ? 16 : 24);
	unsigned int sent = 0;

	rig_service("lb", 80, IPPROTO_UDP, "c:8080", (struct frontend_value){});
	step_run(&(struct step)SEND_AS(FROM_WIRE, "udp x:40000 > lb:80", TO_N2,
				       "udp n1:40000 > c:8080 world"));
	for (int round = 0; round < ROUNDS; round++) {
		struct frame frame, in;
		int action;

		frame_build(&in, "udp x:40000 > lb:80 size=60", 64);
		mangle(&in, false);
		frame = in;
		action = step_send_frame(XDP_FROM_WIRE, &frame, 0);
		if (action == XDP_TX) {
			assert_int_equal(frame.size, in.size + TUNNEL_OVERHEAD);
			assert_memory_equal(frame.bytes + daddr_off, addr_bytes(&backend),
					    addr_size(&backend));
			sent++;
			continue;
		}
		assert_int_equal(action, XDP_PASS);
		assert_int_equal(frame.size, in.size);
		assert_memory_equal(frame.bytes + ETHERNET_SIZE, in.bytes + ETHERNET_SIZE,
				    in.size - ETHERNET_SIZE);
	}
	assert_in_range(sent, 1, ROUNDS - 1);
}

static void the_sweep_ends_no_live_connection_whatever_it_is_given(void)
{
	step_run(&(struct step)SEND(FROM_A, "udp a:5 > b:6", TO_B));
	for (int round = 0; round < ROUNDS; round++) {
		struct conn_key key = { .tuple = { host_named("a"), host_named("b"), htons(5),
						   htons(6) },
					.proto = IPPROTO_UDP,
					.scope = rig_ifindex[LINK_A] };
		struct frame frame = { .size = SWEEP_KEYS_OFFSET + roll(FRAME_MAX - 100) };

		for (size_t i = SWEEP_KEYS_OFFSET; i < frame.size; i++)
			frame.bytes[i] =
				roll(50) ? ((uint8_t *)&key)[(i - SWEEP_KEYS_OFFSET) % sizeof(key)]
					 : roll(256);
		assert_int_equal(rig_run(&(struct rig_run){ .program = "weft_sweep" }, &frame), 0);
	}
	assert_int_equal(rig_conn_entries(), 2);
}

static const char *const shaper_programs[] = {
	[SHAPER_INGRESS] = "weft_shape_in",
	[SHAPER_EGRESS] = "weft_shape_out",
	[SHAPER_DIRECTIONS] = "weft_shape_done",
};

/* Nothing leaves the queue meanwhile, so it fills. Returns how many packets it took. */
static unsigned int fill_queue(enum shaper_direction direction)
{
	unsigned int queued = 0;

	for (int round = 0; round < ROUNDS; round++) {
		struct rig_run run = { .program = shaper_programs[direction], .link = LINK_A };
		uint64_t before = drops();
		struct frame frame, in;
		int action;

		frame_build(&in, "udp a:5 > x:6 size=60", 64);
		mangle(&in, false);
		frame = in;
		action = rig_run(&run, &frame);
		if (action != TC_ACT_REDIRECT) {
			assert_int_equal(action, TC_ACT_SHOT);
			assert_int_equal(drops(), before + 1);
			continue;
		}
		assert_int_equal(frame.size, in.size);
		assert_memory_equal(frame.bytes, in.bytes, in.size);
		queued++;
	}
	return queued;
}

static void a_malformed_packet_takes_its_place_in_a_limited_pods_queue(void)
{
	const struct shaper_value empty = {
		.config = { .entrance = rig_ifindex[LINK_B],
			    .exit = rig_ifindex[LINK_FABRIC],
			    .limit = QUEUE_PACKETS,
			    .stall_ticks = INT32_MAX },
	};

	for (int direction = 0; direction < SHAPER_DIRECTIONS; direction++) {
		struct rig_run release = { .program = shaper_programs[SHAPER_DIRECTIONS],
					   .link = LINK_B };
		uint32_t key = shaper_key(rig_ifindex[LINK_A], direction);
		struct frame frame;

		assert_int_equal(table_put(rig, TABLE_SHAPERS, &key, &empty), 0);
		assert_in_range(fill_queue(direction), QUEUE_PACKETS,
				QUEUE_PACKETS + SHAPER_PRIORITY_MAX);

		frame_build(&frame, "udp a:5 > x:6 size=60", 64);
		mangle(&frame, false);
		assert_int_equal(rig_run(&release, &frame), TC_ACT_SHOT);
		release.mark = key << 1;
		assert_int_equal(rig_run(&release, &frame), TC_ACT_REDIRECT);
		assert_int_equal(table_delete(rig, TABLE_SHAPERS, &key), 0);
	}
}

/* The socket hooks are given addresses, and never a packet. */
static void no_program_is_left_out(void)
{
	struct bpf_program *program;

	bpf_object__for_each_program(program, rig->object) {
		enum bpf_prog_type type = bpf_program__type(program);
		const char *name = bpf_program__name(program);
		bool covered = !strcmp(name, "weft_sweep");

		for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
			covered |= !strcmp(name, entrance_program(paths[i].from));
		for (size_t i = 0; i < ARRAY_SIZE(shaper_programs); i++)
			covered |= !strcmp(name, shaper_programs[i]);
		if (!covered && (type == BPF_PROG_TYPE_SCHED_CLS || type == BPF_PROG_TYPE_XDP))
			fail_msg("no malformed packet goes through %s", name);
	}
}

static const struct scenario scenarios[] = {
	SCENARIO(no_malformed_packet_gets_to_or_from_an_isolated_pod),
	SCENARIO(the_hosts_malformed_packets_create_only_its_own_connections),
	SCENARIO(xdp_sends_a_known_flow_only_to_its_backend),
	SCENARIO(the_sweep_ends_no_live_connection_whatever_it_is_given),
	SCENARIO(a_malformed_packet_takes_its_place_in_a_limited_pods_queue),
	SCENARIO(no_program_is_left_out),
};

int main(void)
{
	return scripts_main("malformed", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
