/* What a follower asks for after a break, and what it makes of the answer. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/flow/filter/cursor.h"

#include <cmocka.h>

/* Far from this machine's clock, as a laptop's may be from the nodes'. */
#define AT(seconds) "\"2001-01-01T00:00:" #seconds "Z\""
#define BEAT(seconds) "{\"time\":" AT(seconds) "}"
#define HELD(started, held) "{\"started\":" AT(started) ",\"held_since\":" AT(held) "}"
#define FLOW(seconds, agent, number)                                                        \
	"{\"node_name\":\"n\",\"time\":" AT(seconds) ",\"flow\":{\"uuid\":\"0000000" #agent \
						     "-0000-8000-8000-00000000000" #number "\"}}"

static struct selection selection;
static struct flow_clock follower;
static struct flow_cursor cursor;
static struct flow_gap gap;

static int set_up(void **state)
{
	selection = (struct selection){ .query = { .first = -1, .until_ns = UINT64_MAX },
					.filters = "&pod=x" };
	cursor = (struct flow_cursor){};
	flow_clock_init(&follower, &selection);
	return 0;
}

static bool is_news(const char *text)
{
	AUTO(cJSON_Delete) cJSON *line = cJSON_Parse(text);

	assert_non_null(line);
	return flow_cursor_advance(&cursor, &follower, line, &gap);
}

static void resume(const char *expected)
{
	AUTO(free) char *path = flow_cursor_resume(&cursor, &follower);

	assert_non_null(strstr(path, expected));
	assert_non_null(strstr(path, "&pod=x"));
}

static void assert_gap(const char *cause, uint64_t seconds)
{
	assert_non_null(gap.cause);
	assert_non_null(strstr(gap.cause, cause));
	assert_int_equal(gap.to_ns - gap.from_ns, seconds * NS_PER_S);
}

static void test_records_of_one_instant_are_neither_repeated_nor_lost(void **state)
{
	assert_true(is_news(FLOW(10, a, 1)));
	assert_true(is_news(FLOW(10, a, 2)));
	resume("since=2001-01-01T00:00:10");
	assert_false(is_news(HELD(01, 05)));
	assert_null(gap.cause);
	assert_false(is_news(FLOW(10, a, 1)));
	assert_false(is_news(FLOW(10, a, 2)));
	assert_true(is_news(FLOW(10, a, 3)));
}

static void test_a_new_agent_leaves_a_gap_and_numbers_its_records_anew(void **state)
{
	is_news(FLOW(10, b, 5));
	is_news(BEAT(12));
	resume("since=2001-01-01T00:00:12");
	is_news(HELD(15, 15));
	assert_gap("restarted", 3);
	assert_true(is_news(FLOW(16, a, 0)));
	assert_null(gap.cause);
}

static void test_overwritten_records_are_a_gap(void **state)
{
	is_news(BEAT(12));
	resume("since=");
	is_news(HELD(01, 20));
	assert_gap("no longer held", 8);
}

static void test_an_agent_that_does_not_say_what_it_holds_leaves_a_gap(void **state)
{
	is_news(BEAT(12));
	resume("since=");
	is_news(BEAT(19));
	assert_gap("broken", 7);
}

static void test_a_new_node_misses_only_what_it_has_overwritten(void **state)
{
	is_news(BEAT(10));
	cursor = (struct flow_cursor){ .joined = true };
	resume("since=2001-01-01T00:00:");
	is_news(HELD(30, 30));
	assert_null(gap.cause);
	resume("since=");
	is_news(HELD(30, 34));
	assert_gap("no longer held", 4);
}

static void test_a_span_ends_by_the_agents_clock(void **state)
{
	selection.span_ns = 7500 * NS_PER_S;
	is_news(BEAT(30));
	resume("until=2001-01-01T02:0");
	assert_true(flow_clock_still_waits(&follower));
}

static void test_totals_are_asked_for_until_they_come_and_never_counted_twice(void **state)
{
	selection.query.totals = true;
	selection.path = (char *)"/v1/flows?follow=totals&pod=x";
	resume("follow=totals");
	assert_true(is_news("{\"totals\":{\"to\":" AT(20) "}}"));
	assert_true(is_news(FLOW(10, a, 1)));
	resume("follow=&since=2001-01-01T00:00:20");
	is_news(HELD(01, 05));
	assert_null(gap.cause);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(test_records_of_one_instant_are_neither_repeated_nor_lost,
				       set_up),
		cmocka_unit_test_setup(test_a_new_agent_leaves_a_gap_and_numbers_its_records_anew,
				       set_up),
		cmocka_unit_test_setup(test_overwritten_records_are_a_gap, set_up),
		cmocka_unit_test_setup(test_an_agent_that_does_not_say_what_it_holds_leaves_a_gap,
				       set_up),
		cmocka_unit_test_setup(test_a_new_node_misses_only_what_it_has_overwritten, set_up),
		cmocka_unit_test_setup(test_a_span_ends_by_the_agents_clock, set_up),
		cmocka_unit_test_setup(
			test_totals_are_asked_for_until_they_come_and_never_counted_twice, set_up),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
