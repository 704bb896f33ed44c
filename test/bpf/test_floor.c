/*
 * Holds the loaded programs to what Linux 5.15 offers on amd64 and arm64. The lists name what has
 * been looked up in that kernel's source, for each program type: extend them the same way.
 */
#include <string.h>
#include <sys/param.h>

#include "agent/datapath/internal.h"
#include "agent/datapath/tap.h"
#include "test/bpf/check.h"
#include "test/bpf/rig.h"

#define VERIFIER_LIMIT 1000000
#define CALL_FRAMES_MAX 8
#define STACK_MAX 512

#define HELPER(name) BPF_FUNC_##name

static const int common_helpers[] = {
	HELPER(map_lookup_elem),
	HELPER(map_update_elem),
	HELPER(map_delete_elem),
	HELPER(ktime_get_ns),
	HELPER(ktime_get_coarse_ns),
	HELPER(get_prandom_u32),
	HELPER(ringbuf_output),
	HELPER(ringbuf_reserve),
	HELPER(ringbuf_submit),
	HELPER(ringbuf_discard),
	HELPER(spin_lock),
	HELPER(spin_unlock),
	HELPER(timer_init),
	HELPER(timer_set_callback),
	HELPER(timer_start),
	HELPER(ringbuf_query),
	HELPER(get_smp_processor_id),
};

static const int tc_helpers[] = {
	HELPER(skb_load_bytes),	    HELPER(skb_store_bytes),	HELPER(skb_pull_data),
	HELPER(skb_change_tail),    HELPER(skb_change_proto),	HELPER(skb_adjust_room),
	HELPER(csum_diff),	    HELPER(l3_csum_replace),	HELPER(l4_csum_replace),
	HELPER(skb_get_tunnel_key), HELPER(skb_set_tunnel_key), HELPER(redirect),
	HELPER(redirect_peer),	    HELPER(redirect_neigh),	HELPER(fib_lookup),
	HELPER(skc_lookup_tcp),	    HELPER(sk_lookup_udp),	HELPER(sk_release),
	HELPER(sk_fullsock),	    HELPER(sk_storage_get),	HELPER(get_socket_cookie),
	HELPER(skb_change_head),    HELPER(clone_redirect),	HELPER(get_hash_recalc),
	HELPER(skb_change_type),
};

static const int socket_helpers[] = {
	HELPER(get_netns_cookie),  HELPER(get_socket_cookie), HELPER(sk_storage_get),
	HELPER(sk_storage_delete), HELPER(getsockopt),
};

static const int xdp_helpers[] = { HELPER(xdp_adjust_head) };

static const int map_types[] = {
	BPF_MAP_TYPE_HASH,	 BPF_MAP_TYPE_ARRAY,	     BPF_MAP_TYPE_PERCPU_ARRAY,
	BPF_MAP_TYPE_LRU_HASH,	 BPF_MAP_TYPE_LPM_TRIE,	     BPF_MAP_TYPE_RINGBUF,
	BPF_MAP_TYPE_SK_STORAGE, BPF_MAP_TYPE_ARRAY_OF_MAPS,
};

/* The flags that 5.15 knows, for the helpers that have gained some since. */
static const struct {
	int helper;
	int argument; /* its register */
	uint64_t flags;
} helper_flags[] = {
	{ HELPER(skb_adjust_room), BPF_REG_4, 0x7f | BPF_F_ADJ_ROOM_ENCAP_L2(0xff) },
	{ HELPER(fib_lookup), BPF_REG_4, BPF_FIB_LOOKUP_DIRECT | BPF_FIB_LOOKUP_OUTPUT },
	{ HELPER(l4_csum_replace), BPF_REG_5, 0x7f },
	{ HELPER(skb_set_tunnel_key), BPF_REG_4, 0x0f },
	{ HELPER(skb_get_tunnel_key), BPF_REG_4, BPF_F_TUNINFO_IPV6 },
	{ HELPER(redirect_peer), BPF_REG_2, 0 },
	{ HELPER(timer_start), BPF_REG_3, 0 },
};

static struct tap *tap;

/* The dataplane's programs, and then the tap's. */
static struct bpf_program *next_program(struct bpf_program *program)
{
	if (program && strstr(bpf_program__name(program), "weft_tap_"))
		return bpf_object__next_program(tap_object(tap), program);
	return bpf_object__next_program(rig->object, program)
		       ?: bpf_object__next_program(tap_object(tap), NULL);
}

static int open_all(void **state)
{
	return rig_open(state) ?: tap_open(&tap, NULL, NULL);
}

static int close_all(void **state)
{
	tap_close(tap);
	return rig_close(state);
}

#define listed(value, list) in_list(value, list, ARRAY_SIZE(list))

static bool in_list(int value, const int *list, size_t count)
{
	while (count--)
		if (list[count] == value)
			return true;
	return false;
}

static bool helper_is_old(enum bpf_prog_type type, int helper)
{
	if (listed(helper, common_helpers))
		return true;
	if (type == BPF_PROG_TYPE_SCHED_CLS)
		return listed(helper, tc_helpers);
	if (type == BPF_PROG_TYPE_CGROUP_SOCK)
		return helper == HELPER(get_socket_cookie);
	if (type == BPF_PROG_TYPE_CGROUP_SOCK_ADDR)
		return listed(helper, socket_helpers);
	return type == BPF_PROG_TYPE_XDP && listed(helper, xdp_helpers);
}

/* Whether execution cannot fall straight through from this instruction to the call. */
static bool ends_the_search(const struct bpf_insn *insn, const struct bpf_insn *call)
{
	if (insn->code == (BPF_JMP | BPF_JA))
		return insn->off < 0 || insn + 1 + insn->off > call;
	return insn->code == (BPF_JMP | BPF_CALL);
}

/* The bits of the constants that go into a register on the way to a call. */
static uint64_t constants_before(const struct bpf_insn *first, const struct bpf_insn *call, int reg)
{
	uint64_t bits = 0;

	for (const struct bpf_insn *insn = call - 1; insn >= first && !ends_the_search(insn, call);
	     insn--) {
		int class = BPF_CLASS(insn->code);

		if (insn->dst_reg != reg)
			continue;
		if (insn->code == (BPF_LD | BPF_IMM | BPF_DW) && !insn->src_reg)
			bits |= (uint64_t)insn[1].imm << 32 | (uint32_t)insn->imm;
		else if ((class == BPF_ALU || class == BPF_ALU64) && BPF_SRC(insn->code) == BPF_K &&
			 (BPF_OP(insn->code) == BPF_MOV || BPF_OP(insn->code) == BPF_OR))
			bits |= (uint32_t)insn->imm;
	}
	return bits;
}

/* Names what is too new about an instruction, or gives NULL. */
static const char *too_new(enum bpf_prog_type type, const struct bpf_insn *first,
			   const struct bpf_insn *insn)
{
	int class = BPF_CLASS(insn->code);

	if (class == BPF_STX && BPF_MODE(insn->code) == BPF_ATOMIC && insn->imm != BPF_ADD)
		return "an atomic operation that arm64 lacks";
	if (((class == BPF_ALU || class == BPF_ALU64) && insn->off) ||
	    (class == BPF_LDX && BPF_MODE(insn->code) != BPF_MEM) ||
	    insn->code == (BPF_JMP32 | BPF_JA) || insn->code == (BPF_ALU64 | BPF_END))
		return "an instruction of CPU version 4";
	if (insn->code != (BPF_JMP | BPF_CALL) || insn->src_reg == BPF_PSEUDO_CALL)
		return NULL;
	if (insn->src_reg || !helper_is_old(type, insn->imm))
		return "a helper or kernel function";
	for (size_t i = 0; i < ARRAY_SIZE(helper_flags); i++)
		if (helper_flags[i].helper == insn->imm &&
		    constants_before(first, insn, helper_flags[i].argument) &
			    ~helper_flags[i].flags)
			return "a helper's flag";
	return NULL;
}

static void programs_use_only_what_the_floor_has(void **state)
{
	struct bpf_program *program;
	size_t calls = 0;

	for (program = NULL; (program = next_program(program));) {
		const struct bpf_insn *insns = bpf_program__insns(program);

		assert_int_equal(bpf_program__flags(program), 0);
		for (size_t i = 0; i < bpf_program__insn_cnt(program); i++) {
			const char *what = too_new(bpf_program__type(program), insns, &insns[i]);

			if (what)
				fail_msg("%s, instruction %zu: %s (%d) is newer than Linux 5.15",
					 bpf_program__name(program), i, what, insns[i].imm);
			calls += insns[i].code == (BPF_JMP | BPF_CALL) && !insns[i].src_reg &&
				 insns[i].imm == HELPER(fib_lookup);
		}
	}
	/* That helper is called only from a subprogram, so those were looked at too. */
	assert_true(calls > 0);
}

static void the_check_sees_what_is_too_new(void **state)
{
	const struct bpf_insn decap[] = {
		{ .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = BPF_REG_4, .imm = 1 << 7 },
		{ .code = BPF_JMP | BPF_CALL, .imm = HELPER(skb_adjust_room) },
		{ .code = BPF_JMP | BPF_CALL, .imm = HELPER(get_netns_cookie) },
		{ .code = BPF_STX | BPF_ATOMIC | BPF_DW, .imm = BPF_ADD | BPF_FETCH },
	};

	assert_null(too_new(BPF_PROG_TYPE_SCHED_CLS, decap, &decap[0]));
	for (size_t i = 1; i < ARRAY_SIZE(decap); i++)
		assert_non_null(too_new(BPF_PROG_TYPE_SCHED_CLS, decap, &decap[i]));
}

/* Whether a comparison with a constant holds: 1, 0, or -1 for an operation that is not followed. */
static int comparison_holds(const struct bpf_insn *insn, int value)
{
	switch (BPF_SRC(insn->code) == BPF_K ? BPF_OP(insn->code) : BPF_JA) {
	case BPF_JEQ:
		return value == insn->imm;
	case BPF_JNE:
		return value != insn->imm;
	case BPF_JGT:
	case BPF_JSGT:
		return value > insn->imm;
	default:
		return -1;
	}
}

enum {
	NOT_READ = -1,
	FORGOTTEN = -2
};

/* Marks the instructions that can run at a hook. `reg` is the register that holds the hook. */
static void mark_reachable(const struct bpf_insn *insns, size_t i, enum hook hook, int reg,
			   bool *reached)
{
	for (; !reached[i]; i++) {
		const struct bpf_insn *insn = &insns[i];
		int class = BPF_CLASS(insn->code), holds;

		reached[i] = true;
		if (insn->code == (BPF_JMP | BPF_EXIT))
			return;
		if (insn->code == (BPF_JMP | BPF_CALL)) {
			if (insn->src_reg == BPF_PSEUDO_CALL)
				mark_reachable(insns, i + insn->imm + 1, hook, FORGOTTEN, reached);
			reg = reg == NOT_READ ? NOT_READ : FORGOTTEN;
		} else if (class == BPF_JMP || class == BPF_JMP32) {
			holds = insn->dst_reg == reg ? comparison_holds(insn, hook) : -1;
			if (holds)
				mark_reachable(insns, i + insn->off + 1, hook, reg, reached);
			if (holds == 1 || insn->code == (BPF_JMP | BPF_JA))
				return;
		} else if (reg == NOT_READ && class == BPF_LDX &&
			   insn->off == offsetof(struct __sk_buff, tc_classid)) {
			reg = insn->dst_reg;
		} else if (class != BPF_ST && class != BPF_STX && insn->dst_reg == reg) {
			reg = FORGOTTEN;
		}
	}
}

/* Counts the calls of bpf_redirect_neigh() at a hook, by whether they name a next hop. */
static size_t neighbour_redirects(enum hook hook, bool with_next_hop)
{
	const struct bpf_program *program =
		bpf_object__find_program_by_name(rig->object, TC_PROGRAM);
	const struct bpf_insn *insns = bpf_program__insns(program);
	AUTO(free) bool *reached = calloc(bpf_program__insn_cnt(program), sizeof(*reached));
	size_t calls = 0;

	assert_non_null(reached);
	mark_reachable(insns, 0, hook, NOT_READ, reached);
	for (size_t i = 0; i < bpf_program__insn_cnt(program); i++)
		calls += reached[i] && insns[i].code == (BPF_JMP | BPF_CALL) && !insns[i].src_reg &&
			 insns[i].imm == HELPER(redirect_neigh) &&
			 with_next_hop == (constants_before(insns, &insns[i], BPF_REG_3) ==
					   sizeof(struct bpf_redir_neigh));
	return calls;
}

/* Without a next hop, the helper leaks the packet's tunnel key before Linux 6.1.157. */
static void packets_from_the_tunnel_device_name_their_next_hop(void **state)
{
	assert_int_equal(neighbour_redirects(HOOK_FROM_TUNNEL, false), 0);
	assert_true(neighbour_redirects(HOOK_FROM_TUNNEL, true) > 0);
	assert_true(neighbour_redirects(HOOK_FROM_POD, false) > 0);
}

struct call_chain {
	unsigned int frames;
	unsigned int stack;
};

/* The deepest calls from the function that starts at `first`, as Linux 5.15 and 6.1 count them. */
static struct call_chain deepest_chain(const struct bpf_insn *first)
{
	struct call_chain deepest = {};
	const struct bpf_insn *end = first;
	int frame = 1;

	for (const struct bpf_insn *insn = first; insn <= end; insn++) {
		int class = BPF_CLASS(insn->code), below = 0;
		bool calls = insn->code == (BPF_JMP | BPF_CALL);

		if (calls && insn->src_reg == BPF_PSEUDO_CALL) {
			struct call_chain chain = deepest_chain(insn + insn->imm + 1);

			deepest.frames = MAX(deepest.frames, chain.frames);
			deepest.stack = MAX(deepest.stack, chain.stack);
		} else if ((class == BPF_JMP || class == BPF_JMP32) && !calls) {
			end = MAX(end, insn + insn->off + (insn->code != (BPF_JMP | BPF_EXIT)));
		} else if ((class == BPF_ST || class == BPF_STX) && insn->dst_reg == BPF_REG_10) {
			below = -insn->off;
		} else if (insn->code == (BPF_ALU64 | BPF_MOV | BPF_X) &&
			   insn->src_reg == BPF_REG_10) {
			below = -insn[1].imm;
		}
		frame = MAX(frame, below);
		if (insn->code != (BPF_JMP | BPF_EXIT) && insn->code != (BPF_JMP | BPF_JA))
			end = MAX(end, insn + 1);
	}
	return (struct call_chain){ deepest.frames + 1, deepest.stack + roundup(frame, 32) };
}

/* Newer kernels allow more of both. This counts the code that drains an old table too. */
static void calls_stay_within_the_floors_depth_and_stack(void **state)
{
	struct bpf_program *program;
	unsigned int most_frames = 0;

	for (program = NULL; (program = next_program(program));) {
		struct call_chain chain = deepest_chain(bpf_program__insns(program));

		if (chain.frames > CALL_FRAMES_MAX || chain.stack > STACK_MAX)
			fail_msg("%s nests %u calls, and needs %u bytes of stack",
				 bpf_program__name(program), chain.frames, chain.stack);
		most_frames = MAX(most_frames, chain.frames);
	}
	assert_true(most_frames > 4);
}

static void maps_are_old_enough_named_and_typed(void **state)
{
	struct bpf_map *map;

	bpf_object__for_each_map(map, rig->object) {
		struct bpf_map_info info = {};
		uint32_t size = sizeof(info);

		assert_int_equal(bpf_obj_get_info_by_fd(bpf_map__fd(map), &info, &size), 0);
		assert_true(listed(info.type, map_types));
		assert_int_equal(info.map_flags &
					 ~(BPF_F_NO_PREALLOC | BPF_F_MMAPABLE | BPF_F_RDONLY_PROG),
				 0);
		assert_memory_equal(info.name, "weft_", strlen("weft_"));
		assert_true(info.btf_value_type_id || info.type == BPF_MAP_TYPE_RINGBUF ||
			    info.type == BPF_MAP_TYPE_ARRAY_OF_MAPS || bpf_map__is_internal(map));
	}
}

static void programs_are_named_and_verify_in_a_quarter_of_the_limit(void **state)
{
	struct bpf_program *program;

	for (program = NULL; (program = next_program(program));) {
		struct bpf_prog_info info = {};
		uint32_t size = sizeof(info);

		assert_int_equal(bpf_obj_get_info_by_fd(bpf_program__fd(program), &info, &size), 0);
		assert_memory_equal(info.name, "weft_", strlen("weft_"));
		assert_int_not_equal(info.btf_id, 0);
		/* 5.15 itself does not report the count. */
		if (size >= offsetof(struct bpf_prog_info, verified_insns) + sizeof(uint32_t))
			assert_in_range(info.verified_insns, 1, VERIFIER_LIMIT / 4);
	}
}

/* How often the programs, as the verifier has left them, name a table's map. */
static size_t uses_of(const struct datapath *datapath, enum table table)
{
	struct bpf_map_info map = {};
	uint32_t size = sizeof(map);
	struct bpf_program *program;
	size_t uses = 0;

	assert_int_equal(bpf_obj_get_info_by_fd(datapath->tables[table].fd, &map, &size), 0);
	bpf_object__for_each_program(program, datapath->object) {
		AUTO(free) struct bpf_insn *code = calloc(VERIFIER_LIMIT, sizeof(*code));
		struct bpf_prog_info info = { .xlated_prog_len = VERIFIER_LIMIT * sizeof(*code),
					      .xlated_prog_insns = (uintptr_t)code };

		size = sizeof(info);
		assert_int_equal(bpf_obj_get_info_by_fd(bpf_program__fd(program), &info, &size), 0);
		for (size_t i = 0; i < info.xlated_prog_len / sizeof(*code); i++)
			uses += code[i].code == (BPF_LD | BPF_IMM | BPF_DW) &&
				code[i].src_reg == BPF_PSEUDO_MAP_FD && code[i].imm == (int)map.id;
	}
	return uses;
}

static void omitted_features_leave_no_use_of_their_tables(void **state)
{
	struct datapath_options options = { .omitted = FEATURE_ENCRYPTION | FEATURE_EGRESS_GATEWAY |
						       FEATURE_JUMBO };
	static const enum table tables[] = { TABLE_ENCRYPTED, TABLE_MACHINES, TABLE_EGRESS,
					     TABLE_EXITS, TABLE_JUMBO };
	AUTO(datapath_close) struct datapath *datapath = NULL;

	assert_int_equal(datapath_open(&datapath, &options), 0);
	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		assert_int_not_equal(uses_of(rig, tables[i]), 0);
		assert_int_equal(uses_of(datapath, tables[i]), 0);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(programs_use_only_what_the_floor_has),
		cmocka_unit_test(the_check_sees_what_is_too_new),
		cmocka_unit_test(packets_from_the_tunnel_device_name_their_next_hop),
		cmocka_unit_test(calls_stay_within_the_floors_depth_and_stack),
		cmocka_unit_test(maps_are_old_enough_named_and_typed),
		cmocka_unit_test(programs_are_named_and_verify_in_a_quarter_of_the_limit),
		cmocka_unit_test(omitted_features_leave_no_use_of_their_tables),
	};

	return cmocka_run_group_tests_name("floor", tests, open_all, close_all);
}
