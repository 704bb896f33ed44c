/* The YAML and JSON readers: what text means, where faults are, and what is too much. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/config/yaml.h"

#include <cmocka.h>

/* Every document as compact JSON, or "LINE: message" after the good ones. */
static char *read_all(const char *text, size_t size)
{
	AUTO(yaml_reader_free) struct yaml_reader *reader = NULL;
	struct parse_error error;
	char *all = NULL;
	size_t length;
	FILE *out = open_memstream(&all, &length);
	cJSON *document;
	int result;

	assert_int_equal(yaml_reader_new(&reader, text, size, &error), 0);
	while ((result = yaml_reader_next(reader, &document, &error)) > 0) {
		AUTO(free) char *json = cJSON_PrintUnformatted(document);

		fputs(json, out);
		cJSON_Delete(document);
	}
	if (result)
		fprintf(out, "%u: %s", error.line, error.message);
	fclose(out);
	return all;
}

static void text_means_what_it_does_to_kubectl(void **state)
{
	static const char *const cases[][2] = {
		{ "[yes, No, on, OFF, y, true, ~, null, '', nO]",
		  "[true,false,true,false,true,true,null,null,\"\",\"nO\"]" },
		{ "[80, -1, 0644, 0x1f, 0o17, 0b11, 1_000, 1.5, 1e3, 08]",
		  "[80,-1,420,31,15,3,1000,1.5,1000,8]" },
		{ "[10.0.0.1, '80', \"no\", !!str 1, 2024-01-02, 0x, -, .inf]",
		  "[\"10.0.0.1\",\"80\",\"no\",\"1\",\"2024-01-02\",\"0x\",\"-\",\".inf\"]" },
		{ "80: a\non: b\nc:\nd: 1:30",
		  "{\"80\":\"a\",\"on\":\"b\",\"c\":null,\"d\":\"1:30\"}" },
		{ "\xef\xbb\xbf# c\r\n---\r\n---\r\na: |\r\n  x\r\n...\r\n---\r\n",
		  "{\"a\":\"x\\n\"}" },
		{ "a: 1\n---\n\xef\xbb\xbf"
		  "b: 2\n",
		  "{\"a\":1}{\"b\":2}" },
		{ "a: &x {k: 1}\nb: [*x]", "{\"a\":{\"k\":1},\"b\":[{\"k\":1}]}" },
		{ "- &a {k: 1, l: 1}\n- &b {l: 2, m: 2}\n- {<<: [*a, *b], k: 3}",
		  "[{\"k\":1,\"l\":1},{\"l\":2,\"m\":2},{\"k\":3,\"l\":1,\"m\":2}]" },
		{ "- {<<: &a {k: 1}, k: 2}\n- *a\n- {&b c: 1, d: *b}",
		  "[{\"k\":2},{\"k\":1},{\"c\":1,\"d\":\"c\"}]" },
		{ "{\n\t\"a\": \"\\ud83d\\ude00\"\n}{\"b\":1}\n---\nc: 2",
		  "{\"a\":\"\xf0\x9f\x98\x80\"}{\"b\":1}{\"c\":2}" },
		{ "\xef\xbb\xbf{\"a\":\"\\u00e9\\/\"}\r\n{\"b\":1}\r\n",
		  "{\"a\":\"\xc3\xa9/\"}{\"b\":1}" },
		{ "%YAML 1.1\n%TAG !y! tag:yaml.org,2002:\n---\na: !y!int '1'", "{\"a\":1}" },
		{ "[\"ab\\uD83D\\uDE00\\udbff\\udfff\\\\ud83d\\\\ude00\"]",
		  "[\"ab\xf0\x9f\x98\x80\xf4\x8f\xbf\xbf\\\\ud83d\\\\ude00\"]" },
		{ "a: |\n  [\"\\ud83d\\ude00\"]", "{\"a\":\"[\\\"\\\\ud83d\\\\ude00\\\"]\"}" },
		{ "# only\n# comments\n---\n\n--- # here too\n", "" },
		{ "{a: 1}", "{\"a\":1}" },
		{ "", "" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(free) char *got = read_all(cases[i][0], strlen(cases[i][0]));

		assert_string_equal(got, cases[i][1]);
	}
}

static void utf16_is_read(void **state)
{
	static const char little[] = "\xff\xfek\0:\0 \0\\\0\r\0\n\0";
	static const char big[] = "\xfe\xff\0{\0k\0:\0 \0v\0}";
	AUTO(free) char *from_little = read_all(little, sizeof(little) - 1);
	AUTO(free) char *from_big = read_all(big, sizeof(big) - 1);

	assert_string_equal(from_little, "{\"k\":\"\\\\\"}");
	assert_string_equal(from_big, "{\"k\":\"v\"}");
}

static void faults_name_their_line(void **state)
{
	static const char *const cases[][2] = {
		{ "a: 1\nb: 2\na: 3", "3: key \"a\" was already set on line 1" },
		{ "{\"a\": 1,\n\"a\": 2}", "2: key \"a\" was already set on line 1" },
		{ "a:\n\tb: 1",
		  "2: found character that cannot start any token; indent with spaces" },
		{ "```yaml\na: 1",
		  "1: found character that cannot start any token; remove the Markdown" },
		{ "a:\xc2\xa0x\nb: 1",
		  "2: mapping values are not allowed in this context; replace the no-break" },
		{ "{\n  // c\n  \"a\": 1}", "; remove the // comment" },
		{ "a: 1\nb: *x", "2: alias *x has no anchor" },
		{ "a: &x [*x]", "1: alias *x has no anchor" },
		{ "a: &x 1\n---\nb: *x", "3: alias *x has no anchor" },
		{ "a: 1\n<<: 2", "2: << merges mappings, not a number" },
		{ "a: 1\n{{ b }}: 2", "2: a key must be a string" },
		{ "a: 1\nb: \"\\0\"", "2: a string holds a NUL" },
		{ "{\"a\":\n\"\\u0000\"}", "2: a string holds a NUL" },
		{ "{\"a\":\n\"\\ud83d\\u0041\"}", "2: found invalid Unicode character escape" },
		{ "[1]\njunk", "2: did not find expected <document start>" },
		{ "a: 1\nb: \xff", "2: invalid leading UTF-8 octet" },
		{ "{\"a\": 1}\n\n{\"b\": [1,\n2}", "4: did not find expected ',' or ']'" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(free) char *got = read_all(cases[i][0], strlen(cases[i][0]));

		if (!strstr(got, cases[i][1]))
			fail_msg("case %zu gave %s", i, got);
	}
}

static void values_know_their_lines(void **state)
{
	static const char *const texts[] = {
		"# c\na: \"\\\"]\"\nb:\n  c:\n  - 1\n  - 2\nd: 3",
		"\n{\"a\": \"\\\"]\", \"e\": [{}],\n\"b\": {\n\"c\": [\n1 ,\n2]},\n\"d\": 3}",
	};

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
		AUTO(cJSON_Delete) cJSON *json = NULL;

		assert_int_equal(yaml_parse(&json, texts[i], strlen(texts[i]), NULL), 0);
		assert_int_equal(yaml_line(json_get(json, "a")), 2);
		assert_int_equal(yaml_line(json_get(json, "b.c")), 4);
		assert_int_equal(yaml_line(json_get(json, "b.c")->child->next), 6);
		assert_int_equal(yaml_line(json_get(json, "d")), 7);
	}
}

static void nesting_is_limited(void **state)
{
	static const size_t depths[] = { JSON_MAX_DEPTH, JSON_MAX_DEPTH + 1, 100000 };

	for (size_t i = 0; i < ARRAY_SIZE(depths); i++) {
		int expected = depths[i] > JSON_MAX_DEPTH ? -E2BIG : 0;
		AUTO(free) char *text = malloc(2 * depths[i]);
		AUTO(cJSON_Delete) cJSON *from_yaml = NULL;
		AUTO(cJSON_Delete) cJSON *from_json = NULL;

		memset(text, '[', depths[i]);
		memset(text + depths[i], ']', depths[i]);
		assert_int_equal(yaml_parse(&from_yaml, text, 2 * depths[i], NULL), expected);
		assert_int_equal(json_parse(&from_json, text, 2 * depths[i], NULL), expected);
	}
}

static void aliases_cannot_multiply_or_nest_without_bound(void **state)
{
	static const char *const expected[] = { "nested more than", "aliases expand" };

	for (int wide = 0; wide < 2; wide++) {
		AUTO(free) char *text = NULL;
		struct parse_error error;
		cJSON *json = NULL;
		size_t size;
		FILE *out = open_memstream(&text, &size);

		fputs("- &a0 x\n", out);
		for (int i = 0; i < 2 * JSON_MAX_DEPTH; i++)
			fprintf(out, "- &a%d [*a%d, *a%d]\n", i + 1, i, wide ? i : 0);
		fclose(out);
		assert_int_equal(yaml_parse(&json, text, size, &error), -E2BIG);
		assert_non_null(strstr(error.message, expected[wide]));
	}
}

static void tag_directives_are_refused_before_they_are_all_read(void **state)
{
	AUTO(free) char *text = NULL;
	struct parse_error error;
	cJSON *json = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	for (int i = 0; i < 100000; i++)
		fprintf(out, "%%TAG !%x! t\n", i);
	fputs("---\na: 1\n", out);
	fclose(out);
	assert_int_equal(yaml_parse(&json, text, size, &error), -E2BIG);
	assert_in_range(error.line, 1, 2000);
}

static void too_large_a_text_is_not_read(void **state)
{
	cJSON *json = NULL;

	assert_int_equal(yaml_parse(&json, "", YAML_MAX_BYTES + 1, NULL), -E2BIG);
}

static void one_document_means_one(void **state)
{
	static const char two[] = "a: 1\n---\nb: 2\n";
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct parse_error error;

	assert_int_equal(yaml_parse(&json, two, strlen(two), &error), -EINVAL);
	assert_int_equal(error.line, 3);
	assert_int_equal(yaml_parse(&json, "# c", 3, &error), 0);
	assert_true(cJSON_IsObject(json));
}

static void json_is_one_whole_value(void **state)
{
	static const char text[] = "{\"a\": {\"B\": 1, \"b\": \"x\", \"n\": null}} \n";
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct parse_error error;

	assert_int_equal(json_parse(&json, "{}\n{}", 5, &error), -EINVAL);
	assert_int_equal(error.line, 2);
	assert_int_equal(json_parse(&json, text, 10, &error), -EINVAL);
	assert_int_equal(json_parse(&json, "", 0, &error), -EINVAL);
	assert_int_equal(json_parse(&json, text, strlen(text), &error), 0);
	assert_string_equal(json_string(json, "a.b", ""), "x");
	assert_string_equal(json_string(json, "a.B", "other"), "other");
	assert_null(json_get(json, "a.n"));
	assert_null(json_get(json, "a.b.c"));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(text_means_what_it_does_to_kubectl),
		cmocka_unit_test(utf16_is_read),
		cmocka_unit_test(faults_name_their_line),
		cmocka_unit_test(values_know_their_lines),
		cmocka_unit_test(nesting_is_limited),
		cmocka_unit_test(aliases_cannot_multiply_or_nest_without_bound),
		cmocka_unit_test(tag_directives_are_refused_before_they_are_all_read),
		cmocka_unit_test(too_large_a_text_is_not_read),
		cmocka_unit_test(one_document_means_one),
		cmocka_unit_test(json_is_one_whole_value),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
