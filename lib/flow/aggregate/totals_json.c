/*
 * Totals as lines of /v1/flows. They have no "time" of their own, because a follower would take
 * that for its position in the stream.
 */
#include <errno.h>

#include "lib/base/json.h"
#include "lib/flow/aggregate/totals.h"

static const char *const count_names[TOTAL_COUNTS] = {
	"connections",
	"dropped_packets",
	"bytes",
	"reply_bytes",
	[TOTAL_HEALTH + HEALTH_RETRANSMITS] = "retransmits",
	[TOTAL_HEALTH + HEALTH_REPLY_RETRANSMITS] = "reply_retransmits",
	[TOTAL_HEALTH + HEALTH_ZERO_WINDOWS] = "zero_windows",
	[TOTAL_HEALTH + HEALTH_REPLY_ZERO_WINDOWS] = "reply_zero_windows",
	[TOTAL_HEALTH + HEALTH_RESETS] = "resets",
	[TOTAL_HEALTH + HEALTH_FAILED_CONNECTS] = "failed_connects",
	[TOTAL_HEALTH + HEALTH_HANDSHAKES] = "handshakes",
	[TOTAL_HEALTH + HEALTH_HANDSHAKE_US] = "handshake_us",
};

static void add_count(cJSON *object, const char *key, uint64_t count)
{
	if (count)
		cJSON_AddNumberToObject(object, key, (double)count);
}

static void add_time(cJSON *object, const char *key, uint64_t time_ns)
{
	char text[FLOW_TIME_SIZE];

	if (time_ns)
		cJSON_AddStringToObject(object, key, flow_time_format(text, time_ns));
}

cJSON *totals_span_to_json(const struct totals_span *span, const char *node)
{
	cJSON *line = cJSON_CreateObject();
	cJSON *json = cJSON_AddObjectToObject(line, "totals");

	add_time(json, "from", span->from_ns);
	add_time(json, "complete_from", span->complete_ns);
	add_time(json, "to", span->to_ns);
	add_count(json, "lost_events", span->lost);
	cJSON_AddStringToObject(line, "node_name", node);
	return line;
}

cJSON *total_to_json(const struct total *total, const struct flow_origin *origin)
{
	cJSON *line = flow_to_json(&total->flow, origin, 0);
	cJSON *json = cJSON_AddObjectToObject(line, "total");

	cJSON_DeleteItemFromObjectCaseSensitive(line, "time");
	cJSON_DeleteItemFromObjectCaseSensitive(cJSON_GetObjectItem(line, "flow"), "uuid");
	for (size_t i = 0; i < TOTAL_COUNTS; i++)
		add_count(json, count_names[i], total->counts[i]);
	add_count(json, "bytes_per_second", total->bytes_per_second);
	add_time(json, "last_packet", total->packet_ns);
	add_time(json, "last_answer", total->answered_ns);
	cJSON_AddBoolToObject(json, "settled", total->settled);
	cJSON_AddBoolToObject(json, "unnamed_pod", total->unnamed_pod);
	return line;
}

int totals_span_from_json(struct totals_span *out, const cJSON *line)
{
	struct totals_span span = { .lost = json_count(line, "totals.lost_events") };

	if (flow_time_parse(json_string(line, "totals.from", ""), &span.from_ns) ||
	    flow_time_parse(json_string(line, "totals.complete_from", ""), &span.complete_ns) ||
	    flow_time_parse(json_string(line, "totals.to", ""), &span.to_ns))
		return -EINVAL;
	*out = span;
	return 0;
}

int total_from_json(struct total *out, const cJSON *line)
{
	const cJSON *json = json_get(line, "total");
	struct total total = {
		.bytes_per_second = json_count(json, "bytes_per_second"),
		.settled = json_bool(json, "settled", false),
		.unnamed_pod = json_bool(json, "unnamed_pod", false),
	};

	for (size_t i = 0; i < TOTAL_COUNTS; i++)
		total.counts[i] = json_count(json, count_names[i]);
	flow_time_parse(json_string(json, "last_packet", ""), &total.packet_ns);
	flow_time_parse(json_string(json, "last_answer", ""), &total.answered_ns);
	if (flow_from_json(&total.flow, json_get(line, "flow")))
		return -EINVAL;
	*out = total;
	return 0;
}
