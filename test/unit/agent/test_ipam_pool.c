/* The address pool, and the file that keeps its order of reuse. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "agent/ipam/freed.h"
#include "lib/base/file.h"

#include <cmocka.h>

struct verdicts {
	const char *addr;
	enum addr_standing standing;
};

static struct ip_addr addr_of(const char *text)
{
	struct ip_addr addr;

	assert_int_equal(addr_parse(text, &addr), 0);
	return addr;
}

static struct ip_prefix prefix_of(const char *text)
{
	struct ip_prefix prefix;

	assert_int_equal(prefix_parse(text, &prefix), 0);
	return prefix;
}

static enum addr_standing look_up(const struct ip_addr *addr, void *context)
{
	for (const struct verdicts *each = context; each && each->addr; each++) {
		if (strcmp(each->addr, addr_text(addr)) == 0)
			return each->standing;
	}
	return ADDR_CLEAR;
}

static struct pool *pool_of(const char *first, const char *second)
{
	struct ip_prefix blocks[] = { prefix_of(first), prefix_of(second ? second : first) };
	struct pool *pool;

	assert_int_equal(pool_new(&pool), 0);
	assert_int_equal(pool_set_blocks(pool, blocks, second ? 2 : 1), 0);
	return pool;
}

/* Takes addresses until none is left, and names them in order. */
static const char *drain(struct pool *pool, enum family family, struct verdicts *verdicts)
{
	static char text[1024];
	const struct addr_judge judge = { look_up, verdicts };
	struct ip_addr addr;
	int length = 0;

	text[0] = '\0';
	while (pool_choose(pool, family, &judge, &addr) == 0) {
		assert_int_equal(pool_take(pool, &addr), 0);
		length += snprintf(text + length, sizeof(text) - length, "%s%s", length ? " " : "",
				   addr_text(&addr));
	}
	return text;
}

static void use_and_free(struct pool *pool, const char *text)
{
	struct ip_addr addr = addr_of(text);

	pool_take(pool, &addr);
	pool_release(pool, &addr);
}

static void blocks_offer_all_but_their_ends(void **state)
{
	static const struct {
		const char *block;
		size_t capacity;
	} cases[] = {
		{ "10.0.0.0/24", 254 }, { "10.0.0.0/30", 2 },  { "10.0.0.0/31", 2 },
		{ "10.0.0.7/32", 1 },	{ "fd00::/120", 254 }, { "fd00::/64", 4096 },
		{ "fd00::/48", 4096 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct ip_prefix block = prefix_of(cases[i].block);

		assert_int_equal(pool_block_capacity(&block), cases[i].capacity);
	}
}

static void families_draw_from_their_own_blocks(void **state)
{
	AUTO(pool_free) struct pool *pool = pool_of("10.0.0.4/30", "fd00::8/126");

	assert_string_equal(drain(pool, FAMILY_V6, NULL), "fd00::9 fd00::a");
	assert_string_equal(drain(pool, FAMILY_V4, NULL), "10.0.0.5 10.0.0.6");
}

static void freed_addresses_come_last_and_oldest_first(void **state)
{
	AUTO(pool_free) struct pool *pool = pool_of("10.0.0.0/30", "10.0.1.0/30");

	use_and_free(pool, "10.0.0.2");
	use_and_free(pool, "10.0.0.1");
	assert_string_equal(drain(pool, FAMILY_V4, NULL), "10.0.1.1 10.0.1.2 10.0.0.2 10.0.0.1");
}

static void only_a_freed_address_is_taken_from_a_pod_that_publishes_it(void **state)
{
	AUTO(pool_free) struct pool *pool = pool_of("10.0.0.0/29", NULL);
	struct verdicts verdicts[] = {
		{ "10.0.0.1", ADDR_PUBLISHED }, { "10.0.0.2", ADDR_PUBLISHED },
		{ "10.0.0.3", ADDR_FORBIDDEN }, { "10.0.0.4", ADDR_FORBIDDEN },
		{ "10.0.0.5", ADDR_STALE },	{},
	};

	use_and_free(pool, "10.0.0.2");
	use_and_free(pool, "10.0.0.4");
	use_and_free(pool, "10.0.0.6");
	assert_string_equal(drain(pool, FAMILY_V4, verdicts), "10.0.0.5 10.0.0.6 10.0.0.2");
}

static void a_withdrawn_block_offers_nothing_and_keeps_its_users(void **state)
{
	AUTO(pool_free) struct pool *pool = pool_of("10.0.0.0/29", NULL);
	struct ip_prefix block = prefix_of("10.0.0.0/29");
	struct ip_addr held = addr_of("10.0.0.3");

	assert_int_equal(pool_take(pool, &held), 0);
	use_and_free(pool, "10.0.0.1");
	assert_int_equal(pool_set_blocks(pool, NULL, 0), 0);
	assert_string_equal(drain(pool, FAMILY_V4, NULL), "");
	assert_int_equal(pool_take(pool, &held), -EEXIST);

	assert_int_equal(pool_set_blocks(pool, &block, 1), 0);
	assert_string_equal(drain(pool, FAMILY_V4, NULL),
			    "10.0.0.2 10.0.0.4 10.0.0.5 10.0.0.6 10.0.0.1");
}

static void random_use_never_gives_an_address_twice(void **state)
{
	AUTO(pool_free) struct pool *pool = pool_of("10.0.0.0/27", NULL);
	const struct addr_judge judge = { look_up, NULL };
	struct ip_prefix block = prefix_of("10.0.0.0/27");
	unsigned int seed = 7;
	bool used[32] = {};
	size_t count = 0;

	for (int step = 0; step < 20000; step++) {
		uint64_t offset = rand_r(&seed) % ARRAY_SIZE(used);
		struct ip_addr addr;

		if (rand_r(&seed) % 5 < 3) {
			prefix_addr_at(&block, offset, &addr);
			pool_release(pool, &addr);
			count -= used[offset];
			used[offset] = false;
		} else if (pool_choose(pool, FAMILY_V4, &judge, &addr) == 0) {
			assert_int_equal(prefix_offset_of(&block, &addr, &offset), 0);
			assert_false(used[offset]);
			assert_int_equal(pool_take(pool, &addr), 0);
			used[offset] = true;
			count++;
		} else {
			assert_int_equal(count, 30);
		}
		assert_int_equal(pool_count_used(pool, &block), count);
	}
}

static void the_order_of_reuse_survives_in_a_file(void **state)
{
	AUTO(pool_free) struct pool *before = pool_of("10.0.0.0/29", NULL);
	AUTO(pool_free) struct pool *after = pool_of("10.0.0.0/29", NULL);
	static const char newer[] = "{\"version\": 2, \"freed\": [\"10.0.0.2\"]}";
	char path[] = "/tmp/weft-freed-XXXXXX";

	close(mkstemp(path));
	assert_int_equal(freed_load(after, path), -EBADMSG);
	assert_int_equal(file_write_atomic(path, newer, strlen(newer), 0600), 0);
	assert_int_equal(freed_load(after, path), -EBADMSG);

	use_and_free(before, "10.0.0.5");
	use_and_free(before, "10.0.0.1");
	assert_int_equal(freed_save(before, path), 0);
	assert_int_equal(freed_load(after, path), 0);
	unlink(path);
	assert_string_equal(drain(after, FAMILY_V4, NULL),
			    "10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.6 10.0.0.5 10.0.0.1");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(blocks_offer_all_but_their_ends),
		cmocka_unit_test(families_draw_from_their_own_blocks),
		cmocka_unit_test(freed_addresses_come_last_and_oldest_first),
		cmocka_unit_test(only_a_freed_address_is_taken_from_a_pod_that_publishes_it),
		cmocka_unit_test(a_withdrawn_block_offers_nothing_and_keeps_its_users),
		cmocka_unit_test(random_use_never_gives_an_address_twice),
		cmocka_unit_test(the_order_of_reuse_survives_in_a_file),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
