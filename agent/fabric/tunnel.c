#include "agent/fabric/tunnel.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include "agent/core/agent.h"
#include "agent/cluster/cluster.h"
#include "agent/datapath/datapath.h"
#include "agent/fabric/vxlan.h"
#include "agent/host/host.h"
#include "agent/fabric/routes.h"
#include "lib/base/log.h"
#include "weft/link.h"

#define RETRY_MS 2000

struct tunnel_route {
	struct route_info route;
	bool present;
};

/* In order of destination. */
struct tunnel_routes {
	struct tunnel_route *items;
	size_t count;
};

struct tunnel {
	struct agent *agent;
	struct netlink *netlink;
	uint16_t port;

	/* What has been set up, and so counts as a repair if it has to be done again. */
	int ifindex;
	uint32_t mtu;
	struct tunnel_routes installed;
	bool lacks_source; /* a route went in without the source that it should have */

	char problem[512];
};

/* One pass over the host's routes. */
struct route_check {
	struct tunnel *tunnel;
	struct tunnel_routes wanted;
};

static const struct config_key keys[] = {
	{ "tunnel.port", CONFIG_INT, "8472",
	  "The overlay's UDP port, which must be the same on every node and open between them.",
	  .min = 1, .max = UINT16_MAX },
	{},
};

static int refuse(struct tunnel *tunnel, int err, const char *action)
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

static int find_or_create(struct tunnel *tunnel, struct device_info *device)
{
	int err = device_find(tunnel->netlink, TUNNEL_DEVICE, device);

	if (!err && device->vxlan_port == tunnel->port)
		return 0;
	if (!err)
		err = link_delete(tunnel->netlink, device->link.ifindex);
	if (err && err != -ENODEV)
		return err;
	return device_create_tunnel(tunnel->netlink, tunnel->port)
		       ?: device_find(tunnel->netlink, TUNNEL_DEVICE, device);
}

/* The programs go on before the device comes up: without them it would admit anything. */
static int check_device(struct tunnel *tunnel)
{
	struct datapath *datapath = tunnel->agent->datapath;
	uint32_t mtu = host_pod_mtu(tunnel->agent->host);
	struct device_info device;
	int err = find_or_create(tunnel, &device);
	bool known;

	if (err)
		return refuse(tunnel, err, "create");

	known = device.link.ifindex == tunnel->ifindex;
	if (!known || !datapath_is_attached(datapath, ATTACH_TUNNEL, tunnel->ifindex)) {
		err = datapath_attach(datapath, ATTACH_TUNNEL, device.link.ifindex);
		if (err)
			return refuse(tunnel, err, "attach programs to");
		if (tunnel->ifindex)
			count_repair(tunnel, known ? REPAIR_FILTER : REPAIR_LINK);
	}
	tunnel->ifindex = device.link.ifindex;
	publish(tunnel);

	if (!device_tunnel_is_configured(&device.link, mtu)) {
		err = device_configure_tunnel(tunnel->netlink, &device.link, mtu);
		if (err)
			return refuse(tunnel, err, "bring up");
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

/*
 * One route for each pod range, and for each block outside them. The source is the address that
 * other nodes accept from our end of the tunnel.
 */
static int plan_routes(const struct tunnel *tunnel, struct tunnel_routes *out)
{
	const struct route_list *list = routes_wanted(tunnel->agent->routes);
	const struct host *host = tunnel->agent->host;
	const struct ip_prefix *last = NULL;

	for (size_t i = 0; i < list->count; i++) {
		const struct route_entry *entry = &list->entries[i];
		const struct ip_addr *source = host_addr(host, prefix_family(&entry->prefix));
		struct tunnel_route *items;

		if ((entry->value.kind != ROUTE_PODS && entry->value.kind != ROUTE_UNASSIGNED) ||
		    (last && prefix_covers(last, &entry->prefix)))
			continue;
		last = &entry->prefix;

		items = reallocarray(out->items, out->count + 1, sizeof(*items));
		if (!items)
			return -ENOMEM;
		out->items = items;
		items[out->count++] = (struct tunnel_route){
			.route.dst = entry->prefix,
			.route.ifindex = tunnel->ifindex,
			.route.source = host_has_addr(host, source) ? *source : (struct ip_addr){},
		};
	}
	return 0;
}

static int inspect_route(const struct route_info *route, void *context)
{
	struct route_check *check = context;
	struct tunnel_route *wanted;

	if (route->table != RT_TABLE_MAIN || route->protocol != RTPROT_WEFT ||
	    route->ifindex != check->tunnel->ifindex)
		return 0;

	wanted = find_route(&check->wanted, route);

	/* The running programs may know of blocks that a new, unfilled weft_routes lacks. */
	if (!wanted && !datapath_is_live(check->tunnel->agent->datapath))
		return 0;
	if (!wanted)
		return route_delete(check->tunnel->netlink, route);
	wanted->present |= same_path(&wanted->route, route);
	return 0;
}

static int add_route(struct tunnel *tunnel, struct tunnel_route *wanted)
{
	const struct tunnel_route *before = find_route(&tunnel->installed, &wanted->route);
	int err = route_add(tunnel->netlink, &wanted->route);
	char action[PREFIX_TEXT_SIZE + 16];

	/* The host may have lost the source since it was surveyed. */
	if (err == -EINVAL && !addr_is_unset(&wanted->route.source)) {
		wanted->route.source = (struct ip_addr){};
		tunnel->lacks_source = true;
		err = route_add(tunnel->netlink, &wanted->route);
	}
	if (err) {
		snprintf(action, sizeof(action), "route %s to", prefix_text(&wanted->route.dst));
		return refuse(tunnel, err, action);
	}
	wanted->present = true;
	if (before && before->present && same_path(&before->route, &wanted->route))
		count_repair(tunnel, REPAIR_ROUTE);
	return 0;
}

static int check_routes(struct tunnel *tunnel)
{
	struct route_check check = { .tunnel = tunnel };
	int err = plan_routes(tunnel, &check.wanted)
			  ?: route_each(tunnel->netlink, inspect_route, &check);

	if (err) {
		free(check.wanted.items);
		return refuse(tunnel, err, "check the routes of");
	}

	tunnel->lacks_source = false;
	for (size_t i = 0; i < check.wanted.count; i++)
		if (!check.wanted.items[i].present)
			err = add_route(tunnel, &check.wanted.items[i]) ?: err;
	free(tunnel->installed.items);
	tunnel->installed = check.wanted;
	return err;
}

static void check(void *context)
{
	struct tunnel *tunnel = context;

	if (check_device(tunnel) || check_routes(tunnel))
		return;
	tunnel->problem[0] = '\0';
	agent_ready(tunnel->agent, "tunnel");
}

void tunnel_follow_routes(struct tunnel *tunnel)
{
	check(tunnel);
}

static void retry(void *context)
{
	struct tunnel *tunnel = context;

	if (tunnel->problem[0] || tunnel->lacks_source)
		check(tunnel);
}

/* Making a device that fails to come up raises events, which must not lead to trying in a loop. */
static void on_link_event(int ifindex, void *context)
{
	struct tunnel *tunnel = context;

	if (!tunnel->problem[0] && (!ifindex || ifindex == tunnel->ifindex))
		check(tunnel);
}

/* The node may have been in overlay mode before. */
static int remove_overlay(struct agent *agent)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	struct node_state *node = datapath_node(agent->datapath);
	struct link_info link;
	int err = netlink_open(&netlink, NETLINK_ROUTE) ?: link_find(netlink, TUNNEL_DEVICE, &link);

	node->tunnel_ifindex = 0;
	node->tunnel_port = 0;
	if (!err)
		err = link_delete(netlink, link.ifindex);
	return err && err != -ENODEV ? fail_errno(err, "cannot remove " TUNNEL_DEVICE) : 0;
}

static int tunnel_open(struct agent *agent)
{
	/* A change of the host reaches us through the nodes module, after it has replanned. */
	static const struct host_observer observer = { .link_gone = on_link_event,
						       .link_disturbed = on_link_event };
	struct tunnel *tunnel;
	int err;

	if (agent->ipam_mode != IPAM_OVERLAY)
		return remove_overlay(agent);

	tunnel = agent->tunnel = calloc(1, sizeof(*tunnel));
	if (!tunnel)
		return -ENOMEM;
	tunnel->agent = agent;
	tunnel->port = (uint16_t)config_int(agent->config, "tunnel.port");
	err = netlink_open(&tunnel->netlink, NETLINK_ROUTE);
	if (err)
		return fail_errno(err, "cannot open netlink");

	check(tunnel);
	return host_observe(agent->host, &observer, tunnel)
		       ?: agent_every(agent, RETRY_MS, retry, tunnel);
}

static void tunnel_close(struct agent *agent)
{
	struct tunnel *tunnel = take(agent->tunnel);

	if (!tunnel)
		return;
	netlink_close(tunnel->netlink);
	free(tunnel->installed.items);
	free(tunnel);
}

static void tunnel_status(struct agent *agent, struct status *status)
{
	const struct tunnel *tunnel = agent->tunnel;

	cJSON_AddBoolToObject(status_fields(status), "enabled", tunnel != NULL);
	if (!tunnel) {
		status_summary(status, "none");
		return;
	}

	status_summary(status, "VXLAN on UDP port %u, through " TUNNEL_DEVICE, tunnel->port);
	cJSON_AddNumberToObject(status_fields(status), "port", tunnel->port);
	if (tunnel->problem[0])
		status_problem(status,
			       "If another CNI's VXLAN device holds the port, delete it or change "
			       "tunnel.port on every node. Otherwise check that the vxlan module "
			       "loads, and that IPv6 is on if podCIDRs has an IPv6 range.",
			       "%s", tunnel->problem);
}

const struct module tunnel_module = {
	.name = "tunnel",
	.keys = keys,
	.open = tunnel_open,
	.close = tunnel_close,
	.status = tunnel_status,
};
