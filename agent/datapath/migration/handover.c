/*
 * Replacing programs together with their tables. A flow's two directions pass different hooks, so
 * every hook must change tables in the same instant. The new programs are first put on standby
 * ahead of the old on every link, and one write to weft_node then makes them take every packet.
 */
#include <string.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"
#include "lib/linux/netlink.h"
#include "weft/cni.h"
#include "weft/link.h"

struct link_walk {
	struct datapath *datapath;
	int (*act)(struct datapath *datapath, enum attach_point point, int ifindex);
	int links;
};

static enum attach_point attach_point_of(const struct link_info *link)
{
	if (strcmp(link->name, TUNNEL_DEVICE) == 0)
		return ATTACH_TUNNEL;
	if (strlen(link->name) == HOST_INTERFACE_LENGTH &&
	    strncmp(link->name, HOST_INTERFACE_PREFIX, strlen(HOST_INTERFACE_PREFIX)) == 0)
		return ATTACH_POD;
	return ATTACH_UPLINK;
}

static int act_on_link(const struct link_info *link, void *context)
{
	struct link_walk *walk = context;
	int error;

	if (!filters_exist(link->ifindex))
		return 0;
	walk->links++;
	error = walk->act ? walk->act(walk->datapath, attach_point_of(link), link->ifindex) : 0;
	/* A pod's link may be deleted at any moment. */
	if (error && filters_exist(link->ifindex))
		return fail_errno(error, "cannot replace the programs on %s", link->name);
	return 0;
}

/* Acts on each link that has a filter of Weft's, and returns how many have one. */
static int each_link(struct datapath *datapath,
		     int (*act)(struct datapath *datapath, enum attach_point point, int ifindex))
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	struct link_walk walk = { .datapath = datapath, .act = act };
	int error = netlink_open(&netlink, NETLINK_ROUTE);

	if (!error)
		error = link_each(netlink, act_on_link, &walk);
	return error ? error : walk.links;
}

/* The newest filter of a priority runs first, so one that a killed agent left is removed first. */
static int stand_by(struct datapath *datapath, enum attach_point point, int ifindex)
{
	uint32_t handle = datapath->node->handover_handle;
	int error = filters_detach(ifindex, handle);

	return error ? error : filters_attach(datapath, point, ifindex, handle);
}

static int take_usual_place(struct datapath *datapath, enum attach_point point, int ifindex)
{
	int error = filters_attach(datapath, point, ifindex, FILTER_USUAL);

	if (!error)
		error = filters_detach(ifindex, FILTER_AHEAD);
	return error ? error : filters_detach(ifindex, FILTER_AHEAD_AGAIN);
}

int datapath_reattach(struct datapath *datapath)
{
	int result = datapath_is_live(datapath) ? each_link(datapath, datapath_attach) : 0;

	return result < 0 ? result : 0;
}

static void set_stage(struct datapath *datapath, enum handover_stage stage)
{
	__atomic_store_n(&datapath->node->handover, stage, __ATOMIC_SEQ_CST);
}

static int finish(struct datapath *datapath)
{
	int error = each_link(datapath, take_usual_place);

	if (error < 0)
		return error;
	set_stage(datapath, HANDOVER_NONE);
	return pins_finish(datapath);
}

/* The dataplane's small tables are copied twice, to catch what it wrote during the first copy. */
static int switch_over(struct datapath *datapath)
{
	AUTO(free) char *cgroup_dir = take(datapath->handover.cgroup_dir);
	int error = pins_begin(datapath);

	if (!error)
		error = each_link(datapath, stand_by);
	if (error >= 0)
		error = inherit_entries(datapath, ROLE_BY_DATAPLANE);
	if (!error)
		error = pins_commit(datapath);
	if (error)
		return error;

	datapath_advance(datapath);
	set_stage(datapath, HANDOVER_EXCLUSIVE);
	datapath->handover.pending = false;
	if (cgroup_dir)
		error = datapath_attach_sockets(datapath, cgroup_dir);
	if (!error)
		error = inherit_entries(datapath, ROLE_BY_DATAPLANE);
	return error ? error : pins_promote(datapath);
}

int datapath_go_live(struct datapath *datapath)
{
	int error;

	if (datapath_is_live(datapath))
		return 0;
	error = switch_over(datapath);
	if (!error)
		error = finish(datapath);
	if (error)
		return fail_errno(error,
				  "cannot put the new maps in %s, which must be on a mounted bpffs",
				  datapath->pin_dir);
	return 0;
}

int handover_prepare(struct datapath *datapath)
{
	struct handover *handover = &datapath->handover;
	const struct node_state *old = &handover->node;
	bool ahead_is_taken = old->version >= 2 && old->handover == HANDOVER_EXCLUSIVE &&
			      old->handover_handle == FILTER_AHEAD;
	int links;

	if (!handover->pending) {
		int error = handover->interrupted ? finish(datapath) : 0;

		return error ? fail_errno(error, "cannot finish the interrupted handover") : 0;
	}
	datapath->node->handover_handle = ahead_is_taken ? FILTER_AHEAD_AGAIN : FILTER_AHEAD;
	set_stage(datapath, HANDOVER_STANDBY);
	links = each_link(datapath, NULL);
	if (links < 0)
		return fail_errno(links, "cannot list the links");
	return links ? 0 : datapath_go_live(datapath);
}

struct datapath_migration datapath_migration(const struct datapath *datapath)
{
	const struct handover *handover = &datapath->handover;

	return (struct datapath_migration){
		.reason = handover->reason,
		.must_fill = handover->must_fill,
		.format = handover->pending && handover->node.version ? handover->node.version
								      : MAPS_VERSION,
		.draining = !handover->pending && datapath->old_conns.fd >= 0,
	};
}
