/*
 * The switch module: in a move from another plugin (agent/fabric/migration.h), it keeps the agent
 * unready, and so the conflist unwritten, until this node can switch safely. It also reports how
 * far the move has come.
 */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "agent/cluster/cluster.h"
#include "agent/conflist/merge.h"
#include "agent/core/agent.h"
#include "agent/datapath/datapath.h"
#include "agent/fabric/migration.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "lib/linux/netlink.h"

#define CHECK_PERIOD_MS 1000
#define GUIDE "See docs/guides/migrate.md."

#define CILIUM_LINK "cilium_host"
#define CILIUM_WIREGUARD_LINK "cilium_wg0"
#define CILIUM_CONFLIST "05-cilium.conflist"
#define SET_ASIDE_SUFFIX ".weft_bak"

struct node_switch {
	bool enabled;
	bool done; /* the runtime may be using Weft, so an obstacle is now only reported */
	const char *conf_dir;
	const char *logged; /* the last obstacle */
};

static struct node_switch node_switch;

static size_t count_switched(const struct store *store)
{
	size_t count = 0;

	for (const struct kube_object *o = store_first(store, KUBE_NODE); o; o = store_next(o))
		count += node_has_switched(kube_as_node(o));
	return count;
}

static bool holds_host_addr(const struct host *host, const struct ip_prefix *block)
{
	const struct ip_addr *addrs;
	size_t count = host_addrs(host, &addrs);

	for (size_t i = 0; i < count; i++)
		if (prefix_contains(block, &addrs[i]))
			return true;
	return false;
}

/* A route to a part of the block means that the old plugin has blocks of its own, as Calico has. */
static int refuse_route_to_part(const struct route_info *route, void *context)
{
	const struct ip_prefix *block = context;

	if (route->protocol == RTPROT_WEFT || route->dst.bits <= block->bits ||
	    route->dst.bits == ADDR_BITS)
		return 0;
	return prefix_covers(block, &route->dst) ? -EEXIST : 0;
}

static bool in_pod_range(const struct agent *agent, const struct ip_prefix *block)
{
	const struct ip_prefix *ranges;
	size_t count = config_prefixes(agent->config, "podCIDRs", &ranges);

	for (size_t i = 0; i < count; i++)
		if (prefix_covers(&ranges[i], block))
			return true;
	return false;
}

/* An overlay gives its own device an address from the block that it routes to the node. */
static const char *block_obstacle(const struct agent *agent, const struct kube_node *node)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;

	if (!node->pod_cidr_count)
		return "the Node has no podCIDRs: set them to the old plugin's blocks for it";
	if (netlink_open(&netlink, NETLINK_ROUTE))
		return "the host's routes cannot be read";
	for (size_t i = 0; i < node->pod_cidr_count; i++) {
		struct ip_prefix block = node->pod_cidrs[i];

		if (!in_pod_range(agent, &block))
			return "the Node's podCIDRs are outside the setting podCIDRs";
		if (!holds_host_addr(agent->host, &block) ||
		    route_each(netlink, refuse_route_to_part, &block))
			return "the old plugin has no overlay that routes the Node's podCIDRs to it, "
			       "so its pods could not reach Weft's";
	}
	return NULL;
}

static bool has_policies(const struct store *store)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		if (KUBE_BIT(kind) & KUBE_POLICY_KINDS && store_count(store, kind))
			return true;
	return false;
}

static const char *cilium_obstacle(const struct agent *agent)
{
	int ifindex = (int)if_nametoindex(CILIUM_LINK);

	if (!ifindex)
		return NULL;
	if (if_nametoindex(CILIUM_WIREGUARD_LINK))
		return "Cilium encrypts, and traffic between switched nodes would be in the clear";
	if (datapath_is_preceded(ifindex))
		return "Cilium's programs run before Weft's, which would see no packets: give this "
		       "node enable-tcx: false and bpf-filter-priority: 20, and reboot it";
	if (has_policies(agent->store) && !config_bool(agent->config, "migration.policiesReviewed"))
		return "Cilium matches no label of Weft's pods and takes them for the world, which "
		       "changes what policies allow: review them, and set migration.policiesReviewed";
	return NULL;
}

/* Why this node cannot carry Weft's pods beside the old network, or NULL. */
static const char *find_obstacle(const struct agent *agent)
{
	const struct kube_node *node = store_node(agent->store, agent->node_name);
	const char *obstacle;

	if (!node || !node_has_switched(node))
		return "the Node lacks the label " NETWORK_LABEL "=" NETWORK_WEFT;

	/* Once the last node has switched, the old plugin may be removed. */
	if (node_switch.done &&
	    count_switched(agent->store) == store_count(agent->store, KUBE_NODE))
		return NULL;
	obstacle = block_obstacle(agent, node);
	return obstacle ? obstacle : cilium_obstacle(agent);
}

/* It sorts before Weft's. Cilium writes it anew if the node is switched back. */
static int set_cilium_conflist_aside(void)
{
	char path[PATH_MAX], aside[PATH_MAX];

	if (!node_switch.conf_dir[0])
		return 0;
	snprintf(path, sizeof(path), "%s/" CILIUM_CONFLIST, node_switch.conf_dir);
	snprintf(aside, sizeof(aside), "%s/" CILIUM_CONFLIST SET_ASIDE_SUFFIX,
		 node_switch.conf_dir);
	return rename(path, aside) && errno != ENOENT ? -errno : 0;
}

static bool is_synced(const struct agent *agent)
{
	return store_synced(agent->store, KUBE_BIT(KUBE_NODE) | KUBE_POLICY_KINDS);
}

static void try_to_switch(void *context)
{
	struct agent *agent = context;
	const char *obstacle;

	if (node_switch.done || !is_synced(agent))
		return;
	obstacle = find_obstacle(agent);
	if (!obstacle && set_cilium_conflist_aside())
		obstacle = CILIUM_CONFLIST " cannot be renamed";
	if (!obstacle) {
		node_switch.done = true;
		agent_ready(agent, "switch");
		return;
	}
	agent_not_ready(agent, "switch", "%s", obstacle);
	if (obstacle != node_switch.logged)
		cluster_warn(agent->cluster, "SwitchRefused", "this node cannot switch: %s",
			     obstacle);
	node_switch.logged = obstacle;
}

static int check_settings(struct agent *agent)
{
	if (!config_bool(agent->config, "migration.enabled"))
		return 0;
	if (agent->ipam_mode != IPAM_OVERLAY)
		return fail(-EINVAL, "migration.enabled needs ipam: overlay, because the old "
				     "plugin routes only its own blocks to a node");
	if (agent->encrypts)
		return fail(-EINVAL, "migration.enabled cannot go with encryption, because "
				     "traffic to the old plugin's pods would be in the clear");
	return 0;
}

static int switch_open(struct agent *agent)
{
	char path[PATH_MAX];
	int err;

	node_switch = (struct node_switch){
		.enabled = config_bool(agent->config, "migration.enabled"),
		.conf_dir = config_string(agent->config, "cni.confDir"),
	};
	if (!node_switch.enabled)
		return 0;
	snprintf(path, sizeof(path), "%s/" CONFLIST_NAME, node_switch.conf_dir);
	node_switch.done = node_switch.conf_dir[0] && access(path, F_OK) == 0;
	if (node_switch.done)
		return 0;
	agent_not_ready(agent, "switch", "the Nodes and policies have not been read");
	err = agent_every(agent, CHECK_PERIOD_MS, try_to_switch, agent);
	return err ? fail_errno(err, "cannot prepare this node's switch") : 0;
}

static void switch_status(struct agent *agent, struct status *status)
{
	size_t nodes = store_count(agent->store, KUBE_NODE), switched;
	const char *obstacle;
	char progress[80];

	cJSON_AddBoolToObject(status_fields(status), "enabled", node_switch.enabled);
	if (!node_switch.enabled) {
		status_summary(status, "no other plugin shares the cluster");
		return;
	}
	switched = count_switched(agent->store);
	cJSON_AddNumberToObject(status_fields(status), "switched", (double)switched);
	cJSON_AddNumberToObject(status_fields(status), "remaining", (double)(nodes - switched));
	snprintf(progress, sizeof(progress), "%zu of %zu nodes have switched to Weft", switched,
		 nodes);
	status_summary(status, "%s", progress);

	/* Of a module's text, `kubectl weft status` shows only its notes and problems. */
	cJSON_AddItemToArray(cJSON_AddArrayToObject(status_fields(status), "notes"),
			     cJSON_CreateString(progress));
	obstacle = node_switch.done && is_synced(agent) ? find_obstacle(agent) : NULL;
	if (obstacle)
		status_problem(status, GUIDE, "%s", obstacle);
}

static const struct config_key keys[] = {
	{ "migration.enabled", CONFIG_BOOL, "false",
	  .help = "Share the cluster with another plugin, which keeps the nodes that lack the label " NETWORK_LABEL
		  "=" NETWORK_WEFT "." },
	{ "migration.policiesReviewed", CONFIG_BOOL, "false",
	  .help = "Let nodes switch from Cilium although the cluster has policies, in which Cilium will take Weft's pods for the world." },
	{},
};

/* Opens before any module changes the node. */
const struct module migration_module = {
	.name = "switch settings",
	.keys = keys,
	.check = check_settings,
	.open = check_settings,
};

const struct module switch_module = {
	.name = "switch",
	.open = switch_open,
	.status = switch_status,
};
