/* The check of a filter's names, on a store that changes while it is searched. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/intern.h"
#include "lib/flow/filter/name_check.h"
#include "lib/kube/manifest/load.h"

#include <cmocka.h>

#define PODS 20

static struct store *store;
static struct filter *filter;
static struct history history;
static struct name_check check;

static void put_pod(int number, const char *label)
{
	AUTO(free)
	char *text = text_printf("{apiVersion: v1, kind: Pod, spec: {nodeName: node%d}, metadata: "
				 "{namespace: shop, name: cart-%02d, labels: {app: %s}}}",
				 number % 2, number, label);
	struct parse_error error;

	if (store_load_text(store, text, &error))
		fail_msg("%s", error.message);
}

static int set_up(void **state)
{
	assert_int_equal(store_new(&store), 0);
	assert_int_equal(history_init(&history, 4096), 0);
	for (int i = 0; i < PODS; i++)
		put_pod(i, "cart");
	store_mark_synced(store, KUBE_ALL_KINDS);
	filter = filter_new();
	check = (struct name_check){
		.filter = filter, .store = store, .history = &history, .node = "node0"
	};
	return 0;
}

/* A string that is still interned means that a reference to an object has leaked. */
static int tear_down(void **state)
{
	name_check_destroy(&check);
	filter_free(filter);
	history_destroy(&history);
	store_free(store);
	return (int)intern_count();
}

static void ask(const char *name, const char *value)
{
	assert_int_equal(filter_add(filter, name, value, NULL), 0);
}

static void take_steps(int count)
{
	cJSON *finding;

	while (count--) {
		assert_true(name_check_step(&check, &finding));
		assert_null(finding);
	}
}

/* Finishes the check. The findings are expected as "0: MESSAGE; 1: remembered; ". */
static void expect(const char *expected)
{
	char findings[1000] = "";
	cJSON *finding;

	while (name_check_step(&check, &finding)) {
		if (finding)
			text_append(findings, sizeof(findings), "%.0f: %s; ",
				    json_number(finding, "term", -1),
				    json_string(finding, "unknown", "remembered"));
		cJSON_Delete(finding);
	}
	assert_string_equal(findings, expected);
}

static void test_only_unknown_names_are_reported(void **state)
{
	struct flow flow = { .names = { flow_name_new(&(struct name_spec){
				     .kind = NAME_POD, .namespace = "shop", .name = "gone" }) } };

	history_add(&history, &flow);
	ask("pod", "shop/cart-19");
	ask("port", "80");
	ask("pod", "shop/crat-07");
	ask("to-pod", "shop/gone");
	ask("label", "app=till");
	expect("2: there is no pod \"shop/crat-07\"; did you mean shop/cart-07?; 3: remembered; "
	       "4: there is no pod with the labels \"app=till\"; ");
}

static void test_a_node_that_names_only_its_own_pods_vouches_for_them(void **state)
{
	check.local_pods_only = true;
	ask("pod", "shop/cart-02");
	ask("pod", "shop/cart-03");
	expect("0: remembered; 1: there is no pod \"shop/cart-03\" on any node that was asked, "
	       "and flows.nameRemotePods is off; did you mean shop/cart-00?; ");
}

static void test_the_search_survives_changes_at_its_cursor(void **state)
{
	ask("pod", "shop/cart-19");
	take_steps(5);
	assert_string_equal(check.object->name, "cart-03");
	put_pod(3, "changed");
	take_steps(7);
	store_remove(store, KUBE_POD, "shop", check.object->name);
	expect("");
}

static void test_a_suggestion_outlives_its_object(void **state)
{
	ask("pod", "shop/crat-00");
	while (!check.nearest.best)
		take_steps(1);
	take_steps(1);
	store_remove(store, KUBE_POD, "shop", "cart-00");
	expect("0: there is no pod \"shop/crat-00\"; did you mean shop/cart-00?; ");
}

static void test_an_abandoned_check_holds_no_object(void **state)
{
	ask("pod", "shop/none");
	take_steps(5);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_only_unknown_names_are_reported),
		TEST(test_a_node_that_names_only_its_own_pods_vouches_for_them),
		TEST(test_the_search_survives_changes_at_its_cursor),
		TEST(test_a_suggestion_outlives_its_object),
		TEST(test_an_abandoned_check_holds_no_object),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
