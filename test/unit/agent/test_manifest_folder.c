/* Manifests on disk: read once for an offline command, or followed as they change. */
#include <errno.h>
#include <event2/event.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "agent/cluster/folder.h"
#include "lib/kube/manifest/load.h"
#include "test/unit/scratch.h"

#include <cmocka.h>

#define POD(name, node) "{kind: Pod, metadata: {name: " name "}, spec: {nodeName: " node "}}\n"

#define run_until(condition)                                         \
	for (uint64_t end = monotonic_ms() + 30000; !(condition);) { \
		assert_true(monotonic_ms() < end);                   \
		event_base_loop(base, EVLOOP_ONCE);                  \
	}

static struct event_base *base;
static struct folder *folder;
static struct store *store;
static unsigned int removals;

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	removals += !new;
}

static void restart(void)
{
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_POD), on_change, NULL, NULL };

	folder_close(take(folder));
	store_free(take(store));
	removals = 0;
	assert_int_equal(store_new(&store) ?: store_subscribe(store, &subscriber), 0);
	assert_int_equal(folder_open(&folder, base, store, "m", "state"), 0);
	run_until(store_synced(store, KUBE_ALL_KINDS));
}

static int set_up(void **state)
{
	base = event_base_new();
	return scratch_enter(state) || mkdir("m", 0700);
}

static int tear_down(void **state)
{
	folder_close(take(folder));
	store_free(take(store));
	event_base_free(base);
	return scratch_leave(state);
}

static bool is_on(const char *name, const char *node)
{
	const struct kube_pod *pod = store_pod(store, "default", name);

	return pod && strcmp(pod->node, node) == 0;
}

static void copy_fault(void *context, const char *message)
{
	snprintf(context, 300, "%s", message);
}

static const char *fault(void)
{
	static char message[300];

	message[0] = '\0';
	folder_each_fault(folder, copy_fault, message);
	return message;
}

static void it_reads_what_people_write(void **state)
{
	scratch_write(
		"m/a.yaml",
		"\xef\xbb\xbf# pods\r\n---\r\n" POD(
			"a",
			"n1") "---\n---\n"
			      "{apiVersion: apps/v1, kind: Deployment, metadata: {name: d}}\n---\n"
			      "{apiVersion: projectcalico.org/v3, kind: NetworkPolicy}\n---\n"
			      "{kind: Lease, metadata: {name: not-ours}}\n---\n"
			      "kind: List\nitems:\n- " POD("b", "n1"));
	scratch_write("m/b.JSON", "{\"kind\": \"PodList\", \"apiVersion\": \"v1\", \"items\":"
				  "[{\"metadata\": {\"name\": \"c\", \"namespace\": \"shop\"}}]}");
	scratch_write("m/empty.yml", "");
	scratch_write("m/.hidden.yaml", "[");
	scratch_write("m/a.yaml~", "[");
	restart();
	assert_string_equal(fault(), "");
	assert_int_equal(store_count(store, KUBE_POD), 3);
	assert_int_equal(store_count(store, KUBE_POLICY) + store_count(store, KUBE_LEASE), 0);
	assert_non_null(store_namespace(store, "shop"));
}

static void a_bad_file_keeps_its_last_good_content_across_a_restart(void **state)
{
	scratch_write("m/a.yaml", POD("a", "n1"));
	restart();
	scratch_write("m/a.yaml", POD("a", "n2") "---\nkind: Pod\nmetadata: 7\n");
	scratch_write("m/b.yaml", POD("b", "n1"));
	run_until(is_on("b", "n1"));
	for (int i = 0; i < 2; i++, restart()) {
		assert_string_equal(fault(),
				    "m/a.yaml:4: Pod: metadata: expected a mapping, not a number");
		assert_true(is_on("a", "n1"));
	}
	scratch_write("m/a.yaml", POD("a", "n3"));
	run_until(is_on("a", "n3"));
	assert_string_equal(fault(), "");
}

static void a_file_is_not_read_while_it_is_being_written(void **state)
{
	FILE *writer;

	scratch_write("m/a.yaml", POD("a", "n1"));
	restart();
	writer = fopen("m/a.yaml", "we");
	folder_refresh(folder);
	fputs(POD("a", "n2"), writer);
	fclose(writer);
	run_until(is_on("a", "n2"));
	assert_int_equal(removals, 0);
}

static void a_renamed_file_loses_nothing_and_a_deleted_one_goes(void **state)
{
	scratch_write("m/a.yaml", POD("a", "n1"));
	restart();
	assert_int_equal(rename("m/a.yaml", "m/a.yaml~"), 0);
	folder_refresh(folder);
	assert_int_equal(rename("m/a.yaml~", "m/z.yaml"), 0);
	run_until(access("state/manifests.v1/a.yaml", F_OK) != 0);
	assert_int_equal(removals, 0);

	assert_int_equal(unlink("m/z.yaml"), 0);
	run_until(removals == 1);
	assert_int_equal(store_count(store, KUBE_NAMESPACE), 0);
}

static void the_later_file_wins_until_it_goes(void **state)
{
	scratch_write("m/b.yaml", POD("a", "later"));
	restart();
	scratch_write("m/a.yaml", POD("a", "earlier"));
	folder_refresh(folder);
	assert_true(is_on("a", "later"));
	assert_int_equal(unlink("m/b.yaml"), 0);
	run_until(is_on("a", "earlier"));
	assert_int_equal(removals, 0);
}

/* A pass over all objects would put back the one that is taken out here. */
static void a_repeated_name_does_not_make_other_changes_visit_every_object(void **state)
{
	scratch_write("m/a.yaml", POD("twice", "n1") "---\n" POD("witness", "n1"));
	scratch_write("m/b.yaml", POD("twice", "n2"));
	scratch_write("m/c.yaml", POD("changing", "n1"));
	restart();
	store_remove(store, KUBE_POD, "default", "witness");
	scratch_write("m/c.yaml", POD("changing", "n2"));
	folder_refresh(folder);
	assert_true(is_on("changing", "n2"));
	assert_false(is_on("witness", "n1"));
}

static void a_mounted_config_map_is_followed(void **state)
{
	assert_false(mkdir("m/..1", 0700) || mkdir("m/..2", 0700) || symlink("..1", "m/..data") ||
		     symlink("..data/a.yaml", "m/a.yaml"));
	scratch_write("m/..1/a.yaml", POD("a", "n1"));
	scratch_write("m/..2/a.yaml", POD("a", "n2"));
	restart();
	assert_true(is_on("a", "n1"));
	assert_false(symlink("..2", "m/..new") || rename("m/..new", "m/..data"));
	run_until(is_on("a", "n2"));
}

static void a_missing_folder_keeps_its_content_until_it_is_back(void **state)
{
	scratch_write("m/a.yaml", POD("a", "n1"));
	restart();
	assert_int_equal(rename("m", "away"), 0);
	run_until(*fault());
	assert_string_equal(fault(), "m: No such file or directory");
	scratch_write("away/a.yaml", POD("a", "n2"));
	assert_int_equal(rename("away", "m"), 0);
	run_until(is_on("a", "n2"));
	assert_int_equal(removals, 0);
}

static void write_random_file(unsigned int *seed)
{
	char name[] = "m/?.yaml";
	char text[400] = "";

	for (int count = rand_r(seed) % 3; count > 0; count--) {
		char *end = text + strlen(text);

		if (rand_r(seed) % 4)
			snprintf(
				end, 100,
				"--- {kind: Pod, metadata: {namespace: s%d, name: p%d, uid: u%d}}\n",
				rand_r(seed) % 3, rand_r(seed) % 3, rand_r(seed) % 3);
		else
			snprintf(end, 100,
				 "--- {kind: Namespace, metadata: {name: s%d, uid: u%d}}\n",
				 rand_r(seed) % 3, rand_r(seed) % 3);
	}
	name[2] = (char)('a' + rand_r(seed) % 3);
	scratch_write(name, text);
}

static void after_random_edits_the_store_equals_a_fresh_load(void **state)
{
	const char *path = "m";
	unsigned int seed = 1;

	restart();
	for (int step = 0; step < 500; step++) {
		AUTO(store_free) struct store *fresh = NULL;

		for (int count = rand_r(&seed) % 2; count >= 0; count--)
			write_random_file(&seed);
		folder_refresh(folder);
		assert_int_equal(store_new(&fresh) ?: store_load_paths(fresh, &path, 1, NULL), 0);
		for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
			assert_int_equal(store_count(store, kind), store_count(fresh, kind));
			for (const struct kube_object *o = store_first(fresh, kind); o;
			     o = store_next(o))
				assert_true(kube_object_equal(
					o, store_get(store, kind, o->namespace, o->name)));
		}
	}
}

static void offline_a_workload_stands_for_a_pod(void **state)
{
	const char *paths[] = { "m", "-", "missing.yaml" };
	struct parse_error error;

	scratch_write("m/a.yaml", POD("both", "n1"));
	scratch_write("piped",
		      "kind: CronJob\nmetadata: {name: nightly, namespace: shop}\nspec: "
		      "{jobTemplate: {spec: {template: {metadata: {labels: {app: x}}}}}}\n"
		      "---\n{kind: Deployment, metadata: {name: both}, spec: {template: {}}}");
	assert_non_null(freopen("piped", "re", stdin));
	assert_int_equal(store_new(&store), 0);
	assert_int_equal(store_load_paths(store, paths, 2, &error), 0);
	assert_true(is_on("both", "n1"));
	assert_string_equal(labels_get(&store_pod(store, "shop", "nightly")->meta.labels, "app"),
			    "x");
	assert_true(store_synced(store, KUBE_ALL_KINDS));

	assert_int_equal(store_load_paths(store, paths + 2, 1, &error), -ENOENT);
	assert_string_equal(error.message, "missing.yaml: No such file or directory");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(it_reads_what_people_write),
		TEST(a_bad_file_keeps_its_last_good_content_across_a_restart),
		TEST(a_file_is_not_read_while_it_is_being_written),
		TEST(a_renamed_file_loses_nothing_and_a_deleted_one_goes),
		TEST(the_later_file_wins_until_it_goes),
		TEST(a_repeated_name_does_not_make_other_changes_visit_every_object),
		TEST(a_mounted_config_map_is_followed),
		TEST(a_missing_folder_keeps_its_content_until_it_is_back),
		TEST(after_random_edits_the_store_equals_a_fresh_load),
		TEST(offline_a_workload_stands_for_a_pod),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
