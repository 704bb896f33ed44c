/*
 * The host module keeps a snapshot of the host's network and the dataplane's copy of it current,
 * and tells its observers what has changed.
 */
#include "agent/host/host.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/host/monitor.h"
#include "lib/base/log.h"
#include "lib/http/metrics.h"
#include "lib/kube/store/store.h"
#include "lib/linux/raised_mtu.h"
#include "weft/link.h"

#define IPV6_MTU_MIN 1280
#define TABLE_LOG_GAP_MS 100

/* A dying link loses its routes and filters first. Waiting this long tells that from damage. */
#define SETTLE_MS 50

struct subscription {
	const struct host_observer *observer;
	void *context;
};

struct host {
	struct agent *agent;
	struct netlink *netlink;
	struct monitor *monitor;
	struct reconciler *reconciler;
	struct snapshot snapshot;
	struct ip_addr internal_ip[FAMILY_COUNT];
	struct mac_list wanted;
	int snapshot_error;
	const char *refusals[UPLINKS_MAX]; /* of the latest snapshot, even if it failed */
	ARRAY(, struct subscription) subscriptions;
	uint64_t repairs[REPAIR_COUNT];
	uint64_t table_logged_ms;
};

static const struct config_key keys[] = {
	{ "uplinks", CONFIG_STRINGS,
	  .help = "The interfaces that lead to other nodes and the outside, the primary one first. Empty means the one with the Node's InternalIP, and Ethernet ones with a default route." },
	{ "ignoredLinks", CONFIG_STRINGS,
	  .help = "Names or shell patterns of interfaces, other than uplinks, that get no programs. They serve no NodePorts or hostPorts, and pods' traffic leaves them unmasqueraded." },
	{ "mtu", CONFIG_INT, "0",
	  "The largest packet that the network between nodes carries. Above 1500 it raises the uplink's MTU, for jumbo frames to the nodes that prove to take them: Azure carries 3900. Overlay pods get 50 bytes less, and with encryption all pods at least 110. 0 means the uplink's.",
	  .max = UINT16_MAX },
	{},
};

static const struct {
	const char *label;
	const char *phrase;
} repair_names[REPAIR_COUNT] = {
	[REPAIR_FILTER] = { "filter", "a program on" },
	[REPAIR_ROUTE] = { "route", "a route on" },
	[REPAIR_NEIGHBOUR] = { "neighbour", "a neighbour on" },
	[REPAIR_LINK] = { "link", "the link" },
	[REPAIR_SYSCTL] = { "sysctl", "a setting of" },
	[REPAIR_TABLE] = { "table", "an entry of" },
	[REPAIR_FILE] = { "file", "the file" },
};

size_t host_uplinks(const struct host *host, const struct host_uplink **out)
{
	*out = host->snapshot.uplinks;
	return host->snapshot.uplink_count;
}

size_t host_other_links(const struct host *host, const struct host_uplink **out)
{
	*out = host->snapshot.others;
	return host->snapshot.other_count;
}

bool host_uses_link(const struct host *host, int ifindex)
{
	return snapshot_uplink(&host->snapshot, ifindex) ||
	       snapshot_other_link(&host->snapshot, ifindex);
}

struct node_uplink host_link_value(const struct host_uplink *link)
{
	struct node_uplink value = { .ifindex = (uint32_t)link->ifindex,
				     .mtu = (uint16_t)MIN(link->mtu, UINT16_MAX) };

	memcpy(value.mac, link->mac, sizeof(value.mac));
	memcpy(value.addr, link->addr, sizeof(value.addr));
	return value;
}

const struct ip_addr *host_addr(const struct host *host, enum family family)
{
	return &host->snapshot.addr[family];
}

bool host_has_addr(const struct host *host, const struct ip_addr *addr)
{
	return snapshot_has_addr(&host->snapshot, addr);
}

size_t host_addrs(const struct host *host, const struct ip_addr **out)
{
	*out = host->snapshot.addrs;
	return host->snapshot.addr_count;
}

static unsigned int path_mtu(const struct host *host, const struct host_uplink *uplink)
{
	unsigned int limit = (unsigned int)config_int(host->agent->config, "mtu") ?: UINT16_MAX;

	return MIN(uplink->mtu, limit);
}

unsigned int host_fabric_mtu(const struct host *host)
{
	unsigned int jumbo = datapath_node(host->agent->datapath)->jumbo_mtu;

	return jumbo ?: path_mtu(host, &host->snapshot.uplinks[0]);
}

static unsigned int pod_mtu_within(const struct host *host, unsigned int mtu)
{
	if (host->agent->encrypts)
		return wireguard_pod_mtu(mtu);
	return host->agent->ipam_mode == IPAM_OVERLAY ? mtu - TUNNEL_OVERHEAD : mtu;
}

unsigned int host_pod_mtu(const struct host *host)
{
	return pod_mtu_within(host, host_fabric_mtu(host));
}

int host_observe(struct host *host, const struct host_observer *observer, void *context)
{
	if (!array_push(host->subscriptions.items, host->subscriptions.count,
			{ observer, context }))
		return -ENOMEM;
	return 0;
}

#define NOTIFY(host, call, ...)                                                             \
	do {                                                                                \
		for (size_t i_ = 0; i_ < (host)->subscriptions.count; i_++) {               \
			const struct subscription *s_ = &(host)->subscriptions.items[i_];   \
			if (s_->observer->call)                                             \
				s_->observer->call(__VA_ARGS__ __VA_OPT__(, ) s_->context); \
		}                                                                           \
	} while (0)

void host_set_jumbo_mtu(struct host *host, unsigned int mtu)
{
	struct node_state *node = datapath_node(host->agent->datapath);

	if (node->jumbo_mtu == mtu)
		return;
	node->jumbo_mtu = (uint16_t)mtu;
	log_info("new pods get an MTU of %u", host_pod_mtu(host));
	NOTIFY(host, changed);
}

void host_count_repair(struct host *host, enum repair what, const char *name)
{
	uint64_t now_ms = monotonic_ms();

	host->repairs[what]++;

	/* A flushed table is thousands of repairs. */
	if (what == REPAIR_TABLE) {
		if (now_ms - host->table_logged_ms < TABLE_LOG_GAP_MS)
			return;
		host->table_logged_ms = now_ms;
	}
	log_warn("repaired %s %s, which something else had changed or removed",
		 repair_names[what].phrase, name);
}

/* Packets read the value as it is written, so what is right already is left untouched. */
static bool write_if_different(void *field, const void *wanted, size_t size)
{
	if (memcmp(field, wanted, size) == 0)
		return false;
	memcpy(field, wanted, size);
	return true;
}

/* Returns whether the dataplane held anything else. */
static bool publish(struct host *host)
{
	struct node_state *node = datapath_node(host->agent->datapath);
	struct node_uplink uplinks[UPLINKS_MAX] = {};
	uint16_t pod_mtu =
		(uint16_t)pod_mtu_within(host, path_mtu(host, &host->snapshot.uplinks[0]));
	bool changed;

	for (size_t i = 0; i < host->snapshot.uplink_count; i++) {
		const struct host_uplink *uplink = &host->snapshot.uplinks[i];

		uplinks[i] = host_link_value(uplink);
		uplinks[i].mtu = (uint16_t)path_mtu(host, uplink);
	}

	changed = write_if_different(node->uplink, uplinks, sizeof(uplinks));
	changed |= write_if_different(node->addr, host->snapshot.addr, sizeof(node->addr));
	changed |= write_if_different(&node->pod_mtu, &pod_mtu, sizeof(pod_mtu));
	return changed;
}

static char *describe(const struct host *host, char *out, size_t size)
{
	const struct ip_addr *v4 = host_addr(host, FAMILY_V4), *v6 = host_addr(host, FAMILY_V6);

	snprintf(out, size, "%s%s%s on %s, pod MTU %u",
		 addr_is_unset(v4) ? "no IPv4 address" : addr_text(v4),
		 addr_is_unset(v6) ? "" : " and ", addr_is_unset(v6) ? "" : addr_text(v6),
		 host->snapshot.uplinks[0].name, host_pod_mtu(host));
	return out;
}

/* The first name is left out: if it is refused, the whole snapshot fails with its own message. */
static void note_refusals(struct host *host, const struct snapshot *snapshot,
			  const char *const *names)
{
	for (size_t i = 1; i < UPLINKS_MAX; i++)
		if (snapshot->refusals[i] && snapshot->refusals[i] != host->refusals[i])
			log_warn("uplinks: %s %s", names[i], snapshot->refusals[i]);
	memcpy(host->refusals, snapshot->refusals, sizeof(host->refusals));
}

/* On failure the last snapshot stands. Sets *changed otherwise. */
static int take_snapshot(struct host *host, bool *changed)
{
	struct snapshot_hints hints = { .previous = &host->snapshot, .wanted = &host->wanted };
	struct snapshot snapshot = {};

	hints.name_count = config_strings(host->agent->config, "uplinks", &hints.names);
	hints.ignored_count = config_strings(host->agent->config, "ignoredLinks", &hints.ignored);
	memcpy(hints.internal_ip, host->internal_ip, sizeof(hints.internal_ip));
	host->snapshot_error = snapshot_take(&snapshot, host->netlink, &hints);
	note_refusals(host, &snapshot, hints.names);
	if (host->snapshot_error)
		return host->snapshot_error;

	*changed = !snapshot_equal(&snapshot, &host->snapshot);
	snapshot_clear(&host->snapshot);
	host->snapshot = snapshot;
	return 0;
}

static int refresh(struct host *host)
{
	char text[160];
	bool changed;
	int err = take_snapshot(host, &changed);

	if (err)
		return err;
	if (!changed) {
		if (publish(host))
			host_count_repair(host, REPAIR_TABLE, "weft_node");
		return 0;
	}
	if (publish(host)) {
		log_info("this node is %s", describe(host, text, sizeof(text)));
		(void)monitor_learn_neighbours(host->monitor, host->netlink);
	}
	NOTIFY(host, changed);
	return 0;
}

void host_want_uplinks(struct host *host, const struct mac_list *macs)
{
	if (write_if_different(&host->wanted, macs, sizeof(*macs)))
		refresh(host);
}

/* A failed snapshot shows in the status, and the next notification or pass tries again. */
static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	refresh(context);
	return RECONCILE_DONE;
}

static void on_link_gone(int ifindex, void *context)
{
	struct host *host = context;

	NOTIFY(host, link_gone, ifindex);
}

static void on_batch_waiting(void *context)
{
	struct host *host = context;

	reconciler_mark(host->reconciler);
}

static int step(void *context, uint64_t deadline_ns)
{
	struct host *host = context;
	struct monitor_batch batch = monitor_take_batch(host->monitor);

	if (batch.lost || batch.snapshot_stale)
		refresh(host);
	if (batch.lost) {
		(void)monitor_learn_neighbours(host->monitor, host->netlink);
		reconcilers_verify(host->agent);
	}
	if (batch.routes_changed)
		NOTIFY(host, routing_changed);
	for (size_t i = 0; i < batch.disturbed.count; i++)
		NOTIFY(host, link_disturbed, batch.disturbed.items[i]);
	if (batch.lost || batch.next_hops_moved)
		datapath_invalidate(host->agent->datapath);
	free(batch.disturbed.items);
	return RECONCILE_DONE;
}

/* This does not wait for a step, so that the agent is never ready with the wrong uplink. */
static void on_nodes(void *context)
{
	struct host *host = context;
	const struct kube_node *node = store_node(host->agent->store, host->agent->node_name);

	if (node &&
	    write_if_different(host->internal_ip, node->internal_ip, sizeof(host->internal_ip)))
		refresh(host);
}

void host_release_uplink(struct host *host, int ifindex)
{
	struct link_info link;

	if (!host_uses_link(host, ifindex)) {
		/* The jumbo module sees only the links that are in use. */
		if (!link_get(host->netlink, ifindex, &link))
			(void)link_restore_mtu(host->netlink, &link);
		(void)datapath_detach(ifindex);
	}
	if (!snapshot_uplink(&host->snapshot, ifindex))
		(void)datapath_detach_xdp(host->agent->datapath, ifindex);
}

/* Until the Node has been read, an earlier agent's choices are the best guess. */
static void load_previous_uplinks(struct host *host)
{
	const struct node_state *node = datapath_node(host->agent->datapath);

	memcpy(host->internal_ip, node->addr, sizeof(host->internal_ip));
	for (size_t i = 0; i < UPLINKS_MAX && node->uplink[i].ifindex; i++) {
		struct host_uplink *uplink = &host->snapshot.uplinks[host->snapshot.uplink_count++];

		uplink->ifindex = (int)node->uplink[i].ifindex;
		memcpy(uplink->addr, node->uplink[i].addr, sizeof(uplink->addr));
	}
}

static int check_settings(const struct config *config)
{
	int64_t mtu = config_int(config, "mtu");
	const char *const *names;

	if (mtu && mtu < 576 + TUNNEL_OVERHEAD)
		return fail(-ERANGE, "mtu: expected 0, or at least %d", 576 + TUNNEL_OVERHEAD);
	if (config_strings(config, "uplinks", &names) > UPLINKS_MAX)
		return fail(-E2BIG, "uplinks: at most %d interfaces can be named", UPLINKS_MAX);
	return 0;
}

static int explain_snapshot(const struct host *host, int err)
{
	const char *const *names;

	config_strings(host->agent->config, "uplinks", &names);
	if (host->refusals[0])
		return fail(err, "uplinks: %s %s", names[0], host->refusals[0]);
	if (err == -ENODEV)
		return fail(err, "no interface has an address or a default route; "
				 "name one in uplinks");
	return err ? fail_errno(err, "cannot read the host's network") : 0;
}

static int host_check(struct agent *agent)
{
	struct host *host = agent->host = calloc(1, sizeof(*host));
	int err = host ? check_settings(agent->config) : -ENOMEM;
	bool changed;

	if (err)
		return err;
	host->agent = agent;
	load_previous_uplinks(host);
	err = netlink_open(&host->netlink, NETLINK_ROUTE);
	if (!err)
		err = take_snapshot(host, &changed);
	return explain_snapshot(host, err);
}

static int first_snapshot(struct host *host)
{
	struct snapshot before;
	int err;

	load_previous_uplinks(host);
	before = host->snapshot;
	err = explain_snapshot(host, refresh(host));
	if (err)
		return err;

	for (size_t i = 0; i < before.uplink_count; i++)
		host_release_uplink(host, before.uplinks[i].ifindex);
	(void)monitor_learn_neighbours(host->monitor, host->netlink);
	return 0;
}

static int host_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "host", .delay_ms = SETTLE_MS, .step = step,
						   .verify = verify };
	struct host *host = agent->host = calloc(1, sizeof(*host));
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE), NULL, on_nodes, host };
	struct monitor_handler handler = { on_link_gone, on_batch_waiting, host };
	int err = host ? check_settings(agent->config) : -ENOMEM;

	if (err)
		return err;
	host->agent = agent;

	/* Listening comes first, so that no change falls between it and the snapshot. */
	err = reconciler_new(&host->reconciler, agent, &ops, host);
	if (!err)
		err = netlink_open(&host->netlink, NETLINK_ROUTE);
	if (!err)
		err = monitor_open(&host->monitor, agent->base, &host->snapshot, &handler);
	if (err)
		return fail_errno(err, "cannot follow the host's network");

	err = first_snapshot(host);
	if (err)
		return err;
	return store_subscribe(agent->store, &subscriber);
}

static void host_close(struct agent *agent)
{
	struct host *host = take(agent->host);

	if (!host)
		return;
	store_unsubscribe(agent->store, host);
	monitor_close(host->monitor);
	netlink_close(host->netlink);
	snapshot_clear(&host->snapshot);
	free(host->subscriptions.items);
	free(host);
}

static void report_family(const struct host *host, const struct kube_node *node, enum family family,
			  struct status *status)
{
	const struct ip_addr *internal_ip = &node->internal_ip[family];

	if (addr_is_unset(internal_ip))
		status_problem(status,
			       "Check the kubelet's --node-ip, and the cloud's node manager.",
			       "the Node has no %s InternalIP, so other nodes cannot recognise it",
			       family_name(family));
	else if (!host_has_addr(host, internal_ip))
		status_problem(status,
			       "Restore the address, or have the kubelet publish the new one.",
			       "the Node's InternalIP %s is on none of the host's interfaces",
			       addr_text(internal_ip));
}

static void report_refusals(const struct host *host, struct status *status)
{
	const char *const *names;
	size_t count = config_strings(host->agent->config, "uplinks", &names);

	for (size_t i = 0; i < count; i++)
		if (host->refusals[i])
			status_problem(status,
				       "Bring the interface back, or change the uplinks key.",
				       "uplinks: %s %s", names[i], host->refusals[i]);
}

static void report_problems(const struct host *host, struct status *status)
{
	const struct agent *agent = host->agent;
	const struct kube_node *node = store_node(agent->store, agent->node_name);
	const struct ip_prefix *ranges;
	bool ipv6 = false;

	for (size_t i = config_prefixes(agent->config, "podCIDRs", &ranges); i--;)
		ipv6 |= prefix_family(&ranges[i]) == FAMILY_V6;

	report_refusals(host, status);
	if (host->snapshot_error && !host->refusals[0])
		status_problem(status, "Bring the interface back, or change the uplinks key.",
			       "cannot find the uplink: %s", strerror(-host->snapshot_error));
	if (ipv6 && host_pod_mtu(host) < IPV6_MTU_MIN)
		status_problem(status, "Raise the uplink's MTU, or the mtu key.",
			       "the pod MTU is %u, and IPv6 needs %d", host_pod_mtu(host),
			       IPV6_MTU_MIN);
	if (!node && store_synced(agent->store, KUBE_BIT(KUBE_NODE)))
		status_problem(status, "Set nodeName to the name that the kubelet registers.",
			       "the cluster has no Node named %s", agent->node_name);
	if (node)
		report_family(host, node, FAMILY_V4, status);
	if (node && ipv6)
		report_family(host, node, FAMILY_V6, status);
}

static void host_status(struct agent *agent, struct status *status)
{
	const struct host *host = agent->host;
	cJSON *fields = status_fields(status);
	cJSON *addresses = cJSON_AddArrayToObject(fields, "addresses");
	cJSON *repairs = cJSON_AddObjectToObject(fields, "repairs");
	char text[160];

	status_summary(status, "%s", describe(host, text, sizeof(text)));
	cJSON_AddNumberToObject(fields, "podMTU", host_pod_mtu(host));
	for (enum family family = 0; addresses && family < FAMILY_COUNT; family++)
		if (!addr_is_unset(host_addr(host, family)))
			cJSON_AddItemToArray(
				addresses, cJSON_CreateString(addr_text(host_addr(host, family))));
	for (enum repair what = 0; what < REPAIR_COUNT; what++)
		cJSON_AddNumberToObject(repairs, repair_names[what].label,
					(double)host->repairs[what]);
	report_problems(host, status);
}

static void host_metrics(struct agent *agent, struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_pod_mtu_bytes", "The MTU that new pods get.",
		      host_pod_mtu(agent->host));
	metrics_family(metrics, "weft_repairs_total", METRIC_COUNTER,
		       "Things that were put back after something else changed or removed them.");
	for (enum repair what = 0; what < REPAIR_COUNT; what++)
		metrics_sample(metrics, LABELS("kind", repair_names[what].label),
			       (double)agent->host->repairs[what]);
}

const struct module host_module = {
	.name = "host",
	.keys = keys,
	.check = host_check,
	.open = host_open,
	.close = host_close,
	.status = host_status,
	.metrics = host_metrics,
};
