/*
 * The flow module. A timer moves the dataplane's events into the history, and then wakes those that
 * read it: the clients of /v1/flows and the exporter.
 */
#include <errno.h>
#include <inttypes.h>

#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/flow/export.h"
#include "agent/flow/flows.h"
#include "agent/flow/reader.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/base/timer.h"
#include "lib/flow/aggregate/stats.h"
#include "lib/kube/store/store.h"

/* Collecting runs in any turn of the loop, on top of a reconciler's step. */
#define COLLECT_BUDGET_NS (2 * NS_PER_MS)
#define IDLE_PERIOD_MS 100
#define BUSY_PERIOD_MS 20
#define BUSY_EVENTS 100

struct flows {
	struct collector collector;
	struct readers readers;
	struct exporter *exporter; /* NULL without flows.export.path */
	struct event *timer;
};

static const struct config_key keys[] = {
	{ "flows.enabled", CONFIG_BOOL, "true",
	  .help = "Record connections. Dropped packets are recorded either way." },
	{ "flows.dns", CONFIG_BOOL, "true",
	  .help = "Record pods' DNS messages, and name outside addresses from the answers." },
	{ "flows.nameRemotePods", CONFIG_BOOL, "true",
	  .help = "Name other nodes' pods in flows, for which every agent watches every Pod. Without it, an agent watches them only while a policy of its own pods needs them." },
	{ "flows.historyMiB", CONFIG_INT, "2",
	  .help = "Memory for recent flows. Each MiB holds about 3,600 records.", .min = 1,
	  .max = 1024 },
	{ "flows.totalsMiB", CONFIG_INT, "2",
	  .help = "Most memory for a day's totals of each pair of workloads; 0 for none. It is used as pairs appear, and each MiB holds about 1,500.",
	  .max = 16 },
	{ "flows.reportInterval", CONFIG_DURATION, "10s",
	  .help = "Time between records of a connection that stays busy; 0 for none.",
	  .max = 24 * 3600 * 1000 },
	{ "flows.metricsContext", CONFIG_ENUM, "namespace",
	  .help = "Which names of a flow's two ends become labels of the hubble_ metrics.",
	  .choices = CONFIG_CHOICES("none", "namespace", "workload") },
	{ "flows.export.path", CONFIG_STRING, NULL,
	  .help = "Write flows as JSON lines to this file, or to standard output if it is \"-\"." },
	{ "flows.export.filters", CONFIG_STRINGS, NULL,
	  .help = "Export only what these filters of weft flows pass, such as verdict=DROPPED or not-namespace=kube-system." },
	{ "flows.export.maxSizeMiB", CONFIG_INT, "10",
	  .help = "Size at which the export file is rotated.", .min = 1, .max = 1 << 20 },
	{ "flows.export.maxBackups", CONFIG_INT, "5", .help = "Rotated export files to keep.",
	  .max = 100 },
	{},
};

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct flows *flows = context;
	const struct history *history = &flows->collector.history;
	uint64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + COLLECT_BUDGET_NS;
	uint64_t before = history->next;
	uint64_t period_ms = 0;
	bool more;

	do
		more = collector_read(&flows->collector);
	while (more && !deadline_passed(deadline_ns));
	if (!more)
		period_ms = history->next - before < BUSY_EVENTS ? IDLE_PERIOD_MS : BUSY_PERIOD_MS;
	timer_arm(flows->timer, period_ms);

	readers_wake(&flows->readers);
	if (flows->exporter)
		exporter_wake(flows->exporter);
}

struct collector *flows_collector(const struct agent *agent)
{
	return &agent->flows->collector;
}

void flows_wake(const struct agent *agent)
{
	timer_arm(agent->flows->timer, 0);
}

static void ask_for_reports(const struct agent *agent)
{
	uint64_t interval_ns =
		config_duration_ms(agent->config, "flows.reportInterval") * NS_PER_MS;
	struct node_state *node = datapath_node(agent->datapath);
	uint32_t flags = node->flags & ~(NODE_REPORT_FLOWS | NODE_REPORT_DNS);

	if (config_bool(agent->config, "flows.enabled"))
		flags |= NODE_REPORT_FLOWS;
	if (config_bool(agent->config, "flows.dns"))
		flags |= NODE_REPORT_DNS;
	node->report_ticks = interval_ns ? (interval_ns >> TICK_SHIFT ?: 1) : 0;
	node->flags = flags;
}

static int flows_open(struct agent *agent)
{
	struct flows *flows = agent->flows = calloc(1, sizeof(*flows));
	int error;

	if (!flows)
		return fail_errno(-ENOMEM, "cannot record flows");
	flows->timer = evtimer_new(agent->base, on_timer, flows);
	if (!flows->timer || collector_init(&flows->collector, agent))
		return fail_errno(-ENOMEM, "cannot record flows");

	ask_for_reports(agent);
	timer_arm(flows->timer, IDLE_PERIOD_MS);
	error = exporter_open(&flows->exporter, &flows->collector);
	return error ? error : readers_init(&flows->readers, &flows->collector);
}

static void flows_close(struct agent *agent)
{
	struct flows *flows = take(agent->flows);

	if (!flows)
		return;
	timer_free(flows->timer);
	exporter_close(flows->exporter);
	collector_destroy(&flows->collector);
	free(flows);
}

static void flows_status(struct agent *agent, struct status *status)
{
	const struct flows *flows = agent->flows;
	const struct history *history = &flows->collector.history;
	const struct flow *oldest = history_get(history, history->first);
	uint64_t lost =
		flows->collector.lost + flows->readers.lost + exporter_lost(flows->exporter);
	uint64_t now_ns = collector_time_ns(&flows->collector);
	uint64_t span_ms =
		oldest && oldest->time_ns < now_ns ? (now_ns - oldest->time_ns) / NS_PER_MS : 0;
	cJSON *fields = status_fields(status);
	char span[DURATION_TEXT_SIZE];

	status_summary(status, "%" PRIu64 " of %zu records held, over %s; %" PRIu64 " lost",
		       history->next - history->first, history->capacity,
		       text_format_duration(span, span_ms), lost);
	cJSON_AddNumberToObject(fields, "records", (double)(history->next - history->first));
	cJSON_AddNumberToObject(fields, "capacity", (double)history->capacity);
	cJSON_AddNumberToObject(fields, "seen", (double)history->next);
	cJSON_AddNumberToObject(fields, "historySeconds", (double)span_ms / 1000);
	cJSON_AddNumberToObject(fields, "totals", (double)flows->collector.totals.entries.count);
	cJSON_AddNumberToObject(fields, "totalsBytes", (double)flows->collector.totals.size);
	cJSON_AddNumberToObject(fields, "lostInKernel", (double)flows->collector.lost);
	cJSON_AddNumberToObject(fields, "lostByReaders", (double)flows->readers.lost);
	cJSON_AddNumberToObject(fields, "lostByExport", (double)exporter_lost(flows->exporter));
	if (flows->exporter && exporter_problem(flows->exporter))
		status_problem(
			status,
			"Check flows.export.path, and that its volume is writable and has room.",
			"%s", exporter_problem(flows->exporter));
}

static void write_counters(struct agent *agent, struct metrics *metrics)
{
	struct counters counters;

	if (datapath_counters(agent->datapath, &counters) < 0)
		return;
	metrics_family(metrics, "weft_dropped_packets_total", METRIC_COUNTER,
		       "Packets that the dataplane dropped, reported as flows or not.");
	for (size_t i = DROP_NONE + 1; i < DROP_COUNT; i++)
		metrics_sample(metrics, LABELS("reason", flow_drops[i]),
			       (double)counters.drop_packets[i]);
	metrics_family(metrics, "weft_dropped_bytes_total", METRIC_COUNTER,
		       "Bytes in the packets that the dataplane dropped.");
	for (size_t i = DROP_NONE + 1; i < DROP_COUNT; i++)
		metrics_sample(metrics, LABELS("reason", flow_drops[i]),
			       (double)counters.drop_bytes[i]);
	metrics_counter(metrics, "weft_connections_opened_total",
			"Connections that the dataplane began to track.",
			(double)counters.connections);
	metrics_counter(metrics, "weft_xdp_packets_total", "Packets that XDP forwarded.",
			(double)counters.xdp_packets);
}

static void flows_metrics(struct agent *agent, struct metrics *metrics)
{
	struct flows *flows = agent->flows;

	stats_expire(flows->collector.stats, collector_time_ns(&flows->collector));
	stats_write(flows->collector.stats, metrics);
	write_counters(agent, metrics);

	metrics_family(
		metrics, "hubble_lost_events_total", METRIC_COUNTER,
		"Events that the kernel could not report, or that a reader was too slow for.");
	metrics_sample(metrics, LABELS("source", "perf_event_ring_buffer"),
		       (double)flows->collector.lost);
	metrics_sample(metrics, LABELS("source", "hubble_ring_buffer"),
		       (double)flows->readers.lost);
	metrics_sample(metrics, LABELS("source", "export"), (double)exporter_lost(flows->exporter));
	metrics_gauge(metrics, "weft_flow_history_records", "Flow records held in memory.",
		      (double)(flows->collector.history.next - flows->collector.history.first));
	metrics_counter(metrics, "weft_flow_exported_lines_total", "Lines written by the export.",
			(double)exporter_written(flows->exporter));
}

/* The cluster module lists Pods long before the flow module opens, and must know this first. */
static int declare_needs(struct agent *agent)
{
	store_need_all_pods(agent->store, POD_NEED_FLOWS,
			    config_bool(agent->config, "flows.nameRemotePods"));
	return 0;
}

const struct module flow_needs_module = {
	.name = "flow_needs",
	.open = declare_needs,
};

const struct module flows_module = {
	.name = "flows",
	.keys = keys,
	.check = exporter_check,
	.open = flows_open,
	.close = flows_close,
	.status = flows_status,
	.metrics = flows_metrics,
};
