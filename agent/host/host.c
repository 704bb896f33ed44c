/* The host module: keeps the survey and the dataplane's copy of it current, and tells observers. */
#include "agent/host/host.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "agent/core/agent.h"
#include "lib/http/metrics.h"
#include "lib/kube/store/store.h"
#include "agent/datapath/datapath.h"
#include "agent/host/monitor.h"
#include "lib/base/log.h"
#include "weft/link.h"

#define IPV6_MTU_MIN 1280
#define TABLE_LOG_GAP_MS 100

struct subscription {
	const struct host_observer *observer;
	void *context;
	struct subscription *next;
};

struct host {
	struct agent *agent;
	struct netlink *netlink;
	struct watch *watch;
	struct survey survey;
	struct ip_addr known_as[FAMILY_COUNT];
	struct mac_list wanted;
	int survey_error;
	const char *refusals[UPLINKS_MAX]; /* of the latest survey, even if it failed */
	struct subscription *subscriptions;
	uint64_t repairs[REPAIR_COUNT];
	uint64_t table_logged_ms;
};

static const struct config_key keys[] = {
	{ "uplinks", CONFIG_STRINGS,
	  .help = "The interfaces that lead to other nodes and the outside, the primary one first. Empty means the one with the Node's InternalIP, and Ethernet ones with a default route." },
	{ "ignoredLinks", CONFIG_STRINGS,
	  .help = "Names or shell patterns of interfaces, other than uplinks, that get no programs. They serve no NodePorts or hostPorts, and pods' traffic leaves them unmasqueraded." },
	{ "mtu", CONFIG_INT, "0",
	  "The largest packet that the network between nodes carries, if that is less than the uplink's MTU. Overlay pods get 50 bytes less. 0 means the uplink's.",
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
	*out = host->survey.uplinks;
	return host->survey.uplink_count;
}

size_t host_other_links(const struct host *host, const struct host_uplink **out)
{
	*out = host->survey.others;
	return host->survey.other_count;
}

bool host_uses_link(const struct host *host, int ifindex)
{
	return survey_uplink(&host->survey, ifindex) || survey_other_link(&host->survey, ifindex);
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
	return &host->survey.addr[family];
}

bool host_has_addr(const struct host *host, const struct ip_addr *addr)
{
	return survey_has_addr(&host->survey, addr);
}

size_t host_addrs(const struct host *host, const struct ip_addr **out)
{
	*out = host->survey.addrs;
	return host->survey.addr_count;
}

static unsigned int path_mtu(const struct host *host, const struct host_uplink *uplink)
{
	unsigned int limit = (unsigned int)config_int(host->agent->config, "mtu") ?: UINT16_MAX;

	return MIN(uplink->mtu, limit);
}

unsigned int host_pod_mtu(const struct host *host)
{
	unsigned int overhead = host->agent->ipam_mode == IPAM_OVERLAY ? TUNNEL_OVERHEAD : 0;

	return path_mtu(host, &host->survey.uplinks[0]) - overhead;
}

int host_observe(struct host *host, const struct host_observer *observer, void *context)
{
	struct subscription *subscription = calloc(1, sizeof(*subscription));

	if (!subscription)
		return -ENOMEM;
	subscription->observer = observer;
	subscription->context = context;
	LL_APPEND(host->subscriptions, subscription);
	return 0;
}

#define NOTIFY(host, call, ...)                                                             \
	do {                                                                                \
		for (struct subscription *s_ = (host)->subscriptions; s_; s_ = s_->next)    \
			if (s_->observer->call)                                             \
				s_->observer->call(__VA_ARGS__ __VA_OPT__(, ) s_->context); \
	} while (0)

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
	uint16_t pod_mtu = (uint16_t)host_pod_mtu(host);
	bool changed;

	for (size_t i = 0; i < host->survey.uplink_count; i++) {
		const struct host_uplink *uplink = &host->survey.uplinks[i];

		uplinks[i] = host_link_value(uplink);
		uplinks[i].mtu = (uint16_t)path_mtu(host, uplink);
	}

	changed = write_if_different(node->uplink, uplinks, sizeof(uplinks));
	changed |= write_if_different(node->addr, host->survey.addr, sizeof(node->addr));
	changed |= write_if_different(&node->pod_mtu, &pod_mtu, sizeof(pod_mtu));
	return changed;
}

static char *describe(const struct host *host, char *out, size_t size)
{
	const struct ip_addr *v4 = host_addr(host, FAMILY_V4), *v6 = host_addr(host, FAMILY_V6);

	snprintf(out, size, "%s%s%s on %s, pod MTU %u",
		 addr_is_unset(v4) ? "no IPv4 address" : addr_text(v4),
		 addr_is_unset(v6) ? "" : " and ", addr_is_unset(v6) ? "" : addr_text(v6),
		 host->survey.uplinks[0].name, host_pod_mtu(host));
	return out;
}

/* The first name's refusal is the survey's failure, which has its own message. */
static void note_refusals(struct host *host, const struct survey *survey, const char *const *names)
{
	for (size_t i = 1; i < UPLINKS_MAX; i++)
		if (survey->refusals[i] && survey->refusals[i] != host->refusals[i])
			log_warn("uplinks: %s %s", names[i], survey->refusals[i]);
	memcpy(host->refusals, survey->refusals, sizeof(host->refusals));
}

/* On failure the last survey stands. */
static int refresh(struct host *host)
{
	struct survey_hints hints = { .previous = &host->survey, .wanted = &host->wanted };
	struct survey survey = {};
	char text[160];
	bool changed;

	hints.name_count = config_strings(host->agent->config, "uplinks", &hints.names);
	hints.ignored_count = config_strings(host->agent->config, "ignoredLinks", &hints.ignored);
	memcpy(hints.known_as, host->known_as, sizeof(hints.known_as));
	host->survey_error = survey_take(&survey, host->netlink, &hints);
	note_refusals(host, &survey, hints.names);
	if (host->survey_error)
		return host->survey_error;

	changed = !survey_equal(&survey, &host->survey);
	survey_clear(&host->survey);
	host->survey = survey;

	if (!changed) {
		if (publish(host))
			host_count_repair(host, REPAIR_TABLE, "weft_node");
		return 0;
	}
	if (publish(host)) {
		log_info("this node is %s", describe(host, text, sizeof(text)));
		(void)watch_learn_neighbours(host->watch, host->netlink);
	}
	NOTIFY(host, changed);
	return 0;
}

void host_want_uplinks(struct host *host, const struct mac_list *macs)
{
	if (write_if_different(&host->wanted, macs, sizeof(*macs)))
		refresh(host);
}

static void check_everything(void *context)
{
	struct host *host = context;

	refresh(host);
	NOTIFY(host, link_disturbed, 0);
}

static void on_link_gone(int ifindex, void *context)
{
	struct host *host = context;

	NOTIFY(host, link_gone, ifindex);
}

static void on_batch(const struct watch_batch *batch, void *context)
{
	struct host *host = context;
	int tunnel = (int)datapath_node(host->agent->datapath)->tunnel_ifindex;

	if (batch->lost) {
		(void)watch_learn_neighbours(host->watch, host->netlink);
		check_everything(host);
	} else {
		if (batch->survey_stale)
			refresh(host);
		if (batch->routes_changed)
			NOTIFY(host, routing_changed);
		if (batch->routes_changed && tunnel)
			NOTIFY(host, link_disturbed, tunnel);
		for (size_t i = 0; i < batch->disturbed_count; i++)
			NOTIFY(host, link_disturbed, batch->disturbed[i]);
	}
	if (batch->lost || batch->next_hops_moved)
		datapath_invalidate_routes(host->agent->datapath);
}

static void on_nodes(void *context)
{
	struct host *host = context;
	const struct kube_node *node = store_node(host->agent->store, host->agent->node_name);

	if (node && write_if_different(host->known_as, node->internal_ip, sizeof(host->known_as)))
		refresh(host);
}

void host_release_uplink(struct host *host, int ifindex)
{
	if (!host_uses_link(host, ifindex))
		(void)datapath_detach(ifindex);
	if (!survey_uplink(&host->survey, ifindex))
		(void)datapath_detach_xdp(host->agent->datapath, ifindex);
}

/* Until the Node has been read, an earlier agent's choices are the best guess. */
static void recall(struct host *host)
{
	const struct node_state *node = datapath_node(host->agent->datapath);

	memcpy(host->known_as, node->addr, sizeof(host->known_as));
	for (size_t i = 0; i < UPLINKS_MAX && node->uplink[i].ifindex; i++) {
		struct host_uplink *uplink = &host->survey.uplinks[host->survey.uplink_count++];

		uplink->ifindex = (int)node->uplink[i].ifindex;
		memcpy(uplink->addr, node->uplink[i].addr, sizeof(uplink->addr));
	}
}

static int first_survey(struct host *host)
{
	const char *const *names;
	size_t name_count = config_strings(host->agent->config, "uplinks", &names);
	struct survey before;
	int err;

	if (name_count > UPLINKS_MAX)
		return fail(-E2BIG, "uplinks: at most %d interfaces can be named", UPLINKS_MAX);

	recall(host);
	before = host->survey;
	err = refresh(host);
	if (host->refusals[0])
		return fail(err, "uplinks: %s %s", names[0], host->refusals[0]);
	if (err == -ENODEV)
		return fail(err, "no interface has an address or a default route; "
				 "name one in uplinks");
	if (err)
		return fail_errno(err, "cannot read the host's network");

	for (size_t i = 0; i < before.uplink_count; i++)
		host_release_uplink(host, before.uplinks[i].ifindex);
	(void)watch_learn_neighbours(host->watch, host->netlink);
	return 0;
}

static int host_open(struct agent *agent)
{
	struct host *host = agent->host = calloc(1, sizeof(*host));
	struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE), NULL, on_nodes, host };
	struct watch_handler handler = { on_link_gone, on_batch, host };
	uint64_t interval_ms = config_duration_ms(agent->config, "repairInterval");
	int64_t mtu = config_int(agent->config, "mtu");
	int err;

	if (!host)
		return -ENOMEM;
	host->agent = agent;
	if (mtu && mtu < 576 + TUNNEL_OVERHEAD)
		return fail(-ERANGE, "mtu: expected 0, or at least %d", 576 + TUNNEL_OVERHEAD);

	/* Listening comes first, so that no change falls between it and the survey. */
	err = netlink_open(&host->netlink, NETLINK_ROUTE)
		      ?: watch_open(&host->watch, agent->base, &host->survey, &handler);
	if (err)
		return fail_errno(err, "cannot follow the host's network");

	return first_survey(host) ?: store_subscribe(agent->store, &subscriber) ?:
	       agent_every(agent, interval_ms, check_everything, host);
}

static void host_close(struct agent *agent)
{
	struct host *host = take(agent->host);
	struct subscription *subscription, *next;

	if (!host)
		return;
	store_unsubscribe(agent->store, host);
	watch_close(host->watch);
	netlink_close(host->netlink);
	survey_clear(&host->survey);
	LL_FOREACH_SAFE(host->subscriptions, subscription, next)
		free(subscription);
	free(host);
}

static void report_family(const struct host *host, const struct kube_node *node, enum family family,
			  struct status *status)
{
	const struct ip_addr *known_as = &node->internal_ip[family];

	if (addr_is_unset(known_as))
		status_problem(status,
			       "Check the kubelet's --node-ip, and the cloud's node manager.",
			       "the Node has no %s InternalIP, so other nodes cannot recognise it",
			       family_name(family));
	else if (!host_has_addr(host, known_as))
		status_problem(status,
			       "Restore the address, or have the kubelet publish the new one.",
			       "the Node's InternalIP %s is on none of the host's interfaces",
			       addr_text(known_as));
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
	if (host->survey_error && !host->refusals[0])
		status_problem(status, "Bring the interface back, or change the uplinks key.",
			       "cannot find the uplink: %s", strerror(-host->survey_error));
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
	.open = host_open,
	.close = host_close,
	.status = host_status,
	.metrics = host_metrics,
};
