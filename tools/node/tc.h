/* Finds and removes Weft's tc filters over netlink, for when no agent runs. Nothing here logs. */
#pragma once

#include "lib/linux/netlink.h"

/* Whether both directions of the link have Weft's usual filter. */
bool tc_has_filters(struct netlink *netlink, int ifindex);

/* Also removes the clsact qdisc if that leaves it empty. Returns 0 or a negative errno. */
int tc_remove_filters(struct netlink *netlink, int ifindex);
