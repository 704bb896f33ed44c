#include "agent/node/survey.h"

#include <errno.h>
#include <string.h>

#include "weft/link.h"

/* kube-proxy in IPVS mode binds every Service's address there, and leaves them when it goes. */
#define IPVS_LINK "kube-ipvs0"

struct scan {
	struct netlink *netlink;
	const struct survey_hints *hints;
	struct survey survey;
	struct address_info *addresses;
	size_t address_count;
	int ipvs_ifindex;
};

static void auto_scan_clear(struct scan *scan)
{
	free(scan->addresses);
	survey_clear(&scan->survey);
}

void survey_clear(struct survey *survey)
{
	free(survey->addrs);
	memset(survey, 0, sizeof(*survey));
}

static int compare_addrs(const void *a, const void *b)
{
	return addr_compare(a, b);
}

bool survey_has_addr(const struct survey *survey, const struct ip_addr *addr)
{
	return survey->addr_count &&
	       bsearch(addr, survey->addrs, survey->addr_count, sizeof(*addr), compare_addrs);
}

const struct host_uplink *survey_uplink(const struct survey *survey, int ifindex)
{
	for (size_t i = 0; i < survey->uplink_count; i++)
		if (survey->uplinks[i].ifindex == ifindex)
			return &survey->uplinks[i];
	return NULL;
}

static bool uplink_equal(const struct host_uplink *a, const struct host_uplink *b)
{
	return a->ifindex == b->ifindex && a->mtu == b->mtu && strcmp(a->name, b->name) == 0 &&
	       memcmp(a->mac, b->mac, sizeof(a->mac)) == 0 &&
	       memcmp(a->addr, b->addr, sizeof(a->addr)) == 0;
}

bool survey_equal(const struct survey *a, const struct survey *b)
{
	if (a->uplink_count != b->uplink_count || a->addr_count != b->addr_count ||
	    memcmp(a->addr, b->addr, sizeof(a->addr)) != 0)
		return false;
	for (size_t i = 0; i < a->uplink_count; i++)
		if (!uplink_equal(&a->uplinks[i], &b->uplinks[i]))
			return false;
	return !a->addr_count || memcmp(a->addrs, b->addrs, a->addr_count * sizeof(*a->addrs)) == 0;
}

static int keep_address(const struct address_info *address, void *context)
{
	const struct ip_addr *addr = &address->prefix.addr;
	struct scan *scan = context;
	struct address_info *list;

	if (address->ifindex == scan->ipvs_ifindex)
		return 0;
	/* Until duplicate detection has passed it, an address can neither send nor receive. */
	if ((!addr_is_v4(addr) && addr_is_link_local(addr)) ||
	    address->flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED))
		return 0;
	list = reallocarray(scan->addresses, scan->address_count + 1, sizeof(*list));
	if (!list)
		return -ENOMEM;
	list[scan->address_count++] = *address;
	scan->addresses = list;
	return 0;
}

static int list_addresses(struct scan *scan)
{
	struct survey *survey = &scan->survey;
	struct link_info ipvs;
	int err;

	if (link_find(scan->netlink, IPVS_LINK, &ipvs) == 0)
		scan->ipvs_ifindex = ipvs.ifindex;
	err = address_each(scan->netlink, keep_address, scan);
	if (err)
		return err;
	survey->addrs = calloc(scan->address_count + 1, sizeof(*survey->addrs));
	if (!survey->addrs)
		return -ENOMEM;

	for (size_t i = 0; i < scan->address_count; i++)
		survey->addrs[survey->addr_count++] = scan->addresses[i].prefix.addr;
	qsort(survey->addrs, survey->addr_count, sizeof(*survey->addrs), compare_addrs);
	return 0;
}

static bool can_be_source(const struct address_info *address)
{
	return address->scope == RT_SCOPE_UNIVERSE && !addr_is_link_local(&address->prefix.addr);
}

/* The one that other nodes know, else the one in use, else the first that is not secondary. */
static struct ip_addr address_on(const struct scan *scan, int ifindex, enum family family)
{
	const struct host_uplink *before = survey_uplink(scan->hints->previous, ifindex);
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
		if (addr_equal(addr, &scan->hints->known_as[family]))
			rank = 4;
		if (rank > best_rank) {
			best = *addr;
			best_rank = rank;
		}
	}
	return best;
}

/* The dataplane writes Ethernet headers. A link with a master, such as a VF, is not the host's. */
static bool can_be_uplink(const struct link_info *link)
{
	static const uint8_t none[MAC_SIZE], gateway[MAC_SIZE] = GATEWAY_MAC;

	return !link->master && !(link->flags & (IFF_LOOPBACK | IFF_NOARP | IFF_POINTOPOINT)) &&
	       memcmp(link->mac, none, MAC_SIZE) != 0 && memcmp(link->mac, gateway, MAC_SIZE) != 0;
}

static void add_link(struct scan *scan, const struct link_info *link)
{
	struct survey *survey = &scan->survey;
	struct host_uplink *uplink;

	if (survey->uplink_count == UPLINKS_MAX || survey_uplink(survey, link->ifindex) ||
	    !can_be_uplink(link))
		return;

	uplink = &survey->uplinks[survey->uplink_count++];
	uplink->ifindex = link->ifindex;
	uplink->mtu = link->mtu;
	memcpy(uplink->name, link->name, sizeof(uplink->name));
	memcpy(uplink->mac, link->mac, sizeof(uplink->mac));
	for (enum family family = 0; family < FAMILY_COUNT; family++)
		uplink->addr[family] = address_on(scan, link->ifindex, family);
}

static void add_ifindex(struct scan *scan, int ifindex)
{
	struct link_info link;

	if (!survey_uplink(&scan->survey, ifindex) && link_get(scan->netlink, ifindex, &link) == 0)
		add_link(scan, &link);
}

/* The kernel lists IPv4 first, and the routes to one destination by metric. */
static int add_default_route(const struct route_info *route, void *scan)
{
	if (route->table == RT_TABLE_MAIN && route->type == RTN_UNICAST &&
	    prefix_length(&route->dst) == 0)
		add_ifindex(scan, route->ifindex);
	return 0;
}

static int detect_uplinks(struct scan *scan)
{
	const struct survey_hints *hints = scan->hints;
	const struct address_info *address, *end = scan->addresses + scan->address_count;
	int err;

	for (enum family family = 0; family < FAMILY_COUNT; family++)
		for (address = scan->addresses; address < end; address++)
			if (addr_equal(&address->prefix.addr, &hints->known_as[family]))
				add_ifindex(scan, address->ifindex);

	for (size_t i = 0; i < hints->previous->uplink_count; i++)
		add_ifindex(scan, hints->previous->uplinks[i].ifindex);

	err = route_each(scan->netlink, add_default_route, scan);

	for (address = scan->addresses; address < end && !scan->survey.uplink_count; address++)
		if (can_be_source(address))
			add_ifindex(scan, address->ifindex);
	return err;
}

static void find_named_uplinks(struct scan *scan)
{
	struct link_info link;

	for (size_t i = 0; i < scan->hints->name_count; i++) {
		if (link_find(scan->netlink, scan->hints->names[i], &link) == 0)
			add_link(scan, &link);
		if (!scan->survey.uplink_count)
			return;
	}
}

/* A VF has its NIC's MAC, and for a moment after it appears it has no master. */
static int add_wanted_link(const struct link_info *link, void *context)
{
	struct scan *scan = context;
	const struct mac_list *wanted = scan->hints->wanted;
	bool has_address = false;

	for (size_t i = 0; i < scan->address_count; i++)
		has_address |= scan->addresses[i].ifindex == link->ifindex;
	if (!has_address && !survey_uplink(scan->hints->previous, link->ifindex))
		return 0;
	for (size_t i = 0; i < wanted->count; i++)
		if (memcmp(wanted->items[i], link->mac, MAC_SIZE) == 0)
			add_link(scan, link);
	return 0;
}

static bool holds_source(const struct scan *scan, const struct ip_addr *addr)
{
	for (size_t i = 0; i < scan->address_count; i++)
		if (addr_equal(&scan->addresses[i].prefix.addr, addr) &&
		    can_be_source(&scan->addresses[i]))
			return true;
	return false;
}

int survey_take(struct survey *out, struct netlink *netlink, const struct survey_hints *hints)
{
	AUTO(scan_clear) struct scan scan = { .netlink = netlink, .hints = hints };
	int err = list_addresses(&scan);

	if (!err && hints->name_count)
		find_named_uplinks(&scan);
	else if (!err)
		err = detect_uplinks(&scan);
	if (!err && scan.survey.uplink_count && hints->wanted->count)
		err = link_each(netlink, add_wanted_link, &scan);
	if (err || !scan.survey.uplink_count)
		return err ?: -ENODEV;

	for (enum family family = 0; family < FAMILY_COUNT; family++)
		scan.survey.addr[family] = holds_source(&scan, &hints->known_as[family])
						   ? hints->known_as[family]
						   : scan.survey.uplinks[0].addr[family];

	*out = scan.survey;
	scan.survey.addrs = NULL;
	return 0;
}
