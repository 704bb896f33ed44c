/* The dataplane as a module of the agent: its settings, its sweeps, and how full it is. */
#include <errno.h>
#include <stdio.h>

#include "agent/core/agent.h"
#include "lib/base/timer.h"
#include "lib/http/metrics.h"
#include "agent/datapath/conntrack/listing.h"
#include "agent/datapath/datapath.h"
#include "agent/datapath/conntrack/pressure.h"
#include "lib/base/log.h"

#define FLOWS_MIN 131072
#define FLOWS_PER_CORE 32768
#define NEARLY_FULL_PERCENT 90
#define SWEEPS_MISSED_MAX 6 /* then the dataplane sweeps by itself */

/* Between two slices of a sweep. */
#define SLICE_PAUSE_MS 10

#define DAY_MS (24 * 3600 * 1000LL)

#define TABLE_KEY(name, help)                                         \
	{                                                             \
		"tables." name, CONFIG_INT, "0", help, .max = 1 << 26 \
	}
#define TIMEOUT_KEY(name, fallback, help)                                                \
	{                                                                                \
		"connections." name, CONFIG_DURATION, fallback, help, .min = 1000,       \
								      .max = 30 * DAY_MS \
	}

static const struct config_key keys[] = {
	{ "pinDir", CONFIG_STRING, "/sys/fs/bpf/weft",
	  .help = "The folder on a bpffs where maps and links are pinned." },
	TABLE_KEY("connections", "Entries of the connection table, two for each flow. 0 makes room "
				 "for 32,768 flows a core, and at least 131,072."),
	TABLE_KEY("endpoints", "Addresses of local pods. 0 means 4,096."),
	TABLE_KEY("routes", "Node addresses, pod blocks and ranges. 0 means 65,536."),
	TABLE_KEY("gateways", "Ranges that local pods route for. 0 means 4,096."),
	TABLE_KEY("egress",
		  "Ranges of egress gateway policies, for each local pod. 0 means 262,144."),
	TABLE_KEY("exits", "Egress gateways, over all policies. 0 means 1,024."),
	TABLE_KEY("shapers", "Bandwidth limits: one for each direction of a pod. 0 means 1,024."),
	TABLE_KEY("encrypted", "Addresses of other nodes, and with ipam: vnet of their pods, while "
			       "encryption is on. 0 means 1,048,576."),
	TABLE_KEY(
		"machines",
		"With ipam: vnet and encryption, other addresses in the pods' subnets that the host talks to. 0 means 65,536."),
	TABLE_KEY("jumbo", "Addresses that are sent jumbo frames. 0 means 1,048,576."),
	TABLE_KEY("frontends", "Service addresses and ports. 0 means 65,536."),
	TABLE_KEY("backends", "Service backends, over all ports. 0 means 262,144."),
	TABLE_KEY("sources", "Load balancer source ranges. 0 means 65,536."),
	TABLE_KEY("links", "The host's interfaces, besides uplinks and pods'. 0 means 1,024."),
	TABLE_KEY("affinity", "Clients of Services with ClientIP affinity. 0 means 65,536."),
	TABLE_KEY("sockets", "Host UDP sockets that use a Service. 0 means 8,192."),
	TABLE_KEY("peers", "Addresses that policy selectors match. 0 means 131,072."),
	TABLE_KEY("prefixes", "Address ranges that policies name. 0 means 65,536."),
	TABLE_KEY("rules", "Compiled policy rules. 0 means 1,048,576."),
	TABLE_KEY("patterns", "KiB of compiled DNS name patterns. 0 means 32,768."),
	TABLE_KEY("resolvers", "Addresses of trusted resolvers. 0 means 256."),
	TABLE_KEY("grants", "Buckets of learned addresses, up to 256 a pod. 0 means 65,536."),
	TABLE_KEY("names", "Learned DNS names, up to 512 a pod. 0 means 131,072."),
	TABLE_KEY("streams", "TCP connections to resolvers, up to 128 a pod. 0 means 32,768."),
	TABLE_KEY("queries", "Pages of recent DNS queries, up to 16 a pod. 0 means 4,096."),
	TIMEOUT_KEY(
		"tcpOpeningTimeout", "60s",
		"How long an unfinished TCP handshake, or a close that lost a packet, is kept."),
	TIMEOUT_KEY("tcpTimeout", "24h", "How long an idle TCP connection is kept."),
	TIMEOUT_KEY(
		"tcpUnacknowledgedTimeout", "5m",
		"How long an idle TCP connection is kept if its last data was never acknowledged."),
	TIMEOUT_KEY("tcpClosingTimeout", "1h",
		    "How long an idle TCP connection is kept once one side has closed."),
	TIMEOUT_KEY("tcpClosedTimeout", "5s",
		    "How long a TCP connection is kept after both sides closed, or after a reset."),
	TIMEOUT_KEY("datagramTimeout", "30s",
		    "How long an idle flow other than TCP is kept after one exchange."),
	TIMEOUT_KEY("datagramStreamTimeout", "120s",
		    "How long an idle flow other than TCP is kept once it has lasted two seconds."),
	{ "connections.sweepInterval", CONFIG_DURATION, "5s",
	  "How often ended connections are removed and reported.", .min = 100, .max = 600000 },
	{},
};

static const char *const timeout_keys[TIMEOUT_COUNT] = {
	[TIMEOUT_TCP_OPENING] = "connections.tcpOpeningTimeout",
	[TIMEOUT_TCP_OPEN] = "connections.tcpTimeout",
	[TIMEOUT_TCP_CLOSING] = "connections.tcpClosingTimeout",
	[TIMEOUT_TCP_CLOSED] = "connections.tcpClosedTimeout",
	[TIMEOUT_DATAGRAM] = "connections.datagramTimeout",
	[TIMEOUT_DATAGRAM_OPEN] = "connections.datagramStreamTimeout",
	[TIMEOUT_TCP_UNACKNOWLEDGED] = "connections.tcpUnacknowledgedTimeout",
};

static struct {
	struct event *timer;
	int error; /* of the latest sweep */
} sweeper;

static struct pressure pressure;

static uint32_t ticks_of_ms(uint64_t ms)
{
	return (ms * 1000000 + (1ULL << TICK_SHIFT) - 1) >> TICK_SHIFT;
}

static void read_capacities(const struct config *config, uint32_t capacity[TABLE_COUNT])
{
	long flows = sysconf(_SC_NPROCESSORS_ONLN) * FLOWS_PER_CORE;

	for (enum table table = 0; table < TABLE_COUNT; table++) {
		char name[32];

		snprintf(name, sizeof(name), "tables.%s", table_name(table));
		capacity[table] = config_int(config, name);
	}
	if (!capacity[TABLE_CONNS])
		capacity[TABLE_CONNS] = 2 * (flows > FLOWS_MIN ? flows : FLOWS_MIN);
}

static void write_limits(const struct config *config, struct node_state *node)
{
	for (enum conn_timeout timeout = 0; timeout < TIMEOUT_COUNT; timeout++)
		node->timeout_ticks[timeout] =
			ticks_of_ms(config_duration_ms(config, timeout_keys[timeout]));
	node->sweep_ticks = ticks_of_ms(SWEEPS_MISSED_MAX *
					config_duration_ms(config, "connections.sweepInterval"));
}

static void sweep(evutil_socket_t fd, short what, void *context)
{
	struct agent *agent = context;
	uint64_t interval_ms = config_duration_ms(agent->config, "connections.sweepInterval");
	int result =
		datapath_sweep_must_wait(agent->datapath) ? 1 : datapath_sweep(agent->datapath);

	if (result < 0 && result != sweeper.error)
		log_errno(result, "cannot sweep the connection table");
	sweeper.error = result < 0 ? result : 0;
	if (result <= 0)
		pressure_sample(&pressure, agent->datapath);
	timer_arm(sweeper.timer, result > 0 ? SLICE_PAUSE_MS : interval_ms);
}

static struct datapath_options options_of(const struct config *config)
{
	struct datapath_options options = { .pin_dir = config_string(config, "pinDir") };

	read_capacities(config, options.capacity);
	return options;
}

static int load(void *context)
{
	struct agent *agent = context;
	struct datapath_options options = options_of(agent->config);

	options.omitted = FEATURE_EGRESS_GATEWAY | (agent->encrypts ? 0 : FEATURE_ENCRYPTION);
	if (config_int(agent->config, "mtu") <= ORDINARY_MTU)
		options.omitted |= FEATURE_JUMBO;
	return datapath_open(&agent->datapath, &options);
}

static bool format_changes(const struct agent *agent)
{
	return datapath_migration(agent->datapath).format < MAPS_VERSION;
}

static int datapath_module_check(struct agent *agent)
{
	struct datapath_options options = options_of(agent->config);
	int error = datapath_rehearse(&agent->datapath, &options);

	if (error || !format_changes(agent))
		return error;
	/* After its trial, the new pod turns Ready by probing the old agent. */
	return agent_require_unchanged(agent, "metrics.address",
				       "change it once this release runs on every node");
}

static void go_live(struct agent *agent)
{
	int error;

	if (datapath_is_live(agent->datapath))
		return;
	if (agent->on_trial) {
		log_info("the trial has passed: the new tables were filled");
		agent_stop(agent, -EINPROGRESS);
		return;
	}
	error = datapath_go_live(agent->datapath);
	if (error) {
		agent_stop(agent, error);
		return;
	}
	log_info("the new programs and tables have taken over");
	timer_arm(sweeper.timer, 0);
}

static void datapath_module_readiness_changed(struct agent *agent)
{
	if (agent_is_ready(agent))
		go_live(agent);
}

static void log_handover(const struct datapath *datapath)
{
	struct datapath_migration migration = datapath_migration(datapath);

	if (datapath_is_live(datapath))
		return;
	if (migration.must_fill)
		log_warn("%s, so the running programs stay until new tables have been filled",
			 migration.reason);
	else
		log_info("%s, so the programs are replaced together with their tables",
			 migration.reason);
}

static int datapath_module_open(struct agent *agent)
{
	int error = agent_run_in_thread(agent, load, agent);

	if (error)
		return error;
	agent->on_trial &= format_changes(agent);
	write_limits(agent->config, datapath_node(agent->datapath));
	log_handover(agent->datapath);

	sweeper.timer = evtimer_new(agent->base, sweep, agent);
	if (!sweeper.timer)
		return fail_errno(-ENOMEM, "cannot start the sweep's timer");
	timer_arm(sweeper.timer, 0);
	return connections_serve(agent->api, agent->datapath);
}

static void datapath_module_start(struct agent *agent)
{
	if (!datapath_migration(agent->datapath).must_fill)
		go_live(agent);
}

static void datapath_module_end_turn(struct agent *agent)
{
	datapath_commit(agent->datapath);
}

static void datapath_module_close(struct agent *agent)
{
	timer_free(take(sweeper.timer));
	datapath_close(take(agent->datapath));
}

static void report_migration(const struct datapath *datapath, struct status *status)
{
	struct datapath_migration migration = datapath_migration(datapath);
	cJSON *fields = status_fields(status);

	cJSON_AddNumberToObject(fields, "format", migration.format);
	cJSON_AddBoolToObject(fields, "live", datapath_is_live(datapath));
	cJSON_AddBoolToObject(fields, "draining", migration.draining);
	if (!datapath_is_live(datapath))
		status_problem(
			status, "They are replaced once the agent is ready: see what it waits for.",
			"%s, so an earlier agent's programs still serve, and no pod can start",
			migration.reason);
}

static void report_features(const struct datapath *datapath, struct status *status)
{
	/* These are in the order of enum feature. */
	static const char *const names[] = { "encryption", "egressGateway", "jumbo" };
	cJSON *list = cJSON_AddArrayToObject(status_fields(status), "loadedFeatures");

	for (size_t i = 0; list && i < ARRAY_SIZE(names); i++)
		if (!(datapath_omitted(datapath) & 1U << i))
			cJSON_AddItemToArray(list, cJSON_CreateString(names[i]));
}

static void datapath_module_status(struct agent *agent, struct status *status)
{
	cJSON *tables = cJSON_AddObjectToObject(status_fields(status), "tables");

	report_migration(agent->datapath, status);
	report_features(agent->datapath, status);
	pressure_status(&pressure, agent->datapath, status);
	for (enum table table = 0; table < TABLE_COUNT; table++) {
		cJSON *item = cJSON_AddObjectToObject(tables, table_name(table));
		uint64_t capacity = table_capacity(agent->datapath, table);
		uint64_t count = table_count(agent->datapath, table);
		char remedy[64];

		cJSON_AddNumberToObject(item, "entries", count);
		cJSON_AddNumberToObject(item, "capacity", capacity);
		/* These two make room by themselves, so being full is no problem. */
		if (table == TABLE_SOCKETS || table == TABLE_CONNS ||
		    count * 100 < capacity * NEARLY_FULL_PERCENT)
			continue;
		snprintf(remedy, sizeof(remedy), "Raise tables.%s.", table_name(table));
		status_problem(status, remedy, "the %s table holds %lu of %lu entries",
			       table_name(table), count, capacity);
	}
	if (sweeper.error)
		status_problem(status, "Restart the agent, and see its log.",
			       "the connection table cannot be swept");
}

static void datapath_module_metrics(struct agent *agent, struct metrics *metrics)
{
	metrics_family(metrics, "weft_table_entries", METRIC_GAUGE, "Entries in a BPF table.");
	for (enum table table = 0; table < TABLE_COUNT; table++)
		metrics_sample(metrics, LABELS("table", table_name(table)),
			       table_count(agent->datapath, table));
	metrics_family(metrics, "weft_table_capacity", METRIC_GAUGE,
		       "Entries that a BPF table can hold.");
	for (enum table table = 0; table < TABLE_COUNT; table++)
		metrics_sample(metrics, LABELS("table", table_name(table)),
			       table_capacity(agent->datapath, table));
	pressure_metrics(&pressure, agent->datapath, metrics);
}

const struct module datapath_module = {
	.name = "datapath",
	.keys = keys,
	.check = datapath_module_check,
	.open = datapath_module_open,
	.start = datapath_module_start,
	.readiness_changed = datapath_module_readiness_changed,
	.close = datapath_module_close,
	.status = datapath_module_status,
	.metrics = datapath_module_metrics,
	.end_turn = datapath_module_end_turn,
};
