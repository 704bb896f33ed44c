/*
 * Attaches the programs. A tc filter lasts as long as its interface. The cgroup and XDP programs
 * use pinned BPF links, so the agent can find its own without the privilege to open programs by id.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_ether.h>
#include <linux/if_link.h>
#include <linux/magic.h>
#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "agent/datapath/internal.h"
#include "lib/base/array.h"
#include "lib/linux/netlink.h"

#define DIRECTIONS 2 /* ingress, then egress */

static const enum hook hooks[ATTACH_POINT_COUNT][DIRECTIONS] = {
	[ATTACH_POD] = { HOOK_FROM_POD, HOOK_TO_POD },
	[ATTACH_UPLINK] = { HOOK_FROM_UPLINK, HOOK_TO_UPLINK },
	[ATTACH_TUNNEL] = { HOOK_FROM_TUNNEL, HOOK_TO_TUNNEL },
};

const char *const hook_names[HOOK_END] = {
	[HOOK_FROM_POD] = "weft_from_pod",	 [HOOK_TO_POD] = "weft_to_pod",
	[HOOK_FROM_UPLINK] = "weft_from_uplink", [HOOK_TO_UPLINK] = "weft_to_uplink",
	[HOOK_FROM_TUNNEL] = "weft_from_tunnel", [HOOK_TO_TUNNEL] = "weft_to_tunnel",
};

/* What a filter runs. Zeroes if there is no filter. */
struct filter_target {
	uint32_t program_id;
	uint32_t hook;
};

static int request_clsact(struct netlink *netlink, uint16_t type, uint16_t flags, int ifindex)
{
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(struct tcmsg));
	struct tcmsg *header = mnl_nlmsg_get_payload(message);

	header->tcm_ifindex = ifindex;
	header->tcm_parent = TC_H_CLSACT;
	header->tcm_handle = TC_H_MAKE(TC_H_CLSACT, 0);
	mnl_attr_put_strz(message, TCA_KIND, "clsact");
	return netlink_send(netlink, NULL, NULL);
}

/* The older ingress qdisc takes clsact's place, and would put both filters on its one hook. */
static int ensure_clsact(struct netlink *netlink, int ifindex)
{
	int error = request_clsact(netlink, RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, ifindex);

	if (error != -EEXIST)
		return error;
	return request_clsact(netlink, RTM_GETQDISC, 0, ifindex) == -EINVAL ? -EBUSY : 0;
}

/* libbpf's tc functions can neither set nor read a filter's class id. */
static struct nlmsghdr *filter_begin(struct netlink *netlink, uint16_t type, int ifindex,
				     size_t direction, uint32_t handle)
{
	uint16_t flags = type == RTM_NEWTFILTER ? NLM_F_CREATE | NLM_F_REPLACE : 0;
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(struct tcmsg));

	*(struct tcmsg *)mnl_nlmsg_get_payload(message) = (struct tcmsg){
		.tcm_ifindex = ifindex,
		.tcm_parent =
			TC_H_MAKE(TC_H_CLSACT, direction ? TC_H_MIN_EGRESS : TC_H_MIN_INGRESS),
		.tcm_handle = handle,
		.tcm_info = TC_H_MAKE(FILTER_PRIORITY << 16, htons(ETH_P_ALL)),
	};
	mnl_attr_put_strz(message, TCA_KIND, "bpf");
	return message;
}

int filters_attach(struct datapath *datapath, enum attach_point point, int ifindex, uint32_t handle)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int error = netlink_open(&netlink, NETLINK_ROUTE);

	if (!error)
		error = ensure_clsact(netlink, ifindex);
	for (size_t i = 0; !error && i < DIRECTIONS; i++) {
		struct nlmsghdr *message =
			filter_begin(netlink, RTM_NEWTFILTER, ifindex, i, handle);
		struct nlattr *options = mnl_attr_nest_start(message, TCA_OPTIONS);

		mnl_attr_put_u32(message, TCA_BPF_FD, object_program_fd(datapath, TC_PROGRAM));
		mnl_attr_put_u32(message, TCA_BPF_CLASSID, hooks[point][i]);
		mnl_attr_put_strz(message, TCA_BPF_NAME, hook_names[hooks[point][i]]);
		mnl_attr_put_u32(message, TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT);
		mnl_attr_nest_end(message, options);
		error = netlink_send(netlink, NULL, NULL);
	}
	return error;
}

uint32_t program_id(int fd)
{
	struct bpf_prog_info info = {};
	uint32_t size = sizeof(info);

	return bpf_obj_get_info_by_fd(fd, &info, &size) ? 0 : info.id;
}

static int read_target(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *table[TCA_MAX + 1], *options[TCA_BPF_MAX + 1];
	struct filter_target *target = context;

	netlink_attributes(message, sizeof(struct tcmsg), table, TCA_MAX);
	if (!table[TCA_OPTIONS])
		return 0;
	netlink_nested(table[TCA_OPTIONS], options, TCA_BPF_MAX);
	if (options[TCA_BPF_ID])
		target->program_id = mnl_attr_get_u32(options[TCA_BPF_ID]);
	if (options[TCA_BPF_CLASSID])
		target->hook = mnl_attr_get_u32(options[TCA_BPF_CLASSID]);
	return 0;
}

static void read_targets(int ifindex, struct filter_target targets[DIRECTIONS])
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int error = netlink_open(&netlink, NETLINK_ROUTE);

	for (size_t i = 0; i < DIRECTIONS; i++) {
		targets[i] = (struct filter_target){};
		if (error)
			continue;
		filter_begin(netlink, RTM_GETTFILTER, ifindex, i, FILTER_USUAL);
		netlink_send(netlink, read_target, &targets[i]);
	}
}

bool filters_exist(int ifindex)
{
	struct filter_target targets[DIRECTIONS];

	read_targets(ifindex, targets);
	return targets[0].program_id || targets[1].program_id;
}

int datapath_attach(struct datapath *datapath, enum attach_point point, int ifindex)
{
	if (!datapath_is_live(datapath) && filters_exist(ifindex))
		return 0;
	return filters_attach(datapath, point, ifindex, FILTER_USUAL);
}

bool datapath_is_attached(struct datapath *datapath, enum attach_point point, int ifindex)
{
	uint32_t id = program_id(object_program_fd(datapath, TC_PROGRAM));
	struct filter_target targets[DIRECTIONS];

	if (!datapath_is_live(datapath))
		return filters_exist(ifindex);
	read_targets(ifindex, targets);
	for (size_t i = 0; i < DIRECTIONS; i++)
		if (targets[i].program_id != id || targets[i].hook != hooks[point][i])
			return false;
	return true;
}

int filters_detach(int ifindex, uint32_t handle)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int result = netlink_open(&netlink, NETLINK_ROUTE);

	for (size_t i = 0; netlink && i < DIRECTIONS; i++) {
		int error;

		filter_begin(netlink, RTM_DELTFILTER, ifindex, i, handle);
		error = netlink_send(netlink, NULL, NULL);
		/* EINVAL is what a link without the qdisc gives. */
		if (error && error != -ENOENT && error != -ENODEV && error != -EINVAL)
			result = error;
	}
	return result;
}

int datapath_detach(int ifindex)
{
	int error = 0;

	for (uint32_t handle = FILTER_USUAL; !error && handle <= FILTER_AHEAD_AGAIN; handle++)
		error = filters_detach(ifindex, handle);
	return error;
}

/* ---- BPF links ---- */

struct link_request {
	char name[NAME_MAX];
	int program_fd;
	int target; /* a cgroup's descriptor, or an ifindex */
	uint64_t target_id;
	enum bpf_attach_type type;
	uint32_t flags;
};

static int open_link(const struct datapath *datapath, const char *name, char path[PATH_MAX])
{
	if (!datapath->pin_dir)
		return -ENOENT;
	snprintf(path, PATH_MAX, "%s/link_%s", datapath->pin_dir, name);
	return bpf_obj_get(path);
}

/* Unpinning alone would detach only some time later. */
static int remove_link(const struct datapath *datapath, const char *name)
{
	char path[PATH_MAX];
	AUTO(close) int fd = open_link(datapath, name, path);

	if (fd < 0)
		return fd == -ENOENT ? 0 : fd;
	bpf_link_detach(fd);
	return unlink(path) ? -errno : 0;
}

static bool update_link(int fd, const struct link_request *request)
{
	struct bpf_link_info info = {};
	uint32_t size = sizeof(info);

	if (bpf_obj_get_info_by_fd(fd, &info, &size) ||
	    (request->type == BPF_XDP ? info.xdp.ifindex : info.cgroup.cgroup_id) !=
		    request->target_id)
		return false;
	return info.prog_id == program_id(request->program_fd) ||
	       !bpf_link_update(fd, request->program_fd, NULL);
}

static int keep_link(struct datapath *datapath, int *fd)
{
	if (!array_push(datapath->link_fds, datapath->link_count, *fd))
		return -ENOMEM;
	*fd = -1;
	return 0;
}

static int ensure_link(struct datapath *datapath, const struct link_request *request)
{
	LIBBPF_OPTS(bpf_link_create_opts, options, .flags = request->flags);
	char path[PATH_MAX];
	AUTO(close) int pinned = open_link(datapath, request->name, path);
	AUTO(close) int fd = -1;
	int error;

	if (pinned >= 0 && update_link(pinned, request))
		return 0;
	error = remove_link(datapath, request->name);
	if (error)
		return error;
	fd = bpf_link_create(request->program_fd, request->target, request->type, &options);
	if (fd < 0)
		return fd;
	datapath->links_made++;
	return datapath->pin_dir ? bpf_obj_pin(fd, path) : keep_link(datapath, &fd);
}

unsigned int datapath_links_made(const struct datapath *datapath)
{
	return datapath->links_made;
}

static int read_netns_cookie(__u64 *cookie)
{
	AUTO(close) int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	socklen_t size = sizeof(*cookie);

	return fd < 0 || getsockopt(fd, SOL_SOCKET, SO_NETNS_COOKIE, cookie, &size) ? -errno : 0;
}

/* The hooks that undo a translation come first, so that no reply misses them. */
static const char *const socket_programs[] = {
	"weft_release",	 "weft_recvmsg4", "weft_recvmsg6", "weft_peername4", "weft_peername6",
	"weft_sendmsg4", "weft_sendmsg6", "weft_connect4", "weft_connect6",
};

int datapath_detach_sockets(struct datapath *datapath)
{
	int error = 0;

	for (size_t i = ARRAY_SIZE(socket_programs); !error && i--;)
		error = remove_link(datapath, socket_programs[i]);
	return error;
}

int datapath_attach_sockets(struct datapath *datapath, const char *cgroup_dir)
{
	AUTO(close) int cgroup = open(cgroup_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct statfs filesystem;
	struct stat status;
	int error;

	if (cgroup < 0 || fstat(cgroup, &status) || fstatfs(cgroup, &filesystem))
		return -errno;
	if (filesystem.f_type != CGROUP2_SUPER_MAGIC)
		return -EBADF;
	if (!datapath_is_live(datapath)) {
		free(datapath->handover.cgroup_dir);
		datapath->handover.cgroup_dir = strdup(cgroup_dir);
		return datapath->handover.cgroup_dir ? 0 : -ENOMEM;
	}
	error = read_netns_cookie(&datapath->node->host_netns_cookie);
	for (size_t i = 0; !error && i < ARRAY_SIZE(socket_programs); i++) {
		const struct bpf_program *program =
			bpf_object__find_program_by_name(datapath->object, socket_programs[i]);
		struct link_request request = {
			.program_fd = bpf_program__fd(program),
			.target = cgroup,
			.target_id = status.st_ino,
			.type = bpf_program__expected_attach_type(program),
		};

		snprintf(request.name, sizeof(request.name), "%s", socket_programs[i]);
		error = ensure_link(datapath, &request);
	}
	return error;
}

static const char *xdp_link_name(char name[NAME_MAX], int ifindex, bool generic)
{
	snprintf(name, NAME_MAX, "xdp_%s_%d", generic ? "generic" : "native", ifindex);
	return name;
}

int datapath_attach_xdp(struct datapath *datapath, int ifindex, bool generic)
{
	struct link_request request = {
		.program_fd = object_program_fd(datapath, "weft_xdp"),
		.target = ifindex,
		.target_id = ifindex,
		.type = BPF_XDP,
		.flags = generic ? XDP_FLAGS_SKB_MODE : XDP_FLAGS_DRV_MODE,
	};
	int error = remove_link(datapath, xdp_link_name(request.name, ifindex, !generic));

	xdp_link_name(request.name, ifindex, generic);
	return error ? error : ensure_link(datapath, &request);
}

int datapath_detach_xdp(struct datapath *datapath, int ifindex)
{
	char name[NAME_MAX];
	int error = remove_link(datapath, xdp_link_name(name, ifindex, false));

	return error ? error : remove_link(datapath, xdp_link_name(name, ifindex, true));
}
