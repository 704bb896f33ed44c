/*
 * The bandwidth module applies Pods' bandwidth annotations. weft_shapers is the record of the
 * limits in force, so a pod keeps them while its Pod is unknown or has a value that cannot be read.
 * bpf/hooks/bandwidth.h describes the packets' way.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "agent/cluster/cluster.h"
#include "agent/endpoint/internal.h"
#include "agent/host/host.h"
#include "lib/base/array.h"
#include "lib/base/log.h"
#include "lib/kube/objects/bandwidth.h"
#include "lib/linux/queue_pair.h"
#include "lib/linux/thread.h"

/* The bucket holds this much, which makes up for late timers. */
#define BURST_MS 10
#define BURST_BYTES_MAX (64 << 20)

/* The queue is this long, but never too short for TCP to recover from a loss without a timeout. */
#define QUEUE_MS 15
#define INGRESS_PACKETS_MIN 32

/* A pod's socket waits by itself once it has a few GSO packets queued, so these need not be lost.
 */
#define EGRESS_PACKETS_MIN 256

/* The last packet to be admitted may have this many segments. */
#define GSO_SEGMENTS_MAX 128

#define STALL_TICKS_MIN 2

static const char *const annotations[SHAPER_DIRECTIONS] = {
	[SHAPER_INGRESS] = "kubernetes.io/ingress-bandwidth",
	[SHAPER_EGRESS] = "kubernetes.io/egress-bandwidth",
};
static const char *const direction_names[SHAPER_DIRECTIONS] = { "ingress", "egress" };

static const struct config_key keys[] = {
	{ "bandwidth.enabled", CONFIG_BOOL, "true",
	  .help = "Enforce Pods' kubernetes.io/ingress-bandwidth and egress-bandwidth annotations." },
	{},
};

struct bandwidth {
	struct agent *agent;
	bool enabled;
	struct reconciler *reconciler;
	struct endpoint_observer observer;
	ARRAY(, uint32_t) marked; /* the ifindexes of pods' veths */
	ARRAY(, uint32_t) failed; /* those whose last attempt failed */
	char problem[WHY_SIZE];	  /* of the latest failure */
};

static struct netlink *netlink_of(const struct bandwidth *bandwidth)
{
	return bandwidth->agent->endpoints->netlink;
}

/* All zeroes if there is no limit. */
static struct shaper_config config_in_force(const struct bandwidth *bandwidth, uint32_t ifindex,
					    enum shaper_direction direction)
{
	uint32_t key = shaper_key(ifindex, direction);
	struct shaper_value value;

	if (table_get(bandwidth->agent->datapath, TABLE_SHAPERS, &key, &value))
		return (struct shaper_config){};
	return value.config;
}

/* 0 for no limit. */
static uint64_t rate_wanted(const struct bandwidth *bandwidth, const struct endpoint *endpoint,
			    enum shaper_direction direction)
{
	const struct kube_pod *pod = pods_find(bandwidth->agent->endpoints, endpoint);
	const char *text = pod ? labels_get(&pod->meta.annotations, annotations[direction]) : NULL;
	uint64_t rate;

	if (!bandwidth->enabled || (pod && !text))
		return 0;
	if (text && !kube_bandwidth_parse(text, &rate))
		return rate;
	return config_in_force(bandwidth, endpoint->value.ifindex, direction).bits_per_second;
}

static void warn_of_bad_values(const struct bandwidth *bandwidth, const struct kube_pod *pod)
{
	for (size_t i = 0; pod && bandwidth->enabled && i < SHAPER_DIRECTIONS; i++) {
		const char *text = labels_get(&pod->meta.annotations, annotations[i]);
		char message[WHY_SIZE];
		uint64_t rate;

		if (!text || !kube_bandwidth_parse(text, &rate))
			continue;
		snprintf(
			message, sizeof(message),
			"%s is \"%.40s\", not bits a second from 1k to 1P such as 10M, so it is ignored",
			annotations[i], text);
		log_warn("%s/%s: %s", pod->meta.namespace, pod->meta.name, message);
		cluster_event(bandwidth->agent->cluster, &pod->meta, KUBE_WARNING,
			      "InvalidBandwidth", "%s", message);
	}
}

/* The bucket drops a packet that is larger than itself and cannot be segmented. */
static uint32_t burst_bytes(const struct bandwidth *bandwidth, uint32_t ifindex,
			    uint64_t bytes_per_second)
{
	const struct host *host = bandwidth->agent->host;
	const struct host_uplink *uplinks;
	uint32_t mtu = host_pod_mtu(host);
	struct link_info link;

	/* A pod keeps its MTU when jumbo frames are turned off. */
	if (!link_get(netlink_of(bandwidth), (int)ifindex, &link))
		mtu = MAX(mtu, link.mtu);
	for (size_t i = host_uplinks(host, &uplinks); i--;)
		mtu = MAX(mtu, uplinks[i].mtu);
	return MAX(2 * mtu, MIN(bytes_per_second * BURST_MS / 1000, BURST_BYTES_MAX));
}

static int set_limit(const struct bandwidth *bandwidth, uint32_t ifindex,
		     const struct queue_pair *pair, enum shaper_direction direction, uint64_t rate)
{
	const struct agent *agent = bandwidth->agent;
	struct shaper_config held = config_in_force(bandwidth, ifindex, direction);
	uint64_t bytes_per_second = rate / 8;
	uint64_t packets = bytes_per_second * QUEUE_MS / 1000 / host_pod_mtu(agent->host);
	uint32_t burst = burst_bytes(bandwidth, ifindex, bytes_per_second);
	uint32_t fewest = direction == SHAPER_EGRESS ? EGRESS_PACKETS_MIN : INGRESS_PACKETS_MIN;
	uint32_t key = shaper_key(ifindex, direction);
	struct shaper_value value = {};
	int err;

	if (!rate)
		return table_delete(agent->datapath, TABLE_SHAPERS, &key);
	err = queue_set_rate(netlink_of(bandwidth), pair->ifindex[direction], bytes_per_second,
			     burst);
	if (!err)
		err = queue_pair_start(netlink_of(bandwidth), pair);
	value.config = (struct shaper_config){
		.bits_per_second = rate,
		.entrance = pair->ifindex[direction],
		.exit = pair->ifindex[!direction],
		.limit = MAX(fewest, MIN(packets, SHAPER_QUEUE_MAX)),
		.stall_ticks = STALL_TICKS_MIN + burst / bytes_per_second,
	};
	if (err || memcmp(&held, &value.config, sizeof(held)) == 0)
		return err;
	return table_put(agent->datapath, TABLE_SHAPERS, &key, &value);
}

static int open_queue(const struct bandwidth *bandwidth, uint32_t ifindex, struct queue_pair *pair)
{
	struct netlink *netlink = netlink_of(bandwidth);
	int err = queue_pair_find(netlink, ifindex, pair);

	if (err == -ENODEV) {
		err = queue_pair_create(netlink, ifindex, SHAPER_QUEUE_MAX + GSO_SEGMENTS_MAX);
		if (!err)
			err = queue_pair_find(netlink, ifindex, pair);
	}
	for (size_t end = 0; !err && end < QUEUE_PAIR_ENDS; end++)
		err = datapath_attach_queue(bandwidth->agent->datapath, pair->ifindex[end]);
	return err;
}

/* The way out of the queue is ready before any packet is sent in. */
static int limit_pod(const struct bandwidth *bandwidth, const struct endpoint *endpoint,
		     const uint64_t rates[SHAPER_DIRECTIONS])
{
	const struct agent *agent = bandwidth->agent;
	uint32_t ifindex = endpoint->value.ifindex;
	struct queue_pair pair;
	int err = open_queue(bandwidth, ifindex, &pair);

	for (enum shaper_direction each = 0; !err && each < SHAPER_DIRECTIONS; each++)
		err = set_limit(bandwidth, ifindex, &pair, each, rates[each]);
	if (!err)
		err = datapath_attach_shaper(agent->datapath, (int)ifindex);
	if (err)
		return err;
	return endpoint_set_flags(agent->endpoints, endpoint, ENDPOINT_SHAPED,
				  rates[SHAPER_INGRESS] ? ENDPOINT_SHAPED : 0);
}

static void *delete_link(void *ifindex)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;

	if (!netlink_open(&netlink, NETLINK_ROUTE))
		link_delete(netlink, (int)(intptr_t)ifindex);
	return NULL;
}

/*
 * Deleting a link blocks, so a thread does it, and the next verification tries again if that fails.
 * A pod that is limited again meanwhile hears that its queue has gone, and gets another.
 */
static int release_pod(const struct bandwidth *bandwidth, uint32_t ifindex,
		       const struct endpoint *endpoint)
{
	const struct agent *agent = bandwidth->agent;
	struct queue_pair pair;
	pthread_t thread;
	int err = 0;

	for (enum shaper_direction each = 0; !err && each < SHAPER_DIRECTIONS; each++) {
		uint32_t key = shaper_key(ifindex, each);

		err = table_delete(agent->datapath, TABLE_SHAPERS, &key);
	}
	if (!err && endpoint)
		err = endpoint_set_flags(agent->endpoints, endpoint, ENDPOINT_SHAPED, 0);
	if (err || queue_pair_find(netlink_of(bandwidth), ifindex, &pair))
		return err;
	err = datapath_detach_shaper((int)ifindex);
	if (!err)
		err = thread_start(&thread, delete_link, (void *)(intptr_t)pair.ifindex[0]);
	return err ? err : -pthread_detach(thread);
}

static void note_result(struct bandwidth *bandwidth, uint32_t ifindex,
			const struct endpoint *endpoint, int err)
{
	const struct kube_pod *pod =
		endpoint ? pods_find(bandwidth->agent->endpoints, endpoint) : NULL;
	bool failed_before = false;

	for (size_t i = 0; !failed_before && i < bandwidth->failed.count; i++) {
		failed_before = bandwidth->failed.items[i] == ifindex;
		if (failed_before)
			bandwidth->failed.items[i] =
				bandwidth->failed.items[--bandwidth->failed.count];
	}
	if (!err || !endpoint)
		return;
	array_push(bandwidth->failed.items, bandwidth->failed.count, ifindex);
	snprintf(bandwidth->problem, sizeof(bandwidth->problem),
		 "cannot apply the bandwidth limit of %s: %s", sandbox_name(endpoint),
		 err == -ENOSPC ? "the table is full"
				: netlink_strerror(netlink_of(bandwidth), err));
	if (failed_before)
		return;
	log_error("%s", bandwidth->problem);
	cluster_event(bandwidth->agent->cluster, pod ? &pod->meta : NULL, KUBE_WARNING,
		      "BandwidthNotEnforced", "%s", bandwidth->problem);
}

/* A sandbox that waits to be connected is left as it is. */
static void apply(struct bandwidth *bandwidth, uint32_t ifindex)
{
	const struct sandbox *sandbox = sandbox_by_ifindex(bandwidth->agent->endpoints, ifindex);
	const struct endpoint *endpoint =
		sandbox && sandbox->state == SANDBOX_CONNECTED ? &sandbox->endpoint : NULL;
	uint64_t rates[SHAPER_DIRECTIONS] = {};
	int err;

	if (sandbox && sandbox->state == SANDBOX_WAITING)
		return;
	for (enum shaper_direction each = 0; endpoint && each < SHAPER_DIRECTIONS; each++)
		rates[each] = rate_wanted(bandwidth, endpoint, each);
	if (rates[SHAPER_INGRESS] || rates[SHAPER_EGRESS])
		err = limit_pod(bandwidth, endpoint, rates);
	else
		err = release_pod(bandwidth, ifindex, endpoint);
	note_result(bandwidth, ifindex, endpoint, err);
}

static void mark(struct bandwidth *bandwidth, uint32_t ifindex)
{
	array_push(bandwidth->marked.items, bandwidth->marked.count, ifindex);
	reconciler_mark(bandwidth->reconciler);
}

static int compare_ifindexes(const void *a, const void *b)
{
	return ORDER(*(const uint32_t *)a, *(const uint32_t *)b);
}

/* During a handover, the running programs keep the limits that they have. */
static int step(void *context, uint64_t deadline_ns)
{
	struct bandwidth *bandwidth = context;

	array_sort_unique(bandwidth->marked.items, bandwidth->marked.count, compare_ifindexes);
	while (bandwidth->marked.count && datapath_is_live(bandwidth->agent->datapath)) {
		apply(bandwidth, bandwidth->marked.items[--bandwidth->marked.count]);
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

static bool asks_for_limit(const struct kube_object *pod)
{
	return pod && (labels_get(&pod->annotations, annotations[SHAPER_INGRESS]) ||
		       labels_get(&pod->annotations, annotations[SHAPER_EGRESS]));
}

static bool endpoint_asks(const struct bandwidth *bandwidth, const struct endpoint *endpoint)
{
	const struct kube_pod *pod = pods_find(bandwidth->agent->endpoints, endpoint);

	return pod && asks_for_limit(&pod->meta);
}

static int mark_entry(const void *key, const void *value, void *bandwidth)
{
	mark(bandwidth, *(const uint32_t *)key >> 1);
	return 0;
}

static int mark_link(const struct link_info *link, void *bandwidth)
{
	if (queue_pair_owner(link))
		mark(bandwidth, queue_pair_owner(link));
	return 0;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct bandwidth *bandwidth = context;
	const struct agent *agent = bandwidth->agent;
	const struct endpoint *each = NULL;

	while ((each = endpoint_next(agent->endpoints, each)))
		if (endpoint_asks(bandwidth, each))
			mark(bandwidth, each->value.ifindex);
	if (!table_count(agent->datapath, TABLE_SHAPERS))
		return RECONCILE_DONE;
	return table_each(agent->datapath, TABLE_SHAPERS, mark_entry, bandwidth);
}

static void on_readiness(struct agent *agent)
{
	verify(agent->bandwidth, true, NO_DEADLINE);
	reconciler_mark(agent->bandwidth->reconciler);
}

/* A new pod is limited before its ADD is answered. */
static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	struct bandwidth *bandwidth = context;

	if (change == ENDPOINT_ADDED && endpoint_asks(bandwidth, endpoint)) {
		warn_of_bad_values(bandwidth, pods_find(bandwidth->agent->endpoints, endpoint));
		apply(bandwidth, endpoint->value.ifindex);
	} else if (change == ENDPOINT_REMOVED &&
		   (table_count(bandwidth->agent->datapath, TABLE_SHAPERS) ||
		    bandwidth->failed.count)) {
		mark(bandwidth, endpoint->value.ifindex);
	}
}

static void on_pod(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct bandwidth *bandwidth = context;
	const struct endpoint *each = NULL;

	if (!new || (old && old->annotations.items == new->annotations.items) ||
	    (!asks_for_limit(old) && !asks_for_limit(new)))
		return;
	while ((each = endpoint_next(bandwidth->agent->endpoints, each))) {
		if (!pods_match(each, kube_as_pod(new)))
			continue;
		warn_of_bad_values(bandwidth, kube_as_pod(new));
		mark(bandwidth, each->value.ifindex);
	}
}

struct link_event {
	struct bandwidth *bandwidth;
	uint32_t ifindex;
};

static int mark_user(const void *key, const void *value, void *context)
{
	const struct shaper_config *config = value;
	const struct link_event *event = context;
	uint32_t pod = *(const uint32_t *)key >> 1;

	if (event->ifindex == pod || event->ifindex == config->entrance ||
	    event->ifindex == config->exit)
		mark(event->bandwidth, pod);
	return 0;
}

static void on_link_event(int ifindex, void *context)
{
	struct link_event event = { context, (uint32_t)ifindex };
	struct datapath *datapath = event.bandwidth->agent->datapath;

	if (table_count(datapath, TABLE_SHAPERS))
		table_each(datapath, TABLE_SHAPERS, mark_user, &event);
}

static int bandwidth_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "bandwidth", .step = step, .verify = verify };
	static const struct host_observer observer = { .link_gone = on_link_event,
						       .link_disturbed = on_link_event };
	struct bandwidth *bandwidth = agent->bandwidth = calloc(1, sizeof(*bandwidth));
	const struct store_subscriber subscriber = { KUBE_BIT(KUBE_POD), on_pod, NULL, bandwidth };
	int err;

	if (!bandwidth)
		return fail_errno(-ENOMEM, "cannot limit bandwidth");
	bandwidth->agent = agent;
	bandwidth->enabled = config_bool(agent->config, "bandwidth.enabled");
	bandwidth->observer = (struct endpoint_observer){ on_endpoint, bandwidth, NULL };
	endpoint_subscribe(agent->endpoints, &bandwidth->observer);
	err = reconciler_new(&bandwidth->reconciler, agent, &ops, bandwidth);
	if (!err)
		err = store_subscribe(agent->store, &subscriber);
	if (!err)
		err = host_observe(agent->host, &observer, bandwidth);
	if (!err)
		err = link_each(netlink_of(bandwidth), mark_link, bandwidth);
	return err ? fail_errno(err, "cannot limit bandwidth") : 0;
}

static void bandwidth_close(struct agent *agent)
{
	struct bandwidth *bandwidth = take(agent->bandwidth);

	if (!bandwidth)
		return;
	endpoint_unsubscribe(agent->endpoints, &bandwidth->observer);
	store_unsubscribe(agent->store, bandwidth);
	free(bandwidth->marked.items);
	free(bandwidth->failed.items);
	free(bandwidth);
}

static void bandwidth_status(struct agent *agent, struct status *status)
{
	const struct bandwidth *bandwidth = agent->bandwidth;
	cJSON *list = cJSON_AddArrayToObject(status_fields(status), "pods");
	const struct endpoint *each = NULL;

	while (list && (each = endpoint_next(agent->endpoints, each))) {
		cJSON *item = NULL;

		for (enum shaper_direction i = 0; i < SHAPER_DIRECTIONS; i++) {
			uint64_t rate =
				config_in_force(bandwidth, each->value.ifindex, i).bits_per_second;

			if (rate && !item &&
			    cJSON_AddItemToArray(list, item = cJSON_CreateObject()))
				cJSON_AddStringToObject(item, "pod", sandbox_name(each));
			if (rate)
				cJSON_AddNumberToObject(item, direction_names[i], (double)rate);
		}
	}
	if (bandwidth->enabled)
		status_summary(status, "%d pods limited", cJSON_GetArraySize(list));
	else
		status_summary(status, "off");
	if (bandwidth->failed.count)
		status_problem(status, "Check that the sch_tbf module loads, and tables.shapers.",
			       "%s", bandwidth->problem);
}

static void bandwidth_metrics(struct agent *agent, struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_bandwidth_limits",
		      "Bandwidth limits in force: one for each limited direction of a pod.",
		      table_count(agent->datapath, TABLE_SHAPERS));
	metrics_gauge(metrics, "weft_bandwidth_failed_pods",
		      "Pods whose bandwidth limit could not be applied.",
		      (double)agent->bandwidth->failed.count);
}

const struct module bandwidth_module = {
	.name = "bandwidth",
	.keys = keys,
	.open = bandwidth_open,
	.readiness_changed = on_readiness,
	.close = bandwidth_close,
	.status = bandwidth_status,
	.metrics = bandwidth_metrics,
};
