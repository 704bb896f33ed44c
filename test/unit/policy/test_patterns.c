/* Patterns of DNS names, and the automaton's limits. test/bpf/test_names.c runs it in the kernel.
 */
#include <errno.h>
#include <stdio.h>

#include "lib/base/util.h"
#include "lib/policy/names/automaton.h"
#include "test/bpf/check.h"

static void each_dialect_has_its_own_stars(void **state)
{
	static const struct {
		const char *pattern, *name;
		bool standard, cilium;
	} cases[] = {
		{ "a.com", "a.com", true, true },	 { "a.com", "xa.com", false, false },
		{ "*.a.com", "a.com", false, false },	 { "*.a.com", "x.a.com", true, true },
		{ "*.a.com", "y.x.a.com", true, false }, { "**.a.com", "y.x.a.com", true, true },
		{ "*.a.com", "x!.a.com", false, false }, { "db*.com", "db.com", true, true },
		{ "db*.com", "db.x.com", false, false }, { "*", "y.x.a.com", true, true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct kube_name_pattern pattern = { cases[i].pattern, KUBE_NAMES_STANDARD };

		assert_int_equal(name_patterns_match(&pattern, 1, cases[i].name),
				 cases[i].standard);
		pattern.dialect = KUBE_NAMES_CILIUM;
		assert_int_equal(name_patterns_match(&pattern, 1, cases[i].name), cases[i].cilium);
	}
}

/* Builds from `count` patterns, each in a rule of its own. */
static int build(bool different, int count)
{
	static char texts[NAME_MATCHES_MAX + 1][32];
	struct rule_patterns patterns = {};
	struct automaton_cells cells = {};
	struct automaton_builder *builder;
	int result;

	for (int i = 0; i < count; i++) {
		snprintf(texts[i], sizeof(texts[i]), "*%c*.example.com", different ? 'a' + i : 'a');
		assert_non_null(array_push(patterns.items, patterns.count,
					   { { GLOB_WHOLE, texts[i] }, 1 + i }));
	}
	builder = automaton_builder_new(&patterns, 1);
	do
		result = automaton_builder_step(builder, &cells);
	while (result > 0);
	automaton_builder_free(builder);
	free(patterns.items);
	free(cells.items);
	return result;
}

static void patterns_that_overlap_in_too_many_ways_are_refused(void **state)
{
	assert_int_equal(build(true, 8), 0);
	assert_int_equal(build(true, 26), -E2BIG);
}

static void too_many_rules_for_one_name_are_refused(void **state)
{
	assert_int_equal(build(false, NAME_MATCHES_MAX), 0);
	assert_int_equal(build(false, NAME_MATCHES_MAX + 1), -E2BIG);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_dialect_has_its_own_stars),
		cmocka_unit_test(patterns_that_overlap_in_too_many_ways_are_refused),
		cmocka_unit_test(too_many_rules_for_one_name_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
