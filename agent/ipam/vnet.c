/*
 * VNet addresses: the secondary addresses of the NIC that this node's pod network names, each a
 * block of one. Nothing is ever lost: an address that IMDS stops listing is only not given out.
 * Nor is one that weft-azure has asked to have back.
 */
#include <errno.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/datapath/datapath.h"
#include "agent/host/vnet.h"
#include "agent/ipam/source.h"
#include "agent/ipam/vnet_lease.h"
#include "lib/base/log.h"
#include "lib/kube/store/store.h"

/* Pods too, because their published addresses must not be handed out. */
#define NEEDED_KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE) | KUBE_BIT(KUBE_POD))

/* IMDS may leave an address out for a while. */
#define WITHDRAWN_PATIENCE_INTERVALS 2

struct vnet_addrs {
	struct agent *agent;
	const struct pool *pool;
	supply_publish_fn *publish;
	struct reconciler *reconciler;
	struct listener vnet_listener;
	bool synced;
	uint64_t withdrawn_since_ms; /* 0 while IMDS lists every address in use */
	struct supply supply;
	struct vnet_lease lease;
};

static const char *label_of(const void *node, const char *key)
{
	return labels_get(&((const struct kube_node *)node)->meta.labels, key);
}

static const char *annotation_of(const struct kube_node *node, const char *key)
{
	return node ? labels_get(&node->meta.annotations, key) : NULL;
}

/* Reports why a NIC cannot serve a family, if so. A node never falls back to another NIC. */
static bool check_nic(struct vnet_addrs *source, const struct pod_network *network,
		      struct vnet_nic nic, enum family family)
{
	const char *routing_error = network ? vnet_routing_error(source->agent->vnet) : NULL;
	struct supply *supply = &source->supply;

	if (!nic.listed && network)
		supply_report(
			supply, family, "PodNICMissing",
			"Recreate the node pool with a NIC in that subnet, or narrow the nodeSelector.",
			"the pod network %.60s selects this node, which has no NIC in %s",
			network->name, prefix_text(&network->subnet[FAMILY_V4]));
	else if (!nic.listed)
		supply_report(supply, family, "PodNICMissing",
			      "Name the primary NIC first in uplinks.",
			      "IMDS lists no NIC with the MAC of %s", nic.uplink->name);
	else if (!nic.uplink)
		supply_report(
			supply, family, "PodNICMissing",
			"Run DHCP on the NIC, and check that nothing has moved it into a pod.",
			"the NIC in %s, with the MAC %s, is not on the host or has no address",
			prefix_text(&nic.listed->subnet), mac_text(nic.listed->mac));
	else if (!vnet_nic_is_settled(nic, family))
		supply_report(
			supply, family, "PodNICNotConfigured",
			"Give the NIC a primary address of each family in podCIDRs, and run DHCP on it.",
			"%s holds none of the %s addresses that IMDS lists for it",
			nic.uplink->name, family_name(family));
	else if (routing_error)
		supply_report(supply, family, "PodNICNotConfigured", "Bring the node's NICs up.",
			      "cannot route the pod subnet by %s: %s", nic.uplink->name,
			      routing_error);
	else
		return true;
	return false;
}

static bool in_pod_ranges(const struct agent *agent, const struct ip_addr *addr)
{
	const struct ip_prefix *ranges;

	for (size_t i = vnet_pod_ranges(agent, &ranges); i--;) {
		if (prefix_contains(&ranges[i], addr))
			return true;
	}
	return false;
}

static size_t offer(struct vnet_addrs *source, struct vnet_nic nic, enum family family)
{
	struct prefix_list *blocks = &source->supply.blocks;
	size_t count = 0;

	for (size_t i = 0; i < nic.listed->addr_count && blocks->count < SUPPLY_BLOCKS_MAX; i++) {
		const struct ip_addr *addr = &nic.listed->addrs[i];

		if (addr_family(addr) != family || addr_equal(addr, &nic.uplink->addr[family]) ||
		    host_has_addr(source->agent->host, addr) ||
		    addr_list_has(source->lease.requested.text, addr_text(addr)))
			continue;
		count++;
		if (vnet_is_published(source->agent->vnet, addr))
			blocks->items[blocks->count++] = prefix_of_addr(addr);
		else
			source->supply.family[family].can_grow = true;
	}
	return count;
}

static const struct pod_network *network_of(const struct vnet *vnet, const struct kube_node *node)
{
	return node ? pod_networks_match(vnet_pod_networks(vnet), label_of, node) : NULL;
}

/* Returns whether the family has any address to offer. */
static bool supply_family(struct vnet_addrs *source, const struct kube_node *node,
			  enum family family)
{
	const struct vnet *vnet = source->agent->vnet;
	const struct pod_networks *networks = vnet_pod_networks(vnet);
	const struct pod_network *network = network_of(vnet, node);
	const char *refusal = annotation_of(node, ADDRESS_ERROR_KEY);
	struct vnet_nic nic = vnet_nic_for(vnet, network);
	struct supply *supply = &source->supply;
	size_t count;

	if (!node && networks->count) {
		supply_report(supply, family, "NodeMissing",
			      "Set nodeName to the name that the kubelet registers.",
			      "the cluster has no Node named %s", source->agent->node_name);
		return false;
	}
	if (!check_nic(source, network, nic, family))
		return false;

	count = offer(source, nic, family);
	if (!count && family == FAMILY_V6)
		supply_report(supply, family, "NoSecondaryAddresses",
			      "Remove the IPv6 prefix from podCIDRs, or use ipam: overlay.",
			      "%s has no secondary IPv6 address, and Azure allows a NIC none",
			      nic.uplink->name);
	else if (refusal && refusal[0])
		supply_report(supply, family, "AddressesRefused",
			      "See the Node's Events and the log of weft-azure.",
			      "weft-azure cannot add addresses: %.260s", refusal);
	else if (annotation_of(node, ADDRESS_COUNT_KEY))
		supply->family[family].can_grow = true;
	else if (!count)
		supply_report(supply, family, "NoSecondaryAddresses",
			      "Enable weft-azure, or add IP configurations to the NIC.",
			      "%s has no secondary %s address", nic.uplink->name,
			      family_name(family));

	if (count && !in_pod_ranges(source->agent, &nic.uplink->addr[family]))
		supply_report(
			supply, family, "SubnetNotInPodCIDRs", "Add the subnet to podCIDRs.",
			"podCIDRs lacks the %s subnet of %s, so a rule that denies a new pod applies "
			"only once its address is published",
			family_name(family), nic.uplink->name);
	return count;
}

static bool is_offered(const struct supply *supply, const struct ip_addr *addr)
{
	for (size_t i = 0; i < supply->blocks.count - supply->withdrawn_count; i++) {
		if (addr_equal(&supply->blocks.items[i].addr, addr))
			return true;
	}
	return false;
}

static bool is_on_a_nic(const struct vnet *vnet, const struct ip_addr *addr)
{
	const struct ip_addr *addrs;

	for (size_t i = vnet_nic_addrs(vnet, &addrs); i--;) {
		if (addr_equal(&addrs[i], addr))
			return true;
	}
	return false;
}

/* Keeps the addresses in use that are no longer offered. Returns one that no NIC has. */
static const struct ip_addr *keep_used(struct vnet_addrs *source)
{
	const struct ip_addr *addr = NULL, *withdrawn = NULL;
	struct supply *supply = &source->supply;

	while ((addr = pool_next_used(source->pool, addr))) {
		if (is_offered(supply, addr))
			continue;
		if (!withdrawn && !is_on_a_nic(source->agent->vnet, addr))
			withdrawn = addr;
		if (supply->blocks.count < SUPPLY_BLOCKS_MAX) {
			supply->blocks.items[supply->blocks.count++] = prefix_of_addr(addr);
			supply->withdrawn_count++;
		}
	}
	return withdrawn;
}

static void check_withdrawn(struct vnet_addrs *source, const struct ip_addr *addr)
{
	uint64_t patience_ms = WITHDRAWN_PATIENCE_INTERVALS *
			       config_duration_ms(source->agent->config, "vnet.refreshInterval");

	if (!addr) {
		source->withdrawn_since_ms = 0;
	} else if (!source->withdrawn_since_ms) {
		source->withdrawn_since_ms = monotonic_ms();
		vnet_hurry(source->agent->vnet);
	} else if (monotonic_ms() - source->withdrawn_since_ms >= patience_ms) {
		supply_report(&source->supply, addr_family(addr), "AddressWithdrawn",
			      "Put the address back on the NIC, or delete the pod.",
			      "a pod has the address %s, which IMDS no longer lists",
			      addr_text(addr));
	}
}

/* Tells weft-azure which of the requested addresses it may take, and which the NIC has lost. */
static void answer_controller(struct vnet_addrs *source, const struct kube_node *node)
{
	const struct vnet *vnet = source->agent->vnet;
	struct vnet_nic nic = vnet_nic_for(vnet, network_of(vnet, node));
	const char *count = annotation_of(node, ADDRESS_COUNT_KEY);
	struct addr_list released = {}, missing = {};
	const struct ip_addr *addr = NULL;
	char missing_from[ADDR_TEXT_SIZE] = "";
	size_t listed = 0;

	/* Until this agent is live, an older one that knows of no agreement may yet come back. */
	if (!count || !nic.listed || !datapath_is_live(source->agent->datapath))
		return;
	while ((addr = pool_next_used(source->pool, addr))) {
		if (prefix_contains(&nic.listed->subnet, addr) && !imds_nic_has(nic.listed, addr))
			addr_list_add(&missing, addr_text(addr));
	}
	for (size_t i = 0; i < nic.listed->addr_count; i++) {
		struct ip_prefix block = prefix_of_addr(&nic.listed->addrs[i]);

		listed += prefix_family(&block) == FAMILY_V4;
		if (addr_list_has(source->lease.requested.text, addr_text(&block.addr)) &&
		    !pool_count_used(source->pool, &block) &&
		    !host_has_addr(source->agent->host, &block.addr))
			addr_list_add(&released, addr_text(&block.addr));
	}
	if (listed == 1 && strcmp(count, "0") != 0)
		addr_list_add(&missing, MISSING_ALL);
	if (*missing.text && nic.uplink)
		addr_format(missing_from, &nic.uplink->addr[FAMILY_V4]);
	vnet_lease_write(&source->lease, node, released.text, missing.text, missing_from);
}

static int step(void *context, uint64_t deadline_ns)
{
	struct vnet_addrs *source = context;
	struct agent *agent = source->agent;
	const struct kube_node *node = store_node(agent->store, agent->node_name);
	const char *imds_error = vnet_imds_error(agent->vnet);
	bool known = vnet_is_known(agent->vnet);
	struct supply *supply = &source->supply;
	const struct ip_addr *withdrawn;
	const struct ip_prefix *ranges;

	if (!source->synced)
		return RECONCILE_DONE;
	vnet_lease_read(&source->lease, node);
	*supply = (struct supply){ .origin = "imds" };
	for (size_t i = config_prefixes(agent->config, "podCIDRs", &ranges); i--;)
		supply->family[prefix_family(&ranges[i])].served = true;

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (!supply->family[family].served)
			continue;
		if (imds_error)
			supply_report(
				supply, family, "IMDSUnavailable",
				"Check that the host reaches 169.254.169.254, and that nothing else "
				"on it uses up the five requests a second.",
				"cannot read the NIC's addresses from IMDS: %.250s", imds_error);
		if (!known)
			supply->family[family].can_grow = true;
		else if (!supply_family(source, node, family))
			vnet_hurry(agent->vnet);
	}
	withdrawn = keep_used(source);
	check_withdrawn(source, known ? withdrawn : NULL);
	source->publish(agent->ipam, supply);
	answer_controller(source, node);
	return RECONCILE_DONE;
}

static void mark(void *context)
{
	struct vnet_addrs *source = context;

	reconciler_mark(source->reconciler);
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct vnet_addrs *source = context;

	if (strcmp((new ? new : old)->name, source->agent->node_name) != 0)
		return;
	if (annotation_of(kube_as_node(old), ADDRESS_COUNT_KEY) !=
	    annotation_of(kube_as_node(new), ADDRESS_COUNT_KEY))
		vnet_hurry(source->agent->vnet);
	mark(source);
}

static void on_batch(void *context)
{
	struct vnet_addrs *source = context;

	if (source->synced || !store_synced(source->agent->store, NEEDED_KINDS))
		return;
	source->synced = true;
	mark(source);
}

static void vnet_source_want(void *state, enum family family, bool more)
{
	struct vnet_addrs *source = state;

	if (more)
		vnet_hurry(source->agent->vnet);
	else if (source->supply.withdrawn_count)
		mark(source);
}

static void vnet_source_close(void *state)
{
	struct vnet_addrs *source = state;

	cluster_cancel(source->agent->cluster, &source->lease);
	store_unsubscribe(source->agent->store, source);
	free(source);
}
DEFINE_AUTO(struct vnet_addrs *, vnet_source_close)

static int vnet_source_open(void **out, struct agent *agent, const struct pool *pool,
			    supply_publish_fn *publish)
{
	static const struct reconciler_ops ops = { .name = "VNet addresses", .step = step };
	AUTO(vnet_source_close) struct vnet_addrs *source = calloc(1, sizeof(*source));
	const struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE), on_change, on_batch,
						     source };

	if (!source)
		return fail_errno(-ENOMEM, "cannot follow the NIC's addresses");
	source->agent = agent;
	source->pool = pool;
	source->publish = publish;
	if (reconciler_new(&source->reconciler, agent, &ops, source) ||
	    store_subscribe(agent->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot follow the NIC's addresses");
	source->lease.agent = agent;
	source->lease.reconciler = source->reconciler;
	source->vnet_listener = (struct listener){ mark, source, NULL };
	vnet_listen(agent->vnet, &source->vnet_listener);
	on_batch(source);
	*out = take(source);
	return 0;
}

const struct ipam_source vnet_source = {
	.open = vnet_source_open,
	.close = vnet_source_close,
	.want = vnet_source_want,
	.unit = "address for pods",
	.awaited = "waiting for IMDS to list one",
	.remedy_when_full = "Enable weft-azure, or add IP configurations to the NIC.",
};
