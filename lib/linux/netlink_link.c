/* Links and their settings. */
#include "lib/linux/netlink_internal.h"

#include <errno.h>
#include <linux/if_link.h>
#include <string.h>

int link_parse(const struct nlmsghdr *message, struct link_info *out)
{
	const struct ifinfomsg *header = mnl_nlmsg_get_payload(message);
	const struct nlattr *table[IFLA_MAX + 1];
	const struct nlattr *info[IFLA_INFO_MAX + 1];

	if (message->nlmsg_type != RTM_NEWLINK && message->nlmsg_type != RTM_DELLINK)
		return -ENOMSG;
	/* A bridge reports a port's leaving as an RTM_DELLINK in its own family. */
	if (mnl_nlmsg_get_payload_len(message) < sizeof(*header) || header->ifi_family != AF_UNSPEC)
		return -ENOMSG;

	netlink_attributes(message, sizeof(*header), table, IFLA_MAX);
	*out = (struct link_info){
		.ifindex = header->ifi_index,
		.flags = header->ifi_flags,
		.type = header->ifi_type,
		.master = (int)attribute_u32(table[IFLA_MASTER]),
		.peer = (int)attribute_u32(table[IFLA_LINK]),
		.mtu = attribute_u32(table[IFLA_MTU]),
		.gso_max_size = attribute_u32(table[IFLA_GSO_MAX_SIZE]),
	};
	attribute_mac(table[IFLA_ADDRESS], out->mac);
	attribute_text(table[IFLA_IFNAME], out->name, sizeof(out->name));
	attribute_text(table[IFLA_IFALIAS], out->alias, sizeof(out->alias));
	if (table[IFLA_LINKINFO]) {
		netlink_nested(table[IFLA_LINKINFO], info, IFLA_INFO_MAX);
		attribute_text(info[IFLA_INFO_KIND], out->kind, sizeof(out->kind));
	}
	return 0;
}

static int parse_item(const struct nlmsghdr *message, void *item)
{
	return link_parse(message, item);
}

static struct nlmsghdr *begin(struct netlink *netlink, uint16_t type, uint16_t flags, int ifindex)
{
	struct nlmsghdr *message = netlink_begin(netlink, type, flags, sizeof(struct ifinfomsg));
	struct ifinfomsg *header = mnl_nlmsg_get_payload(message);

	header->ifi_index = ifindex;
	if (type == RTM_GETLINK)
		mnl_attr_put_u32(message, IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
	return message;
}

int link_get(struct netlink *netlink, int ifindex, struct link_info *out)
{
	if (ifindex <= 0)
		return -ENODEV;
	begin(netlink, RTM_GETLINK, 0, ifindex);
	return netlink_send(netlink, parse_item, out);
}

int link_find(struct netlink *netlink, const char *name, struct link_info *out)
{
	if (!name[0] || strlen(name) >= IF_NAMESIZE)
		return -ENODEV;
	mnl_attr_put_strz(begin(netlink, RTM_GETLINK, 0, 0), IFLA_IFNAME, name);
	return netlink_send(netlink, parse_item, out);
}

int link_each(struct netlink *netlink, int (*callback)(const struct link_info *link, void *context),
	      void *context)
{
	begin(netlink, RTM_GETLINK, NLM_F_DUMP, 0);
	return listing_each(netlink, struct link_info, parse_item, callback, context);
}

struct nlmsghdr *link_begin(struct netlink *netlink, int ifindex)
{
	return begin(netlink, RTM_NEWLINK, ifindex ? 0 : NLM_F_CREATE | NLM_F_EXCL, ifindex);
}

int link_set_up(struct netlink *netlink, int ifindex, bool up)
{
	struct ifinfomsg *header = mnl_nlmsg_get_payload(link_begin(netlink, ifindex));

	header->ifi_change = IFF_UP;
	header->ifi_flags = up ? IFF_UP : 0;
	return netlink_send(netlink, NULL, NULL);
}

int link_set_sizes(struct netlink *netlink, int ifindex, uint32_t mtu, uint32_t gso_max_size)
{
	struct nlmsghdr *message = link_begin(netlink, ifindex);

	mnl_attr_put_u32(message, IFLA_MTU, mtu);
	if (gso_max_size)
		mnl_attr_put_u32(message, IFLA_GSO_MAX_SIZE, gso_max_size);
	return netlink_send(netlink, NULL, NULL);
}

int link_skip_link_local(struct netlink *netlink, int ifindex)
{
	struct nlmsghdr *message = link_begin(netlink, ifindex);
	struct nlattr *families = mnl_attr_nest_start(message, IFLA_AF_SPEC);
	struct nlattr *family = mnl_attr_nest_start(message, AF_INET6);
	int err;

	mnl_attr_put_u8(message, IFLA_INET6_ADDR_GEN_MODE, IN6_ADDR_GEN_MODE_NONE);
	mnl_attr_nest_end(message, family);
	mnl_attr_nest_end(message, families);
	err = netlink_send(netlink, NULL, NULL);
	return err == -EAFNOSUPPORT ? 0 : err; /* the kernel or the link has no IPv6 */
}

int link_delete(struct netlink *netlink, int ifindex)
{
	int err;

	begin(netlink, RTM_DELLINK, 0, ifindex);
	err = netlink_send(netlink, NULL, NULL);
	return err == -ENODEV ? 0 : err;
}
