#include "agent/host/snapshot.h"

#include <errno.h>
#include <fnmatch.h>
#include <net/if_arp.h>
#include <string.h>

#include "lib/base/array.h"
#include "lib/linux/raised_mtu.h"
#include "weft/link.h"

/* kube-proxy in IPVS mode binds every Service's address there, and leaves them when it goes. */
#define IPVS_LINK "kube-ipvs0"

#define ARPHRD_IP6GRE 823 /* glibc lacks it */

struct scan {
	struct netlink *netlink;
	const struct snapshot_hints *hints;
	struct snapshot snapshot;
	struct address_info *addresses;
	size_t address_count;
	struct route_info *routes; /* the unicast ones that are not Weft's */
	size_t route_count;
	int ipvs_ifindex;
};

static void auto_scan_clear(struct scan *scan)
{
	free(scan->addresses);
	free(scan->routes);
	snapshot_clear(&scan->snapshot);
}

void snapshot_clear(struct snapshot *snapshot)
{
	free(snapshot->addrs);
	free(snapshot->others);
	memset(snapshot, 0, sizeof(*snapshot));
}

static int compare_addrs(const void *a, const void *b)
{
	return addr_compare(a, b);
}

bool snapshot_has_addr(const struct snapshot *snapshot, const struct ip_addr *addr)
{
	return snapshot->addr_count &&
	       bsearch(addr, snapshot->addrs, snapshot->addr_count, sizeof(*addr), compare_addrs);
}

const struct host_uplink *snapshot_uplink(const struct snapshot *snapshot, int ifindex)
{
	for (size_t i = 0; i < snapshot->uplink_count; i++)
		if (snapshot->uplinks[i].ifindex == ifindex)
			return &snapshot->uplinks[i];
	return NULL;
}

const struct host_uplink *snapshot_other_link(const struct snapshot *snapshot, int ifindex)
{
	for (size_t i = 0; i < snapshot->other_count; i++)
		if (snapshot->others[i].ifindex == ifindex)
			return &snapshot->others[i];
	return NULL;
}

static bool uplink_equal(const struct host_uplink *a, const struct host_uplink *b)
{
	return a->ifindex == b->ifindex && a->mtu == b->mtu && strcmp(a->name, b->name) == 0 &&
	       memcmp(a->mac, b->mac, sizeof(a->mac)) == 0 &&
	       memcmp(a->addr, b->addr, sizeof(a->addr)) == 0;
}

bool snapshot_equal(const struct snapshot *a, const struct snapshot *b)
{
	if (a->uplink_count != b->uplink_count || a->other_count != b->other_count ||
	    a->addr_count != b->addr_count || memcmp(a->addr, b->addr, sizeof(a->addr)) != 0)
		return false;
	for (size_t i = 0; i < a->uplink_count; i++)
		if (!uplink_equal(&a->uplinks[i], &b->uplinks[i]))
			return false;
	for (size_t i = 0; i < a->other_count; i++)
		if (!uplink_equal(&a->others[i], &b->others[i]))
			return false;
	return !a->addr_count || memcmp(a->addrs, b->addrs, a->addr_count * sizeof(*a->addrs)) == 0;
}

static int keep_address(const struct address_info *address, void *context)
{
	const struct ip_addr *addr = &address->prefix.addr;
	struct scan *scan = context;

	if (address->ifindex == scan->ipvs_ifindex)
		return 0;
	/* Until duplicate detection has passed it, an address can neither send nor receive. */
	if ((!addr_is_v4(addr) && addr_is_link_local(addr)) ||
	    address->flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED))
		return 0;
	return array_push(scan->addresses, scan->address_count, *address) ? 0 : -ENOMEM;
}

static int list_addresses(struct scan *scan)
{
	struct snapshot *snapshot = &scan->snapshot;
	struct link_info ipvs;
	int err;

	if (link_find(scan->netlink, IPVS_LINK, &ipvs) == 0)
		scan->ipvs_ifindex = ipvs.ifindex;
	err = address_each(scan->netlink, keep_address, scan);
	if (err)
		return err;
	snapshot->addrs = calloc(scan->address_count + 1, sizeof(*snapshot->addrs));
	if (!snapshot->addrs)
		return -ENOMEM;

	for (size_t i = 0; i < scan->address_count; i++)
		snapshot->addrs[snapshot->addr_count++] = scan->addresses[i].prefix.addr;
	qsort(snapshot->addrs, snapshot->addr_count, sizeof(*snapshot->addrs), compare_addrs);
	return 0;
}

static int keep_route(const struct route_info *route, void *context)
{
	const struct ip_addr *dst = &route->dst.addr;
	struct scan *scan = context;

	if (route->type != RTN_UNICAST || route->protocol == RTPROT_WEFT ||
	    route->table == RT_TABLE_LOCAL || (!addr_is_v4(dst) && addr_is_link_local(dst)))
		return 0;
	return array_push(scan->routes, scan->route_count, *route) ? 0 : -ENOMEM;
}

static bool can_be_source(const struct address_info *address)
{
	return address->scope == RT_SCOPE_UNIVERSE && !addr_is_link_local(&address->prefix.addr);
}

/* Prefers the Node's InternalIP, then the address in use, then the first that is not secondary. */
static struct ip_addr address_on(const struct scan *scan, int ifindex, enum family family)
{
	const struct host_uplink *before = snapshot_uplink(scan->hints->previous, ifindex);
	struct ip_addr best = before ? before->addr[family] : (struct ip_addr){};
	int best_rank = 0;

	for (size_t i = 0; i < scan->address_count; i++) {
		const struct address_info *address = &scan->addresses[i];
		const struct ip_addr *addr = &address->prefix.addr;
		int rank = address->flags & (IFA_F_SECONDARY | IFA_F_DEPRECATED) ? 1 : 2;

		if (address->ifindex != ifindex || addr_family(addr) != family ||
		    !can_be_source(address))
			continue;
		if (before && addr_equal(addr, &before->addr[family]))
			rank = 3;
		if (addr_equal(addr, &scan->hints->internal_ip[family]))
			rank = 4;
		if (rank > best_rank) {
			best = *addr;
			best_rank = rank;
		}
	}
	return best;
}

/* The kinds of link to which every supported kernel redirects a packet without its header. */
static bool is_headerless(const struct link_info *link)
{
	switch (link->type) {
	case ARPHRD_NONE:
	case ARPHRD_RAWIP:
	case ARPHRD_TUNNEL:
	case ARPHRD_TUNNEL6:
	case ARPHRD_SIT:
	case ARPHRD_IPGRE:
	case ARPHRD_IP6GRE:
		return true;
	default:
		return false;
	}
}

/* Why the programs cannot go on a link, as the rest of a sentence about it; or NULL. */
static const char *refusal(const struct link_info *link)
{
	static const uint8_t none[MAC_SIZE], gateway[MAC_SIZE] = GATEWAY_MAC;

	if (link->master)
		return "belongs to another interface, as a bridge's port or a VF does";
	if (link->flags & IFF_LOOPBACK || !strcmp(link->kind, "dummy") ||
	    !strcmp(link->kind, "vrf"))
		return "leads to no other host";
	if (strncmp(link->name, WIREGUARD_DEVICE_PREFIX, strlen(WIREGUARD_DEVICE_PREFIX)) == 0)
		return "is one of Weft's own";
	if (is_headerless(link))
		return NULL;
	if (link->type != ARPHRD_ETHER || memcmp(link->mac, none, MAC_SIZE) == 0)
		return "carries neither Ethernet frames nor bare IP packets";
	return memcmp(link->mac, gateway, MAC_SIZE) == 0 ? "is one of Weft's own" : NULL;
}

static struct host_uplink describe_link(const struct scan *scan, const struct link_info *link)
{
	struct host_uplink out = { .ifindex = link->ifindex, .mtu = link->mtu };
	uint32_t former_mtu = link_former_mtu(link);

	if (former_mtu && former_mtu < link->mtu)
		out.mtu = former_mtu;
	memcpy(out.name, link->name, sizeof(out.name));
	if (!is_headerless(link))
		memcpy(out.mac, link->mac, sizeof(out.mac));
	for (enum family family = 0; family < FAMILY_COUNT; family++)
		out.addr[family] = address_on(scan, link->ifindex, family);
	return out;
}

static void add_link(struct scan *scan, const struct link_info *link)
{
	struct snapshot *snapshot = &scan->snapshot;

	if (snapshot->uplink_count < UPLINKS_MAX && !snapshot_uplink(snapshot, link->ifindex) &&
	    !refusal(link))
		snapshot->uplinks[snapshot->uplink_count++] = describe_link(scan, link);
}

/* Adds the link unless it has any of these flags. */
static void add_ifindex(struct scan *scan, int ifindex, unsigned int unwanted)
{
	struct link_info link;

	if (!snapshot_uplink(&scan->snapshot, ifindex) &&
	    link_get(scan->netlink, ifindex, &link) == 0 && !(link.flags & unwanted))
		add_link(scan, &link);
}

static void add_links_with_node_address(struct scan *scan, unsigned int unwanted)
{
	for (enum family family = 0; family < FAMILY_COUNT; family++)
		for (size_t i = 0; i < scan->address_count; i++)
			if (addr_equal(&scan->addresses[i].prefix.addr,
				       &scan->hints->internal_ip[family]))
				add_ifindex(scan, scan->addresses[i].ifindex, unwanted);
}

static void add_first_with_address(struct scan *scan, unsigned int unwanted)
{
	for (size_t i = 0; i < scan->address_count && !scan->snapshot.uplink_count; i++)
		if (can_be_source(&scan->addresses[i]))
			add_ifindex(scan, scan->addresses[i].ifindex, unwanted);
}

/* A VPN's default route does not make an uplink, since pods would then skip the VPN's firewall. */
static void detect_uplinks(struct scan *scan)
{
	const unsigned int vpn = IFF_NOARP | IFF_POINTOPOINT;
	const struct snapshot *previous = scan->hints->previous;

	/* A tunnel may borrow the address of the NIC that it runs over. */
	add_links_with_node_address(scan, vpn);
	if (!scan->snapshot.uplink_count)
		add_links_with_node_address(scan, 0);

	for (size_t i = 0; i < previous->uplink_count; i++)
		add_ifindex(scan, previous->uplinks[i].ifindex, i ? vpn : 0);

	/* The kernel lists IPv4 first, and the routes to one destination by metric. */
	for (size_t i = 0; i < scan->route_count; i++)
		if (scan->routes[i].table == RT_TABLE_MAIN && !prefix_length(&scan->routes[i].dst))
			add_ifindex(scan, scan->routes[i].ifindex, vpn);

	add_first_with_address(scan, vpn);
	add_first_with_address(scan, 0);
}

static void find_named_uplinks(struct scan *scan)
{
	struct link_info link;

	for (size_t i = 0; i < scan->hints->name_count; i++) {
		bool exists = link_find(scan->netlink, scan->hints->names[i], &link) == 0;

		scan->snapshot.refusals[i] = exists ? refusal(&link) : "is missing";
		if (exists)
			add_link(scan, &link);
		if (!scan->snapshot.uplink_count)
			return;
	}
}

static bool is_ignored(const struct snapshot_hints *hints, const struct link_info *link)
{
	for (size_t i = 0; i < hints->ignored_count; i++)
		if (fnmatch(hints->ignored[i], link->name, 0) == 0)
			return true;
	return false;
}

/* A veth with no address and a route to one host leads to a pod of another plugin. */
static int add_other_link(struct scan *scan, int ifindex, bool by_host_route)
{
	struct snapshot *snapshot = &scan->snapshot;
	struct link_info link;

	if (snapshot_uplink(snapshot, ifindex) || snapshot_other_link(snapshot, ifindex) ||
	    link_get(scan->netlink, ifindex, &link) || refusal(&link) ||
	    is_ignored(scan->hints, &link) || (by_host_route && !strcmp(link.kind, "veth")))
		return 0;
	if (!array_push(snapshot->others, snapshot->other_count, describe_link(scan, &link)))
		return -ENOMEM;
	return 0;
}

static int compare_links(const void *left, const void *right)
{
	const struct host_uplink *a = left, *b = right;

	return a->ifindex - b->ifindex;
}

static int find_other_links(struct scan *scan)
{
	struct snapshot *snapshot = &scan->snapshot;
	int err = 0;

	for (size_t i = 0; !err && i < scan->address_count; i++)
		err = add_other_link(scan, scan->addresses[i].ifindex, false);
	for (size_t i = 0; !err && i < scan->route_count; i++)
		err = add_other_link(scan, scan->routes[i].ifindex,
				     scan->routes[i].dst.bits == ADDR_BITS);
	array_sort(snapshot->others, snapshot->other_count, compare_links);
	return err;
}

/* A VF has its NIC's MAC, and for a moment after it appears it has no master. */
static int add_wanted_link(const struct link_info *link, void *context)
{
	struct scan *scan = context;
	const struct mac_list *wanted = scan->hints->wanted;
	bool has_address = false;

	for (size_t i = 0; i < scan->address_count; i++)
		has_address |= scan->addresses[i].ifindex == link->ifindex;
	if (!has_address && !snapshot_uplink(scan->hints->previous, link->ifindex))
		return 0;
	for (size_t i = 0; i < wanted->count; i++)
		if (memcmp(wanted->items[i], link->mac, MAC_SIZE) == 0)
			add_link(scan, link);
	return 0;
}

static bool has_source_addr(const struct scan *scan, const struct ip_addr *addr)
{
	for (size_t i = 0; i < scan->address_count; i++)
		if (addr_equal(&scan->addresses[i].prefix.addr, addr) &&
		    can_be_source(&scan->addresses[i]))
			return true;
	return false;
}

int snapshot_take(struct snapshot *out, struct netlink *netlink, const struct snapshot_hints *hints)
{
	AUTO(scan_clear) struct scan scan = { .netlink = netlink, .hints = hints };
	int err = list_addresses(&scan);

	if (!err)
		err = route_each(netlink, keep_route, &scan);
	if (!err && hints->name_count)
		find_named_uplinks(&scan);
	else if (!err)
		detect_uplinks(&scan);
	if (!err && scan.snapshot.uplink_count && hints->wanted->count)
		err = link_each(netlink, add_wanted_link, &scan);
	if (!err)
		err = find_other_links(&scan);
	memcpy(out->refusals, scan.snapshot.refusals, sizeof(out->refusals));
	if (err || !scan.snapshot.uplink_count)
		return err ?: -ENODEV;

	for (enum family family = 0; family < FAMILY_COUNT; family++)
		scan.snapshot.addr[family] = has_source_addr(&scan, &hints->internal_ip[family])
						     ? hints->internal_ip[family]
						     : scan.snapshot.uplinks[0].addr[family];

	*out = scan.snapshot;
	scan.snapshot = (struct snapshot){};
	return 0;
}
