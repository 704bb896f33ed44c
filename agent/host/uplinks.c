/*
 * The uplinks module: keeps the tc programs, and XDP if it is asked for, on each uplink. It opens
 * after the tables know the host's addresses, since the host's own traffic passes these programs.
 */
#include <errno.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/http/metrics.h"
#include "lib/linux/netlink.h"

enum xdp_mode {
	XDP_MODE_OFF,
	XDP_MODE_NATIVE,
	XDP_MODE_GENERIC,
};

struct attachment {
	struct host_uplink link;
	bool attached;
	int error;
	bool xdp_tried;
	bool xdp;
	int xdp_error;
};

struct uplinks {
	struct agent *agent;
	struct netlink *netlink;
	struct reconciler *reconciler;
	enum xdp_mode xdp_mode;
	struct attachment items[UPLINKS_MAX];
	size_t count;
};

static const struct config_key keys[] = {
	{ "xdp", CONFIG_ENUM, "off",
	  "Forwards NodePort and LoadBalancer traffic for other nodes' backends in the uplink's driver. Where the driver refuses, tc does the work. generic needs no driver support and is for trials.",
	  .choices = CONFIG_CHOICES("off", "native", "generic") },
	{},
};

static void check_tc(struct agent *agent, struct attachment *item)
{
	int err;

	if (item->attached &&
	    datapath_is_attached(agent->datapath, ATTACH_UPLINK, item->link.ifindex))
		return;

	err = datapath_attach(agent->datapath, ATTACH_UPLINK, item->link.ifindex);
	if (err && err != item->error)
		log_errno(err, "cannot attach programs to %s", item->link.name);
	if (!err && item->attached)
		host_count_repair(agent->host, REPAIR_FILTER, item->link.name);
	item->attached = !err;
	item->error = err;
}

static int parse_has_xdp(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *link[IFLA_MAX + 1], *xdp[IFLA_XDP_MAX + 1] = {};
	bool *has_xdp = context;

	netlink_attributes(message, sizeof(struct ifinfomsg), link, IFLA_MAX);
	if (link[IFLA_XDP])
		netlink_nested(link[IFLA_XDP], xdp, IFLA_XDP_MAX);
	*has_xdp = xdp[IFLA_XDP_ATTACHED] && mnl_attr_get_u8(xdp[IFLA_XDP_ATTACHED]);
	return 0;
}

static bool xdp_was_removed(const struct uplinks *uplinks, const struct attachment *item)
{
	struct nlmsghdr *message;
	bool has_xdp = true;

	if (!item->xdp)
		return false;
	message = netlink_begin(uplinks->netlink, RTM_GETLINK, 0, sizeof(struct ifinfomsg));
	mnl_attr_put_strz(message, IFLA_IFNAME, item->link.name);
	return netlink_send(uplinks->netlink, parse_has_xdp, &has_xdp) == 0 && !has_xdp;
}

/* Some drivers reset the NIC to attach, so a refusal is not tried again until its MTU changes. */
static void check_xdp(const struct uplinks *uplinks, struct attachment *item)
{
	static const uint8_t none[MAC_SIZE];
	struct agent *agent = uplinks->agent;
	bool removed = xdp_was_removed(uplinks, item);
	int ifindex = item->link.ifindex;
	int err;

	if (item->xdp_tried && !removed)
		return;
	item->xdp_tried = true;

	/* The XDP program reads Ethernet frames. */
	if (uplinks->xdp_mode == XDP_MODE_OFF || memcmp(item->link.mac, none, MAC_SIZE) == 0) {
		err = datapath_detach_xdp(agent->datapath, ifindex);
		if (err)
			log_errno(err, "cannot remove the XDP program from %s", item->link.name);
		return;
	}

	err = datapath_attach_xdp(agent->datapath, ifindex, uplinks->xdp_mode == XDP_MODE_GENERIC);
	item->xdp = !err;
	item->xdp_error = err;
	if (!err && removed)
		host_count_repair(agent->host, REPAIR_FILTER, item->link.name);
	if (!err)
		return;

	(void)datapath_detach_xdp(agent->datapath, ifindex);
	cluster_warn(agent->cluster, "XDPUnavailable",
		     "%s refused XDP (%s); tc forwards Service traffic there instead",
		     item->link.name, strerror(-err));
}

static struct attachment *find(struct uplinks *uplinks, int ifindex)
{
	for (size_t i = 0; i < uplinks->count; i++)
		if (uplinks->items[i].link.ifindex == ifindex)
			return &uplinks->items[i];
	return NULL;
}

/* Takes the list of uplinks from the host, and releases those that have left it. */
static void update_list(struct uplinks *uplinks)
{
	struct uplinks before = *uplinks;
	const struct host_uplink *links;

	uplinks->count = host_uplinks(uplinks->agent->host, &links);
	for (size_t i = 0; i < uplinks->count; i++) {
		const struct attachment *known = find(&before, links[i].ifindex);
		struct attachment *item = &uplinks->items[i];

		*item = known ? *known : (struct attachment){};
		if (item->xdp_error && item->link.mtu != links[i].mtu)
			item->xdp_tried = false;
		item->link = links[i];
	}

	for (size_t i = 0; i < before.count; i++)
		if (!find(uplinks, before.items[i].link.ifindex))
			host_release_uplink(uplinks->agent->host, before.items[i].link.ifindex);
}

/* There are only a few uplinks, so one step checks them all. */
static int step(void *context, uint64_t deadline_ns)
{
	struct uplinks *uplinks = context;
	const struct attachment *failed = NULL;

	update_list(uplinks);
	for (size_t i = 0; i < uplinks->count; i++) {
		check_tc(uplinks->agent, &uplinks->items[i]);
		check_xdp(uplinks, &uplinks->items[i]);
		if (uplinks->items[i].error && !failed)
			failed = &uplinks->items[i];
	}
	if (failed) {
		agent_not_ready(uplinks->agent, "uplinks", "cannot attach programs to %s: %s",
				failed->link.name, strerror(-failed->error));
		return failed->error;
	}
	agent_ready(uplinks->agent, "uplinks");
	return RECONCILE_DONE;
}

static void mark(void *context)
{
	struct uplinks *uplinks = context;

	reconciler_mark(uplinks->reconciler);
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	mark(context);
	return RECONCILE_DONE;
}

/* A failed attempt raises notifications of its own, so a failing link waits for the retry. */
static void on_disturbed(int ifindex, void *context)
{
	const struct attachment *item = find(context, ifindex);

	if (item && !item->error)
		mark(context);
}

static int uplinks_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "uplinks", .step = step, .verify = verify };
	static const struct host_observer observer = { .changed = mark,
						       .link_disturbed = on_disturbed };
	struct uplinks *uplinks = agent->uplinks = calloc(1, sizeof(*uplinks));
	int err;

	if (!uplinks || reconciler_new(&uplinks->reconciler, agent, &ops, uplinks))
		return -ENOMEM;
	err = netlink_open(&uplinks->netlink, NETLINK_ROUTE);
	if (err)
		return fail_errno(err, "cannot open netlink");
	uplinks->agent = agent;
	uplinks->xdp_mode = config_enum(agent->config, "xdp");

	if (step(uplinks, NO_DEADLINE) < 0)
		mark(uplinks);
	return host_observe(agent->host, &observer, uplinks);
}

static void uplinks_close(struct agent *agent)
{
	struct uplinks *uplinks = take(agent->uplinks);

	if (uplinks)
		netlink_close(uplinks->netlink);
	free(uplinks);
}

static void report(const struct agent *agent, const struct attachment *item, cJSON *list,
		   struct status *status)
{
	cJSON *link = cJSON_CreateObject();

	cJSON_AddItemToArray(list, link);
	cJSON_AddStringToObject(link, "name", item->link.name);
	cJSON_AddNumberToObject(link, "mtu", item->link.mtu);
	cJSON_AddBoolToObject(link, "attached", item->attached);
	cJSON_AddStringToObject(link, "xdp",
				item->xdp ? config_string(agent->config, "xdp") : "off");

	if (item->error)
		status_problem(status,
			       "Check that the sch_ingress and cls_bpf modules load, and that the "
			       "interface has no ingress qdisc other than clsact.",
			       "cannot attach programs to %s: %s", item->link.name,
			       strerror(-item->error));
	if (item->xdp_error)
		status_problem(status,
			       "Set xdp to off; or turn LRO off, lower the MTU or remove the other "
			       "XDP program, and restart the agent.",
			       "%s refused XDP (%s), so tc does its work", item->link.name,
			       strerror(-item->xdp_error));
}

static void uplinks_status(struct agent *agent, struct status *status)
{
	const struct uplinks *uplinks = agent->uplinks;
	cJSON *list = cJSON_AddArrayToObject(status_fields(status), "links");
	char summary[UPLINKS_MAX * 64] = "";

	for (size_t i = 0; list && i < uplinks->count; i++) {
		const struct attachment *item = &uplinks->items[i];

		text_append(summary, sizeof(summary), "%s%s (MTU %u, %s%s)", i ? ", " : "",
			    item->link.name, item->link.mtu, item->attached ? "tc" : "not attached",
			    item->xdp ? " and XDP" : "");
		report(agent, item, list, status);
	}
	status_summary(status, "%s", summary);
}

static void uplinks_metrics(struct agent *agent, struct metrics *metrics)
{
	const struct uplinks *uplinks = agent->uplinks;

	metrics_family(metrics, "weft_uplink_attached", METRIC_GAUGE,
		       "Whether Weft's program is on this hook of this uplink.");
	for (size_t i = 0; i < uplinks->count; i++) {
		const struct attachment *item = &uplinks->items[i];

		metrics_sample(metrics, LABELS("link", item->link.name, "hook", "tc"),
			       item->attached);
		metrics_sample(metrics, LABELS("link", item->link.name, "hook", "xdp"), item->xdp);
	}
}

const struct module uplinks_module = {
	.name = "uplinks",
	.keys = keys,
	.open = uplinks_open,
	.close = uplinks_close,
	.status = uplinks_status,
	.metrics = uplinks_metrics,
};
