/* Checks of the kernel and its settings, which need no agent. */
#include <linux/magic.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <sysexits.h>

#include "lib/base/addr.h"
#include "lib/base/file.h"
#include "lib/linux/netlink.h"
#include "tools/node/doctor/doctor.h"
#include "tools/node/files.h"
#include "tools/node/program.h"
#include "tools/node/tc.h"
#include "weft/link.h"

#define KERNEL_FLOOR "5.15"

void check_kernel(cJSON *findings)
{
	struct utsname system = {};

	uname(&system);
	if (strverscmp(system.release, KERNEL_FLOOR) < 0)
		finding_failed(findings, "kernel", "Move the node pool to a newer image.",
			       "Linux %s is older than " KERNEL_FLOOR, system.release);
	else
		finding_ok(findings, "kernel", "Linux %s on %s", system.release, system.machine);
}

/*
 * Only weftd has the BPF programs. On a node, /opt/weft/weft starts this program through a dynamic
 * loader of its own, which is then what SELF names, and weftd needs the same.
 */
static int run_preflight(char cause[LOG_MESSAGE_MAX])
{
	char folder[PATH_MAX], weftd[PATH_MAX];
	char *through_loader[] = { SELF, "--library-path", folder, weftd, "--preflight", NULL };
	char *direct[] = { weftd, "--preflight", NULL };
	int err = program_folder(folder);

	if (err)
		return err;
	path_join_into(weftd, folder, "weftd");
	return program_run(getauxval(AT_BASE) ? direct : through_loader, environ, cause,
			   LOG_MESSAGE_MAX);
}

void check_programs_load(cJSON *findings)
{
	char cause[LOG_MESSAGE_MAX];
	int status = run_preflight(cause);

	if (!status)
		finding_ok(findings, "programs", "the kernel accepted every program and table");
	else if (status == EX_NOPERM)
		finding_failed(findings, "programs",
			       "Run this as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN.",
			       "not allowed to load programs");
	else if (status == EXIT_FAILURE)
		finding_failed(findings, "programs",
			       "Do not install Weft on this kernel. Report the messages above.",
			       "%.*s", (int)strcspn(cause, "\n"), cause);
	else
		finding_failed(findings, "programs",
			       "Put weftd, of the same release, in the folder of weft.", "%s",
			       status < 0 ? log_last_error() : "weftd --preflight gave no answer");
}

static void check_forwarding(cJSON *findings, const char *family, const char *path)
{
	long value = 0;

	if (file_read_int(path, &value) == 0 && value)
		finding_ok(findings, "forwarding", "%s forwarding is on", family);
	else
		finding_failed(findings, "forwarding",
			       "Run weft prepare-node, or delete the node's weft pod, whose init "
			       "container does.",
			       "%s forwarding is off (%s)", family, path);
}

void check_host(cJSON *findings, const cJSON *config)
{
	const cJSON *range;
	struct statfs mount;
	bool ipv6 = false;

	if (statfs(NODE_BPFFS, &mount) == 0 && mount.f_type == BPF_FS_MAGIC)
		finding_ok(findings, "bpffs", "mounted on " NODE_BPFFS);
	else
		finding_failed(findings, "bpffs", "Run: mount -t bpf bpf " NODE_BPFFS,
			       "no BPF file system is mounted on " NODE_BPFFS);

	cJSON_ArrayForEach(range, json_get(config, "podCIDRs"))
		ipv6 |= cJSON_IsString(range) && strchr(range->valuestring, ':');
	check_forwarding(findings, "IPv4", "/proc/sys/net/ipv4/ip_forward");
	if (ipv6)
		check_forwarding(findings, "IPv6", "/proc/sys/net/ipv6/conf/all/forwarding");
}

struct link_check {
	cJSON *findings;
	struct netlink *netlink;
	int uplink;
	size_t count, missing;
};

static int find_default_route(const struct route_info *route, void *context)
{
	struct link_check *check = context;

	if (!check->uplink && route->table == RT_TABLE_MAIN && !prefix_length(&route->dst))
		check->uplink = route->ifindex;
	return 0;
}

static int check_link(const struct link_info *link, void *context)
{
	static const uint8_t ours[MAC_SIZE] = GATEWAY_MAC;
	struct link_check *check = context;

	if (link->ifindex != check->uplink && memcmp(link->mac, ours, MAC_SIZE) != 0)
		return 0;
	check->count++;
	if (tc_has_filters(check->netlink, link->ifindex))
		return 0;
	check->missing++;
	finding_failed(check->findings, "attachments", "Start the agent, which attaches them.",
		       "%s lacks Weft's programs", link->name);
	return 0;
}

void check_attachments(cJSON *findings)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int err = netlink_open(&netlink, NETLINK_ROUTE);
	struct link_check check = { .findings = findings, .netlink = netlink };

	if (!err)
		err = route_each(netlink, find_default_route, &check);
	if (!err)
		err = link_each(netlink, check_link, &check);
	if (err)
		finding_skipped(findings, "attachments", "cannot list links: %s", strerror(-err));
	else if (!check.missing)
		finding_ok(findings, "attachments", "all %zu links have Weft's programs",
			   check.count);
}
