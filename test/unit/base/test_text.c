/* Text in and out: addresses, numbers, durations, and what reaches terminals and scrapers. */
#include <errno.h>
#include <event2/buffer.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lib/http/metrics.h"
#include "lib/base/addr.h"
#include "lib/base/text.h"
#include "lib/base/timestamp.h"
#include "tools/cli/core/table.h"

#include <cmocka.h>

static void prefixes_read_and_print_as_people_write_them(void **state)
{
	static const char *const cases[][2] = {
		{ "10.1.2.3/8", "10.0.0.0/8" },
		{ "0.0.0.0/0", "0.0.0.0/0" },
		{ "FD00:0::1/127", "fd00::/127" },
		{ "::/0", "::/0" },
		{ "10.0.0.0/33", NULL },
		{ "10.0.0.0", NULL },
		{ "10.0.0/8", NULL },
		{ "10.0.0.0/", NULL },
		{ "10.0.0.0/-1", NULL },
		{ "10.0.0.0/8 ", NULL },
		{ "fd00::/129", NULL },
		{ "", NULL },
	};
	struct ip_prefix prefix;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_int_equal(prefix_parse(cases[i][0], &prefix), cases[i][1] ? 0 : -EINVAL);
		if (cases[i][1])
			assert_string_equal(prefix_text(&prefix), cases[i][1]);
	}
}

static void families_never_mix(void **state)
{
	struct ip_prefix all_v6, all_v4;

	assert_int_equal(prefix_parse("::/0", &all_v6) | prefix_parse("0.0.0.0/0", &all_v4), 0);
	assert_false(prefix_contains(&all_v6, &all_v4.addr));
	assert_false(prefix_overlaps(&all_v4, &all_v6));
}

static void blocks_tile_their_range(void **state)
{
	static const char *const ranges[] = { "10.240.0.0/12", "fd00:244::/56", "fd00::/108" };
	unsigned int seed = 1;

	for (int round = 0; round < 3000; round++) {
		struct ip_prefix range, block, next;
		unsigned int extra = 1 + rand_r(&seed) % 12, length;
		uint64_t index = (uint64_t)rand_r(&seed) % ((1U << extra) - 1), offset;
		struct ip_addr addr;

		assert_int_equal(prefix_parse(ranges[round % 3], &range), 0);
		length = prefix_length(&range) + extra;
		assert_int_equal(prefix_subnet(&range, length, index, &block), 0);
		assert_int_equal(prefix_subnet(&range, length, index + 1, &next), 0);
		assert_true(prefix_covers(&range, &next) && !prefix_overlaps(&block, &next));
		assert_true(prefix_compare(&block, &next) < 0);
		assert_int_equal(prefix_subnet(&range, length, 1U << extra, &next), -ERANGE);

		assert_int_equal(prefix_addr_at(&block, round % 256, &addr), 0);
		assert_int_equal(prefix_offset_of(&block, &addr, &offset), 0);
		assert_int_equal(offset, round % 256);
	}
}

static void durations_need_their_units(void **state)
{
	static const char *const refused[] = { "", "5", "s", "-1s", "1 s", "1x", "1e3s" };
	char text[DURATION_TEXT_SIZE];
	uint64_t ms;

	assert_int_equal(text_parse_duration("1h1.5m250ms", &ms), 0);
	assert_int_equal(ms, 3690250);
	assert_string_equal(text_format_duration(text, ms), "1h1m");
	assert_int_equal(text_parse_duration("99999999999999d", &ms), -ERANGE);
	for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
		assert_int_equal(text_parse_duration(refused[i], &ms), -EINVAL);
}

static void timestamps_mean_the_same_in_every_zone(void **state)
{
	static const char *const same[] = {
		"2001-09-09T01:46:40Z",	  "2001-09-09T07:16:40+05:30", "2001-09-09T07:16:40+0530",
		"2001-09-08T17:46:40-08", "2001-09-09T01:46:40.000Z",
	};
	static const char *const bad[] = {
		"",
		"2001-13-01",
		"2001-09-09T",
		"2001-09-09T01:46:40",
		"2001-09-09T24:00:00Z",
		"2001-09-09T01:46:40+05:",
		"2001-09-09T01:46:40Z ",
	};
	uint32_t fraction_ns;
	int64_t seconds;

	for (size_t i = 0; i < ARRAY_SIZE(same); i++) {
		assert_int_equal(timestamp_parse(same[i], &seconds, NULL), 0);
		assert_int_equal(seconds, 1000000000);
	}
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_int_equal(timestamp_parse(bad[i], &seconds, NULL), -EINVAL);
	assert_int_equal(timestamp_parse("1970-01-02", &seconds, NULL), 0);
	assert_int_equal(seconds, 86400);
	assert_int_equal(timestamp_parse("1970-01-01T00:00:00.1234567899Z", &seconds, &fraction_ns),
			 0);
	assert_int_equal(fraction_ns, 123456789);
}

static void escaped_text_cannot_steer_a_terminal(void **state)
{
	char out[64];

	assert_string_equal(text_escape(out, sizeof(out), "a\x1b[2J\n\xc2\x9b\xe2\x80\xae\xff é"),
			    "a\\x1b[2J\\x0a\\xc2\\x9b\\xe2\\x80\\xae\\xff é");
	assert_string_equal(text_escape(out, 4, "éé"), "é");
}

static void tables_align_whatever_their_cells_hold(void **state)
{
	AUTO(text_table_free) struct text_table *table = text_table_new("NAME\tPORTS\tUP");
	cJSON *row = cJSON_Parse("{\"name\": \"é\\n\", \"ports\": [80, \"x\"], \"up\": true}");
	char text[256] = "";
	FILE *out = fmemopen(text, sizeof(text), "w");

	text_table_field(table, row, "name");
	text_table_field(table, row, "ports");
	text_table_field(table, row, "up");
	text_table_cell(table, "%s", "a");
	text_table_field(table, row, "absent");
	text_table_cell(table, "%d", 1);
	assert_int_equal(text_table_print(table, out), 0);
	fclose(out);
	cJSON_Delete(row);
	assert_string_equal(text, "NAME   PORTS  UP\né\\x0a  80,x   yes\na      -      1\n");
}

static void label_values_stay_inside_their_quotes(void **state)
{
	struct metrics metrics = { .out = evbuffer_new() };
	struct histogram histogram = {};
	const char *text;

	metrics_family(&metrics, "m", METRIC_HISTOGRAM, "Help.");
	histogram_observe(&histogram, 0.002);
	histogram_observe(&histogram, 100);
	metrics_histogram(&metrics, LABELS("pod", "\"} 1\n"), &histogram);
	evbuffer_add(metrics.out, "", 1);

	text = (const char *)evbuffer_pullup(metrics.out, -1);
	assert_non_null(strstr(text, "\nm_bucket{pod=\"\\\"} 1\\\\x0a\",le=\"0.001\"} 0\n"));
	assert_non_null(strstr(text, ",le=\"60\"} 1\n"));
	assert_non_null(strstr(text, ",le=\"+Inf\"} 2\n"));
	evbuffer_free(metrics.out);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(prefixes_read_and_print_as_people_write_them),
		cmocka_unit_test(families_never_mix),
		cmocka_unit_test(blocks_tile_their_range),
		cmocka_unit_test(durations_need_their_units),
		cmocka_unit_test(timestamps_mean_the_same_in_every_zone),
		cmocka_unit_test(escaped_text_cannot_steer_a_terminal),
		cmocka_unit_test(tables_align_whatever_their_cells_hold),
		cmocka_unit_test(label_values_stay_inside_their_quotes),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
