/*
 * The flow module. A timer empties the kernel's ring into the history, in slices. An event costs a
 * few table lookups and a copy: text is made only when somebody reads.
 */
#include "agent/flow/collector.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <sys/random.h>

#include "lib/kube/store/store.h"
#include "agent/datapath/datapath.h"
#include "agent/flow/describe.h"
#include "agent/flow/export.h"
#include "agent/flow/reader.h"
#include "lib/flow/aggregate/stats.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define SLICE_EVENTS 2048
#define IDLE_PERIOD_MS 100
#define BUSY_PERIOD_MS 20
#define BUSY_EVENTS 100

/* After a restart, events wait this long at most for the names of the cluster's pods. */
#define SYNC_WAIT_NS (3 * NS_PER_S)

static const struct config_key keys[] = {
	{ "flows.enabled", CONFIG_BOOL, "true",
	  .help = "Record connections. Dropped packets are recorded either way." },
	{ "flows.dns", CONFIG_BOOL, "true",
	  .help = "Record pods' DNS messages, and name outside addresses from the answers." },
	{ "flows.nameRemotePods", CONFIG_BOOL, "true",
	  .help = "Name other nodes' pods in flows, for which every agent watches every Pod. Without it, an agent watches them only while a policy of its own pods needs them." },
	{ "flows.historyMiB", CONFIG_INT, "2",
	  .help = "Memory for recent flows. Each MiB holds about 4,000 records.", .min = 1,
	  .max = 1024 },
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

/* Records are kept in order of time, so the end of a connection is dated when it is reported. */
static void record(struct flows *flows, struct flow *flow)
{
	if (flow->time_ns > flows->floor_ns)
		flows->floor_ns = flow->time_ns;
	flow->time_ns = flows->floor_ns + flows->offset_ns;
	flow->start_ns += flows->offset_ns;
	history_add(&flows->history, flow);
}

static void on_event(const struct flow_event *event, size_t size, void *context)
{
	struct flows *flows = context;
	struct flow_event scratch;
	struct flow flow;

	event = dialled_restore(&flows->dialled, event, size, &scratch);
	if (!describe_event(flows->naming, event, size, &flow))
		return;
	record(flows, &flow);
	stats_count(flows->stats, &flow);
}

/* The offset moves only when the clock is set, so a connection's records agree on its start. */
static uint64_t read_clocks(struct flows *flows)
{
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	uint64_t offset_ns = clock_ns(CLOCK_REALTIME) - now_ns;
	bool preempted = clock_ns(CLOCK_MONOTONIC) - now_ns > NS_PER_MS;

	if (!flows->offset_ns ||
	    (!preempted && llabs((int64_t)(offset_ns - flows->offset_ns)) > 2 * (int64_t)NS_PER_MS))
		flows->offset_ns = offset_ns;
	return now_ns;
}

void flows_note_losses(struct flows *flows)
{
	struct counters counters;
	struct flow lost = { .event = EVENT_LOST };

	if (datapath_counters(flows->agent->datapath, &counters) < 0)
		return;
	if (counters.events_lost > flows->kernel_baseline) {
		lost.packets[0] = counters.events_lost - flows->kernel_baseline;
		flows->lost_in_kernel += lost.packets[0];
		record(flows, &lost);
	}
	flows->kernel_baseline = counters.events_lost;
}

bool flows_collect(struct flows *flows)
{
	const unsigned int kinds =
		KUBE_BIT(KUBE_POD) | KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_SERVICE);
	uint64_t now_ns = read_clocks(flows);
	bool emptied;

	if (now_ns - flows->opened_ns < SYNC_WAIT_NS && !store_synced(flows->agent->store, kinds))
		return true;
	emptied = datapath_read_events(flows->agent->datapath, SLICE_EVENTS, on_event, flows) <
		  SLICE_EVENTS;
	if (emptied && now_ns > flows->floor_ns)
		flows->floor_ns = now_ns;
	if (now_ns - flows->checked_ns >= NS_PER_S) {
		flows->checked_ns = now_ns;
		flows_note_losses(flows);
	}
	return emptied;
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct flows *flows = context;
	uint64_t before = flows->history.next;
	long period_ms = 0;

	if (flows_collect(flows))
		period_ms = flows->history.next - before < BUSY_EVENTS ? IDLE_PERIOD_MS
								       : BUSY_PERIOD_MS;
	readers_wake(flows);
	if (flows->exporter)
		exporter_wake(flows->exporter);
	evtimer_add(flows->timer, &(struct timeval){ .tv_usec = period_ms * 1000 });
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
	struct counters counters;

	if (!flows)
		return fail_errno(-ENOMEM, "cannot record flows");
	flows->agent = agent;
	flows->origin.node = agent->node_name;
	flows->names_remote_pods = config_bool(agent->config, "flows.nameRemotePods");
	flows->opened_ns = read_clocks(flows);
	if (getrandom(&flows->origin.instance, sizeof(uint64_t), GRND_NONBLOCK) < 0)
		flows->origin.instance = flows->opened_ns + flows->offset_ns;

	/* What was lost before now belongs to an earlier agent's time. */
	if (datapath_counters(agent->datapath, &counters) == 0)
		flows->kernel_baseline = counters.events_lost;

	flows->stats = stats_new(config_enum(agent->config, "flows.metricsContext"));
	flows->timer = evtimer_new(agent->base, on_timer, flows);
	if (!flows->stats || !flows->timer ||
	    naming_open(&flows->naming, agent, flows->names_remote_pods) ||
	    history_init(&flows->history, config_int(agent->config, "flows.historyMiB") << 20))
		return fail_errno(-ENOMEM, "cannot record flows");

	ask_for_reports(agent);
	evtimer_add(flows->timer, &(struct timeval){ .tv_usec = IDLE_PERIOD_MS * 1000 });
	return exporter_open(&flows->exporter, flows)
		       ?: api_route(agent->api, API_GET, "/v1/flows", reader_start, flows);
}

static void flows_close(struct agent *agent)
{
	struct flows *flows = take(agent->flows);

	if (!flows)
		return;
	if (flows->timer)
		event_free(flows->timer);
	exporter_close(flows->exporter);
	history_destroy(&flows->history);
	naming_close(flows->naming);
	stats_free(flows->stats);
	free(flows);
}

static void flows_status(struct agent *agent, struct status *status)
{
	const struct flows *flows = agent->flows;
	const struct history *history = &flows->history;
	const struct flow *oldest = history_get(history, history->first);
	uint64_t lost = flows->lost_in_kernel + flows->lost_by_readers + flows->lost_by_export;
	uint64_t now_ns = flows->floor_ns + flows->offset_ns;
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
	cJSON_AddNumberToObject(fields, "lostInKernel", (double)flows->lost_in_kernel);
	cJSON_AddNumberToObject(fields, "lostByReaders", (double)flows->lost_by_readers);
	cJSON_AddNumberToObject(fields, "lostByExport", (double)flows->lost_by_export);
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

	stats_expire(flows->stats, flows->floor_ns + flows->offset_ns);
	stats_write(flows->stats, metrics);
	write_counters(agent, metrics);

	metrics_family(
		metrics, "hubble_lost_events_total", METRIC_COUNTER,
		"Events that the kernel could not report, or that a reader was too slow for.");
	metrics_sample(metrics, LABELS("source", "perf_event_ring_buffer"),
		       (double)flows->lost_in_kernel);
	metrics_sample(metrics, LABELS("source", "hubble_ring_buffer"),
		       (double)flows->lost_by_readers);
	metrics_sample(metrics, LABELS("source", "export"), (double)flows->lost_by_export);
	metrics_gauge(metrics, "weft_flow_history_records", "Flow records held in memory.",
		      (double)(flows->history.next - flows->history.first));
	metrics_counter(metrics, "weft_flow_exported_lines_total", "Lines written by the export.",
			flows->exporter ? (double)exporter_written(flows->exporter) : 0);
}

/* The first list of Pods is asked for long before the module itself opens. */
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
	.open = flows_open,
	.close = flows_close,
	.status = flows_status,
	.metrics = flows_metrics,
};
