/* A flow record as JSON on the first line, then a query's NAME=VALUE terms, one a line. */
#include "lib/flow/filter/query.h"
#include "test/fuzz/fuzz.h"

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
	query_destroy(&query);
	return 0;
}
