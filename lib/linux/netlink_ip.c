/* Addresses, routes and neighbours, of both families. */
#include "lib/linux/netlink_internal.h"

#include <errno.h>
#include <linux/neighbour.h>
#include <string.h>

#include "lib/base/addr.h"

static uint32_t prefix_bits(uint8_t family, uint8_t length)
{
	return length + (family == AF_INET ? ADDR_V4_OFFSET_BITS : 0);
}

static void put_addr(struct nlmsghdr *message, uint16_t type, const struct ip_addr *addr)
{
	mnl_attr_put(message, type, addr_size(addr), addr_bytes(addr));
}

static void attribute_addr(const struct nlattr *attribute, struct ip_addr *out)
{
	if (attribute && mnl_attr_get_payload_len(attribute) == sizeof(__be32))
		*out = addr_from_v4(mnl_attr_get_u32(attribute));
	else if (attribute && mnl_attr_get_payload_len(attribute) == sizeof(*out))
		memcpy(out, mnl_attr_get_payload(attribute), sizeof(*out));
}

/* The three headers all begin with the family, and each RTM_DEL* follows its RTM_NEW*. */
static const void *ip_header(const struct nlmsghdr *message, uint16_t new_type, size_t size)
{
	const uint8_t *family = mnl_nlmsg_get_payload(message);

	if (message->nlmsg_type != new_type && message->nlmsg_type != new_type + 1)
		return NULL;
	if (mnl_nlmsg_get_payload_len(message) < size)
		return NULL;
	return *family == AF_INET || *family == AF_INET6 ? family : NULL;
}

int address_parse(const struct nlmsghdr *message, struct address_info *out)
{
	const struct ifaddrmsg *header = ip_header(message, RTM_NEWADDR, sizeof(*header));
	const struct nlattr *table[IFA_MAX + 1];

	if (!header)
		return -ENOMSG;
	netlink_attributes(message, sizeof(*header), table, IFA_MAX);
	*out = (struct address_info){
		.ifindex = (int)header->ifa_index,
		.prefix.bits = prefix_bits(header->ifa_family, header->ifa_prefixlen),
		.flags = header->ifa_flags | attribute_u32(table[IFA_FLAGS]),
		.scope = header->ifa_scope,
	};
	/* With IFA_LOCAL present, IFA_ADDRESS may be the far end of a point-to-point link. */
	attribute_addr(table[IFA_LOCAL] ? table[IFA_LOCAL] : table[IFA_ADDRESS], &out->prefix.addr);
	return 0;
}

static int parse_address(const struct nlmsghdr *message, void *item)
{
	return address_parse(message, item);
}

int address_each(struct netlink *netlink,
		 int (*callback)(const struct address_info *address, void *context), void *context)
{
	netlink_begin(netlink, RTM_GETADDR, NLM_F_DUMP, sizeof(struct ifaddrmsg));
	return listing_each(netlink, struct address_info, parse_address, callback, context);
}

int address_add(struct netlink *netlink, const struct address_info *address)
{
	struct nlmsghdr *message = netlink_begin(netlink, RTM_NEWADDR, NLM_F_CREATE | NLM_F_REPLACE,
						 sizeof(struct ifaddrmsg));
	struct ifaddrmsg *header = mnl_nlmsg_get_payload(message);

	header->ifa_family = addr_af(&address->prefix.addr);
	header->ifa_prefixlen = prefix_length(&address->prefix);
	header->ifa_scope = address->scope;
	header->ifa_index = (uint32_t)address->ifindex;
	put_addr(message, IFA_LOCAL, &address->prefix.addr);
	put_addr(message, IFA_ADDRESS, &address->prefix.addr);
	mnl_attr_put_u32(message, IFA_FLAGS, address->flags);
	return netlink_send(netlink, NULL, NULL);
}

static void read_first_hop(const struct nlattr *multipath, struct route_info *route)
{
	const struct rtnexthop *hop = mnl_attr_get_payload(multipath);
	size_t size = mnl_attr_get_payload_len(multipath);
	const struct nlattr *table[RTA_GATEWAY + 1];

	if (size < sizeof(*hop) || hop->rtnh_len < sizeof(*hop) || hop->rtnh_len > size)
		return;
	route->ifindex = hop->rtnh_ifindex;
	index_attributes(hop + 1, hop->rtnh_len - sizeof(*hop), table, RTA_GATEWAY);
	attribute_addr(table[RTA_GATEWAY], &route->gateway);
}

int route_parse(const struct nlmsghdr *message, struct route_info *out)
{
	const struct rtmsg *header = ip_header(message, RTM_NEWROUTE, sizeof(*header));
	const struct nlattr *table[RTA_MAX + 1];
	const struct nlattr *metrics[RTAX_MTU + 1];

	if (!header)
		return -ENOMSG;
	netlink_attributes(message, sizeof(*header), table, RTA_MAX);
	*out = (struct route_info){
		.dst.bits = prefix_bits(header->rtm_family, header->rtm_dst_len),
		.dst.addr = addr_wildcard(header->rtm_family == AF_INET ? FAMILY_V4 : FAMILY_V6),
		.ifindex = (int)attribute_u32(table[RTA_OIF]),
		.table = table[RTA_TABLE] ? attribute_u32(table[RTA_TABLE]) : header->rtm_table,
		.metric = attribute_u32(table[RTA_PRIORITY]),
		.protocol = header->rtm_protocol,
		.type = header->rtm_type,
		.onlink = header->rtm_flags & RTNH_F_ONLINK,
	};
	attribute_addr(table[RTA_DST], &out->dst.addr);
	attribute_addr(table[RTA_GATEWAY], &out->gateway);
	attribute_addr(table[RTA_PREFSRC], &out->source);
	if (table[RTA_MULTIPATH])
		read_first_hop(table[RTA_MULTIPATH], out);
	if (table[RTA_METRICS]) {
		netlink_nested(table[RTA_METRICS], metrics, RTAX_MTU);
		out->mtu = attribute_u32(metrics[RTAX_MTU]);
	}
	return 0;
}

static int parse_route(const struct nlmsghdr *message, void *item)
{
	return route_parse(message, item);
}

/* A dump of every family also holds the cached path-MTU exceptions, which are not routes. */
static int parse_listed_route(const struct nlmsghdr *message, void *item)
{
	const struct rtmsg *header = ip_header(message, RTM_NEWROUTE, sizeof(*header));

	return header && !(header->rtm_flags & RTM_F_CLONED) ? route_parse(message, item) : -ENOMSG;
}

int route_each(struct netlink *netlink,
	       int (*callback)(const struct route_info *route, void *context), void *context)
{
	netlink_begin(netlink, RTM_GETROUTE, NLM_F_DUMP, sizeof(struct rtmsg));
	return listing_each(netlink, struct route_info, parse_listed_route, callback, context);
}

int route_lookup(struct netlink *netlink, const struct ip_addr *dst, struct route_info *out)
{
	struct nlmsghdr *message = netlink_begin(netlink, RTM_GETROUTE, 0, sizeof(struct rtmsg));
	struct rtmsg *header = mnl_nlmsg_get_payload(message);

	header->rtm_family = addr_af(dst);
	header->rtm_dst_len = prefix_length(&(struct ip_prefix){ ADDR_BITS, *dst });
	put_addr(message, RTA_DST, dst);
	return netlink_send(netlink, parse_route, out);
}

static uint8_t route_scope(uint16_t request, const struct route_info *route)
{
	if (request == RTM_DELROUTE)
		return RT_SCOPE_NOWHERE; /* matches any */
	if (route->type == RTN_LOCAL)
		return RT_SCOPE_HOST;
	return route->ifindex && addr_is_unset(&route->gateway) ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE;
}

static void begin_route(struct netlink *netlink, uint16_t type, uint16_t flags,
			const struct route_info *route)
{
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(struct rtmsg));
	struct rtmsg *header = mnl_nlmsg_get_payload(message);

	header->rtm_family = addr_af(&route->dst.addr);
	header->rtm_dst_len = prefix_length(&route->dst);
	header->rtm_protocol = route->protocol ? route->protocol : RTPROT_WEFT;
	header->rtm_type = route->type ? route->type : RTN_UNICAST;
	header->rtm_scope = route_scope(type, route);
	header->rtm_flags = route->onlink ? RTNH_F_ONLINK : 0;
	mnl_attr_put_u32(message, RTA_TABLE, route->table ? route->table : RT_TABLE_MAIN);
	put_addr(message, RTA_DST, &route->dst.addr);
	if (!addr_is_unset(&route->gateway))
		put_addr(message, RTA_GATEWAY, &route->gateway);
	if (!addr_is_unset(&route->source))
		put_addr(message, RTA_PREFSRC, &route->source);
	if (route->ifindex)
		mnl_attr_put_u32(message, RTA_OIF, (uint32_t)route->ifindex);
	if (route->metric)
		mnl_attr_put_u32(message, RTA_PRIORITY, route->metric);
	if (route->mtu) {
		struct nlattr *metrics = mnl_attr_nest_start(message, RTA_METRICS);

		mnl_attr_put_u32(message, RTAX_MTU, route->mtu);
		mnl_attr_nest_end(message, metrics);
	}
}

int route_add(struct netlink *netlink, const struct route_info *route)
{
	begin_route(netlink, RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, route);
	return netlink_send(netlink, NULL, NULL);
}

int route_delete(struct netlink *netlink, const struct route_info *route)
{
	int err;

	begin_route(netlink, RTM_DELROUTE, 0, route);
	err = netlink_send(netlink, NULL, NULL);
	return err == -ENOENT || err == -ESRCH || err == -ENODEV || err == -EADDRNOTAVAIL ? 0 : err;
}

int neighbour_parse(const struct nlmsghdr *message, struct neighbour_info *out)
{
	const struct ndmsg *header = ip_header(message, RTM_NEWNEIGH, sizeof(*header));
	const struct nlattr *table[NDA_MAX + 1];

	if (!header)
		return -ENOMSG;
	netlink_attributes(message, sizeof(*header), table, NDA_MAX);
	*out = (struct neighbour_info){ .ifindex = header->ndm_ifindex,
					.state = header->ndm_state };
	attribute_addr(table[NDA_DST], &out->addr);
	attribute_mac(table[NDA_LLADDR], out->mac);
	return 0;
}

static int parse_neighbour(const struct nlmsghdr *message, void *item)
{
	return neighbour_parse(message, item);
}

int neighbour_each(struct netlink *netlink,
		   int (*callback)(const struct neighbour_info *neighbour, void *context),
		   void *context)
{
	netlink_begin(netlink, RTM_GETNEIGH, NLM_F_DUMP, sizeof(struct ndmsg));
	return listing_each(netlink, struct neighbour_info, parse_neighbour, callback, context);
}

static struct nlmsghdr *begin_neighbour(struct netlink *netlink, uint16_t type, uint16_t flags,
					const struct neighbour_info *neighbour)
{
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(struct ndmsg));
	struct ndmsg *header = mnl_nlmsg_get_payload(message);

	header->ndm_family = addr_af(&neighbour->addr);
	header->ndm_ifindex = neighbour->ifindex;
	if (type == RTM_NEWNEIGH)
		header->ndm_state = neighbour->state ? neighbour->state : NUD_PERMANENT;
	put_addr(message, NDA_DST, &neighbour->addr);
	return message;
}

int neighbour_get(struct netlink *netlink, int ifindex, const struct ip_addr *addr,
		  struct neighbour_info *out)
{
	const struct neighbour_info wanted = { .ifindex = ifindex, .addr = *addr };

	begin_neighbour(netlink, RTM_GETNEIGH, 0, &wanted);
	return netlink_send(netlink, parse_neighbour, out);
}

int neighbour_add(struct netlink *netlink, const struct neighbour_info *neighbour)
{
	struct nlmsghdr *message =
		begin_neighbour(netlink, RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, neighbour);

	mnl_attr_put(message, NDA_LLADDR, MAC_SIZE, neighbour->mac);
	mnl_attr_put_u8(message, NDA_PROTOCOL, RTPROT_WEFT);
	return netlink_send(netlink, NULL, NULL);
}
