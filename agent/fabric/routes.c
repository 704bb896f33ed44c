#include "agent/fabric/routes.h"

#include <errno.h>
#include <string.h>

#include "agent/core/api.h"
#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/fabric/migration.h"
#include "agent/fabric/nodes_api.h"
#include "agent/fabric/route_table.h"
#include "agent/host/host.h"
#include "agent/host/vnet.h"
#include "agent/ipam/node_blocks.h"
#include "lib/base/log.h"
#include "lib/http/metrics.h"

#define KINDS (NODE_BLOCK_KINDS | KUBE_BIT(KUBE_SERVICE_CIDR))
#define FAULTS_SHOWN 10
#define FAULTS_LOGGED 100

/* Every plan covers all Nodes, so changes that come close together share one. */
#define DELAY_MS 10

struct routes {
	struct agent *agent;
	struct reconciler *reconciler;
	struct route_table table;
	struct listener *listeners;
	struct listener vnet_listener;
	const struct gateway_ranges *gateways;
	struct hash_index faults;      /* of struct node_fault */
	struct route_planner *planner; /* between the two halves of a plan, else NULL */
	struct hash_index new_faults;  /* those that it has found */
	bool awaits_gateways;
	bool synced;	    /* the store and the gateways' pods have been read */
	bool store_changed; /* in the present batch, in a field that routes depend on */
	bool stale;	    /* an input has changed since the last plan */
	int error;	    /* of the last attempt to fill the table */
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
	return &routes->table.wanted;
}

const struct gateway_ranges *routes_gateways(const struct routes *routes)
{
	return routes->gateways;
}

void routes_listen(struct routes *routes, struct listener *listener)
{
	listeners_add(&routes->listeners, listener);
}

/* Keeps the first fault of each Node. */
static void note_fault(const struct kube_node *node, const char *why, void *faults)
{
	struct node_fault *fault;

	if (hash_find_string(faults, node->meta.name))
		return;
	fault = malloc(sizeof(*fault) + strlen(node->meta.name) + strlen(why) + 2);
	if (!fault)
		return;
	fault->why = stpcpy(fault->name, node->meta.name) + 1;
	memcpy(fault->why, why, strlen(why) + 1);
	hash_add_string(faults, fault, node, name);
}

static void replace_faults(struct routes *routes)
{
	size_t added = 0;

	hash_for_each(struct node_fault, fault, &routes->new_faults)
		if (!hash_find_string(&routes->faults, fault->name) && added++ < FAULTS_LOGGED)
			log_warn("node %s: %s", fault->name, fault->why);
	if (added > FAULTS_LOGGED)
		log_warn("%zu more nodes cannot be routed", added - FAULTS_LOGGED);
	hash_clear(&routes->faults, free);
	routes->faults = routes->new_faults;
	routes->new_faults = (struct hash_index){};
}

static int begin_plan(struct routes *routes)
{
	const struct agent *agent = routes->agent;
	struct route_inputs in = {
		.store = routes->synced ? agent->store : NULL,
		.previous = &routes->table.wanted,
		.node_name = agent->node_name,
		.overlay = agent->ipam_mode == IPAM_OVERLAY,
		.migrating = config_bool(agent->config, "migration.enabled"),
		.gateways = routes->gateways,
		.refused = note_fault,
		.context = &routes->new_faults,
	};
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
	hash_clear(&routes->new_faults, free);
	err = route_plan_collect(&routes->planner, &in);
	routes->stale = err;
	return err;
}

static int finish_plan(struct routes *routes)
{
	AUTO(route_planner_free) struct route_planner *planner = take(routes->planner);
	struct route_list wanted;
	int err = route_plan_choose(planner, &wanted);

	if (!err)
		err = route_table_set(&routes->table, &wanted);
	if (err) {
		routes->stale = true;
		return err;
	}
	replace_faults(routes);
	listeners_notify(routes->listeners);
	return 0;
}

static void report_result(struct routes *routes, int err)
{
	if (err && err != routes->error)
		log_errno(err, "cannot write all %zu entries of weft_routes",
			  routes->table.wanted.count);
	routes->error = err;
	if (!routes->synced)
		return;

	/* During an upgrade, the old programs and their complete table stay in service. */
	if (err && !datapath_is_live(routes->agent->datapath))
		agent_not_ready(routes->agent, "nodes", "weft_routes cannot be filled: %s",
				strerror(-err));
	else
		agent_ready(routes->agent, "nodes");
}

/* A plan is written in full before the next is made. */
static int step(void *context, uint64_t deadline_ns)
{
	struct routes *routes = context;
	int result = 0;

	if (routes->stale && !routes->planner && !routes->table.writing) {
		result = begin_plan(routes);
		if (!result && deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	if (routes->planner)
		result = finish_plan(routes);
	if (!result) {
		result = route_table_write(&routes->table, deadline_ns);
		if (result > 0 || routes->stale)
			return RECONCILE_MORE;
	}
	report_result(routes, result);
	return result;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct routes *routes = context;
	size_t damaged = 0;
	int result = route_table_verify(&routes->table, restart, deadline_ns, &damaged);

	if (damaged)
		reconciler_mark(routes->reconciler);
	while (damaged--)
		host_count_repair(routes->agent->host, REPAIR_TABLE, "weft_routes");
	return result;
}

static void mark(void *context)
{
	struct routes *routes = context;

	routes->stale = true;
	reconciler_mark(routes->reconciler);
}

/* The store interns arrays, so equal ones have the same address. */
static bool same_routes(const struct kube_node *a, const struct kube_node *b)
{
	return a && b && a->addresses == b->addresses && a->pod_cidrs == b->pod_cidrs &&
	       a->meta.deleting == b->meta.deleting && a->meta.created_s == b->meta.created_s &&
	       a->unreachable == b->unreachable && node_has_switched(a) == node_has_switched(b);
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct routes *routes = context;

	routes->store_changed |= !same_routes(kube_as_node(old), kube_as_node(new));
}

static void on_batch(void *context)
{
	struct routes *routes = context;

	if (!store_synced(routes->agent->store, KINDS) || routes->awaits_gateways ||
	    (routes->synced && !routes->store_changed))
		return;
	routes->synced = true;
	routes->store_changed = false;
	mark(routes);
}

void routes_await_gateways(struct routes *routes)
{
	routes->awaits_gateways = true;
}

void routes_follow_gateways(struct routes *routes, const struct gateway_ranges *gateways)
{
	routes->gateways = gateways;
	routes->awaits_gateways = false;
	routes->store_changed = true;
	on_batch(routes);
}

static void list_nodes(struct api_request *request, void *context)
{
	const struct agent *agent = context;

	nodes_reply(request, agent->store, agent->node_name, &agent->routes->faults);
}

/* Routing such a range into the tunnel would take the node off the network. */
static int check_pod_ranges(struct agent *agent)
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

static int routes_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "routes", DELAY_MS, step, verify,
						   .delays_readiness = true };
	static const struct host_observer observer = { .changed = mark };
	struct routes *routes = agent->routes = calloc(1, sizeof(*routes));
	struct store_subscriber subscriber = { KINDS, on_change, on_batch, routes };
	int err = routes ? check_pod_ranges(agent) : -ENOMEM;

	if (err)
		return err;
	routes->agent = agent;
	agent_not_ready(agent, "nodes", "the Nodes and their blocks have not been read");

	err = route_table_load(&routes->table, agent->datapath, TABLE_ROUTES);
	if (err)
		return fail_errno(err, "cannot read weft_routes");
	if (reconciler_new(&routes->reconciler, agent, &ops, routes) ||
	    host_observe(agent->host, &observer, routes) ||
	    store_subscribe(agent->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot follow the Nodes");
	routes->vnet_listener = (struct listener){ mark, routes, NULL };
	if (agent->vnet)
		vnet_listen(agent->vnet, &routes->vnet_listener);

	/* The host's own addresses must be in the table before the uplinks get their programs. */
	routes->stale = true;
	if (step(routes, NO_DEADLINE) < 0)
		reconciler_mark(routes->reconciler);
	return api_route(agent->api, API_GET, "/v1/nodes", list_nodes, agent);
}

static void routes_close(struct agent *agent)
{
	struct routes *routes = take(agent->routes);

	if (!routes)
		return;
	store_unsubscribe(agent->store, routes);
	route_table_clear(&routes->table);
	route_planner_free(routes->planner);
	hash_clear(&routes->new_faults, free);
	hash_clear(&routes->faults, free);
	free(routes);
}

static void routes_status(struct agent *agent, struct status *status)
{
	const struct routes *routes = agent->routes;
	size_t nodes = store_count(agent->store, KUBE_NODE), blocks = 0, shown = 0;

	for (size_t i = 0; i < routes->table.wanted.count; i++) {
		const struct route_value *value = &routes->table.wanted.entries[i].value;

		blocks += value->kind == ROUTE_PODS && !(value->flags & ROUTE_BEHIND_POD);
	}

	status_summary(status, "%zu in the cluster, %zu remote block%s routed", nodes, blocks,
		       blocks == 1 ? "" : "s");
	cJSON_AddNumberToObject(status_fields(status), "count", (double)nodes);
	cJSON_AddNumberToObject(status_fields(status), "remoteBlocks", (double)blocks);

	if (routes->error)
		status_problem(status, "Raise tables.routes, or the agent's memory limit.",
			       "weft_routes lacks some of its %zu entries: %s",
			       routes->table.wanted.count, strerror(-routes->error));
	hash_for_each(struct node_fault, fault, &routes->faults)
		if (shown++ < FAULTS_SHOWN)
			status_problem(status,
				       "Correct that Node, or delete it if its machine is gone.",
				       "node %s: %s", fault->name, fault->why);
}

static void routes_metrics(struct agent *agent, struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_nodes", "Nodes in the cluster.",
		      (double)store_count(agent->store, KUBE_NODE));
	metrics_gauge(metrics, "weft_nodes_unrouted",
		      "Nodes with an address or a block that cannot be routed.",
		      (double)agent->routes->faults.count);
}

const struct module routes_module = {
	.name = "nodes",
	.keys = keys,
	.check = check_pod_ranges,
	.open = routes_open,
	.close = routes_close,
	.status = routes_status,
	.metrics = routes_metrics,
};
