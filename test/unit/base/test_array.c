#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/array.h"

struct pair {
	int a, b;
};

static int compare_ints(const void *a, const void *b)
{
	return ORDER(*(const int *)a, *(const int *)b);
}

static void keeps_its_items_while_the_count_rises_and_falls(void **state)
{
	ARRAY(, int) list = {};

	for (int round = 0; round < 40; round++) {
		list.count /= 3;
		for (int i = 0; i < 7 * round; i++)
			assert_non_null(array_push(list.items, list.count, (int)list.count));
		for (size_t i = 0; i < list.count; i++)
			assert_int_equal(list.items[i], i);
	}
	free(list.items);
}

static void can_push_one_of_its_own_items(void **state)
{
	ARRAY(, struct pair) list = {};

	assert_non_null(array_push(list.items, list.count, { .a = 1, .b = 2 }));
	while (list.count < 100)
		assert_non_null(array_push(list.items, list.count, list.items[0]));
	for (size_t i = 0; i < list.count; i++)
		assert_int_equal(list.items[i].b, 2);
	free(list.items);
}

static void reserves_many_items_and_refuses_too_many(void **state)
{
	char *text = NULL;
	size_t size = 0;

	for (size_t more = 0; more < 50; size += more++)
		memset(array_reserve(&text, size, more, 1), 'x', more);
	assert_null(array_reserve(&text, size, SIZE_MAX - 5, 1));
	assert_int_equal(text[size - 1], 'x');
	free(text);
}

static void sorts_and_drops_repeats(void **state)
{
	int items[] = { 3, 1, 3, 2, 1 }, *none = NULL;
	size_t count = 5, zero = 0;

	assert_int_equal(array_sort_unique(none, zero, compare_ints), 0);
	array_sort_unique(items, count, compare_ints);
	assert_int_equal(count, 3);
	assert_memory_equal(items, ((int[]){ 1, 2, 3 }), 3 * sizeof(int));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(keeps_its_items_while_the_count_rises_and_falls),
		cmocka_unit_test(can_push_one_of_its_own_items),
		cmocka_unit_test(reserves_many_items_and_refuses_too_many),
		cmocka_unit_test(sorts_and_drops_repeats),
	};

	return cmocka_run_group_tests_name("array", tests, NULL, NULL);
}
