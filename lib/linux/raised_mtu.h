/*
 * Raising a link's MTU so that it can be undone. The MTU from before is kept at the end of the
 * link's alias, as "weft-mtu-was:1500". It is written by the same request as the new MTU, and lasts
 * exactly as long as the link.
 */
#pragma once

#include "lib/linux/netlink.h"

/* 0 if Weft has not raised the link's MTU. */
uint32_t link_former_mtu(const struct link_info *link);

int link_raise_mtu(struct netlink *netlink, const struct link_info *link, uint32_t mtu);

/* Does nothing to a link that was not raised, and keeps an MTU that someone has since lowered. */
int link_restore_mtu(struct netlink *netlink, const struct link_info *link);
