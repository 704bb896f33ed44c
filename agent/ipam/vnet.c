/*
 * VNet addresses: the secondary addresses of the NIC that this node's pod network names, each a
 * block of one. Nothing is ever lost: an address that IMDS stops listing is only not given out.
 */
#include <errno.h>
#include <event2/event.h>
#include <stdarg.h>
#include <string.h>

#include "lib/kube/store/store.h"
#include "agent/ipam/source.h"
#include "agent/host/vnet.h"
#include "lib/base/log.h"

/* Pods too, because their published addresses must not be handed out. */
#define NEEDED_KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_POD))

/* IMDS may leave an address out for a while. */
#define WITHDRAWN_PATIENCE_INTERVALS 2

struct stock {
	struct agent *agent;
	const struct pool *pool;
	struct event *stale;
	bool synced;
	uint64_t withdrawn_since_ms; /* 0 while IMDS lists every address in use */
	struct supply supply;
};

/* The first problem of a family stands. */
static void PRINTF(5, 6) report(struct supply *supply, enum family family, const char *reason,
				const char *remedy, const char *format, ...)
{
	struct supply_problem *problem = &supply->family[family].problem;
	va_list arguments;

	if (problem->reason)
		return;
	problem->reason = reason;
	problem->remedy = remedy;
	va_start(arguments, format);
	vsnprintf(problem->text, sizeof(problem->text), format, arguments);
	va_end(arguments);
}

static const char *label_of(const void *node, const char *key)
{
	return labels_get(&((const struct kube_node *)node)->meta.labels, key);
}

static const char *annotation_of(const struct kube_node *node, const char *key)
{
	return node ? labels_get(&node->meta.annotations, key) : NULL;
}

/* Reports why a NIC cannot serve a family, if so. A node never falls back to another NIC. */
static bool check_nic(struct stock *stock, const struct pod_network *network, struct vnet_nic nic,
		      enum family family)
{
	const char *routing_error = network ? vnet_routing_error(stock->agent->vnet) : NULL;
	struct supply *supply = &stock->supply;

	if (!nic.listed && network)
		report(supply, family, "PodNICMissing",
		       "Recreate the node pool with a NIC in that subnet, or narrow the nodeSelector.",
		       "the pod network %.60s selects this node, which has no NIC in %s",
		       network->name, prefix_text(&network->subnet[FAMILY_V4]));
	else if (!nic.listed)
		report(supply, family, "PodNICMissing", "Name the primary NIC first in uplinks.",
		       "IMDS lists no NIC with the MAC of %s", nic.uplink->name);
	else if (!nic.uplink)
		report(supply, family, "PodNICMissing",
		       "Run DHCP on the NIC, and check that nothing has moved it into a pod.",
		       "the NIC in %s, with the MAC %s, is not on the host or has no address",
		       prefix_text(&nic.listed->subnet), mac_text(nic.listed->mac));
	else if (!vnet_nic_is_settled(nic, family))
		report(supply, family, "PodNICNotConfigured",
		       "Give the NIC a primary address of each family in podCIDRs, and run DHCP on it.",
		       "%s holds none of the %s addresses that IMDS lists for it", nic.uplink->name,
		       family_name(family));
	else if (routing_error)
		report(supply, family, "PodNICNotConfigured", "Bring the node's NICs up.",
		       "cannot route the pod subnet by %s: %s", nic.uplink->name, routing_error);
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

static size_t offer(struct stock *stock, struct vnet_nic nic, enum family family)
{
	struct prefix_list *blocks = &stock->supply.blocks;
	size_t before = blocks->count;

	for (size_t i = 0; i < nic.listed->addr_count && blocks->count < SUPPLY_BLOCKS_MAX; i++) {
		const struct ip_addr *addr = &nic.listed->addrs[i];

		if (addr_family(addr) == family && !addr_equal(addr, &nic.uplink->addr[family]) &&
		    !host_has_addr(stock->agent->host, addr))
			blocks->items[blocks->count++] = prefix_of_addr(addr);
	}
	return blocks->count - before;
}

/* Returns whether the family has any address to offer. */
static bool supply_family(struct stock *stock, const struct kube_node *node, enum family family)
{
	const struct vnet *vnet = stock->agent->vnet;
	const struct pod_networks *networks = vnet_pod_networks(vnet);
	const struct pod_network *network =
		node ? pod_networks_match(networks, label_of, node) : NULL;
	const char *refusal = annotation_of(node, ADDRESS_ERROR_KEY);
	struct vnet_nic nic = vnet_nic_for(vnet, network);
	struct supply *supply = &stock->supply;
	size_t count;

	if (!node && networks->count) {
		report(supply, family, "NodeMissing",
		       "Set nodeName to the name that the kubelet registers.",
		       "the cluster has no Node named %s", stock->agent->node_name);
		return false;
	}
	if (!check_nic(stock, network, nic, family))
		return false;

	count = offer(stock, nic, family);
	if (refusal && refusal[0])
		report(supply, family, "AddressesRefused",
		       "See the Node's Events and the log of weft-azure.",
		       "weft-azure cannot add addresses: %.260s", refusal);
	else if (annotation_of(node, ADDRESS_COUNT_KEY))
		supply->family[family].can_grow = true;
	else if (!count)
		report(supply, family, "NoSecondaryAddresses",
		       "Enable weft-azure, or add IP configurations to the NIC.",
		       "%s has no secondary %s address", nic.uplink->name, family_name(family));

	if (count && !in_pod_ranges(stock->agent, &nic.uplink->addr[family]))
		report(supply, family, "SubnetNotInPodCIDRs", "Add the subnet to podCIDRs.",
		       "podCIDRs lacks the %s subnet of %s, so a rule that denies a new pod applies "
		       "only once its address is published",
		       family_name(family), nic.uplink->name);
	return count;
}

static bool is_offered(const struct supply *supply, const struct ip_addr *addr)
{
	for (size_t i = 0; i < supply->blocks.count - supply->closed_count; i++) {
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

/* Keeps the addresses that pods hold and that are no longer offered. Returns one that no NIC has.
 */
static const struct ip_addr *keep_used(struct stock *stock)
{
	const struct ip_addr *addr = NULL, *withdrawn = NULL;
	struct supply *supply = &stock->supply;

	while ((addr = pool_next_used(stock->pool, addr))) {
		if (is_offered(supply, addr))
			continue;
		if (!withdrawn && !is_on_a_nic(stock->agent->vnet, addr))
			withdrawn = addr;
		if (supply->blocks.count < SUPPLY_BLOCKS_MAX) {
			supply->blocks.items[supply->blocks.count++] = prefix_of_addr(addr);
			supply->closed_count++;
		}
	}
	return withdrawn;
}

static void check_withdrawn(struct stock *stock, const struct ip_addr *addr)
{
	uint64_t patience_ms = WITHDRAWN_PATIENCE_INTERVALS *
			       config_duration_ms(stock->agent->config, "vnet.refreshInterval");

	if (!addr) {
		stock->withdrawn_since_ms = 0;
	} else if (!stock->withdrawn_since_ms) {
		stock->withdrawn_since_ms = monotonic_ms();
		vnet_hurry(stock->agent->vnet);
	} else if (monotonic_ms() - stock->withdrawn_since_ms >= patience_ms) {
		report(&stock->supply, addr_family(addr), "AddressWithdrawn",
		       "Put the address back on the NIC, or delete the pod.",
		       "a pod has the address %s, which IMDS no longer lists", addr_text(addr));
	}
}

static void on_stale(evutil_socket_t fd, short what, void *context)
{
	struct stock *stock = context;
	struct agent *agent = stock->agent;
	const struct kube_node *node = store_node(agent->store, agent->node_name);
	const char *imds_error = vnet_imds_error(agent->vnet);
	bool known = vnet_is_known(agent->vnet);
	struct supply *supply = &stock->supply;
	const struct ip_addr *withdrawn;
	const struct ip_prefix *ranges;

	if (!stock->synced)
		return;
	*supply = (struct supply){ .origin = "imds" };
	for (size_t i = config_prefixes(agent->config, "podCIDRs", &ranges); i--;)
		supply->family[prefix_family(&ranges[i])].served = true;

	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (!supply->family[family].served)
			continue;
		if (imds_error)
			report(supply, family, "IMDSUnavailable",
			       "Check that the host reaches 169.254.169.254, and that nothing else "
			       "on it uses up the five requests a second.",
			       "cannot read the NIC's addresses from IMDS: %.250s", imds_error);
		if (!known)
			supply->family[family].can_grow = true;
		else if (!supply_family(stock, node, family))
			vnet_hurry(agent->vnet);
	}
	withdrawn = keep_used(stock);
	check_withdrawn(stock, known ? withdrawn : NULL);
	ipam_publish(agent->ipam, supply);
}

static void schedule(void *context)
{
	struct stock *stock = context;

	event_active(stock->stale, 0, 0);
}

static void on_change(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct stock *stock = context;

	if (strcmp((new ? new : old)->name, stock->agent->node_name) != 0)
		return;
	if (annotation_of(kube_as_node(old), ADDRESS_COUNT_KEY) !=
	    annotation_of(kube_as_node(new), ADDRESS_COUNT_KEY))
		vnet_hurry(stock->agent->vnet);
	schedule(stock);
}

static void on_batch(void *context)
{
	struct stock *stock = context;

	if (stock->synced || !store_synced(stock->agent->store, NEEDED_KINDS))
		return;
	stock->synced = true;
	schedule(stock);
}

static void stock_want(void *source, enum family family, bool more)
{
	struct stock *stock = source;

	if (more)
		vnet_hurry(stock->agent->vnet);
	else if (stock->supply.closed_count)
		schedule(stock);
}

static void stock_close(void *source)
{
	struct stock *stock = source;

	vnet_listen(stock->agent->vnet, NULL, NULL);
	store_unsubscribe(stock->agent->store, stock);
	if (stock->stale)
		event_free(stock->stale);
	free(stock);
}
DEFINE_AUTO(struct stock *, stock_close)

static int stock_open(void **out, struct agent *agent, const struct pool *pool)
{
	AUTO(stock_close) struct stock *stock = calloc(1, sizeof(*stock));
	const struct store_subscriber subscriber = { KUBE_BIT(KUBE_NODE), on_change, on_batch,
						     stock };

	if (!stock)
		return fail_errno(-ENOMEM, "cannot follow the NIC's addresses");
	stock->agent = agent;
	stock->pool = pool;
	stock->stale = evtimer_new(agent->base, on_stale, stock);
	if (!stock->stale || store_subscribe(agent->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot follow the NIC's addresses");
	vnet_listen(agent->vnet, schedule, stock);
	on_batch(stock);
	*out = take(stock);
	return 0;
}

const struct ipam_source vnet_source = {
	.open = stock_open,
	.close = stock_close,
	.want = stock_want,
	.unit = "address for pods",
	.awaited = "waiting for IMDS to list one",
	.remedy_when_full = "Enable weft-azure, or add IP configurations to the NIC.",
};
