#include "agent/fabric/routes.h"

#include <errno.h>
#include <string.h>

#include "agent/core/agent.h"
#include "agent/core/api.h"
#include "lib/http/metrics.h"
#include "agent/datapath/datapath.h"
#include "agent/host/host.h"
#include "agent/fabric/tunnel.h"
#include "agent/host/vnet.h"
#include "lib/base/log.h"

#define KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE) | KUBE_BIT(KUBE_SERVICE_CIDR))
#define FAULTS_SHOWN 10

struct routes {
	struct agent *agent;
	struct route_list wanted; /* the table holds exactly this, unless error is set */
	int error;
	bool complete;
	bool stale;
	bool awaits_gateways;
	const struct gateway_ranges *gateways;
	cJSON *faults; /* text by node name */
};

static const struct config_key keys[] = {
	{ "masquerade.except", CONFIG_PREFIXES,
	  .help = "Destinations outside the cluster that see a pod's own address instead of its node's. The network must route replies back to the pod range." },
	{ "viaHost", CONFIG_PREFIXES,
	  .help = "Destinations outside the cluster that pods reach through the host's stack, so that its netfilter rules apply. Link-local destinations always are." },
	{ "nodePortAddresses", CONFIG_PREFIXES,
	  .help = "Only node addresses in these ranges serve NodePorts. Empty means every address but loopback." },
	{},
};

const struct route_list *routes_wanted(const struct routes *routes)
{
	return &routes->wanted;
}

const char *routes_fault(const struct routes *routes, const char *node_name)
{
	return cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(routes->faults, node_name));
}

static void auto_route_list_clear(struct route_list *list)
{
	route_list_clear(list);
}

static int keep_entry(const void *key, const void *value, void *context)
{
	struct route_list *list = context;
	struct route_entry *entries =
		reallocarray(list->entries, list->count + 1, sizeof(*entries));

	if (!entries)
		return -ENOMEM;
	list->entries = entries;
	memcpy(&entries[list->count].prefix, key, sizeof(entries->prefix));
	memcpy(&entries[list->count++].value, value, sizeof(entries->value));
	return 0;
}

static int read_table(const struct routes *routes, struct route_list *list)
{
	int err = table_each(routes->agent->datapath, TABLE_ROUTES, keep_entry, list);

	route_list_sort(list);
	return err;
}

/* Adds before it removes, so that a prefix that moves is never without a route. */
static int write_table(struct datapath *datapath, const struct route_list *held,
		       const struct route_list *wanted)
{
	const struct route_entry *entry;
	int err = 0;

	for (size_t i = 0; i < wanted->count; i++) {
		entry = &wanted->entries[i];
		if (route_list_has(held, entry))
			continue;
		err = table_put(datapath, TABLE_ROUTES, &entry->prefix, &entry->value) ?: err;
	}
	for (size_t i = 0; i < held->count; i++) {
		entry = &held->entries[i];
		if (route_list_find(wanted, &entry->prefix))
			continue;
		err = table_delete(datapath, TABLE_ROUTES, &entry->prefix) ?: err;
	}
	return err;
}

static void note_fault(const struct kube_node *node, const char *why, void *context)
{
	if (!cJSON_GetObjectItemCaseSensitive(context, node->meta.name))
		cJSON_AddStringToObject(context, node->meta.name, why);
}

static int plan(struct routes *routes, struct route_list *out)
{
	const struct agent *agent = routes->agent;
	cJSON *faults = cJSON_CreateObject();
	struct route_inputs in = {
		.store = routes->complete ? agent->store : NULL,
		.held = &routes->wanted,
		.node_name = agent->node_name,
		.overlay = agent->ipam_mode == IPAM_OVERLAY,
		.gateways = routes->gateways,
		.refused = note_fault,
		.context = faults,
	};
	const cJSON *fault;
	int err;

	in.local_count = host_addrs(agent->host, &in.local);
	in.pod_range_count = config_prefixes(agent->config, "podCIDRs", &in.pod_ranges);
	in.native_count = config_prefixes(agent->config, "masquerade.except", &in.native);
	in.via_host_count = config_prefixes(agent->config, "viaHost", &in.via_host);
	in.node_port_range_count =
		config_prefixes(agent->config, "nodePortAddresses", &in.node_port_ranges);
	if (agent->vnet) {
		in.vnet_range_count = vnet_native_ranges(agent->vnet, &in.vnet_ranges);
		in.nic_addr_count = vnet_nic_addrs(agent->vnet, &in.nic_addrs);
	}
	err = route_plan(out, &in);

	cJSON_ArrayForEach(fault, faults)
		if (!routes_fault(routes, fault->string))
			log_warn("node %s: %s", fault->string, fault->valuestring);
	cJSON_Delete(routes->faults);
	routes->faults = faults;
	return err;
}

/* Writes the difference from the table as it really is, and counts what others did to it. */
static int restore(struct routes *routes, bool count)
{
	AUTO(route_list_clear) struct route_list held = {};
	const struct route_list *wanted = &routes->wanted;
	int err = read_table(routes, &held);

	if (err)
		return err;

	for (size_t i = 0; count && i < wanted->count; i++)
		if (!route_list_has(&held, &wanted->entries[i]))
			host_count_repair(routes->agent->host, REPAIR_TABLE, "weft_routes");
	for (size_t i = 0; count && i < held.count; i++)
		if (!route_list_find(wanted, &held.entries[i].prefix))
			host_count_repair(routes->agent->host, REPAIR_TABLE, "weft_routes");
	return write_table(routes->agent->datapath, &held, wanted);
}

static void set_error(struct routes *routes, int err)
{
	if (err && err != routes->error)
		log_errno(err, "cannot write all %zu entries of weft_routes", routes->wanted.count);
	routes->error = err;

	/* Programs that still run on an earlier table do better than new ones would on this. */
	if (routes->complete && err && !datapath_is_live(routes->agent->datapath))
		agent_not_ready(routes->agent, "nodes", "weft_routes cannot be filled: %s",
				strerror(-err));
	else if (routes->complete)
		agent_ready(routes->agent, "nodes");
}

static void update(void *context)
{
	AUTO(route_list_clear) struct route_list before = {};
	struct routes *routes = context;
	struct route_list wanted;
	int err = plan(routes, &wanted);

	routes->stale = err;
	if (err) {
		set_error(routes, err);
		return;
	}

	before = routes->wanted;
	routes->wanted = wanted;

	/* A second try has the room that the first one's removals made. */
	if (routes->error || write_table(routes->agent->datapath, &before, &wanted))
		set_error(routes, restore(routes, false));
	if (routes->agent->tunnel)
		tunnel_follow_routes(routes->agent->tunnel);
}

void routes_follow_vnet(struct routes *routes)
{
	update(routes);
}

static void on_disturbed(int ifindex, void *context)
{
	struct routes *routes = context;

	if (ifindex)
		return;
	if (routes->stale)
		update(routes);
	else
		set_error(routes, restore(routes, !routes->error));
}

static bool same_routes(const struct kube_node *a, const struct kube_node *b)
{
	return a && b && a->addresses == b->addresses && a->pod_cidrs == b->pod_cidrs &&
	       a->meta.deleting == b->meta.deleting && a->meta.created_s == b->meta.created_s;
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct routes *routes = context;

	routes->stale |= !same_routes(kube_as_node(old), kube_as_node(new));
}

static void on_batch(void *context)
{
	struct routes *routes = context;

	if (!store_synced(routes->agent->store, KINDS) || routes->awaits_gateways ||
	    (routes->complete && !routes->stale))
		return;
	routes->complete = true;
	update(routes);
	set_error(routes, routes->error);
}

void routes_await_gateways(struct routes *routes)
{
	routes->awaits_gateways = true;
}

void routes_follow_gateways(struct routes *routes, const struct gateway_ranges *gateways)
{
	routes->gateways = gateways;
	routes->awaits_gateways = false;
	routes->stale = true;
	on_batch(routes);
}

/* Routing such a range into the tunnel would take the node off the network. */
static int check_pod_ranges(const struct agent *agent)
{
	const struct ip_prefix *ranges;
	size_t count = config_prefixes(agent->config, "podCIDRs", &ranges);

	for (size_t i = 0; agent->ipam_mode == IPAM_OVERLAY && i < count; i++) {
		const struct ip_addr *addr = host_addr(agent->host, prefix_family(&ranges[i]));

		if (!prefix_length(&ranges[i]) ||
		    (!addr_is_unset(addr) && prefix_contains(&ranges[i], addr)))
			return fail(-EINVAL,
				    "podCIDRs: %s holds the node's own address; choose a range "
				    "that the VNet does not use",
				    prefix_text(&ranges[i]));
	}
	return 0;
}

static int nodes_open(struct agent *agent)
{
	static const struct host_observer observer = { .changed = update,
						       .link_disturbed = on_disturbed };
	struct routes *routes = agent->routes = calloc(1, sizeof(*routes));
	struct store_subscriber subscriber = { KINDS, on_change, on_batch, routes };
	int err = routes ? check_pod_ranges(agent) : -ENOMEM;

	if (err)
		return err;
	routes->agent = agent;
	agent_not_ready(agent, "nodes", "the Nodes and their blocks have not been read");

	err = read_table(routes, &routes->wanted);
	if (err)
		return fail_errno(err, "cannot read weft_routes");
	update(routes);

	return host_observe(agent->host, &observer, routes) ?:
	       store_subscribe(agent->store, &subscriber) ?:
	       api_route(agent->api, API_GET, "/v1/nodes", nodes_list, agent);
}

static void nodes_close(struct agent *agent)
{
	struct routes *routes = take(agent->routes);

	if (!routes)
		return;
	store_unsubscribe(agent->store, routes);
	route_list_clear(&routes->wanted);
	cJSON_Delete(routes->faults);
	free(routes);
}

static void nodes_status(struct agent *agent, struct status *status)
{
	const struct routes *routes = agent->routes;
	size_t nodes = store_count(agent->store, KUBE_NODE), blocks = 0, shown = 0;
	const cJSON *fault;

	for (size_t i = 0; i < routes->wanted.count; i++) {
		const struct route_value *value = &routes->wanted.entries[i].value;

		blocks += value->kind == ROUTE_PODS && !(value->flags & ROUTE_BEHIND_POD);
	}

	status_summary(status, "%zu in the cluster, %zu remote block%s routed", nodes, blocks,
		       blocks == 1 ? "" : "s");
	cJSON_AddNumberToObject(status_fields(status), "count", (double)nodes);
	cJSON_AddNumberToObject(status_fields(status), "remoteBlocks", (double)blocks);

	if (routes->error)
		status_problem(status, "Raise tables.routes, or the agent's memory limit.",
			       "weft_routes lacks some of its %zu entries: %s",
			       routes->wanted.count, strerror(-routes->error));
	cJSON_ArrayForEach(fault, routes->faults)
		if (shown++ < FAULTS_SHOWN)
			status_problem(status,
				       "Correct that Node, or delete it if its machine is gone.",
				       "node %s: %s", fault->string, fault->valuestring);
}

static void nodes_metrics(struct agent *agent, struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_nodes", "Nodes in the cluster.",
		      (double)store_count(agent->store, KUBE_NODE));
	metrics_gauge(metrics, "weft_nodes_unrouted",
		      "Nodes with an address or a block that cannot be routed.",
		      cJSON_GetArraySize(agent->routes->faults));
}

const struct module nodes_module = {
	.name = "nodes",
	.keys = keys,
	.open = nodes_open,
	.close = nodes_close,
	.status = nodes_status,
	.metrics = nodes_metrics,
};
