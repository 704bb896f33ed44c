/*
 * Attaches the programs. A tc filter lasts as long as its interface. The cgroup and XDP programs
 * use pinned BPF links, so the agent can find its own without the privilege to open programs by id.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/if_link.h>
#include <linux/magic.h>
#include <linux/pkt_sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "agent/datapath/internal.h"
#include "lib/base/array.h"
#include "lib/linux/netlink.h"

static const enum bpf_tc_attach_point directions[PIPELINE_DIRECTIONS] = { BPF_TC_INGRESS,
									  BPF_TC_EGRESS };

/* The older ingress qdisc takes clsact's place, and would put both programs on its one hook. */
static int require_clsact(int ifindex)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int error = netlink_open(&netlink, NETLINK_ROUTE);
	struct nlmsghdr *message;
	struct tcmsg *header;

	if (error)
		return error;
	message = netlink_begin(netlink, RTM_GETQDISC, 0, sizeof(*header));
	header = mnl_nlmsg_get_payload(message);
	header->tcm_ifindex = ifindex;
	header->tcm_parent = TC_H_CLSACT;
	mnl_attr_put_strz(message, TCA_KIND, "clsact");
	return netlink_send(netlink, NULL, NULL) == -EINVAL ? -EBUSY : 0;
}

int filters_attach(struct datapath *datapath, enum attach_point point, int ifindex, uint32_t handle)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex,
		    .attach_point = BPF_TC_INGRESS | BPF_TC_EGRESS);
	int error = bpf_tc_hook_create(&hook);

	if (error == -EEXIST)
		error = require_clsact(ifindex);
	for (size_t i = 0; !error && i < ARRAY_SIZE(directions); i++) {
		LIBBPF_OPTS(bpf_tc_opts, filter, .handle = handle, .priority = FILTER_PRIORITY,
			    .flags = BPF_TC_F_REPLACE,
			    .prog_fd = object_program_fd(datapath, pipeline_names[point][i]));

		hook.attach_point = directions[i];
		error = bpf_tc_attach(&hook, &filter);
	}
	return error;
}

uint32_t program_id(int fd)
{
	struct bpf_prog_info info = {};
	uint32_t size = sizeof(info);

	return bpf_obj_get_info_by_fd(fd, &info, &size) ? 0 : info.id;
}

/* The id of the program in Weft's filter, or 0 if there is none. */
static uint32_t filter_program_id(int ifindex, enum bpf_tc_attach_point direction)
{
	LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex, .attach_point = direction);
	LIBBPF_OPTS(bpf_tc_opts, filter, .handle = FILTER_USUAL, .priority = FILTER_PRIORITY);

	return bpf_tc_query(&hook, &filter) ? 0 : filter.prog_id;
}

bool filters_exist(int ifindex)
{
	return filter_program_id(ifindex, BPF_TC_INGRESS) ||
	       filter_program_id(ifindex, BPF_TC_EGRESS);
}

int datapath_attach(struct datapath *datapath, enum attach_point point, int ifindex)
{
	if (!datapath_is_live(datapath) && filters_exist(ifindex))
		return 0;
	return filters_attach(datapath, point, ifindex, FILTER_USUAL);
}

bool datapath_is_attached(struct datapath *datapath, enum attach_point point, int ifindex)
{
	if (!datapath_is_live(datapath))
		return filters_exist(ifindex);
	for (size_t i = 0; i < ARRAY_SIZE(directions); i++) {
		uint32_t id = filter_program_id(ifindex, directions[i]);

		if (!id || id != program_id(object_program_fd(datapath, pipeline_names[point][i])))
			return false;
	}
	return true;
}

int filters_detach(int ifindex, uint32_t handle)
{
	int result = 0;

	for (size_t i = 0; i < ARRAY_SIZE(directions); i++) {
		LIBBPF_OPTS(bpf_tc_hook, hook, .ifindex = ifindex, .attach_point = directions[i]);
		LIBBPF_OPTS(bpf_tc_opts, filter, .handle = handle, .priority = FILTER_PRIORITY);
		int error = bpf_tc_detach(&hook, &filter);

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
