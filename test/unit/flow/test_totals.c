/* The day's totals, and what the map and policy suggest make of them. */
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lib/base/json.h"
#include "lib/flow/aggregate/graph.h"
#include "lib/flow/aggregate/observations.h"

#include <cmocka.h>

#define EPOCH_NS (41667 * TOTALS_PERIOD_NS)
#define HOUR_S 3600

static struct flow_name *web, *other_web, *db;
static struct totals totals;

static struct flow_name *pod(const char *name, const char *workload)
{
	return flow_name_new(&(struct name_spec){ NAME_POD, "shop", name, "Deployment", workload,
						  (const char *[]){ "app", workload }, 2 });
}

static int set_up(void **state)
{
	web = pod("web-1", "web");
	other_web = pod("web-2", "web");
	db = pod("db-1", "db");
	totals = (struct totals){ .budget = 1 << 18, .begin_ns = EPOCH_NS };
	return 0;
}

static int tear_down(void **state)
{
	totals_destroy(&totals);
	assert_int_equal(totals.size, 0);
	flow_name_unref(web);
	flow_name_unref(other_web);
	flow_name_unref(db);
	return 0;
}

/* As the client's node reports it. */
static struct flow record(uint8_t event, int64_t start_s, int64_t now_s, uint64_t sent,
			  uint64_t received)
{
	const struct tuple tuple = { addr_from_v4(1), addr_from_v4(2), htons(start_s), htons(80) };

	return (struct flow){ .event = event,
			      .proto = IPPROTO_TCP,
			      .via = VIA_TUNNEL,
			      .nearest = NEAREST_CLIENT,
			      .names = { web, db },
			      .tuple = tuple,
			      .other = tuple,
			      .time_ns = EPOCH_NS + now_s * NS_PER_S,
			      .start_ns = EPOCH_NS + start_s * NS_PER_S,
			      .duration_ns = (now_s - start_s) * NS_PER_S,
			      .packets = { 1, received > 0 },
			      .bytes = { sent, received } };
}

static struct flow at_server(struct flow flow)
{
	flow.flags = FLOW_INGRESS;
	flow.via = VIA_POD;
	flow.nearest = NEAREST_SERVER;
	return flow;
}

static struct flow denial(int64_t now_s)
{
	struct flow flow = at_server(record(EVENT_DROP, now_s, now_s, 0, 0));

	flow.verdict = FLOW_DROPPED;
	flow.reason = DROP_POLICY_DENIED;
	return flow;
}

static void add(struct flow flow)
{
	totals_add(&totals, &flow, flow.flags & FLOW_INGRESS ? "node2" : "node1");
}

/* A number of the map's one edge with this verdict, after a trip through JSON; -1 if none. */
static int64_t on_map(const char *verdict, const char *field)
{
	struct totals merged = { .budget = 1 << 20 };
	struct flow_graph graph = { .by_workload = true };
	AUTO(totals_list_clear) struct totals_list sent = {};
	AUTO(totals_list_clear) struct totals_list list = {};
	AUTO(cJSON_Delete) cJSON *map = cJSON_CreateObject();
	const cJSON *edge;
	int64_t number = -1;

	assert_int_equal(totals_list(&totals, &sent), 0);
	totals_merge_span(&merged, &sent.span);
	for (size_t i = 0; i < sent.count; i++) {
		AUTO(cJSON_Delete)
		cJSON *made = total_to_json(&sent.items[i], &(struct flow_origin){ .node = "n" });
		AUTO(free) char *text = cJSON_PrintUnformatted(made);
		AUTO(cJSON_Delete) cJSON *line = cJSON_Parse(text);
		struct total total;

		assert_int_equal(total_from_json(&total, line), 0);
		totals_merge(&merged, &total);
		flow_release(&total.flow);
	}
	assert_int_equal(totals_list(&merged, &list), 0);
	assert_int_equal(graph_add_totals(&graph, &list), 0);
	assert_true(graph_to_json(&graph, map));
	cJSON_ArrayForEach(edge, json_get(map, "edges"))
		if (strcmp(json_string(edge, "verdict", ""), verdict) == 0 &&
		    strcmp(json_string(edge, "port", ""), "80/TCP") == 0)
			number = (int64_t)json_number(edge, field, -2);
	graph_destroy(&graph);
	totals_destroy(&merged);
	return number;
}

/* What policy suggest makes of the one link. */
static const char *suggestion(bool must_exist)
{
	AUTO(totals_list_clear) struct totals_list list = {};
	struct observations observations = {};
	struct workloads workloads = {};
	const char *result;

	assert_int_equal(totals_list(&totals, &list), 0);
	for (size_t i = 0; i < list.count; i++)
		assert_int_equal(observations_add_total(&observations, &list.items[i]), 0);
	hash_for_each(struct observed_peer, peer, &observations.peers)
		peer->must_exist = must_exist && peer_is_pods(peer);
	assert_int_equal(observations_make_links(&observations, &workloads), 0);
	assert_int_equal(observations.links.count, 1);
	result = observations.links.items[0].failure ?: "allowed";
	observations_destroy(&observations);
	workloads_destroy(&workloads);
	return result;
}

static void test_each_byte_counts_once_however_often_and_wherever_it_is_reported(void **state)
{
	struct flow flows[] = {
		record(EVENT_START, 1, 1, 60, 0),	record(EVENT_UPDATE, 1, 11, 100, 1000),
		record(EVENT_UPDATE, 1, 21, 200, 2000), record(EVENT_START, 22, 22, 60, 0),
		record(EVENT_END, 1, 23, 300, 3000),	record(EVENT_END, 22, 24, 70, 700),
		record(EVENT_HTTP, 22, 24, 1, 1)
	};

	flows[3].names[FLOW_SOURCE] = flows[5].names[FLOW_SOURCE] = other_web;
	flows[2].tcp[0].retransmits = flows[4].tcp[0].retransmits = 3;
	for (size_t i = 0; i < ARRAY_SIZE(flows); i++) {
		add(flows[i]);
		add(at_server(flows[i]));
	}
	assert_int_equal(totals.entries.count, 2);
	assert_int_equal(totals.connections.count, 0);
	assert_int_equal(on_map("FORWARDED", "connections"), 2);
	assert_int_equal(on_map("FORWARDED", "bytes"), 370);
	assert_int_equal(on_map("FORWARDED", "replyBytes"), 3700);
	assert_int_equal(on_map("FORWARDED", "health.retransmits"), 3);
}

static void test_an_older_connection_counts_for_its_share_and_shows_its_rate(void **state)
{
	for (int64_t second = 10; second <= 100; second += 10)
		add(record(EVENT_UPDATE, -900, second, 1000 * (900 + second), 1));
	totals_advance(&totals, EPOCH_NS + 109 * NS_PER_S);
	assert_int_equal(on_map("FORWARDED", "bytes"), 100000);
	assert_in_range(on_map("FORWARDED", "recentBytesPerSecond"), 950, 1050);
	totals_advance(&totals, EPOCH_NS + 160 * NS_PER_S);
	assert_int_equal(on_map("FORWARDED", "recentBytesPerSecond"), 0);
}

static void test_a_connection_counts_once_although_its_start_moves_with_the_clock(void **state)
{
	struct flow later = record(EVENT_UPDATE, 1, 21, 1100, 1);
	struct flow successor = record(EVENT_END, 30, 31, 5000, 1);

	later.start_ns += 3 * NS_PER_MS;
	add(record(EVENT_UPDATE, 1, 11, 1000, 1));
	add(later);
	assert_int_equal(on_map("FORWARDED", "bytes"), 1100);
	successor.tuple = later.tuple;
	add(successor);
	assert_int_equal(on_map("FORWARDED", "bytes"), 6100);
	assert_int_equal(totals.connections.count, 0);
}

static void test_traffic_is_kept_for_a_day_and_then_forgotten(void **state)
{
	add(record(EVENT_START, 12 * HOUR_S - 1, 12 * HOUR_S - 1, 0, 0));
	add(record(EVENT_START, 13 * HOUR_S, 13 * HOUR_S, 0, 0));
	totals_advance(&totals, EPOCH_NS + (36 * HOUR_S - 1) * NS_PER_S);
	assert_int_equal(on_map("FORWARDED", "connections"), 2);
	totals_advance(&totals, EPOCH_NS + NS_PER_S * 36 * HOUR_S);
	assert_int_equal(on_map("FORWARDED", "connections"), 1);
	totals_advance(&totals, EPOCH_NS + NS_PER_S * 48 * HOUR_S);
	assert_int_equal(totals.size, 0);
}

static void test_a_scan_stays_in_the_budget_and_spares_regular_traffic(void **state)
{
	AUTO(totals_list_clear) struct totals_list list = {};

	add(record(EVENT_START, 1, 1, 0, 0));
	add(record(EVENT_START, 2, 2, 0, 0));
	assert_in_range(totals.size, 1, 1000);
	for (uint16_t port = 100; port < 20000; port++) {
		struct flow flow = record(port % 2 ? EVENT_START : EVENT_UPDATE, 3, 4, 1, 0);

		flow.tuple.dport = htons(port);
		if (flow.event == EVENT_UPDATE)
			flow.names[FLOW_SOURCE] = NULL;
		add(flow);
		assert_true(totals.size <= totals.budget);
	}
	assert_int_equal(on_map("FORWARDED", "connections"), 2);
	assert_int_equal(totals_list(&totals, &list), 0);
	assert_int_equal(list.span.complete_ns, EPOCH_NS + 4 * NS_PER_S);
}

static void test_what_only_the_clients_node_let_out_is_not_suggested(void **state)
{
	add(record(EVENT_START, 1, 1, 0, 0));
	assert_string_equal(suggestion(false), "no answer");
	add(denial(1));
	assert_string_equal(suggestion(false), "POLICY_DENIED");
	assert_int_equal(on_map("FORWARDED", "connections"), -1);
	assert_int_equal(on_map("DROPPED", "packets"), 1);
	add(at_server(record(EVENT_START, 5, 5, 0, 0)));
	assert_string_equal(suggestion(false), "allowed");
}

static void test_what_has_since_been_denied_or_deleted_is_not_suggested(void **state)
{
	add(record(EVENT_END, 1, 2, 10, 10));
	assert_string_equal(suggestion(false), "allowed");
	assert_string_equal(suggestion(true), "one end no longer exists");
	add(denial(100));
	add(record(EVENT_END, 100, 103, 10, 0));
	assert_string_equal(suggestion(false), "POLICY_DENIED");
}

static void test_a_pod_that_was_named_late_is_not_suggested_by_its_address(void **state)
{
	struct flow start = at_server(record(EVENT_START, 1, 1, 0, 0));

	start.names[FLOW_SOURCE] = NULL;
	add(start);
	add(at_server(record(EVENT_END, 1, 2, 10, 10)));
	assert_string_equal(suggestion(false), "allowed");
	assert_int_equal(on_map("FORWARDED", "bytes"), 10);
}

static void test_a_late_answer_to_a_probe_is_no_connection(void **state)
{
	AUTO(flow_name_unref)
	struct flow_name *host = flow_name_new(&(struct name_spec){ .kind = NAME_HOST });
	struct flow probe = at_server(record(EVENT_START, 1, 1, 0, 0));
	struct flow late = record(EVENT_START, 1, 1, 0, 0);

	probe.names[FLOW_SOURCE] = late.names[FLOW_DESTINATION] = host;
	late.names[FLOW_SOURCE] = db;
	late.tuple = (struct tuple){ probe.tuple.daddr, probe.tuple.saddr, probe.tuple.dport,
				     probe.tuple.sport };
	add(probe);
	add(late);
	assert_int_equal(totals.entries.count, 1);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_each_byte_counts_once_however_often_and_wherever_it_is_reported),
		TEST(test_an_older_connection_counts_for_its_share_and_shows_its_rate),
		TEST(test_a_connection_counts_once_although_its_start_moves_with_the_clock),
		TEST(test_traffic_is_kept_for_a_day_and_then_forgotten),
		TEST(test_a_scan_stays_in_the_budget_and_spares_regular_traffic),
		TEST(test_what_only_the_clients_node_let_out_is_not_suggested),
		TEST(test_what_has_since_been_denied_or_deleted_is_not_suggested),
		TEST(test_a_pod_that_was_named_late_is_not_suggested_by_its_address),
		TEST(test_a_late_answer_to_a_probe_is_no_connection),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
