/* Which blocks a node takes for its own, and which Lease it writes next. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/manifest/load.h"
#include "agent/ipam/claim.h"
#include "agent/ipam/node_blocks.h"
#include "agent/ipam/plan.h"

#include <cmocka.h>

#define NODE(name, spec)                                                              \
	"---\n{apiVersion: v1, kind: Node, metadata: {name: " name ", uid: uid-" name \
	"}, spec: {" spec "}}\n"

#define ANY_LEASE(name, holder, uid, version, range, size)                                      \
	"---\n{apiVersion: coordination.k8s.io/v1, kind: Lease, spec: {holderIdentity: " holder \
	"}, metadata: {name: " name ", namespace: weft, labels: {weft.io/block: v4}, "          \
	"ownerReferences: [{apiVersion: v1, kind: Node, name: " holder ", uid: " uid "}], "     \
	"annotations: {weft.io/version: '" version "', weft.io/range: '" range "', "            \
	"weft.io/block-size: '" size "'}}}\n"

#define LEASE(index, holder) \
	ANY_LEASE("weft-v4-" #index, holder, "uid-" holder, "1", "10.0.0.0/23", "24")

#define ME NODE("me", "")

/* This machine under another name. */
#define HOST_ADDR "10.224.0.4"
#define REAL(spec) \
	NODE("real", spec "}, status: {addresses: [{type: InternalIP, address: " HOST_ADDR "}]")

/* The node "me" divides 10.0.0.0/23 into two blocks. */
static const struct plan_case {
	const char *behaviour;
	const char *objects;
	const char *in_use;
	bool wants_more;
	const char *expected;
} cases[] = {
	{ "the one free block is claimed", ME LEASE(0, "other"), .expected = "create 1" },
	{ "the search wraps around", ME LEASE(1, "other"), .expected = "create 0" },
	{ "a held block is used", ME LEASE(1, "me"), .expected = "use 10.0.1.0/24" },
	{ "a full node claims another block", ME LEASE(1, "me"), .wants_more = true,
	  .expected = "use 10.0.1.0/24, create 0" },
	{ "a full range is reported", ME LEASE(0, "other") LEASE(1, "other"),
	  .expected = "PodRangeExhausted" },
	{ "a full range leaves held blocks in use", ME LEASE(0, "other") LEASE(1, "me"),
	  .wants_more = true, .expected = "use 10.0.1.0/24, PodRangeExhausted" },
	{ "podCIDRs need no Lease", NODE("me", "podCIDRs: [10.9.0.0/24, 'fd00::/64']"),
	  .expected = "use 10.9.0.0/24, use fd00::/64" },
	{ "another Node's podCIDRs are not claimed", ME NODE("other", "podCIDRs: [10.0.0.128/25]"),
	  .expected = "create 1" },
	{ "overlapping podCIDRs are not used",
	  NODE("me", "podCIDRs: [10.9.0.0/24]") NODE("other", "podCIDRs: [10.9.0.0/25]"),
	  .in_use = "10.9.0.1", .expected = "PodRangeConflict" },
	{ "podCIDRs outrank a Lease", ME LEASE(0, "me") NODE("other", "podCIDRs: [10.0.0.0/24]"),
	  .in_use = "10.0.0.9", .expected = "lost 10.0.0.0/24, create 1" },
	{ "late podCIDRs free an empty Lease", NODE("me", "podCIDRs: [10.9.0.0/24]") LEASE(0, "me"),
	  .expected = "use 10.9.0.0/24, delete 0" },
	{ "late podCIDRs keep a Lease that has pods",
	  NODE("me", "podCIDRs: [10.9.0.0/24]") LEASE(0, "me"), .in_use = "10.0.0.9",
	  .expected = "use 10.9.0.0/24" },
	{ "a vanished first block is claimed again", ME, .in_use = "10.0.0.9",
	  .expected = "create 0" },
	{ "a vanished second block is claimed again", ME LEASE(0, "me"), .in_use = "10.0.1.9",
	  .expected = "use 10.0.0.0/24, create 1" },
	{ "a block that another node won is lost", ME LEASE(1, "other"), .in_use = "10.0.1.9",
	  .expected = "lost 10.0.1.0/24, create 0" },
	{ "a deleted Node uses and claims nothing", LEASE(0, "me"), .in_use = "10.0.0.9",
	  .expected = "NodeMissing" },
	{ "a deleted Node still learns of a loss", LEASE(0, "other"), .in_use = "10.0.0.9",
	  .expected = "lost 10.0.0.0/24, NodeMissing" },
	{ "a mistyped name loses no Lease", REAL("") LEASE(0, "real"), .in_use = "10.0.0.9",
	  .expected = "NodeMissing" },
	{ "a mistyped name loses no podCIDR", REAL("podCIDRs: [10.0.0.0/24]"), .in_use = "10.0.0.9",
	  .expected = "NodeMissing" },
	{ "an earlier Node's Lease is adopted before it is used",
	  ME LEASE(0, "other") ANY_LEASE("weft-v4-1", "me", "old", "1", "10.0.0.0/23", "24"),
	  .expected = "adopt 1" },
	{ "another block size is refused",
	  ME ANY_LEASE("weft-v4-3", "other", "u", "1", "10.0.0.0/23", "25"),
	  .expected = "PodRangeMismatch" },
	{ "another range is refused",
	  ME ANY_LEASE("weft-v4-0", "other", "u", "1", "10.8.0.0/23", "24"),
	  .expected = "PodRangeMismatch" },
	{ "a newer format is refused",
	  ME ANY_LEASE("weft-v4-0", "other", "u", "2", "10.0.0.0/23", "24"),
	  .expected = "PodRangeMismatch" },
	{ "a mismatch elsewhere leaves a held block in use",
	  ME LEASE(0, "me") ANY_LEASE("weft-v4-3", "other", "u", "1", "10.0.0.0/23", "25"),
	  .expected = "use 10.0.0.0/24, PodRangeMismatch" },
	{ "a mismatch that overlaps a held block suspends it",
	  ME LEASE(0, "me") ANY_LEASE("weft-v4-1", "other", "u", "1", "10.0.0.0/23", "25"),
	  .in_use = "10.0.0.9", .expected = "PodRangeMismatch" },
	{ "a malformed Lease only takes up its name",
	  ME ANY_LEASE("weft-v4-0", "other", "u", "1", "nonsense", "24"), .expected = "create 1" },
	{ "another spelling of a name claims nothing",
	  ME LEASE(0, "other") ANY_LEASE("weft-v4-01", "me", "uid-me", "1", "10.0.0.0/23", "24"),
	  .expected = "create 1" },
};

static const char *summarize(const struct plan *plan)
{
	static const char *const actions[] = { "", "create", "adopt", "delete" };
	static char text[256];
	FILE *out = fmemopen(text, sizeof(text), "w");

	for (size_t i = 0; i < plan->supply.blocks.count; i++)
		fprintf(out, ", use %s", prefix_text(&plan->supply.blocks.items[i]));
	for (size_t i = 0; i < plan->supply.lost.count; i++)
		fprintf(out, ", lost %s", prefix_text(&plan->supply.lost.items[i]));
	if (plan->action != PLAN_NOTHING)
		fprintf(out, ", %s %u", actions[plan->action], plan->index);
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (plan->supply.family[family].problem.reason)
			fprintf(out, ", %s", plan->supply.family[family].problem.reason);
	}
	fclose(out);
	return text + strlen(", ");
}

static bool is_host_addr(const struct ip_addr *addr, void *context)
{
	return strcmp(addr_text(addr), HOST_ADDR) == 0;
}

static void check(const struct plan_case *test, const char *range, unsigned int block_length)
{
	AUTO(store_free) struct store *store = NULL;
	AUTO(pool_free) struct pool *pool = NULL;
	struct plan_input input = { .node_name = "me", .lease_namespace = "weft" };
	static struct plan plan;
	struct parse_error error;
	struct ip_prefix prefix;
	struct ip_addr addr;

	assert_int_equal(store_new(&store), 0);
	assert_int_equal(pool_new(&pool), 0);
	if (store_load_text(store, test->objects, &error))
		fail_msg("%s: %s", test->behaviour, error.message);
	if (test->in_use && !addr_parse(test->in_use, &addr))
		pool_take(pool, &addr);

	assert_int_equal(prefix_parse(range, &prefix), 0);
	input.store = store;
	input.pool = pool;
	input.is_host_addr = is_host_addr;
	input.family[prefix_family(&prefix)].configured = true;
	input.family[prefix_family(&prefix)].wants_more = test->wants_more;
	input.family[prefix_family(&prefix)].range = prefix;
	input.family[prefix_family(&prefix)].block_length = block_length;
	plan_make(&input, &plan);
	if (strcmp(summarize(&plan), test->expected) != 0)
		fail_msg("%s: \"%s\", not \"%s\"", test->behaviour, summarize(&plan),
			 test->expected);
}

static void plans_follow_the_table(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		check(&cases[i], "10.0.0.0/23", 24);
}

static void a_block_is_found_again_in_a_range_wider_than_64_bits(void **state)
{
	const struct plan_case test = { "IPv6", ME, "fd00:0:0:1234::9", .expected = "create 4660" };

	check(&test, "fd00::/48", 64);
}

static void count_block(const struct kube_node *node, const struct ip_prefix *block, void *counts)
{
	((size_t *)counts)[strcmp(node->meta.name, "me") != 0]++;
}

static void a_node_with_more_claims_than_any_agent_makes_holds_none(void **state)
{
	AUTO(store_free) struct store *store = NULL;
	struct parse_error error;
	char text[512];

	assert_int_equal(store_new(&store), 0);
	assert_int_equal(store_load_text(store, ME NODE("greedy", "") LEASE(0, "me"), &error), 0);
	for (int claims = 1; claims <= 1025; claims++) {
		size_t counts[2] = {};

		snprintf(text, sizeof(text),
			 ANY_LEASE("weft-v6-%d", "greedy", "u", "1", "fd00::/56", "120"), claims);
		assert_int_equal(store_load_text(store, text, &error), 0);
		if (claims < 1024)
			continue;
		node_blocks_each(store, count_block, counts);
		assert_int_equal(counts[0], 1);
		assert_int_equal(counts[1], claims == 1024 ? claims : 0);
	}
}

static void names_round_trip(void **state)
{
	static const char *const others[] = { "",	    "weft-v4-",	  "weft-v5-1",
					      "weft-v4--1", "weft-v4-1x", "weft-v4-4294967296" };
	char name[CLAIM_NAME_SIZE];
	enum family family;
	uint32_t index;

	assert_string_equal(claim_name(name, FAMILY_V6, UINT32_MAX), "weft-v6-4294967295");
	assert_int_equal(claim_parse_name(name, &family, &index), 0);
	assert_int_equal(family, FAMILY_V6);
	assert_int_equal(index, UINT32_MAX);
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		assert_int_equal(claim_parse_name(others[i], &family, &index), -ENOMSG);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(plans_follow_the_table),
		cmocka_unit_test(a_block_is_found_again_in_a_range_wider_than_64_bits),
		cmocka_unit_test(a_node_with_more_claims_than_any_agent_makes_holds_none),
		cmocka_unit_test(names_round_trip),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
