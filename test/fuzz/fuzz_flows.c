/* A flow record as JSON on the first line, then a query's NAME=VALUE terms, one a line. */
#include "lib/flow/aggregate/graph.h"
#include "lib/flow/filter/query.h"
#include "test/fuzz/fuzz.h"

/* The line may be one of an agent's totals too. */
static void read_totals(const cJSON *line)
{
	struct flow_graph graph = { .by_workload = true };
	struct totals totals = { .budget = 1 << 20 };
	AUTO(totals_list_clear) struct totals_list list = {};
	AUTO(cJSON_Delete) cJSON *map = cJSON_CreateObject();
	struct totals_span span;
	struct total total;

	if (totals_span_from_json(&span, line) == 0)
		totals_merge_span(&totals, &span);
	if (total_from_json(&total, line) == 0) {
		totals_merge(&totals, &total);
		totals_add(&totals, &total.flow, "node1");
		flow_release(&total.flow);
	}
	if (totals_list(&totals, &list) == 0 && graph_add_totals(&graph, &list) == 0)
		graph_to_json(&graph, map);
	graph_destroy(&graph);
	totals_destroy(&totals);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(free) char *text = fuzz_text(data, size);
	char *rest = text;
	const char *record = strsep(&rest, "\n");
	AUTO(cJSON_Delete) cJSON *json = fuzz_json((const uint8_t *)record, strlen(record));
	char summary[FLOW_SUMMARY_SIZE];
	struct parse_error error;
	struct flow flow = {};
	struct query query;

	if (query_init(&query))
		abort();
	while (rest) {
		char *value = strsep(&rest, "\n");
		const char *name = strsep(&value, "=");

		query_set(&query, name, value ?: "", &error);
	}
	query_check(&query, &error);
	if (json && flow_from_json(&flow, json) == 0) {
		query_matches(&query, &flow, "node1");
		fuzz_check_printable(flow_summary(summary, &flow));
		cJSON_Delete(flow_to_json(&flow, &(struct flow_origin){ .node = "node1" }, 1));
		flow_release(&flow);
	}
	read_totals(json);
	query_destroy(&query);
	return 0;
}
