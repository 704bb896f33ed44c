/*
 * weft uninstall: takes Weft off a node whose agent has stopped. The conflist goes first, so that
 * the runtime asks for no more pods, and the record of changes last, so that a failed run can be
 * repeated.
 */
#include <fnmatch.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

#include "lib/linux/steering.h"
#include "lib/linux/netlink.h"
#include "lib/linux/node_record.h"
#include "lib/linux/queue_pair.h"
#include "lib/linux/raised_mtu.h"
#include "tools/cli/core/cli.h"
#include "tools/node/files.h"
#include "tools/node/tc.h"
#include "weft/wireguard.h"

#define CNI_CONF_DIR "/etc/cni/net.d"
#define CONFLIST CNI_CONF_DIR "/05-weft.conflist"
#define WAIT_MAX_S 3600
#define POLL_US 200000

static int wait_for_agent_to_stop(const char *root, int64_t seconds)
{
	uint64_t deadline_ms = monotonic_ms() + (uint64_t)seconds * 1000;

	while (agent_is_listening(path_join(root, RUN_DIR_DEFAULT))) {
		if (monotonic_ms() >= deadline_ms)
			return fail(-EBUSY, "the agent is running on this node: stop it first");
		usleep(POLL_US);
	}
	return 0;
}

static bool is_pod_link(const struct link_info *link)
{
	static const uint8_t gateway[MAC_SIZE] = GATEWAY_MAC;

	return !strcmp(link->kind, "veth") && !memcmp(link->mac, gateway, MAC_SIZE);
}

static int count_pod(const struct link_info *link, void *context)
{
	*(unsigned int *)context += is_pod_link(link);
	return 0;
}

static int clean_link(const struct link_info *link, void *context)
{
	bool is_tunnel = (!strcmp(link->name, TUNNEL_DEVICE) && !strcmp(link->kind, "vxlan")) ||
			 !fnmatch(WIREGUARD_DEVICE_PREFIX "[01]", link->name, 0);
	/* Only the filters keep the host's traffic within the former MTU, so they go second. */
	int err = link_restore_mtu(context, link);

	if (!err)
		err = is_tunnel || is_pod_link(link) || queue_pair_owner(link)
			      ? link_delete(context, link->ifindex)
			      : tc_remove_filters(context, link->ifindex);
	return err && err != -ENODEV ? fail_errno(err, "cannot clean up %s", link->name) : 0;
}

static int clean_route(const struct route_info *route, void *context)
{
	return route->protocol == RTPROT_WEFT ? route_delete(context, route) : 0;
}

static int clean_network(struct netlink *netlink)
{
	int err = link_each(netlink, clean_link, netlink);

	if (!err)
		err = route_each(netlink, clean_route, netlink);
	if (!err)
		err = steering_remove(netlink);
	return err ? fail_errno(err, "cannot remove Weft's links and routes") : 0;
}

static int remove_programs(const char *root)
{
	const char *plugins = path_join(root, NODE_PLUGIN_DIR);
	int err = remove_tree(path_join(root, NODE_BPFFS "/weft"));

	if (!err)
		err = remove_tree(path_join(plugins, NODE_PLUGIN));
	if (!err)
		err = remove_matching(plugins, NODE_PLUGIN_LIBS, NULL);
	return err ? err : remove_tree(path_join(root, NODE_CLI_DIR));
}

/* Unmounting would also drop what others have pinned since. The .debug files are the kernel's. */
static bool bpffs_is_in_use(const char *path)
{
	glob_t found = {};
	bool used = false;

	if (!glob(path_join(path, "*"), 0, NULL, &found))
		for (size_t i = 0; i < found.gl_pathc; i++)
			used |= fnmatch("*.debug", found.gl_pathv[i], 0) != 0;
	globfree(&found);
	return used;
}

static int undo_changes(const char *root, const cJSON *changes)
{
	const char *bpffs = path_join(root, NODE_BPFFS);
	const cJSON *sysctl;

	cJSON_ArrayForEach(sysctl, json_get(changes, "sysctls")) {
		int err = sysctl_write(sysctl->string, sysctl->valueint);

		if (err)
			return err;
	}
	if (json_bool(changes, "mountedBpffs", false) && !bpffs_is_in_use(bpffs) &&
	    umount2(bpffs, MNT_DETACH) && errno != EINVAL)
		return fail_errno(-errno, "cannot unmount %s", bpffs);
	return 0;
}

static int uninstall(const char *root, bool disconnect_pods)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	AUTO(cJSON_Delete) cJSON *changes = NULL;
	unsigned int pods = 0;
	int err = netlink_open(&netlink, NETLINK_ROUTE);

	if (!err)
		err = link_each(netlink, count_pod, &pods);
	if (err)
		return fail_errno(err, "cannot list the node's links");
	if (pods && !disconnect_pods)
		return fail(-EBUSY, "Weft connects %u pods here: drain the node, or give %s", pods,
			    "--disconnect-pods");

	err = node_record_load(path_join(root, RUN_DIR_DEFAULT), &changes);
	if (!err)
		err = remove_tree(path_join(root, CONFLIST));
	if (!err)
		err = remove_matching(path_join(root, CNI_CONF_DIR), "weft-*-leftovers", NULL);
	if (!err)
		err = clean_network(netlink);
	if (!err)
		err = remove_programs(root);
	if (!err)
		err = undo_changes(root, changes);
	if (!err)
		err = remove_tree(path_join(root, RUN_DIR_DEFAULT));
	if (!err)
		cli_print_line("Weft is off this node. Pods disconnected: %u.", pods);
	return err;
}

static int uninstall_run(struct cli *cli)
{
	const char *root = cli_value(cli, "root") ?: "";
	int64_t wait_s = 0;
	int err;

	if (cli_int(cli, "wait", 0, WAIT_MAX_S, &wait_s))
		return CLI_USAGE;
	if (geteuid() != 0)
		return fail(-EPERM, "only root can uninstall");
	err = wait_for_agent_to_stop(root, wait_s);
	return err ? err : uninstall(root, cli_flag(cli, "disconnect-pods"));
}

static const struct cli_option options[] = {
	{ "disconnect-pods", 0, NULL, "Go ahead although pods will lose their network" },
	{ "wait", 0, "SECONDS", "How long to wait for the agent to stop (default 0)" },
	{ "root", 0, "DIR", "Where the node's /etc/cni, /opt, /run and /sys/fs are mounted" },
	{},
};

const struct command uninstall_command = {
	.name = "uninstall",
	.summary = "Remove everything that Weft put on this node",
	.options = options,
	.run = uninstall_run,
};
