#include "agent/host/vnet.h"

#include <errno.h>
#include <string.h>

#include "agent/core/reconciler.h"
#include "agent/host/imds_poller.h"
#include "lib/azure/addr_list.h"
#include "lib/base/log.h"
#include "lib/linux/steering.h"
#include "lib/policy/must.h"

struct vnet {
	struct agent *agent;
	struct pod_networks networks;
	struct poller *poller;
	struct netlink *netlink;
	struct reconciler *reconciler;
	struct listener *listeners;

	/* The pod ranges, then vnet.ranges, and last the NICs' subnets. */
	struct ip_prefix *ranges;
	size_t pod_range_count;
	size_t configured_count;
	size_t range_count;

	struct ip_addr addrs[UPLINKS_MAX * IMDS_ADDRS_MAX];
	size_t addr_count;
	char *published;

	struct steering steering;
	int steering_error;
};

static const struct config_key keys[] = {
	{ "vnet.ranges", CONFIG_PREFIXES,
	  "10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,fc00::/7",
	  .help = "With ipam: vnet, the destinations that see a pod's own address: the VNet, its peers and on-premises ranges. The node's subnets and the pod ranges always do." },
	{ "vnet.podNetworks", CONFIG_JSON,
	  .help = "With ipam: vnet, pod subnets: a list of name, nodeSelector, subnet, and optionally subnetIPv6, subnetID and securityGroupID. A node takes pod addresses from its NIC in the first that selects it, or else from its primary NIC." },
	{ "vnet.refreshInterval", CONFIG_DURATION, "30s",
	  "With ipam: vnet, how often the NICs' addresses are read from the instance metadata service while none is awaited.",
	  .min = 250, .max = 3600 * 1000 },
	{},
};

static const struct host_uplink *uplink_by_mac(const struct vnet *vnet, const uint8_t *mac)
{
	const struct host_uplink *uplinks;
	size_t count = host_uplinks(vnet->agent->host, &uplinks);

	for (size_t i = 0; i < count; i++) {
		if (memcmp(uplinks[i].mac, mac, MAC_SIZE) == 0)
			return &uplinks[i];
	}
	return NULL;
}

struct vnet_nic vnet_nic_for(const struct vnet *vnet, const struct pod_network *network)
{
	const struct imds_network *imds = poller_network(vnet->poller);
	const struct ip_prefix *subnet = network ? &network->subnet[FAMILY_V4] : NULL;
	struct vnet_nic primary;

	host_uplinks(vnet->agent->host, &primary.uplink);
	primary.listed = imds_nic_by_mac(imds, primary.uplink->mac);
	if (!subnet || (primary.listed && prefix_equal(&primary.listed->subnet, subnet)))
		return primary;

	for (size_t i = 0; imds && i < imds->count; i++) {
		const struct imds_nic *nic = &imds->nics[i];

		if (prefix_equal(&nic->subnet, subnet))
			return (struct vnet_nic){ nic, uplink_by_mac(vnet, nic->mac) };
	}
	return (struct vnet_nic){};
}

bool vnet_nic_is_settled(struct vnet_nic nic, enum family family)
{
	return nic.uplink && imds_nic_has(nic.listed, &nic.uplink->addr[family]);
}

/*
 * The primary NIC, then those in pod subnets. Selectors play no part: pods keep their addresses
 * when their node's labels change.
 */
static size_t list_nics(const struct vnet *vnet, struct vnet_nic out[UPLINKS_MAX])
{
	size_t count = 0;

	out[count++] = vnet_nic_for(vnet, NULL);
	for (size_t i = 0; i < vnet->networks.count && count < UPLINKS_MAX; i++) {
		struct vnet_nic nic = vnet_nic_for(vnet, &vnet->networks.items[i]);
		bool wanted = nic.listed;

		for (size_t j = 0; j < count; j++)
			wanted &= out[j].listed != nic.listed;
		if (wanted)
			out[count++] = nic;
	}
	return count;
}

static void adopt_nics(struct vnet *vnet)
{
	struct vnet_nic nics[UPLINKS_MAX];
	struct mac_list macs = {};
	size_t count = list_nics(vnet, nics);

	for (size_t i = 1; i < count; i++)
		memcpy(macs.items[macs.count++], nics[i].listed->mac, MAC_SIZE);
	host_want_uplinks(vnet->agent->host, &macs);
}

/* Adds what the tables and the steering need to know about one NIC. */
static void note_nic(struct vnet *vnet, struct vnet_nic nic, struct steering *steering)
{
	struct steered_nic *steered = &steering->nics[steering->count++];
	const struct ip_addr *v6 = &nic.uplink->addr[FAMILY_V6];

	steered->ifindex = nic.uplink->ifindex;
	memcpy(steered->name, nic.uplink->name, sizeof(steered->name));
	steered->subnet[FAMILY_V4] = nic.listed->subnet;
	if (!addr_is_unset(v6))
		steered->subnet[FAMILY_V6] = prefix_make(v6, IPV6_SUBNET_LENGTH);

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (steered->subnet[family].bits)
			vnet->ranges[vnet->range_count++] = steered->subnet[family];
	}
	for (size_t i = 0; i < nic.listed->addr_count; i++) {
		if (vnet_nic_is_settled(nic, addr_family(&nic.listed->addrs[i])))
			vnet->addrs[vnet->addr_count++] = nic.listed->addrs[i];
	}
}

static void steer(struct vnet *vnet, const struct steering *steering)
{
	bool same = steering->count == vnet->steering.count &&
		    memcmp(steering->nics, vnet->steering.nics, sizeof(steering->nics)) == 0;
	unsigned int added = 0;
	int err;

	if (same && steering->count == 1 && !vnet->steering_error)
		return;
	err = steering_apply(vnet->netlink, steering, &added);
	if (err && err != vnet->steering_error)
		log_errno(err, "cannot route the pod subnets");
	if (added && same)
		host_count_repair(vnet->agent->host, REPAIR_ROUTE, "a pod subnet's NIC");
	vnet->steering = *steering;
	vnet->steering_error = err;
}

/* A failure to route is tried again after the next reply of IMDS. */
static int step(void *context, uint64_t deadline_ns)
{
	struct vnet *vnet = context;
	struct vnet_nic nics[UPLINKS_MAX];
	struct steering steering = {};
	size_t count;

	adopt_nics(vnet);
	count = list_nics(vnet, nics);

	/* Until IMDS knows this machine, what an earlier agent set up stands. */
	if (nics[0].listed) {
		vnet->range_count = vnet->configured_count;
		vnet->addr_count = 0;
		for (size_t i = 0; i < count; i++) {
			if (nics[i].uplink)
				note_nic(vnet, nics[i], &steering);
		}
		steer(vnet, &steering);
	}
	listeners_notify(vnet->listeners);
	return RECONCILE_DONE;
}

static void mark(void *context)
{
	struct vnet *vnet = context;

	reconciler_mark(vnet->reconciler);
}

/* With one NIC there are no rules or routes to look after. */
static void on_routing_changed(void *context)
{
	struct vnet *vnet = context;

	if (vnet->steering.count > 1)
		mark(vnet);
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	on_routing_changed(context);
	return RECONCILE_DONE;
}

static void on_disturbed(int ifindex, void *context)
{
	struct vnet *vnet = context;

	for (size_t i = 0; i < vnet->steering.count; i++)
		if (vnet->steering.nics[i].ifindex == ifindex)
			on_routing_changed(vnet);
}

/* A NIC cannot lose its primary address, so a reply without one that is in use is incomplete. */
static bool is_partial(const struct imds_network *reply, void *context)
{
	const struct vnet *vnet = context;
	struct vnet_nic nics[UPLINKS_MAX];
	size_t count = list_nics(vnet, nics);

	for (size_t i = 0; i < count; i++) {
		for (enum family family = 0; nics[i].uplink && family < FAMILY_COUNT; family++) {
			const struct ip_addr *own = &nics[i].uplink->addr[family];

			if (vnet_nic_is_settled(nics[i], family) &&
			    host_has_addr(vnet->agent->host, own) &&
			    !imds_nic_has(imds_nic_by_mac(reply, nics[i].uplink->mac), own))
				return true;
		}
	}
	return false;
}

const struct pod_networks *vnet_pod_networks(const struct vnet *vnet)
{
	return &vnet->networks;
}

bool vnet_is_known(const struct vnet *vnet)
{
	return poller_network(vnet->poller);
}

const char *vnet_imds_error(const struct vnet *vnet)
{
	return poller_error(vnet->poller);
}

const char *vnet_routing_error(const struct vnet *vnet)
{
	return vnet->steering_error ? strerror(-vnet->steering_error) : NULL;
}

void vnet_hurry(struct vnet *vnet)
{
	poller_hurry(vnet->poller);
}

void vnet_listen(struct vnet *vnet, struct listener *listener)
{
	listeners_add(&vnet->listeners, listener);
}

size_t vnet_native_ranges(const struct vnet *vnet, const struct ip_prefix **out)
{
	*out = vnet->ranges;
	return vnet->range_count;
}

size_t vnet_nic_addrs(const struct vnet *vnet, const struct ip_addr **out)
{
	*out = vnet->addrs;
	return vnet->addr_count;
}

void vnet_set_published(struct vnet *vnet, const char *addresses)
{
	if (vnet->published && strcmp(vnet->published, addresses) == 0)
		return;
	free(vnet->published);
	vnet->published = must(strdup(addresses));
	listeners_notify(vnet->listeners);
}

bool vnet_is_published(const struct vnet *vnet, const struct ip_addr *addr)
{
	return !vnet->published || addr_list_has(vnet->published, addr_text(addr));
}

size_t vnet_pod_ranges(const struct agent *agent, const struct ip_prefix **out)
{
	if (!agent->vnet)
		return config_prefixes(agent->config, "podCIDRs", out);
	*out = agent->vnet->ranges;
	return agent->vnet->pod_range_count;
}

static int read_ranges(struct vnet *vnet, const struct config *config)
{
	const struct ip_prefix *pods, *native;
	size_t pod_count = config_prefixes(config, "podCIDRs", &pods);
	size_t native_count = config_prefixes(config, "vnet.ranges", &native);
	size_t subnet_count = (vnet->networks.count + UPLINKS_MAX) * FAMILY_COUNT;

	if (!pod_count)
		return fail(-EINVAL, "podCIDRs: list the subnets that pods have addresses from");
	vnet->ranges = calloc(pod_count + native_count + subnet_count, sizeof(*vnet->ranges));
	if (!vnet->ranges)
		return fail_errno(-ENOMEM, "cannot read the VNet's ranges");

	for (size_t i = 0; i < pod_count; i++)
		vnet->ranges[vnet->range_count++] = pods[i];
	for (size_t i = 0; i < vnet->networks.count; i++) {
		for (enum family family = 0; family < FAMILY_COUNT; family++) {
			if (vnet->networks.items[i].subnet[family].bits)
				vnet->ranges[vnet->range_count++] =
					vnet->networks.items[i].subnet[family];
		}
	}
	vnet->pod_range_count = vnet->range_count;
	for (size_t i = 0; i < native_count; i++)
		vnet->ranges[vnet->range_count++] = native[i];
	vnet->configured_count = vnet->range_count;
	return 0;
}

/* The node may have been in vnet mode before. */
static int remove_vnet_routing(void)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	int err = netlink_open(&netlink, NETLINK_ROUTE);

	if (!err)
		err = steering_remove(netlink);
	if (err && err != -EOPNOTSUPP)
		log_errno(err, "cannot look for the routing rules of vnet mode");
	return 0;
}

static int read_networks(const struct agent *agent, struct pod_networks *networks)
{
	struct parse_error error;

	if (pod_networks_parse(networks, config_json(agent->config, "vnet.podNetworks"), &error))
		return fail(-EINVAL, "vnet.podNetworks: %s", error.message);
	if (networks->count && agent->ipam_mode != IPAM_VNET)
		return fail(-EINVAL, "vnet.podNetworks: pod subnets need ipam: vnet");
	return 0;
}

static int vnet_check(struct agent *agent)
{
	struct pod_networks networks;

	return read_networks(agent, &networks);
}

static int vnet_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "vnet", .step = step, .verify = verify };
	static const struct host_observer observer = { .changed = mark,
						       .link_disturbed = on_disturbed,
						       .routing_changed = on_routing_changed };
	struct poller_handler handler = { is_partial, mark, NULL };
	struct pod_networks networks;
	int err = read_networks(agent, &networks);
	struct vnet *vnet;

	if (err)
		return err;
	if (agent->ipam_mode != IPAM_VNET)
		return remove_vnet_routing();

	handler.context = vnet = agent->vnet = calloc(1, sizeof(*vnet));
	if (!vnet || reconciler_new(&vnet->reconciler, agent, &ops, vnet))
		return -ENOMEM;
	vnet->agent = agent;
	vnet->networks = networks;
	err = netlink_open(&vnet->netlink, NETLINK_ROUTE);
	if (err)
		return fail_errno(err, "cannot open netlink");

	err = read_ranges(vnet, agent->config);
	if (!err)
		err = poller_open(&vnet->poller, agent,
				  config_duration_ms(agent->config, "vnet.refreshInterval"),
				  &handler);
	if (err)
		return err;
	step(vnet, NO_DEADLINE);
	return host_observe(agent->host, &observer, vnet);
}

static void vnet_close(struct agent *agent)
{
	struct vnet *vnet = take(agent->vnet);

	if (!vnet)
		return;
	poller_close(vnet->poller);
	netlink_close(vnet->netlink);
	free(vnet->ranges);
	free(vnet->published);
	free(vnet);
}

static void vnet_metrics(struct agent *agent, struct metrics *metrics)
{
	if (agent->vnet)
		poller_metrics(agent->vnet->poller, metrics);
}

const struct module vnet_module = {
	.name = "vnet",
	.keys = keys,
	.check = vnet_check,
	.open = vnet_open,
	.close = vnet_close,
	.metrics = vnet_metrics,
};
