/*
 * The gateways module follows the pods that may route for other ranges. The nodes module decides
 * where each range leads. For a range of a local pod, this one writes weft_gateways and the host's
 * route, which the host needs to answer the range and to pass its reverse-path filter.
 */
#include <errno.h>
#include <string.h>

#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/endpoint/endpoint.h"
#include "agent/host/host.h"
#include "agent/fabric/routes.h"
#include "lib/base/log.h"
#include "lib/linux/netlink.h"

#define KINDS (KUBE_BIT(KUBE_POD) | KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_SERVICE_CIDR))

struct gateways {
	struct agent *agent;
	struct reconciler *reconciler;
	struct netlink *netlink;
	struct endpoint_observer observer;
	struct listener routes_listener;
	struct gateway_ranges ranges;
	bool chosen;
	bool planned; /* the routes reflect the choice; until then, what was left is kept */
	bool stale;
	bool installed; /* the table or the host may hold something of ours */
	int error;
};

static const struct config_key keys[] = {
	{ "gateways", CONFIG_JSON,
	  .help = "Pods that route for other ranges, as a VPN gateway does: a list of namespace, podLabels, ranges, and optionally routed. Give every node the same list." },
	{},
};

/* The sandbox's own address is used, since the one in a Pod's status may be another's by now. */
static const struct endpoint *local_gateway(const struct gateways *gateways,
					    const struct gateway_range *range)
{
	const struct agent *agent = gateways->agent;
	const struct route_entry *entry =
		route_list_find(routes_wanted(agent->routes), &range->prefix);
	const struct endpoint *endpoint;

	if (!range->pod || !entry || entry->value.kind != ROUTE_GATEWAY)
		return NULL;
	endpoint = endpoint_by_pod(agent->endpoints, range->namespace, range->pod->meta.name);
	if (!endpoint || addr_is_unset(&endpoint->addrs.addr[prefix_family(&range->prefix)]))
		return NULL;
	return endpoint;
}

static bool is_local(const struct gateways *gateways, const struct ip_prefix *prefix)
{
	for (size_t i = 0; i < gateways->ranges.count; i++)
		if (prefix_equal(&gateways->ranges.items[i].prefix, prefix))
			return local_gateway(gateways, &gateways->ranges.items[i]) != NULL;
	return false;
}

static int prune_entry(const void *key, const void *value, void *context)
{
	const struct gateways *gateways = context;

	if (is_local(gateways, key))
		return 0;
	return table_delete(gateways->agent->datapath, TABLE_GATEWAYS, key);
}

/* No other route of Weft's in the main table has a next hop. */
static int prune_route(const struct route_info *route, void *context)
{
	const struct gateways *gateways = context;

	if (route->table != RT_TABLE_MAIN || route->protocol != RTPROT_WEFT ||
	    addr_is_unset(&route->gateway) || is_local(gateways, &route->dst))
		return 0;
	return route_delete(gateways->netlink, route);
}

static int install(const struct gateways *gateways, const struct gateway_range *range,
		   const struct endpoint *endpoint)
{
	struct datapath *datapath = gateways->agent->datapath;
	const struct host *host = gateways->agent->host;
	enum family family = prefix_family(&range->prefix);
	struct gateway_value value = { endpoint->addrs.addr[family],
				       range->routed ? GATEWAY_ROUTED : 0 };
	struct route_info route = {
		.dst = range->prefix,
		.gateway = value.pod,
		.ifindex = (int)endpoint->value.ifindex,
		.onlink = true,
	};
	struct gateway_value held;
	int err = 0;

	if (table_get(datapath, TABLE_GATEWAYS, &range->prefix, &held) ||
	    memcmp(&held, &value, sizeof(value)) != 0)
		err = table_put(datapath, TABLE_GATEWAYS, &range->prefix, &value);
	if (host_has_addr(host, host_addr(host, family)))
		route.source = *host_addr(host, family);
	return err ? err : route_add(gateways->netlink, &route);
}

static void keep_first(int *first, int err)
{
	if (!*first)
		*first = err;
}

static void mark(void *context)
{
	struct gateways *gateways = context;

	reconciler_mark(gateways->reconciler);
}

/* There are only a few ranges, so one step does them all. */
static int step(void *context, uint64_t deadline_ns)
{
	struct gateways *gateways = context;
	bool installed = false;
	int err = 0;

	if (!gateways->planned)
		return RECONCILE_DONE;
	if (gateways->installed) {
		err = table_each(gateways->agent->datapath, TABLE_GATEWAYS, prune_entry, gateways);
		keep_first(&err, route_each(gateways->netlink, prune_route, gateways));
	}
	for (size_t i = 0; i < gateways->ranges.count; i++) {
		const struct gateway_range *range = &gateways->ranges.items[i];
		const struct endpoint *endpoint = local_gateway(gateways, range);

		if (!endpoint)
			continue;
		installed = true;
		keep_first(&err, install(gateways, range, endpoint));
	}
	if (err && err != gateways->error)
		log_errno(err, "cannot route the ranges of this node's gateways");
	gateways->error = err;
	gateways->installed = installed || err;
	return err;
}

/* A step compares everything with the kernel anyway. */
static int verify(void *gateways, bool restart, uint64_t deadline_ns)
{
	mark(gateways);
	return RECONCILE_DONE;
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct gateways *gateways = context;
	const struct kube_object *object = new ? new : old;

	for (size_t i = 0; !gateways->stale && i < gateways->ranges.count; i++)
		gateways->stale =
			object->kind != KUBE_POD ||
			strcmp(object->namespace, gateways->ranges.items[i].namespace) == 0;
}

static void on_batch(void *context)
{
	struct gateways *gateways = context;
	struct agent *agent = gateways->agent;

	if (!store_synced(agent->store, KINDS | KUBE_BIT(KUBE_LEASE)) ||
	    !store_has_all_pods(agent->store) || (gateways->chosen && !gateways->stale))
		return;
	if (gateway_ranges_choose(&gateways->ranges, agent->store) || !gateways->chosen)
		routes_follow_gateways(agent->routes, &gateways->ranges);
	gateways->chosen = true;
	gateways->stale = false;
}

static void on_routes(void *context)
{
	struct gateways *gateways = context;

	gateways->planned = gateways->chosen;
	mark(gateways);
}

static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	struct gateways *gateways = context;

	for (size_t i = 0; i < gateways->ranges.count; i++)
		if (strcmp(endpoint->pod_namespace, gateways->ranges.items[i].namespace) == 0) {
			mark(gateways);
			return;
		}
}

static void on_disturbed(int ifindex, void *context)
{
	struct gateways *gateways = context;
	const struct endpoint *endpoint =
		endpoint_by_ifindex(gateways->agent->endpoints, (uint32_t)ifindex);

	if (endpoint)
		on_endpoint(endpoint, ENDPOINT_ADDED, gateways);
}

static int read_ranges(const struct agent *agent, struct gateway_ranges *ranges)
{
	struct parse_error error;
	int err = gateway_ranges_parse(ranges, config_json(agent->config, "gateways"), &error);

	return err ? fail(err, "gateways: %s", error.message) : 0;
}

static int gateways_check(struct agent *agent)
{
	struct gateway_ranges ranges = {};
	int err = read_ranges(agent, &ranges);

	gateway_ranges_clear(&ranges);
	return err;
}

static int gateways_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "gateways", 0, step, verify,
						   .delays_readiness = true };
	static const struct host_observer observer = { .changed = mark,
						       .link_disturbed = on_disturbed };
	struct gateways *gateways = agent->gateways = calloc(1, sizeof(*gateways));
	struct store_subscriber subscriber = { KINDS, on_change, on_batch, gateways };
	int err;

	if (!gateways)
		return -ENOMEM;
	gateways->agent = agent;
	err = read_ranges(agent, &gateways->ranges);
	if (err)
		return err;
	gateways->installed = table_count(agent->datapath, TABLE_GATEWAYS) > 0;
	if (!gateways->ranges.count && !gateways->installed)
		return 0;

	err = netlink_open(&gateways->netlink, NETLINK_ROUTE);
	if (err)
		return fail_errno(err, "cannot open netlink");
	err = reconciler_new(&gateways->reconciler, agent, &ops, gateways);
	if (!err)
		err = host_observe(agent->host, &observer, gateways);
	if (err)
		return err;
	if (!gateways->ranges.count) {
		gateways->planned = true;
		mark(gateways);
		return 0;
	}

	routes_await_gateways(agent->routes);
	gateways->routes_listener = (struct listener){ on_routes, gateways, NULL };
	routes_listen(agent->routes, &gateways->routes_listener);
	store_need_all_pods(agent->store, POD_NEED_GATEWAYS, true);
	gateways->observer = (struct endpoint_observer){ on_endpoint, gateways, NULL };
	endpoint_subscribe(agent->endpoints, &gateways->observer);
	return store_subscribe(agent->store, &subscriber);
}

static void gateways_close(struct agent *agent)
{
	struct gateways *gateways = take(agent->gateways);

	if (!gateways)
		return;
	if (gateways->observer.changed)
		endpoint_unsubscribe(agent->endpoints, &gateways->observer);
	store_unsubscribe(agent->store, gateways);
	netlink_close(gateways->netlink);
	gateway_ranges_clear(&gateways->ranges);
	free(gateways);
}

/* Returns whether a pod routes for the range. */
static bool report_range(const struct gateways *gateways, const struct gateway_range *range,
			 cJSON *list, struct status *status)
{
	const struct route_entry *entry =
		route_list_find(routes_wanted(gateways->agent->routes), &range->prefix);
	bool accepted = entry && entry->value.flags & ROUTE_BEHIND_POD;
	cJSON *item = cJSON_CreateObject();

	cJSON_AddItemToArray(list, item);
	cJSON_AddStringToObject(item, "range", prefix_text(&range->prefix));
	cJSON_AddStringToObject(item, "namespace", range->namespace);
	if (gateways->planned && !accepted)
		status_problem(status, "Narrow the range in the gateways setting.",
			       "%s is not given to its gateway: it overlaps addresses of pods, "
			       "nodes or Services, or a narrower range that is not masqueraded",
			       prefix_text(&range->prefix));
	if (!accepted || !range->pod)
		return false;
	cJSON_AddStringToObject(item, "pod", range->pod->meta.name);
	cJSON_AddStringToObject(item, "node", range->pod->node);
	return true;
}

static void gateways_status(struct agent *agent, struct status *status)
{
	const struct gateways *gateways = agent->gateways;
	cJSON *list = cJSON_AddArrayToObject(status_fields(status), "ranges");
	size_t served = 0;

	for (size_t i = 0; list && i < gateways->ranges.count; i++)
		served += report_range(gateways, &gateways->ranges.items[i], list, status);
	if (gateways->ranges.count)
		status_summary(status, "%zu of %zu ranges have a pod", served,
			       gateways->ranges.count);
	else
		status_summary(status, "none");
	if (gateways->error)
		status_problem(status, "Read the agent's log, and check tables.gateways.",
			       "cannot route the ranges of this node's gateways: %s",
			       strerror(-gateways->error));
}

const struct module gateways_module = {
	.name = "gateways",
	.keys = keys,
	.check = gateways_check,
	.open = gateways_open,
	.close = gateways_close,
	.status = gateways_status,
};
