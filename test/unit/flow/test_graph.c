/* The sliding sums behind weft top. */
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>

#include "lib/flow/aggregate/graph.h"

#include <cmocka.h>

#define EPOCH_S 1800000000

static void report(struct flow_graph *graph, uint32_t client, uint64_t start_s, uint64_t now_s,
		   uint64_t bytes)
{
	const struct tuple tuple = { addr_from_v4(client), addr_from_v4(1), htons(4000),
				     htons(80) };
	const struct flow flow = { .event = EVENT_UPDATE,
				   .proto = IPPROTO_TCP,
				   .tuple = tuple,
				   .other = tuple,
				   .time_ns = (EPOCH_S + now_s) * NS_PER_S,
				   .start_ns = (EPOCH_S + start_s) * NS_PER_S,
				   .duration_ns = (now_s - start_s) * NS_PER_S,
				   .bytes = { bytes } };

	assert_int_equal(graph_add(graph, &flow, "node1"), 0);
}

static void test_a_steady_stream_shows_its_rate_and_then_fades(void **state)
{
	struct flow_graph graph = { .sliding = true };

	for (uint64_t second = 0; second <= 100; second += 10) {
		report(&graph, 2, 0, second, 1000 * second);
		if (second >= GRAPH_WINDOW_S)
			assert_int_equal(graph.edges->total.bytes[0] / graph_seconds(&graph), 1000);
	}
	graph_advance(&graph, (EPOCH_S + 129) * NS_PER_S);
	assert_int_equal(graph.edges->total.bytes[0], 10000);
	graph_advance(&graph, (EPOCH_S + 130) * NS_PER_S);
	assert_false(edge_has_traffic(graph.edges));
	graph_destroy(&graph);
}

static void test_memory_does_not_grow_with_time(void **state)
{
	struct flow_graph graph = { .sliding = true };

	for (uint32_t second = 0; second < 3000; second++) {
		report(&graph, 100 + second, second, second, 1);
		report(&graph, 2, second, second, 1);
		report(&graph, 2, 0, second, second);
		assert_true(graph.edge_index.count < 400 && graph.vertices.count < 400);
	}
	graph_destroy(&graph);
	assert_int_equal(graph.connections.count, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_a_steady_stream_shows_its_rate_and_then_fades),
		cmocka_unit_test(test_memory_does_not_grow_with_time),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
