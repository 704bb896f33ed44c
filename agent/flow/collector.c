/* An event costs a few table lookups and a copy. Text is made only when somebody reads it. */
#include "agent/flow/collector.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>

#include "agent/datapath/datapath.h"
#include "agent/flow/describe.h"
#include "agent/ipam/node_blocks.h"
#include "lib/flow/aggregate/stats.h"
#include "lib/kube/store/store.h"

#define BATCH_EVENTS 128
#define SOCKET_FRONTENDS 2048

/* After a restart, events wait this long at most for the names of the cluster's pods. */
#define SYNC_WAIT_NS (3 * NS_PER_S)

/*
 * The node's own connections to a Service are translated at the socket, so their packets show only
 * the backend. Their first event also names the Service's frontend, which is kept here for the
 * later ones. A new connection may take an older one's slot.
 */
struct socket_frontend {
	uint64_t start_ns;
	__be16 source_port;
	struct frontend_key frontend;
};

/* Returns the event, or a copy in *copy that reads as if the packets had been translated. */
static const struct flow_event *restore_frontend(struct collector *collector,
						 const struct flow_event *event, size_t size,
						 struct health_event *copy)
{
	struct flow_event *scratch = &copy->flow;
	__be16 port = event->key.tuple.sport;
	struct socket_frontend *slot;

	if (event->type > EVENT_END || !(event->flags & CONN_FROM_NODE))
		return event;
	slot = &collector->socket_frontends[hash_mix(event->start_ns, port) % SOCKET_FRONTENDS];
	if (event->type == EVENT_START && size >= sizeof(struct socket_lb_event))
		*slot = (struct socket_frontend){
			event->start_ns, port, ((const struct socket_lb_event *)event)->frontend
		};
	if (slot->start_ns != event->start_ns || slot->source_port != port)
		return event;
	memcpy(copy, event, MIN(size, sizeof(*copy)));
	scratch->flags |= CONN_SERVICE;
	scratch->key.tuple.daddr = slot->frontend.addr;
	scratch->key.tuple.dport = slot->frontend.port;
	return scratch;
}

/* Records are kept in order of time, so the end of a connection is dated when it is reported. */
static void record(struct collector *collector, struct flow *flow)
{
	if (flow->time_ns > collector->watermark_ns)
		collector->watermark_ns = flow->time_ns;
	flow->time_ns = collector_time_ns(collector);
	flow->start_ns += collector->offset_ns;
	if (collector->totals.budget)
		totals_add(&collector->totals, flow, collector->origin.node);
	history_add(&collector->history, flow);
}

static void match_block(const struct kube_node *node, const struct ip_prefix *block, void *context)
{
	struct ip_addr *addrs = context;

	if (addr_equal(&block->addr, &addrs[0]))
		addrs[1] = block->addr;
}

/* weft doctor pings the nodes from the first address of a block, which no pod gets. */
static bool is_doctors_ping(struct collector *collector, const struct flow *flow)
{
	bool answer = flow->names[FLOW_SOURCE];
	enum name_kind peer = flow_name_kind(flow->names[answer ? FLOW_SOURCE : FLOW_DESTINATION]);
	struct ip_addr addrs[2] = { answer ? flow->tuple.daddr : flow->tuple.saddr,
				    collector->probe_addr };

	if (flow->proto != IPPROTO_ICMP || (peer != NAME_HOST && peer != NAME_NODE) ||
	    (answer && flow->names[FLOW_DESTINATION]) || ntohl(addrs[0].word[3]) % 4)
		return false;
	if (!addr_equal(&addrs[0], &addrs[1]))
		node_blocks_each(collector->agent->store, match_block, addrs);
	collector->probe_addr = addrs[1];
	return addr_equal(&addrs[0], &addrs[1]);
}

void collector_add(struct collector *collector, struct flow *flow)
{
	record(collector, flow);
	stats_count(collector->stats, flow);
}

static void on_event(const struct flow_event *event, size_t size, void *context)
{
	struct collector *collector = context;
	struct health_event scratch;
	struct flow flow;

	if (size < sizeof(*event))
		return;
	event = restore_frontend(collector, event, size, &scratch);
	if (!describe_event(collector->naming, event, size, &flow))
		return;
	if (is_doctors_ping(collector, &flow)) {
		flow_release(&flow);
		return;
	}
	collector_add(collector, &flow);
	if (describe_keep_unreported(event, size, &flow))
		stats_count_health(collector->stats, &flow);
}

/*
 * Returns the monotonic time. The offset to Unix time changes only when the clock has been set, so
 * that all the records of a connection agree on when it started.
 */
static uint64_t read_clocks(struct collector *collector)
{
	uint64_t now_ns = clock_ns(CLOCK_MONOTONIC);
	uint64_t offset_ns = clock_ns(CLOCK_REALTIME) - now_ns;
	bool preempted = clock_ns(CLOCK_MONOTONIC) - now_ns > NS_PER_MS;
	uint64_t drift_ns = llabs((int64_t)(offset_ns - collector->offset_ns));

	if (!collector->offset_ns || (!preempted && drift_ns > 2 * NS_PER_MS))
		collector->offset_ns = offset_ns;
	return now_ns;
}

void collector_record_losses(struct collector *collector)
{
	struct flow lost = { .event = EVENT_LOST };
	struct counters counters;

	if (datapath_counters(collector->agent->datapath, &counters) < 0)
		return;
	if (counters.events_lost > collector->kernel_counter) {
		lost.packets[0] = counters.events_lost - collector->kernel_counter;
		collector->lost += lost.packets[0];
		record(collector, &lost);
	}
	collector->kernel_counter = counters.events_lost;
}

bool collector_read(struct collector *collector)
{
	const unsigned int kinds =
		KUBE_BIT(KUBE_POD) | KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_SERVICE);
	const struct agent *agent = collector->agent;
	uint64_t now_ns = read_clocks(collector);
	bool more;

	if (now_ns - collector->opened_ns < SYNC_WAIT_NS &&
	    (!store_synced(agent->store, kinds) || store_awaits_pods(agent->store, POD_NEED_FLOWS)))
		return false;
	more = datapath_read_events(agent->datapath, BATCH_EVENTS, on_event, collector) ==
	       BATCH_EVENTS;
	if (!more && collector->read_payloads)
		more = collector->read_payloads(collector->payloads);
	if (!more && now_ns > collector->watermark_ns)
		collector->watermark_ns = now_ns;
	if (now_ns - collector->losses_read_ns >= NS_PER_S) {
		collector->losses_read_ns = now_ns;
		collector_record_losses(collector);
	}
	return more;
}

int collector_init(struct collector *collector, struct agent *agent)
{
	const struct config *config = agent->config;
	struct counters counters;
	int error;

	collector->agent = agent;
	collector->names_remote_pods = config_bool(config, "flows.nameRemotePods");
	collector->opened_ns = read_clocks(collector);
	collector->origin.node = agent->node_name;
	if (getrandom(&collector->origin.instance, sizeof(uint64_t), GRND_NONBLOCK) < 0)
		collector->origin.instance = collector->opened_ns + collector->offset_ns;

	/* The kernel's counter outlives agents, and earlier losses are not this one's to report. */
	if (datapath_counters(agent->datapath, &counters) == 0)
		collector->kernel_counter = counters.events_lost;

	/* Records join the two nodes' names of a connection by its ports, and totals cannot. */
	if (collector->names_remote_pods)
		collector->totals.budget = config_int(config, "flows.totalsMiB") << 20;
	totals_advance(&collector->totals, collector->opened_ns + collector->offset_ns);

	collector->stats = stats_new(config_enum(config, "flows.metricsContext"));
	collector->socket_frontends = calloc(SOCKET_FRONTENDS, sizeof(struct socket_frontend));
	if (!collector->stats || !collector->socket_frontends)
		return -ENOMEM;
	error = naming_open(&collector->naming, agent, collector->names_remote_pods);
	if (error)
		return error;
	return history_init(&collector->history, config_int(config, "flows.historyMiB") << 20);
}

void collector_destroy(struct collector *collector)
{
	history_destroy(&collector->history);
	totals_destroy(&collector->totals);
	naming_close(collector->naming);
	stats_free(collector->stats);
	free(collector->socket_frontends);
}
