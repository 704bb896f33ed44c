/* Filters of HTTP and TLS records, and their regular expressions. */
#include <errno.h>
#include <regex.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/flow/filter/filter.h"
#include "lib/flow/filter/regex.h"

#include <cmocka.h>

static void filters_read_records_as_hubble_writes_them(void **state)
{
	static const char *const records[] = {
		"{\"http\":{\"method\":\"GET\",\"url\":\"http://web/api/v1\"}}",
		"{\"latency_ns\":\"5\",\"http\":{\"method\":\"PUT\",\"url\":\"http://api/\",\"code\":503}}",
		"{\"tls\":{\"server_name\":\"a.example\",\"version\":\"TLSv1.3\"}}",
		"{\"dns\":{\"query\":\"a.example.\"}}",
	};
	static const struct {
		const char *name, *value,
			*matches; /* a character for each record; NULL if refused */
	} cases[] = {
		{ "http-status", "503", "-x--" },
		{ "http-status", "5+", "-x--" },
		{ "http-status", "51+", "----" },
		{ "http-status", "5", NULL },
		{ "http-status", "503+", NULL },
		{ "http-status", "600", NULL },
		{ "http-method", "get", "x---" },
		{ "http-path", "api", "x---" },
		{ "http-path", "^/$", "-x--" },
		{ "http-path", "(?i)^/API/v\\d+$", "x---" },
		{ "http-path", "^/(?:\\w+/)+?v[^\\D]", "x---" },
		{ "http-path", "(", NULL },
		{ "http-path", "*", NULL },
		{ "http-path", "\\bapi", NULL },
		{ "http-path", "a{129}", NULL },
		{ "http-path", "((){999}){999}", NULL },
		{ "http-url", "api", "xx--" },
		{ "http-header", "Accept:text", NULL },
		{ "tls-server-name", "*.example", "--x-" },
		{ "fqdn", "*", "---x" },
		{ "protocol", "http", "xx--" },
		{ "type", "tls", "--x-" },
		{ "type", "l7", "xxxx" },
		{ "type", "trace", "----" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(filter_free) struct filter *filter = filter_new();
		struct parse_error error;
		char matches[] = "----";

		assert_int_equal(filter_add(filter, cases[i].name, cases[i].value, &error),
				 cases[i].matches ? 0 : -EINVAL);
		for (size_t r = 0; cases[i].matches && r < ARRAY_SIZE(records); r++) {
			AUTO(free)
			char *text = text_printf("{\"time\":\"2026-01-01\",\"l7\":%s}", records[r]);
			AUTO(cJSON_Delete) cJSON *json = cJSON_Parse(text);
			struct flow flow;

			assert_int_equal(flow_from_json(&flow, json), 0);
			assert_int_equal(flow.duration_ns, r == 1 ? 5 : 0);
			matches[r] = filter_matches(filter, &flow, "node") ? 'x' : '-';
			flow_release(&flow);
		}
		if (cases[i].matches)
			assert_string_equal(matches, cases[i].matches);
	}
}

#define PATTERN_SIZE 400
#define PICK(list) list[random() % ARRAY_SIZE(list)]

static void write_pattern(char *out, int depth)
{
	static const char *const atoms[] = { "a", "b", ".", "[ab]", "[^a]", "[b-c]", "\\." };
	static const char *const repeats[] = { "", "", "", "*", "+", "?", "{2}", "{0,2}", "{2,}" };

	for (long count = 1 + random() % 3; count; count--) {
		if (depth && random() % 4 == 0) {
			text_append(out, PATTERN_SIZE, "(");
			write_pattern(out, depth - 1);
			text_append(out, PATTERN_SIZE, "|");
			write_pattern(out, 0);
			text_append(out, PATTERN_SIZE, ")");
		} else {
			text_append(out, PATTERN_SIZE, "%s", PICK(atoms));
		}
		text_append(out, PATTERN_SIZE, "%s", PICK(repeats));
	}
}

static void expressions_match_as_the_c_librarys_do(void **state)
{
	srandom(1);
	for (int round = 0; round < 1000; round++) {
		char pattern[PATTERN_SIZE] = "";
		AUTO(free) struct regex *ours = NULL;
		regex_t theirs;

		text_append(pattern, PATTERN_SIZE, "%s", random() % 4 ? "^" : "");
		write_pattern(pattern, 1);
		text_append(pattern, PATTERN_SIZE, "%s", random() % 4 ? "$" : "");
		assert_int_equal(regex_parse(&ours, pattern), 0);
		assert_int_equal(regcomp(&theirs, pattern, REG_EXTENDED | REG_NOSUB), 0);
		for (int i = 0; i < 20; i++) {
			char text[8] = "";

			for (long size = random() % sizeof(text); size--;)
				text[size] = "aabbc."[random() % 6];
			if (regex_matches(ours, text) != !regexec(&theirs, text, 0, NULL, 0))
				fail_msg("%s differs on \"%s\"", pattern, text);
		}
		regfree(&theirs);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(filters_read_records_as_hubble_writes_them),
		cmocka_unit_test(expressions_match_as_the_c_librarys_do),
	};

	return cmocka_run_group_tests_name("http filters", tests, NULL, NULL);
}
