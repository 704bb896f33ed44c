/*
 * The uplinks module: keeps the tc programs, and XDP if it is asked for, on each uplink. It opens
 * after the tables know the host's addresses, since the host's own traffic passes these programs.
 */
#include <errno.h>
#include <string.h>

#include "agent/core/agent.h"
#include "lib/http/metrics.h"
#include "agent/cluster/cluster.h"
#include "agent/datapath/datapath.h"
#include "agent/fabric/vxlan.h"
#include "agent/host/host.h"
#include "lib/base/log.h"

#define RETRY_MS 2000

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

static bool xdp_was_removed(const struct uplinks *uplinks, const struct attachment *item)
{
	struct device_info device;

	return item->xdp && device_find(uplinks->netlink, item->link.name, &device) == 0 &&
	       !device.has_xdp;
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
	log_warn("%s refused XDP (%s); tc forwards Service traffic there instead", item->link.name,
		 strerror(-err));
	cluster_event(agent->cluster, NULL, KUBE_WARNING, "XDPUnavailable",
		      "%s refused XDP (%s); tc forwards Service traffic there instead",
		      item->link.name, strerror(-err));
}

static void check(struct uplinks *uplinks)
{
	const struct attachment *failed = NULL;

	for (size_t i = 0; i < uplinks->count; i++) {
		check_tc(uplinks->agent, &uplinks->items[i]);
		check_xdp(uplinks, &uplinks->items[i]);
		if (uplinks->items[i].error && !failed)
			failed = &uplinks->items[i];
	}

	if (failed)
		agent_not_ready(uplinks->agent, "uplinks", "cannot attach programs to %s: %s",
				failed->link.name, strerror(-failed->error));
	else
		agent_ready(uplinks->agent, "uplinks");
}

static struct attachment *find(struct uplinks *uplinks, int ifindex)
{
	for (size_t i = 0; i < uplinks->count; i++)
		if (uplinks->items[i].link.ifindex == ifindex)
			return &uplinks->items[i];
	return NULL;
}

static void on_changed(void *context)
{
	struct uplinks *uplinks = context, before = *uplinks;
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
		host_release_uplink(uplinks->agent->host, before.items[i].link.ifindex);
	check(uplinks);
}

static void on_disturbed(int ifindex, void *context)
{
	const struct attachment *item = find(context, ifindex);

	if (!ifindex || (item && !item->error))
		check(context);
}

static void retry(void *context)
{
	struct uplinks *uplinks = context;

	for (size_t i = 0; i < uplinks->count; i++)
		if (uplinks->items[i].error) {
			check(uplinks);
			return;
		}
}

static int uplinks_open(struct agent *agent)
{
	static const struct host_observer observer = { .changed = on_changed,
						       .link_disturbed = on_disturbed };
	struct uplinks *uplinks = agent->uplinks = calloc(1, sizeof(*uplinks));
	int err = uplinks ? netlink_open(&uplinks->netlink, NETLINK_ROUTE) : -ENOMEM;

	if (err)
		return fail_errno(err, "cannot open netlink");
	uplinks->agent = agent;
	uplinks->xdp_mode = config_enum(agent->config, "xdp");

	on_changed(uplinks);
	return host_observe(agent->host, &observer, uplinks)
		       ?: agent_every(agent, RETRY_MS, retry, uplinks);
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
	size_t used = 0;

	for (size_t i = 0; list && i < uplinks->count; i++) {
		const struct attachment *item = &uplinks->items[i];

		used += (size_t)snprintf(summary + used, sizeof(summary) - used,
					 "%s%s (MTU %u, %s%s)", i ? ", " : "", item->link.name,
					 item->link.mtu, item->attached ? "tc" : "not attached",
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
