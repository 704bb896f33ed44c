#include "test/bpf/rig.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include "lib/base/file.h"
#include "test/bpf/check.h"

#define BACKENDS_MAX 512

struct datapath *rig;
int rig_ifindex[LINK_COUNT];
static int injector = -1; /* kept open, since closing a packet socket is slow */

static struct {
	int program, jumps;
} stand_in;

const uint8_t rig_uplink_mac[6] = { 2, 0, 0, 0, 0, 0x11 };
const uint8_t rig_router_mac[6] = { 0x12, 0x34, 0x56, 0x78, 0x9a, 0xbc };
const uint8_t rig_a_mac[6] = { 2, 0, 0, 0, 0, 0xa };
const uint8_t rig_b_mac[6] = { 2, 0, 0, 0, 0, 0xb };

static const char *const link_names[LINK_COUNT] = { "eth0", "fabric", "pod-a", "pod-b", "weft0" };

static const char network[] =
	"link set lo up\n"
	"link add eth0 address 02:00:00:00:00:11 type veth peer name fabric\n"
	"link add pod-a address ee:77:65:66:74:01 type veth peer name pod-b\n"
	"link set pod-b address ee:77:65:66:74:01\n"
	"link add weft0 address ee:77:65:66:74:01 type vxlan external dstport 8472\n"
	"link set eth0 up\n"
	"link set fabric up\n"
	"link set weft0 arp off addrgenmode none\n"
	"link set weft0 up\n"
	"address add 10.224.0.11/32 dev eth0\n"
	"address add fd00:224::11/128 dev eth0 nodad\n"
	"route add 10.224.0.0/14 via 10.224.0.1 dev eth0 onlink\n"
	"route add 168.63.129.16 via 10.224.0.1 dev eth0 onlink\n"
	"route add 169.254.169.254 via 10.224.0.1 dev eth0 onlink\n"
	"route add 10.96.0.0/16 via 10.224.0.1 dev eth0 onlink\n"
	"route add 10.244.0.0/16 via 10.224.0.1 dev eth0 onlink\n"
	"route add fd00::/16 via fe80::1234 dev eth0\n"
	"neighbour add 10.224.0.1 lladdr 12:34:56:78:9a:bc dev eth0\n"
	"neighbour add fe80::1234 lladdr 12:34:56:78:9a:bc dev eth0\n";

void rig_ip(const char *commands)
{
	char *arguments[] = { "ip", "-batch", "-", NULL };
	posix_spawn_file_actions_t actions;
	int ends[2], status;
	pid_t child;

	assert_return_code(pipe(ends), errno);
	assert_int_equal(file_write_all(ends[1], commands, strlen(commands)), 0);
	close(ends[1]);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
	assert_int_equal(posix_spawnp(&child, "ip", &actions, NULL, arguments, environ), 0);
	posix_spawn_file_actions_destroy(&actions);
	close(ends[0]);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

void rig_isolate(void)
{
	if (unshare(CLONE_NEWNET | CLONE_NEWNS) || mount("", "/", "", MS_REC | MS_PRIVATE, NULL))
		fail_msg("the packet tables need root: %s", strerror(errno));
}

unsigned int rig_hook(const char *name)
{
	for (enum hook hook = HOOK_FROM_POD; hook < HOOK_END; hook++)
		if (!strcmp(name, hook_names[hook]))
			return hook;
	return 0;
}

/* A test run cannot set tc_classid, so this copies it from cb[4] and jumps to the tc program. */
static void open_filter_stand_in(void)
{
	int program = object_program_fd(rig, TC_PROGRAM), zero = 0;
	int jumps = bpf_map_create(BPF_MAP_TYPE_PROG_ARRAY, NULL, 4, 4, 1, NULL);
	const struct bpf_insn insns[] = {
		{ BPF_LDX | BPF_MEM | BPF_W, BPF_REG_2, BPF_REG_1,
		  offsetof(struct __sk_buff, cb[4]), 0 },
		{ BPF_STX | BPF_MEM | BPF_W, BPF_REG_1, BPF_REG_2,
		  offsetof(struct __sk_buff, tc_classid), 0 },
		{ BPF_LD | BPF_IMM | BPF_DW, BPF_REG_2, BPF_PSEUDO_MAP_FD, 0, jumps },
		{},
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = BPF_REG_3 },
		{ .code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_tail_call },
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = BPF_REG_0, .imm = -ENOENT - 100 },
		{ .code = BPF_JMP | BPF_EXIT },
	};

	stand_in.jumps = jumps;
	stand_in.program =
		bpf_prog_load(BPF_PROG_TYPE_SCHED_CLS, NULL, "GPL", insns, ARRAY_SIZE(insns), NULL);
	assert_return_code(stand_in.program, errno);
	assert_int_equal(bpf_map_update_elem(jumps, &zero, &program, BPF_ANY), 0);
}

int rig_open(void **state)
{
	struct datapath_options options = { .capacity = { [TABLE_CONNS] = RIG_CONN_ENTRIES,
							  [TABLE_AFFINITY] = 4,
							  [TABLE_BACKENDS] = 4096,
							  [TABLE_FRONTENDS] = 64,
							  [TABLE_PEERS] = 64 } };

	rig_isolate();
	assert_int_equal(file_write_in_place("/proc/sys/net/ipv4/ip_forward", "1"), 0);
	assert_int_equal(file_write_in_place("/proc/sys/net/ipv6/conf/all/forwarding", "1"), 0);
	rig_ip(network);
	for (enum rig_link link = 0; link < LINK_COUNT; link++)
		rig_ifindex[link] = if_nametoindex(link_names[link]);
	injector = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
	assert_return_code(injector, errno);
	assert_int_equal(datapath_open(&rig, &options), 0);
	assert_int_equal(datapath_attach(rig, ATTACH_TUNNEL, rig_ifindex[LINK_TUNNEL]), 0);
	open_filter_stand_in();
	return 0;
}

int rig_close(void **state)
{
	datapath_close(take(rig));
	close(injector);
	close(stand_in.program);
	close(stand_in.jumps);
	return 0;
}

static void put(enum table table, const void *key, const void *value)
{
	assert_int_equal(table_put(rig, table, key, value), 0);
	datapath_advance(rig);
}

void rig_endpoint(const char *pod, enum rig_link link, uint32_t ingress_set, uint32_t egress_set,
		  uint16_t flags)
{
	struct endpoint_value value = { rig_ifindex[link], ingress_set, egress_set,
					.flags = flags };
	struct ip_addr addr = host_named(pod);

	memcpy(value.mac, link == LINK_A ? rig_a_mac : rig_b_mac, sizeof(value.mac));
	put(TABLE_ENDPOINTS, &addr, &value);
}

void rig_route(const char *host, enum route_kind kind, const char *tunnel)
{
	struct route_value value = { tunnel ? host_v4(tunnel) : 0, kind, .pad = 0 };
	struct ip_addr addr = host_named(host);
	struct ip_prefix key = prefix_of_addr(&addr);

	if (kind == ROUTE_LOCAL || kind == ROUTE_NODE)
		value.flags = ROUTE_NODE_PORTS;
	else if (kind == ROUTE_PODS || kind == ROUTE_UNASSIGNED)
		key = prefix_make(&addr, frame_family == FAMILY_V4 ? 24 : 64);
	put(TABLE_ROUTES, &key, &value);
}

static int by_hash(const void *a, const void *b)
{
	const struct backend_value *left = a, *right = b;

	return (left->hash > right->hash) - (left->hash < right->hash);
}

void rig_service(const char *host, uint16_t port, uint8_t proto, const char *backends,
		 struct frontend_value frontend)
{
	struct frontend_key key = { host_named(host), htons(port), proto, 0 };
	static struct backend_value values[BACKENDS_MAX];
	AUTO(free) char *words = strdup(backends);
	static uint32_t last_id;
	struct backend_set set = { .id = ++last_id };
	char *rest = words;

	for (char *word; (word = strtok_r(rest, " ", &rest)); set.count++) {
		struct backend_value *value = &values[set.count];
		char *colon = strchr(word, ':');

		*colon = '\0';
		value->addr = host_named(word);
		value->port = htons(strtoul(colon + 1, NULL, 10));
		value->hash = backend_hash(&value->addr, value->port);
	}
	qsort(values, set.count, sizeof(values[0]), by_hash);
	for (uint32_t slot = 0; slot < set.count; slot++)
		put(TABLE_BACKENDS, &(struct backend_key){ set.id, slot }, &values[slot]);
	frontend.inside = set;
	frontend.outside = set;
	put(TABLE_FRONTENDS, &key, &frontend);
}

void rig_rule(uint32_t set, const char *peer, uint8_t proto, uint16_t port, uint32_t decision)
{
	struct rule_key key = { .set = set, .proto = proto, .port = { port >> 8, port & 0xff } };

	key.bits = port ? RULE_BITS_PORT : proto ? RULE_BITS_PROTO : RULE_BITS_CLASS;
	if (peer) {
		struct ip_addr addr = host_named(peer);

		key.peer_class = backend_hash(&addr, 0);
		put(TABLE_PEERS, &addr, &key.peer_class);
	}
	put(TABLE_RULES, &key, &decision);
}

static int delete_entry(const void *key, const void *value, void *context)
{
	return bpf_map_delete_elem(*(int *)context, key);
}

void rig_empty_map(const char *name)
{
	const struct bpf_map *map = bpf_object__find_map_by_name(rig->object, name);
	struct table_state state = {
		.fd = bpf_map__fd(map),
		.key_size = bpf_map__key_size(map),
		.value_size = bpf_map__value_size(map),
		.is_trie = bpf_map__type(map) == BPF_MAP_TYPE_LPM_TRIE,
	};

	assert_int_equal(map_each(&state, delete_entry, &state.fd), 0);
}

/* The rate limiter's counts are in the scratch map. */
static void clear_scratch(void)
{
	const struct bpf_map *map = bpf_object__find_map_by_name(rig->object, "weft_scratch");
	AUTO(free) void *zeroes = calloc(libbpf_num_possible_cpus(), bpf_map__value_size(map));
	uint32_t zero = 0;

	assert_int_equal(bpf_map_update_elem(bpf_map__fd(map), &zero, zeroes, BPF_ANY), 0);
}

/* The eviction queues keep their keys, which become stale, as they would on a real node. */
static void clear_usage(void)
{
	*rig->usage = (struct conn_usage){ .capacity = rig->usage->capacity,
					   .affinity_capacity = rig->usage->affinity_capacity };
}

static void describe_node(struct node_state *node)
{
	*node = (struct node_state){
		.version = node->version,
		.generation = node->generation,
		.handled_mark = node->handled_mark,
		.flags = NODE_REPORT_FLOWS | NODE_REPORT_DNS,
		.sweep_ticks = 3600,
		.tunnel_ifindex = rig_ifindex[LINK_TUNNEL],
		.tunnel_port = htons(TUNNEL_PORT),
		.pod_mtu = 1450,
		.node_port_min = 30000,
		.node_port_max = 32767,
		.timeout_ticks = { 600, 80000, 3000, 100, 300, 1200, 2000 },
		.uplink = { { .ifindex = rig_ifindex[LINK_UPLINK], .mtu = 1500 } },
	};
	memcpy(node->uplink[0].mac, rig_uplink_mac, sizeof(rig_uplink_mac));
}

void rig_reset(void)
{
	struct node_state *node = datapath_node(rig);
	enum family family = frame_family;

	for (enum table table = 0; table < TABLE_COUNT; table++)
		rig_empty_map(table_map_name(table));
	rig_empty_map("weft_fragments");
	rig_empty_map("weft_fragments2");
	rig_empty_map("weft_frag_copy");
	rig_empty_map("weft_path_mtu");
	rig_empty_map("weft_holds");
	clear_usage();
	clear_scratch();
	rig_events(EVENT_START, NULL, 0);
	describe_node(node);

	for (frame_family = 0; frame_family < FAMILY_COUNT; frame_family++) {
		node->addr[frame_family] = host_named("n1");
		node->uplink[0].addr[frame_family] = host_named("n1");
		rig_endpoint("a", LINK_A, RULE_SET_NONE, RULE_SET_NONE, 0);
		rig_endpoint("b", LINK_B, RULE_SET_NONE, RULE_SET_NONE, 0);
		rig_route("a", ROUTE_UNASSIGNED, NULL);
		rig_route("c", ROUTE_PODS, "n2");
		rig_route("n1", ROUTE_LOCAL, NULL);
		rig_route("n2", ROUTE_NODE, "n2");
		rig_route("n3", ROUTE_NODE, "n3");
	}
	frame_family = family;
}

int rig_run(struct rig_run *run, struct frame *frame)
{
	struct __sk_buff skb = {
		.ifindex = rig_ifindex[run->link],
		.ingress_ifindex = run->forwarded ? rig_ifindex[run->came_by] : 0,
		.gso_size = run->gso_size,
		.mark = run->mark,
		.cb[4] = rig_hook(run->program),
	};
	struct xdp_md xdp = { .data_end = frame->size, .ingress_ifindex = skb.ifindex };
	bool is_xdp = !strcmp(run->program, "weft_xdp");
	uint8_t out[FRAME_MAX];
	LIBBPF_OPTS(bpf_test_run_opts, options, .data_in = frame->bytes,
		    .data_size_in = frame->size, .data_out = out, .data_size_out = sizeof(out),
		    .ctx_in = is_xdp ? (void *)&xdp : &skb,
		    .ctx_size_in = is_xdp ? sizeof(xdp) : sizeof(skb),
		    .ctx_out = is_xdp ? NULL : &skb, .ctx_size_out = is_xdp ? 0 : sizeof(skb));
	int program = skb.cb[4] ? stand_in.program : object_program_fd(rig, run->program);
	int error = bpf_prog_test_run_opts(program, &options);

	if (error)
		return error - 100; /* clear of TC_ACT_UNSPEC */
	frame->size = options.data_size_out;
	memcpy(frame->bytes, out, frame->size);
	run->mark = skb.mark;
	return options.retval;
}

void rig_inject(const struct frame *frame)
{
	struct sockaddr_ll to = { .sll_family = AF_PACKET,
				  .sll_ifindex = rig_ifindex[LINK_FABRIC] };

	assert_int_equal(sendto(injector, frame->bytes, frame->size, 0, (void *)&to, sizeof(to)),
			 frame->size);
}

static int age_entry(const void *key, const void *value, void *context)
{
	struct conn_value conn = *(const struct conn_value *)value;
	uint32_t ticks = *(uint32_t *)context;

	conn.seen_tick =
		ticks ? conn.seen_tick - ticks : clock_ns(CLOCK_MONOTONIC_COARSE) >> TICK_SHIFT;
	if (conn.flags & CONN_REPLY)
		conn.reply.last_ns -= (uint64_t)ticks << TICK_SHIFT;
	else
		conn.orig.start_ns -= (uint64_t)ticks << TICK_SHIFT;
	return table_put(rig, TABLE_CONNS, key, &conn);
}

void rig_age(uint32_t ticks)
{
	assert_int_equal(table_each(rig, TABLE_CONNS, age_entry, &ticks), 0);
}

static int count_entry(const void *key, const void *value, void *context)
{
	++*(uint32_t *)context;
	return 0;
}

uint32_t rig_table_entries(enum table table)
{
	uint32_t count = 0;

	assert_int_equal(table_each(rig, table, count_entry, &count), 0);
	return count;
}

uint32_t rig_conn_entries(void)
{
	return rig_table_entries(TABLE_CONNS);
}

static int add_packets(const void *key, const void *value, void *context)
{
	*(uint64_t *)context += ((const struct conn_value *)value)->packets;
	return 0;
}

uint64_t rig_conn_packets(void)
{
	uint64_t packets = 0;

	assert_int_equal(table_each(rig, TABLE_CONNS, add_packets, &packets), 0);
	return packets;
}

void rig_sweep(void)
{
	int result;

	while ((result = datapath_sweep(rig)) > 0)
		;
	assert_int_equal(result, 0);
}

struct counters rig_counters(void)
{
	struct counters counters;

	assert_int_equal(datapath_counters(rig, &counters), 0);
	return counters;
}

struct collection {
	enum event_type type;
	struct dns_event *out;
	size_t capacity, count;
};

static void collect(const struct flow_event *event, size_t size, void *context)
{
	struct collection *collection = context;

	if (event->type == collection->type && collection->count++ < collection->capacity) {
		collection->out[collection->count - 1] = (struct dns_event){};
		memcpy(&collection->out[collection->count - 1], event, size);
	}
}

size_t rig_events(enum event_type type, struct dns_event *out, size_t capacity)
{
	struct collection collection = { type, out, capacity, 0 };

	datapath_read_events(rig, UINT32_MAX, collect, &collection);
	return collection.count;
}
