/* The tunnel module: the overlay's VXLAN device, its programs, and the host's routes into it. */
#include "agent/fabric/tunnel.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/fabric/routes.h"
#include "agent/fabric/vxlan.h"
#include "agent/host/host.h"
#include "lib/base/array.h"
#include "lib/base/log.h"
#include "weft/link.h"

struct tunnel_route {
	struct route_info route;
	bool present;
	bool was_present; /* in the previous pass, so adding it again is a repair */
};

ARRAY(tunnel_routes, struct tunnel_route);

struct tunnel {
	struct agent *agent;
	struct netlink *netlink;
	struct reconciler *reconciler;
	struct listener routes_listener;
	uint16_t port;
	unsigned int users;	/* a bit for each enum tunnel_user that needs the device */
	unsigned int undecided; /* and for each that has not said */
	bool inherited;		/* the device was there when the agent started */
	bool stale;		/* another pass must follow the one under way */
	char problem[512];

	/* What has been set up, and so counts as a repair if it has to be done again. */
	int ifindex;
	uint32_t mtu;
	struct tunnel_routes wanted; /* in order of destination */

	/* The pass under way, which deletes the unwanted routes and then adds the missing ones. */
	bool in_pass;
	ARRAY(, struct route_info) unwanted;
	size_t next_wanted;
	int error;
};

static const struct config_key keys[] = {
	{ "tunnel.port", CONFIG_INT, "8472",
	  "The overlay's UDP port, which must be the same on every node and open between them.",
	  .min = 1, .max = UINT16_MAX, .cluster_wide = true },
	{},
};

static int report_failure(struct tunnel *tunnel, int err, const char *action)
{
	char problem[sizeof(tunnel->problem)];

	if (err == -EADDRINUSE || err == -EEXIST)
		snprintf(problem, sizeof(problem),
			 "cannot %s " TUNNEL_DEVICE ": something else uses UDP port %u", action,
			 tunnel->port);
	else
		snprintf(problem, sizeof(problem), "cannot %s " TUNNEL_DEVICE ": %s", action,
			 netlink_strerror(tunnel->netlink, err));

	if (strcmp(problem, tunnel->problem) != 0) {
		log_error("%s", problem);
		cluster_event(tunnel->agent->cluster, NULL, KUBE_WARNING, "TunnelFailed", "%s",
			      problem);
	}
	memcpy(tunnel->problem, problem, sizeof(problem));
	agent_not_ready(tunnel->agent, "tunnel", "%s", problem);
	return err;
}

static void count_repair(const struct tunnel *tunnel, enum repair what)
{
	host_count_repair(tunnel->agent->host, what, TUNNEL_DEVICE);
}

static void publish(const struct tunnel *tunnel)
{
	struct node_state *node = datapath_node(tunnel->agent->datapath);

	node->tunnel_port = htons(tunnel->port);
	node->tunnel_ifindex = (uint32_t)tunnel->ifindex;
}

static int find_or_create(struct tunnel *tunnel, struct vxlan_device *device)
{
	int err = vxlan_find(tunnel->netlink, TUNNEL_DEVICE, device);

	if (!err && device->vxlan_port == tunnel->port)
		return 0;
	if (!err)
		err = link_delete(tunnel->netlink, device->link.ifindex);
	if (err && err != -ENODEV)
		return err;
	err = vxlan_create(tunnel->netlink, tunnel->port);
	if (err)
		return err;
	return vxlan_find(tunnel->netlink, TUNNEL_DEVICE, device);
}

/* The programs go on before the device comes up: without them it would admit anything. */
static int check_device(struct tunnel *tunnel)
{
	struct datapath *datapath = tunnel->agent->datapath;
	uint32_t mtu = host_pod_mtu(tunnel->agent->host);
	struct vxlan_device device;
	int err = find_or_create(tunnel, &device);
	bool known;

	if (err)
		return report_failure(tunnel, err, "create");

	known = device.link.ifindex == tunnel->ifindex;
	if (!known || !datapath_is_attached(datapath, ATTACH_TUNNEL, tunnel->ifindex)) {
		err = datapath_attach(datapath, ATTACH_TUNNEL, device.link.ifindex);
		if (err)
			return report_failure(tunnel, err, "attach programs to");
		if (tunnel->ifindex)
			count_repair(tunnel, known ? REPAIR_FILTER : REPAIR_LINK);
	}
	tunnel->ifindex = device.link.ifindex;
	publish(tunnel);

	if (!vxlan_is_configured(&device.link, mtu)) {
		err = vxlan_configure(tunnel->netlink, &device.link, mtu);
		if (err)
			return report_failure(tunnel, err, "bring up");
		if (known && mtu == tunnel->mtu)
			count_repair(tunnel, REPAIR_LINK);
	}
	tunnel->mtu = mtu;
	return 0;
}

static int compare_routes(const void *left, const void *right)
{
	const struct tunnel_route *a = left, *b = right;

	return prefix_compare(&a->route.dst, &b->route.dst);
}

static struct tunnel_route *find_route(const struct tunnel_routes *routes,
				       const struct route_info *route)
{
	struct tunnel_route key = { .route = *route };

	if (!routes->count)
		return NULL;
	return bsearch(&key, routes->items, routes->count, sizeof(key), compare_routes);
}

static bool same_path(const struct route_info *a, const struct route_info *b)
{
	return a->ifindex == b->ifindex && a->mtu == b->mtu && addr_equal(&a->source, &b->source) &&
	       addr_equal(&a->gateway, &b->gateway);
}

static int plan_route(const struct tunnel *tunnel, const struct ip_prefix *dst,
		      struct tunnel_routes *out)
{
	const struct host *host = tunnel->agent->host;
	const struct ip_addr *source = host_addr(host, prefix_family(dst));
	struct tunnel_route wanted = { .route = { .dst = *dst, .ifindex = tunnel->ifindex } };
	const struct tunnel_route *before = find_route(&tunnel->wanted, &wanted.route);

	if (host_has_addr(host, source))
		wanted.route.source = *source;
	wanted.was_present = before && before->present && same_path(&before->route, &wanted.route);
	return array_push(out->items, out->count, wanted) ? 0 : -ENOMEM;
}

/* Routes to a block's two halves win over another plugin's route to the whole, and leave it be. */
static int plan_halves(const struct tunnel *tunnel, const struct ip_prefix *block,
		       struct tunnel_routes *out)
{
	struct ip_prefix half;
	int err = 0;

	for (uint64_t i = 0; !err && i < 2; i++)
		if (!prefix_subnet(block, prefix_length(block) + 1, i, &half))
			err = plan_route(tunnel, &half, out);
	return err;
}

/*
 * One route for each pod range, and for each block outside them. The source is the address that
 * other nodes accept from our end of the tunnel.
 */
static int plan_routes(const struct tunnel *tunnel, struct tunnel_routes *out)
{
	const struct route_list *list = routes_wanted(tunnel->agent->routes);
	const struct ip_prefix *last = NULL;
	int err = 0;

	if (tunnel->agent->ipam_mode != IPAM_OVERLAY)
		return 0;
	for (size_t i = 0; !err && i < list->count; i++) {
		const struct route_entry *entry = &list->entries[i];

		if (entry->value.kind != ROUTE_PODS && entry->value.kind != ROUTE_UNASSIGNED)
			continue;
		if (entry->value.flags & ROUTE_SWITCHED) {
			if (entry->value.kind == ROUTE_PODS)
				err = plan_halves(tunnel, &entry->prefix, out);
		} else if (!last || !prefix_covers(last, &entry->prefix)) {
			last = &entry->prefix;
			err = plan_route(tunnel, last, out);
		}
	}
	array_sort(out->items, out->count, compare_routes);
	return err;
}

static int inspect_route(const struct route_info *route, void *context)
{
	struct tunnel *tunnel = context;
	struct tunnel_route *wanted;

	if (route->table != RT_TABLE_MAIN || route->protocol != RTPROT_WEFT ||
	    route->ifindex != tunnel->ifindex)
		return 0;

	wanted = find_route(&tunnel->wanted, route);
	if (wanted) {
		wanted->present |= same_path(&wanted->route, route);
		return 0;
	}
	/* The running programs may know of blocks that a new, unfilled weft_routes lacks. */
	if (!datapath_is_live(tunnel->agent->datapath))
		return 0;
	return array_push(tunnel->unwanted.items, tunnel->unwanted.count, *route) ? 0 : -ENOMEM;
}

static void route_failed(struct tunnel *tunnel, int err, const struct route_info *route,
			 const char *verb, const char *preposition)
{
	char action[PREFIX_TEXT_SIZE + 32];

	/* Only the first failure of a pass is reported. */
	if (tunnel->error && tunnel->error != -EAGAIN)
		return;
	snprintf(action, sizeof(action), "%s %s %s", verb, prefix_text(&route->dst), preposition);
	tunnel->error = report_failure(tunnel, err, action);
}

static void add_route(struct tunnel *tunnel, struct tunnel_route *wanted)
{
	int err = route_add(tunnel->netlink, &wanted->route);

	/* The host may have lost the source address since its snapshot. A retry puts it back. */
	if (err == -EINVAL && !addr_is_unset(&wanted->route.source)) {
		wanted->route.source = (struct ip_addr){};
		wanted->was_present = false;
		tunnel->error = tunnel->error ?: -EAGAIN;
		err = route_add(tunnel->netlink, &wanted->route);
	}
	wanted->present = !err;
	if (err)
		route_failed(tunnel, err, &wanted->route, "route", "to");
	else if (wanted->was_present)
		count_repair(tunnel, REPAIR_ROUTE);
}

static int begin_pass(struct tunnel *tunnel)
{
	struct tunnel_routes wanted = {};
	int err = check_device(tunnel);

	if (err)
		return err;
	err = plan_routes(tunnel, &wanted);
	free(tunnel->wanted.items);
	tunnel->wanted = wanted;
	tunnel->next_wanted = tunnel->unwanted.count = 0;
	if (!err)
		err = route_each(tunnel->netlink, inspect_route, tunnel);
	if (err)
		return report_failure(tunnel, err, "check the routes of");
	tunnel->in_pass = true;
	tunnel->stale = false;
	tunnel->error = 0;
	return 0;
}

/* Returns false when the pass has nothing left to do. */
static bool write_next_route(struct tunnel *tunnel)
{
	if (tunnel->unwanted.count) {
		const struct route_info *route = &tunnel->unwanted.items[--tunnel->unwanted.count];
		int err = route_delete(tunnel->netlink, route);

		if (err)
			route_failed(tunnel, err, route, "remove the route to", "from");
		return true;
	}
	while (tunnel->next_wanted < tunnel->wanted.count) {
		struct tunnel_route *wanted = &tunnel->wanted.items[tunnel->next_wanted++];

		if (!wanted->present) {
			add_route(tunnel, wanted);
			return true;
		}
	}
	return false;
}

static bool is_wanted(const struct tunnel *tunnel)
{
	return tunnel->agent->ipam_mode == IPAM_OVERLAY || tunnel->users ||
	       (tunnel->inherited && tunnel->undecided);
}

static int remove_device(struct tunnel *tunnel)
{
	struct node_state *node = datapath_node(tunnel->agent->datapath);
	struct link_info link;
	int err = link_find(tunnel->netlink, TUNNEL_DEVICE, &link);

	node->tunnel_ifindex = 0;
	node->tunnel_port = 0;
	tunnel->ifindex = 0;
	tunnel->in_pass = false;
	if (!err)
		err = link_delete(tunnel->netlink, link.ifindex);
	if (err && err != -ENODEV)
		return report_failure(tunnel, err, "remove");
	tunnel->problem[0] = '\0';
	agent_ready(tunnel->agent, "tunnel");
	return RECONCILE_DONE;
}

static int step(void *context, uint64_t deadline_ns)
{
	struct tunnel *tunnel = context;
	int err;

	if (!is_wanted(tunnel))
		return remove_device(tunnel);
	err = tunnel->in_pass ? 0 : begin_pass(tunnel);
	if (err)
		return err;
	while (write_next_route(tunnel))
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;

	tunnel->in_pass = false;
	if (tunnel->stale)
		return RECONCILE_MORE;
	if (!tunnel->error || tunnel->error == -EAGAIN) {
		tunnel->problem[0] = '\0';
		agent_ready(tunnel->agent, "tunnel");
	}
	return tunnel->error;
}

static void mark(void *context)
{
	struct tunnel *tunnel = context;

	tunnel->stale = true;
	reconciler_mark(tunnel->reconciler);
}

/* A failed attempt raises notifications of its own, so a failing tunnel waits for the retry. */
static void on_routing_changed(void *context)
{
	struct tunnel *tunnel = context;

	if (!tunnel->problem[0])
		mark(tunnel);
}

static void on_link_event(int ifindex, void *context)
{
	struct tunnel *tunnel = context;

	if (ifindex == tunnel->ifindex)
		on_routing_changed(tunnel);
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	on_routing_changed(context);
	return RECONCILE_DONE;
}

void tunnel_need(struct tunnel *tunnel, enum tunnel_user user, bool needed)
{
	bool was_wanted = is_wanted(tunnel);

	tunnel->undecided &= ~(1u << user);
	tunnel->users = (tunnel->users & ~(1u << user)) | (unsigned int)needed << user;
	if (is_wanted(tunnel) != was_wanted)
		mark(tunnel);
}

static int tunnel_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "tunnel", 0, step, verify,
						   .delays_readiness = true };
	/* A change of the host's addresses or MTU arrives as a new plan of the routes. */
	static const struct host_observer observer = { .link_gone = on_link_event,
						       .link_disturbed = on_link_event,
						       .routing_changed = on_routing_changed };
	struct node_state *node = datapath_node(agent->datapath);
	struct tunnel *tunnel;
	int err;

	tunnel = agent->tunnel = calloc(1, sizeof(*tunnel));
	if (!tunnel || reconciler_new(&tunnel->reconciler, agent, &ops, tunnel))
		return -ENOMEM;
	tunnel->agent = agent;
	tunnel->port = (uint16_t)config_int(agent->config, "tunnel.port");
	tunnel->undecided = (1u << TUNNEL_USER_COUNT) - 1;
	tunnel->inherited = node->tunnel_ifindex;
	if (agent->ipam_mode == IPAM_VNET)
		node->flags |= NODE_VNET;
	else
		node->flags &= ~NODE_VNET;
	err = netlink_open(&tunnel->netlink, NETLINK_ROUTE);
	if (err)
		return fail_errno(err, "cannot open netlink");

	if (step(tunnel, NO_DEADLINE) < 0)
		mark(tunnel);
	tunnel->routes_listener = (struct listener){ mark, tunnel, NULL };
	routes_listen(agent->routes, &tunnel->routes_listener);
	return host_observe(agent->host, &observer, tunnel);
}

static void tunnel_close(struct agent *agent)
{
	struct tunnel *tunnel = take(agent->tunnel);

	if (!tunnel)
		return;
	netlink_close(tunnel->netlink);
	free(tunnel->wanted.items);
	free(tunnel->unwanted.items);
	free(tunnel);
}

static void tunnel_status(struct agent *agent, struct status *status)
{
	const struct tunnel *tunnel = agent->tunnel;

	cJSON_AddBoolToObject(status_fields(status), "enabled", is_wanted(tunnel));
	if (!is_wanted(tunnel) && !tunnel->problem[0]) {
		status_summary(status, "none");
		return;
	}

	status_summary(status, "VXLAN on UDP port %u, through " TUNNEL_DEVICE, tunnel->port);
	cJSON_AddNumberToObject(status_fields(status), "port", tunnel->port);
	if (tunnel->problem[0])
		status_problem(
			status,
			"If another CNI's VXLAN device holds the port, delete it: "
			"`ip -d link show type vxlan` names it. Otherwise check that the "
			"vxlan module loads, and that IPv6 is on if podCIDRs has an IPv6 range.",
			"%s", tunnel->problem);
}

const struct module tunnel_module = {
	.name = "tunnel",
	.keys = keys,
	.open = tunnel_open,
	.close = tunnel_close,
	.status = tunnel_status,
};
