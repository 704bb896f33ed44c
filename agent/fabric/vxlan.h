/* The netlink details of the VXLAN device and of XDP attachments. Nothing here logs. */
#pragma once

#include "lib/linux/netlink.h"

struct device_info {
	struct link_info link;
	uint16_t vxlan_port; /* host order; 0 unless it is a VXLAN device with external metadata */
	bool has_xdp;
};

/* -ENODEV if there is no such link. */
int device_find(struct netlink *netlink, const char *name, struct device_info *out);

/* Creates the tunnel device, down and not yet configured. */
int device_create_tunnel(struct netlink *netlink, uint16_t port);

/* Whether its MAC, MTU and flags are right; and making them so, which brings it up. */
bool device_tunnel_is_configured(const struct link_info *link, uint32_t mtu);
int device_configure_tunnel(struct netlink *netlink, const struct link_info *link, uint32_t mtu);
