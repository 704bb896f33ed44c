#include "agent/fabric/vxlan.h"

#include <arpa/inet.h>
#include <linux/if_link.h>
#include <string.h>

#include "weft/link.h"

#define TUNNEL_FLAGS (IFF_UP | IFF_NOARP)

static const uint8_t tunnel_mac[MAC_SIZE] = GATEWAY_MAC;

static uint16_t external_vxlan_port(const struct nlattr *link_info)
{
	const struct nlattr *info[IFLA_INFO_MAX + 1], *vxlan[IFLA_VXLAN_MAX + 1];

	netlink_nested(link_info, info, IFLA_INFO_MAX);
	if (!info[IFLA_INFO_DATA])
		return 0;
	netlink_nested(info[IFLA_INFO_DATA], vxlan, IFLA_VXLAN_MAX);
	if (!vxlan[IFLA_VXLAN_PORT] || !vxlan[IFLA_VXLAN_COLLECT_METADATA] ||
	    !mnl_attr_get_u8(vxlan[IFLA_VXLAN_COLLECT_METADATA]))
		return 0;
	return ntohs(mnl_attr_get_u16(vxlan[IFLA_VXLAN_PORT]));
}

static int parse_device(const struct nlmsghdr *message, void *context)
{
	const struct nlattr *table[IFLA_MAX + 1];
	struct vxlan_device device = {};
	int err = link_parse(message, &device.link);

	if (err)
		return err;

	netlink_attributes(message, sizeof(struct ifinfomsg), table, IFLA_MAX);
	if (strcmp(device.link.kind, "vxlan") == 0)
		device.vxlan_port = external_vxlan_port(table[IFLA_LINKINFO]);
	*(struct vxlan_device *)context = device;
	return 0;
}

int vxlan_find(struct netlink *netlink, const char *name, struct vxlan_device *out)
{
	struct nlmsghdr *message = netlink_begin(netlink, RTM_GETLINK, 0, sizeof(struct ifinfomsg));

	mnl_attr_put_strz(message, IFLA_IFNAME, name);
	mnl_attr_put_u32(message, IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
	return netlink_send(netlink, parse_device, out);
}

int vxlan_create(struct netlink *netlink, uint16_t port)
{
	struct ifla_vxlan_port_range sources = { htons(TUNNEL_PORT_MIN),
						 htons(TUNNEL_PORT_MIN + TUNNEL_PORT_COUNT) };
	struct nlmsghdr *message = link_begin(netlink, 0);
	struct nlattr *info, *data;

	/* With an address from the start, udev does not invent one. */
	mnl_attr_put_strz(message, IFLA_IFNAME, TUNNEL_DEVICE);
	mnl_attr_put(message, IFLA_ADDRESS, MAC_SIZE, tunnel_mac);
	info = mnl_attr_nest_start(message, IFLA_LINKINFO);
	mnl_attr_put_strz(message, IFLA_INFO_KIND, "vxlan");
	data = mnl_attr_nest_start(message, IFLA_INFO_DATA);
	mnl_attr_put_u8(message, IFLA_VXLAN_COLLECT_METADATA, 1);
	mnl_attr_put_u8(message, IFLA_VXLAN_LEARNING, 0);
	mnl_attr_put_u16(message, IFLA_VXLAN_PORT, htons(port));
	mnl_attr_put(message, IFLA_VXLAN_PORT_RANGE, sizeof(sources), &sources);
	mnl_attr_nest_end(message, data);
	mnl_attr_nest_end(message, info);
	return netlink_send(netlink, NULL, NULL);
}

bool vxlan_is_configured(const struct link_info *link, uint32_t mtu)
{
	return link->mtu == mtu && (link->flags & TUNNEL_FLAGS) == TUNNEL_FLAGS && !link->master &&
	       memcmp(link->mac, tunnel_mac, MAC_SIZE) == 0;
}

int vxlan_configure(struct netlink *netlink, const struct link_info *link, uint32_t mtu)
{
	int err = link->flags & IFF_UP ? 0 : link_skip_link_local(netlink, link->ifindex);
	struct nlmsghdr *message;
	struct ifinfomsg *header;

	if (err)
		return err;

	message = link_begin(netlink, link->ifindex);
	header = mnl_nlmsg_get_payload(message);
	header->ifi_change = header->ifi_flags = TUNNEL_FLAGS;
	mnl_attr_put_u32(message, IFLA_MTU, mtu);
	mnl_attr_put_u32(message, IFLA_MASTER, 0);
	if (memcmp(link->mac, tunnel_mac, MAC_SIZE) != 0)
		mnl_attr_put(message, IFLA_ADDRESS, MAC_SIZE, tunnel_mac);
	return netlink_send(netlink, NULL, NULL);
}
