#include "agent/datapath/conntrack/pressure.h"

#include "lib/http/metrics.h"
#include "lib/base/addr.h"

#define RECENT_MS 60000
#define ESTABLISHED_HIGH_PERCENT 85

static const char *const eviction_names[EVICTION_COUNT] = {
	[EVICTION_UNANSWERED] = "unanswered",
	[EVICTION_ANSWERED] = "answered",
	[EVICTION_FINISHED] = "finished",
};

/* Losing a finished connection early harms nobody. */
static uint64_t evicted(const struct counters *counters)
{
	return counters->evictions[EVICTION_UNANSWERED] + counters->evictions[EVICTION_ANSWERED];
}

static uint64_t refused(const struct counters *counters)
{
	return counters->drop_packets[DROP_CT_MAP_INSERTION_FAILED] +
	       counters->drop_packets[DROP_CONNECTION_QUOTA_EXCEEDED] +
	       counters->drop_packets[DROP_NO_MAPPING_FOR_NAT_MASQUERADE];
}

void pressure_sample(struct pressure *pressure, struct datapath *datapath)
{
	struct counters now;

	if (datapath_counters(datapath, &now))
		return;
	if (pressure->has_counters && evicted(&now) != evicted(&pressure->counters))
		pressure->evicted_ms = monotonic_ms();
	if (pressure->has_counters && refused(&now) != refused(&pressure->counters))
		pressure->refused_ms = monotonic_ms();
	pressure->counters = now;
	pressure->has_counters = true;
}

static bool is_recent(uint64_t when_ms)
{
	return when_ms && monotonic_ms() - when_ms < RECENT_MS;
}

static uint32_t at_least_zero(int32_t count)
{
	return count > 0 ? count : 0;
}

void pressure_status(struct pressure *pressure, struct datapath *datapath, struct status *status)
{
	cJSON *fields = cJSON_AddObjectToObject(status_fields(status), "connections");
	cJSON *evictions = cJSON_AddObjectToObject(fields, "evictions");
	const struct conn_usage *usage = datapath_usage(datapath);
	uint64_t established = at_least_zero(usage->counts.established);
	uint64_t evictable = at_least_zero(usage->counts.evictable);
	uint64_t total = 0;

	pressure_sample(pressure, datapath);
	cJSON_AddNumberToObject(fields, "established", established);
	cJSON_AddNumberToObject(fields, "evictable", evictable);
	cJSON_AddNumberToObject(fields, "capacity", usage->capacity);
	for (enum eviction kind = 0; kind < EVICTION_COUNT; kind++) {
		cJSON_AddNumberToObject(evictions, eviction_names[kind],
					pressure->counters.evictions[kind]);
		total += pressure->counters.evictions[kind];
	}
	status_summary(status, "%lu of %u connections, %lu established, %lu evicted",
		       established + evictable, usage->capacity, established, total);

	if (established * 100 >= (uint64_t)usage->capacity * ESTABLISHED_HIGH_PERCENT)
		status_problem(
			status,
			"See who holds them with `weft connections`, or raise tables.connections.",
			"the connections table holds %lu established flows of %u", established,
			usage->capacity);
	if (is_recent(pressure->refused_ms))
		status_problem(
			status, "See why with `weft flows --verdict DROPPED`.",
			"new connections were refused in the last minute, for lack of table room or source ports");
	if (is_recent(pressure->evicted_ms))
		status_problem(
			status,
			"Established connections are safe. If that sender is not flooding and "
			"its answers take seconds, raise tables.connections.",
			"flows that were not established were evicted in the last minute, most recently from %s",
			addr_text(&usage->last_evicted));
}

void pressure_metrics(struct pressure *pressure, struct datapath *datapath, struct metrics *metrics)
{
	const struct conn_counts *counts = &datapath_usage(datapath)->counts;

	pressure_sample(pressure, datapath);
	metrics_family(metrics, "weft_conntrack_flows", METRIC_GAUGE,
		       "Flows in the connection table, by whether they can be evicted.");
	metrics_sample(metrics, LABELS("state", "established"), at_least_zero(counts->established));
	metrics_sample(metrics, LABELS("state", "evictable"), at_least_zero(counts->evictable));
	metrics_family(metrics, "weft_conntrack_evictions_total", METRIC_COUNTER,
		       "Flows that were evicted to free table room or a source port.");
	for (enum eviction kind = 0; kind < EVICTION_COUNT; kind++)
		metrics_sample(metrics, LABELS("state", eviction_names[kind]),
			       pressure->counters.evictions[kind]);
}
