/* The store's indexes, and keeping it equal to the API server's lists and watches. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/load.h"
#include "lib/kube/watch/watch.h"
#include "lib/base/addr.h"
#include "lib/base/intern.h"

#include <cmocka.h>

/* Written with single quotes, which feed() turns into JSON's. */
#define POD(name, version) \
	"{'metadata':{'namespace':'n','name':'" name "','resourceVersion':'" #version "'}}"
#define LIST(version, items) \
	"{'kind':'PodList','metadata':{'resourceVersion':'" #version "'},'items':[" items "]}"
#define EVENT(type, object) "{'type':'" type "','object':" object "}\n"

static struct store *store;
static struct reflector reflector;
static char changes[4096];
static unsigned int batches;

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	const struct kube_object *object = new ?: old;
	size_t used = strlen(changes);

	snprintf(changes + used, sizeof(changes) - used, "%c%s",
		 !old  ? '+'
		 : new ? '~'
		       : '-',
		 object ? object->name : "?");
}

static void on_batch(void *context)
{
	batches++;
}

static void assert_changes(const char *expected)
{
	assert_string_equal(changes, expected);
	changes[0] = '\0';
}

static int set_up(void **state)
{
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_POD), on_change, on_batch, NULL };
	int err = store_new(&store) ?: store_subscribe(store, &subscriber);

	reflector = (struct reflector){ .store = store, .kind = KUBE_POD };
	changes[0] = '\0';
	batches = 0;
	return err;
}

static int tear_down(void **state)
{
	reflector_clear(&reflector);
	store_free(store);
	return (int)intern_count();
}

static PRINTF(1, 2) void load(const char *format, ...)
{
	struct parse_error error;
	va_list arguments;
	char text[1000];

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	if (store_load_text(store, text, &error))
		fail_msg("%s", error.message);
}

static char *to_json(const char *text)
{
	char *json = strdup(text);

	for (char *c = json; (c = strchr(c, '\''));)
		*c = '"';
	return json;
}

static int feed_by(const char *text, size_t step)
{
	AUTO(free) char *json = to_json(text);
	size_t size = strlen(json);
	int err = 0;

	for (size_t at = 0; !err && at < size; at += step)
		err = reflector_feed(&reflector, json + at, step < size - at ? step : size - at);
	store_flush(reflector.store);
	return err;
}

static int page(const char *text, char **next)
{
	reflector_begin_page(&reflector);
	return feed_by(text, 7) ?: reflector_end_page(&reflector, next);
}

static int list(const char *text)
{
	AUTO(free) char *next = NULL;

	reflector_begin_list(&reflector);
	return page(text, &next);
}

static int watch(const char *text)
{
	reflector_begin_watch(&reflector);
	return feed_by(text, 7);
}

static void offer(const char *text)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	AUTO(free) char *json = to_json(text);
	AUTO(cJSON_Delete) cJSON *tree = cJSON_Parse(json);

	assert_int_equal(kube_decode(&object, KUBE_POD, tree, DECODE_API, NULL), 0);
	assert_int_equal(reflector_offer(&reflector, object), 0);
}

static void only_real_changes_are_announced(void **state)
{
	load("{kind: Pod, metadata: {name: a}}");
	load("{kind: Pod, metadata: {name: a, annotations: {unused: x}}, status: {qosClass: x}}");
	load("{kind: Service, metadata: {name: a}}");
	assert_int_equal(batches, 1);
	load("{kind: Pod, metadata: {name: a, uid: again}}");
	store_remove(store, KUBE_POD, "default", "a");
	assert_changes("+a~a-a");
}

static void a_node_keeps_its_address_until_it_falls_silent(void **state)
{
	const struct ip_addr addr = addr_from_v4(CONSTANT_HTONL(0x0a000001));

#define NODE_WITH_ADDRESSES                                                               \
	"{kind: Node, metadata: {name: %s, creationTimestamp: '202%d-01-01T00:00:00Z'}, " \
	"spec: {taints: [%s]}, status: {addresses: [%s{type: InternalIP, address: 10.0.0.1}]}}"
	store_mark_synced(store, KUBE_BIT(KUBE_NODE));
	load(NODE_WITH_ADDRESSES, "squatter", 1, "", "{type: InternalIP, address: 10.0.0.2}, ");
	load(NODE_WITH_ADDRESSES, "owner", 5, "", "");
	assert_string_equal(store_node_by_addr(store, &addr)->meta.name, "owner");
	load(NODE_WITH_ADDRESSES, "squatter", 1, "", "");
	load(NODE_WITH_ADDRESSES, "squatter", 1, "{key: other}", "");
	assert_string_equal(store_node_by_addr(store, &addr)->meta.name, "owner");
	store_remove(store, KUBE_NODE, "", "squatter");
	load(NODE_WITH_ADDRESSES, "successor", 9, "", "");
	assert_string_equal(store_node_by_addr(store, &addr)->meta.name, "owner");
	load(NODE_WITH_ADDRESSES, "owner", 5, "{key: node.kubernetes.io/unreachable}", "");
	assert_string_equal(store_node_by_addr(store, &addr)->meta.name, "successor");
	load(NODE_WITH_ADDRESSES, "successor", 9, "{key: node.kubernetes.io/unreachable}", "");
	assert_string_equal(store_node_by_addr(store, &addr)->meta.name, "successor");
}

static void an_address_belongs_to_the_pod_that_holds_it_now(void **state)
{
	const struct ip_addr addr = addr_from_v4(CONSTANT_HTONL(0x0a000001));

#define POD_WITH_ADDRESS                                                                     \
	"{kind: Pod, metadata: {name: %s, creationTimestamp: '202%d-01-01T00:00:00Z', %s}, " \
	"status: {podIP: 10.0.0.1, phase: %s}}"
	load(POD_WITH_ADDRESS, "young", 5, "", "Running");
	load(POD_WITH_ADDRESS, "old", 1, "", "Running");
	load(POD_WITH_ADDRESS, "finished", 9, "", "Succeeded");
	assert_string_equal(store_pod_by_addr(store, &addr)->meta.name, "young");
	load(POD_WITH_ADDRESS, "young", 5, "deletionTimestamp: now", "Running");
	assert_string_equal(store_pod_by_addr(store, &addr)->meta.name, "old");
	store_remove(store, KUBE_POD, "default", "old");
	assert_string_equal(store_pod_by_addr(store, &addr)->meta.name, "young");
	store_remove(store, KUBE_POD, "default", "young");
	assert_null(store_pod_by_addr(store, &addr));
}

static void check_indexes(int which)
{
	char namespace[8], node[8];
	const struct ip_addr addr = addr_from_v4(CONSTANT_HTONL(0x0a000000 + which));
	const struct kube_object *object;
	long in = 0, on = 0, at = 0;

	snprintf(namespace, sizeof(namespace), "s%d", which);
	snprintf(node, sizeof(node), "n%d", which);
	for (object = store_first(store, KUBE_POD); object; object = store_next(object)) {
		in += strcmp(object->namespace, namespace) == 0;
		on += strcmp(kube_as_pod(object)->node, node) == 0;
		at += addr_equal(&kube_as_pod(object)->ip[FAMILY_V4], &addr);
	}
	for (object = store_first_in(store, KUBE_POD, namespace); object;
	     object = store_next_in(object), in--)
		assert_string_equal(object->namespace, namespace);
	for (const struct kube_pod *pod = store_first_pod_on(store, node); pod;
	     pod = store_next_pod_on(pod), on--)
		assert_string_equal(pod->node, node);
	assert_true(in == 0 && on == 0);
	assert_int_equal(store_pod_by_addr(store, &addr) != NULL, at > 0);
}

static void indexes_agree_with_a_full_walk_after_random_edits(void **state)
{
	unsigned int seed = 1;

	for (int step = 0; step < 2000; step++) {
		char namespace[] = { 's', (char)('0' + rand_r(&seed) % 3), 0 };
		char name[] = { 'p', (char)('0' + rand_r(&seed) % 3), 0 };

		if (rand_r(&seed) % 2)
			store_remove(store, KUBE_POD, namespace, name);
		else
			load("{kind: Pod, metadata: {namespace: %s, name: %s}, spec: {nodeName: n%d},"
			     " status: {podIP: 10.0.0.%d}}",
			     namespace, name, rand_r(&seed) % 3, rand_r(&seed) % 3);
		check_indexes(step % 3);
	}
}

static void a_relabelled_slice_moves_to_its_new_service(void **state)
{
#define SLICE                                                                    \
	"{kind: EndpointSlice, addressType: IPv4, metadata: {name: %s, labels: " \
	"{kubernetes.io/service-name: %s}}}"
	load(SLICE, "one", "web");
	load(SLICE, "two", "web");
	load(SLICE, "two", "db");
	assert_string_equal(store_first_slice(store, "default", "web")->meta.name, "one");
	assert_null(store_next_slice(store_first_slice(store, "default", "web")));
	assert_string_equal(store_first_slice(store, "default", "db")->meta.name, "two");
	assert_null(store_first_slice(store, "unheard-of", "db"));
}

static void a_list_reads_the_same_however_it_is_cut(void **state)
{
	const char *text = "{ 'x': {'items':[{}]}, 'y': '\\'items\\':[', 'items' : [\n"
			   "{'metadata':{'name':'a','labels':{'k':'}]\\\\'}}} , {'metadata':"
			   "{'name':'b'}} ], 'kind':'PodList', 'metadata':{'resourceVersion':'5'}}";

	for (size_t step = 1; step <= strlen(text); step++) {
		char *next;

		reflector_begin_list(&reflector);
		reflector_begin_page(&reflector);
		assert_int_equal(feed_by(text, step), 0);
		assert_int_equal(reflector_end_page(&reflector, &next), 0);
		reflector_set_empty(&reflector);
		assert_changes("+a+b-a-b");
	}
}

static void nothing_is_removed_or_synced_before_the_last_page(void **state)
{
	char *next = NULL;

	offer(POD("gone", 3));
	reflector_begin_list(&reflector);
	assert_int_equal(page("{'kind':'PodList','metadata':{'resourceVersion':'9','continue':'t'},"
			      "'items':[" POD("a", 4) "]}",
			      &next),
			 0);
	assert_string_equal(next, "t");
	free(next);
	assert_changes("+gone+a");
	assert_false(store_synced(store, KUBE_BIT(KUBE_POD)));

	assert_int_equal(page(LIST(9, POD("b", 5)), &next), 0);
	assert_changes("+b-gone");
	assert_true(store_synced(store, KUBE_BIT(KUBE_POD)));
}

static void a_list_that_is_read_ahead_reaches_the_store_when_the_pause_ends(void **state)
{
	reflector.paused = true;
	assert_int_equal(list(LIST(9, POD("a", 4) "," POD("b", 5))), 0);
	assert_changes("");
	assert_false(store_synced(store, KUBE_BIT(KUBE_POD)));

	assert_int_equal(reflector_resume(&reflector), 0);
	assert_changes("+a+b");
	assert_true(store_synced(store, KUBE_BIT(KUBE_POD)));
	assert_int_equal(reflector.version, 9);
}

static void a_pause_may_end_in_the_middle_of_a_list(void **state)
{
	char *next = NULL;

	reflector.paused = true;
	assert_int_equal(list(LIST(8, POD("superseded", 3))), 0);
	reflector_begin_list(&reflector);
	assert_int_equal(page("{'kind':'PodList','metadata':{'resourceVersion':'9','continue':'t'},"
			      "'items':[" POD("a", 4) "]}",
			      &next),
			 0);
	free(next);
	assert_int_equal(reflector_resume(&reflector), 0);
	assert_changes("+a");
	assert_false(store_synced(store, KUBE_BIT(KUBE_POD)));

	assert_int_equal(page(LIST(9, POD("b", 5)), &next), 0);
	assert_changes("+b");
	assert_true(store_synced(store, KUBE_BIT(KUBE_POD)));
}

static void skipping_managed_fields_spares_text_that_looks_like_them(void **state)
{
	const struct kube_pod *pod;

	assert_int_equal(
		list(LIST(9, "{'metadata':{'labels':{'a':',\\'managedFields\\':[]'},'name':'a',"
			     "'managedFields':[{'f':{'k:{\\']\\'}':[]}},{}],'namespace':'n'},"
			     "'spec':{'nodeName':'here'}}")),
		0);
	pod = store_pod(store, "n", "a");
	assert_non_null(pod);
	assert_string_equal(labels_get(&pod->meta.labels, "a"), ",\"managedFields\":[]");
	assert_string_equal(pod->node, "here");
}

static void policies_of_a_list_take_effect_together(void **state)
{
#define POLICIES(token, items)                                                             \
	"{'kind':'NetworkPolicyList','metadata':{'resourceVersion':'9','continue':'" token \
	"'},'items':[" items "]}"
	char *next = NULL;

	reflector.kind = KUBE_POLICY;
	assert_int_equal(list(POLICIES("", POD("a", 4) "," POD("gone", 4))), 0);
	reflector_begin_list(&reflector);
	assert_int_equal(page(POLICIES("t", POD("abandoned", 5)), &next), 0);
	free(next);
	reflector_begin_list(&reflector);
	assert_int_equal(page(POLICIES("t", POD("a", 7)), &next), 0);
	free(next);
	assert_int_equal(store_get(store, KUBE_POLICY, "n", "a")->version, 4);

	assert_int_equal(page(POLICIES("", POD("b", 6)), &next), 0);
	assert_int_equal(store_get(store, KUBE_POLICY, "n", "a")->version, 7);
	assert_non_null(store_get(store, KUBE_POLICY, "n", "b"));
	assert_int_equal(store_count(store, KUBE_POLICY), 2);
}

static void a_reply_that_is_not_a_whole_list_removes_nothing(void **state)
{
	static const char *const replies[] = {
		"",
		"{}",
		"<html>sign in</html>",
		"{'kind':'Status','metadata':{'resourceVersion':'7'}}",
		"{'kind':'PodList','metadata':{'resourceVersion':'7'},'items':[",
		"{'kind':'PodList','metadata':{'resourceVersion':'7'},'items':[{'a':}]}",
		"{'kind':'PodList','metadata':{'resourceVersion':'7'},'items':[7]}",
	};

	assert_int_equal(list(LIST(5, POD("a", 4))), 0);
	for (size_t i = 0; i < ARRAY_SIZE(replies); i++)
		assert_int_equal(list(replies[i]), -EINVAL);
	assert_changes("+a");
	assert_int_equal(reflector.version, 5);
}

static void one_bad_object_keeps_its_last_version_and_stops_no_other(void **state)
{
	assert_int_equal(list(LIST(5, POD("a", 4))), 0);
	assert_int_equal(
		list(LIST(7, "{'metadata':{'namespace':'n','name':'a'},'spec':7}," POD("b", 6))),
		0);
	assert_changes("+a+b");
	assert_int_equal(reflector.unreadable, 1);
}

static void bookmarks_advance_the_version_and_errors_end_the_watch(void **state)
{
	assert_int_equal(watch(EVENT("ADDED", POD("a", 4)) EVENT("DELETED", POD("a", 5))
				       EVENT("BOOKMARK", "{'metadata':{'resourceVersion':'80'}}")
					       EVENT("ERROR", "{'code':410,'message':'too old'}")
						       EVENT("ADDED", POD("b", 81))),
			 -EPROTO);
	assert_changes("+a-a");
	assert_int_equal(reflector.version, 80);
	assert_int_equal(reflector.status, 410);
}

static void an_endless_object_is_refused_at_the_limit(void **state)
{
	static char filler[1 << 20];
	size_t fed = 0;

	memset(filler, '[', sizeof(filler));
	assert_int_equal(watch("{'a':"), 0);
	while (reflector_feed(&reflector, filler, sizeof(filler)) == 0)
		assert_true((fed += sizeof(filler)) < SPLITTER_OBJECT_MAX);
	assert_string_equal(reflector.error.message, "an object is larger than 16384 KiB");
}

static void a_reply_ahead_of_the_watch_is_not_undone(void **state)
{
	assert_int_equal(list(LIST(5, POD("a", 4))), 0);
	offer(POD("a", 10));
	offer(POD("b", 11));
	assert_int_equal(watch(EVENT("DELETED", POD("a", 6))), 0);
	assert_int_equal(list(LIST(7, "")), 0);
	assert_changes("+a+b");
	assert_int_equal(watch(EVENT("DELETED", POD("a", 12))), 0);
	assert_changes("-a");
}

static void a_late_reply_does_not_bring_an_object_back(void **state)
{
	char *next;

	assert_int_equal(watch(EVENT("ADDED", POD("a", 4)) EVENT("DELETED", POD("a", 6))), 0);
	offer(POD("a", 5));
	assert_changes("+a-a");

	reflector_begin_list(&reflector);
	offer(POD("brief", 8));
	assert_int_equal(page(LIST(9, ""), &next), 0);
	assert_changes("+brief-brief");
}

static void a_list_from_a_restored_backup_is_followed(void **state)
{
	assert_int_equal(list(LIST(90, POD("a", 80) "," POD("b", 85))), 0);
	assert_int_equal(list(LIST(20, POD("a", 10))), 0);
	assert_changes("+a+b-b");
	assert_int_equal(store_pod(store, "n", "a")->meta.version, 10);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

static void lists_are_spread_over_a_second_for_each_2500_pods_and_a_minute_at_most(void **state)
{
	static const struct {
		size_t pods;
		unsigned int most_ms;
	} cases[] = { { 60, 24 }, { 15000, 6000 }, { 150000, 60000 }, { 1000000, 60000 } };

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		unsigned int quarters[4] = {};

		for (int agent = 0; agent < 5000; agent++) {
			unsigned int wait_ms = watch_spread_ms(cases[i].pods);

			assert_true(wait_ms <= cases[i].most_ms);
			quarters[wait_ms * 4 / (cases[i].most_ms + 1)]++;
		}
		for (size_t quarter = 0; quarter < ARRAY_SIZE(quarters); quarter++)
			assert_true(quarters[quarter] > 900);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(only_real_changes_are_announced),
		TEST(a_node_keeps_its_address_until_it_falls_silent),
		TEST(an_address_belongs_to_the_pod_that_holds_it_now),
		TEST(indexes_agree_with_a_full_walk_after_random_edits),
		TEST(a_relabelled_slice_moves_to_its_new_service),
		TEST(a_list_reads_the_same_however_it_is_cut),
		TEST(nothing_is_removed_or_synced_before_the_last_page),
		TEST(a_list_that_is_read_ahead_reaches_the_store_when_the_pause_ends),
		TEST(a_pause_may_end_in_the_middle_of_a_list),
		TEST(skipping_managed_fields_spares_text_that_looks_like_them),
		TEST(policies_of_a_list_take_effect_together),
		TEST(a_reply_that_is_not_a_whole_list_removes_nothing),
		TEST(one_bad_object_keeps_its_last_version_and_stops_no_other),
		TEST(bookmarks_advance_the_version_and_errors_end_the_watch),
		TEST(an_endless_object_is_refused_at_the_limit),
		TEST(a_reply_ahead_of_the_watch_is_not_undone),
		TEST(a_late_reply_does_not_bring_an_object_back),
		TEST(a_list_from_a_restored_backup_is_followed),
		TEST(lists_are_spread_over_a_second_for_each_2500_pods_and_a_minute_at_most),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
