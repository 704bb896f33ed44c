/* Settings: what files and --set mean, and what is said about mistakes. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lib/config/config.h"
#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/log.h"

#include <cmocka.h>

static const struct config_key keys[] = {
	{ "name", CONFIG_STRING, .help = "Text." },
	{ "policy.reject", CONFIG_BOOL, .help = "A switch." },
	{ "policy.wait", CONFIG_DURATION, "2s", "A time.", .min = 100, .max = 3600000 },
	{ "port", CONFIG_INT, "8472", "A number.", .min = 1, .max = 65535 },
	{ "xdp", CONFIG_ENUM, "native", "A choice.", .choices = CONFIG_CHOICES("off", "native") },
	{ "ranges", CONFIG_PREFIXES, "10.244.0.0/16", .help = "Ranges." },
	{ "links", CONFIG_STRINGS, .help = "Names." },
	{ "filters", CONFIG_JSON, .help = "Anything." },
	{},
};

static struct config *fresh(void)
{
	struct config *config;

	assert_int_equal(config_new(&config), 0);
	assert_int_equal(config_declare(config, keys), 0);
	return config;
}

static int load(struct config *config, const char *text)
{
	char path[] = "/tmp/weft-config-XXXXXX";
	AUTO(close) int fd = mkstemp(path);
	int err;

	assert_int_equal(file_write_all(fd, text, strlen(text)), 0);
	err = config_load_file(config, path);
	unlink(path);
	return err;
}

static void assert_logged(const char *expected)
{
	if (!strstr(log_last_error(), expected))
		fail_msg("logged \"%s\", not \"%s\"", log_last_error(), expected);
}

static void defaults_apply_until_a_key_is_set(void **state)
{
	AUTO(config_free) struct config *config = fresh();
	const struct ip_prefix *ranges;
	const char *const *links;

	assert_string_equal(config_string(config, "name"), "");
	assert_false(config_bool(config, "policy.reject"));
	assert_int_equal(config_duration_ms(config, "policy.wait"), 2000);
	assert_int_equal(config_enum(config, "xdp"), 1);
	assert_int_equal(config_prefixes(config, "ranges", &ranges), 1);
	assert_string_equal(prefix_text(ranges), "10.244.0.0/16");
	assert_int_equal(config_strings(config, "links", &links), 0);
	assert_null(config_json(config, "filters"));
	assert_false(config_is_set(config, "port"));

	assert_int_equal(config_assign(config, "port=1"), 0);
	assert_int_equal(config_int(config, "port"), 1);
	assert_true(config_is_set(config, "port"));
}

static void files_mean_the_same_however_they_were_saved(void **state)
{
	static const char *const texts[] = {
		"policy.reject: true\nxdp: off\nranges: 10.0.0.0/8, fd00::/56\n",
		"\xef\xbb\xbf# note\r\n---\r\npolicy:\r\n  reject: yes\r\nxdp: 'off'\r\n"
		"ranges:\r\n- 10.0.0.0/8\r\n- fd00::/56\r\nport:\r\n---\r\n",
		"{\"policy\": {\"reject\": \"true\"}, \"xdp\": \"off\", \"port\": 8472,\n"
		"\"ranges\": [\"10.1.2.3/8\", \"fd00::/56\"]}",
	};

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
		AUTO(config_free) struct config *config = fresh();
		const struct ip_prefix *ranges;

		assert_int_equal(load(config, texts[i]), 0);
		assert_true(config_bool(config, "policy.reject"));
		assert_string_equal(config_string(config, "xdp"), "off");
		assert_int_equal(config_int(config, "port"), 8472);
		assert_int_equal(config_prefixes(config, "ranges", &ranges), 2);
		assert_string_equal(prefix_text(&ranges[0]), "10.0.0.0/8");
		assert_string_equal(prefix_text(&ranges[1]), "fd00::/56");
	}
}

static void an_empty_file_or_section_sets_nothing(void **state)
{
	AUTO(config_free) struct config *config = fresh();

	assert_int_equal(load(config, ""), 0);
	assert_int_equal(load(config, "policy:\n"), 0);
	assert_int_equal(load(config, "policy: {}\n"), 0);
	assert_false(config_is_set(config, "policy.reject"));
}

static void a_mistake_in_a_file_is_named_with_its_line(void **state)
{
	static const char *const cases[][2] = {
		{ "port: 1\nprot: 2\n", ":2: unknown key \"prot\"; did you mean port?" },
		{ "polcy:\n  reject: true\n",
		  ":2: unknown key \"polcy.reject\"; did you mean policy.reject?" },
		{ "zzzzzzzz: 1\n", "--print-config lists them all" },
		{ "policy: true\n", ":1: policy is a section, with keys such as policy.reject" },
		{ "port: 1.5\n", "port: expected a whole number from 1 to 65535, not \"1.5\"" },
		{ "port: [1]\n", "not a list" },
		{ "xdp: on\n", "xdp: expected off or native, not \"true\"" },
		{ "policy.wait: 30\n", "expected a duration from 100ms to 1h" },
		{ "ranges: [10.0.0.0]\n", "\"10.0.0.0\" is not a CIDR" },
		{ "links: [a, {}]\n", "item 2 is" },
		{ "policy.reject: true\npolicy:\n  reject: false\n",
		  ":3: policy.reject is already set on line 1" },
		{ "- a\n", "expected keys and values, not a list" },
		{ "port: 1\n  b: [\n", ":2: " },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(config_free) struct config *config = fresh();

		assert_true(load(config, cases[i][0]) < 0);
		assert_logged(cases[i][1]);
	}
}

static void a_refused_value_leaves_the_old_one(void **state)
{
	static const char *const refused[] = { "port=0",  "port=65536", "port=80x", "port=",
					       "port= 1", "port",	"=1" };
	AUTO(config_free) struct config *config = fresh();

	for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
		assert_true(config_assign(config, refused[i]) < 0);
	assert_int_equal(config_int(config, "port"), 8472);
}

static void a_printed_config_reads_back_the_same(void **state)
{
	static const char *const assignments[] = {
		"name=a=b: #\"\n\\ \x1b", "links=[eth0, 'x y']", "xdp=off", "ranges=",
		"filters={a: [1, null]}", "policy.wait=1m30s",
	};
	AUTO(config_free) struct config *first = fresh();
	AUTO(config_free) struct config *second = fresh();
	AUTO(cJSON_Delete) cJSON *before = NULL;
	AUTO(cJSON_Delete) cJSON *after = NULL;
	AUTO(free) char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	for (size_t i = 0; i < ARRAY_SIZE(assignments); i++)
		assert_int_equal(config_assign(first, assignments[i]), 0);
	config_print(first, out);
	fclose(out);
	assert_int_equal(load(second, text), 0);

	before = config_to_json(first);
	after = config_to_json(second);
	assert_true(cJSON_Compare(before, after, true));
	assert_string_equal(config_string(second, "name"), "a=b: #\"\n\\ \x1b");
	assert_int_equal(config_duration_ms(second, "policy.wait"), 90000);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(defaults_apply_until_a_key_is_set),
		cmocka_unit_test(files_mean_the_same_however_they_were_saved),
		cmocka_unit_test(an_empty_file_or_section_sets_nothing),
		cmocka_unit_test(a_mistake_in_a_file_is_named_with_its_line),
		cmocka_unit_test(a_refused_value_leaves_the_old_one),
		cmocka_unit_test(a_printed_config_reads_back_the_same),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
