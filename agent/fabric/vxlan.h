/* The netlink details of the VXLAN device. Nothing here logs. */
#pragma once

#include "lib/linux/netlink.h"

struct vxlan_device {
	struct link_info link;
	uint16_t vxlan_port; /* host order; 0 unless it is a VXLAN device with external metadata */
};

/* -ENODEV if there is no such link. */
int vxlan_find(struct netlink *netlink, const char *name, struct vxlan_device *out);

/* Creates the tunnel device, down and not yet configured. */
int vxlan_create(struct netlink *netlink, uint16_t port);

/* Whether its MAC, MTU and flags are right; and making them so, which brings it up. */
bool vxlan_is_configured(const struct link_info *link, uint32_t mtu);
int vxlan_configure(struct netlink *netlink, const struct link_info *link, uint32_t mtu);
