/*
 * The rules and routes by which a packet's source chooses its NIC, since Azure drops a packet that
 * leaves by any other. For each pod subnet, in each family:
 *
 *	to SUBNET	the main table's host routes, which lead to local pods
 *	from SUBNET	the subnet's NIC; but IMDS, which answers only the primary one
 *	to SUBNET	the primary NIC, so that other nodes see the node's own address
 *
 * The paths are symmetric, so strict reverse-path filtering can stay on. The rules and routes have
 * the protocol "kernel", because systemd-networkd does not delete those. Nothing here logs.
 */
#pragma once

#include "lib/base/addr.h"
#include "lib/linux/netlink.h"
#include "weft/maps.h"

struct steered_nic {
	int ifindex;
	char name[IF_NAMESIZE];
	struct ip_prefix subnet[FAMILY_COUNT]; /* all zeroes for a family that it lacks */
};

/* The primary NIC comes first. With no other, nothing is needed. */
struct steering {
	size_t count;
	struct steered_nic nics[UPLINKS_MAX];
};

/*
 * Carries on past a rule or route that cannot be added, and returns the first error. `added`,
 * unless it is NULL, is raised for each one that was missing.
 */
int steering_apply(struct netlink *netlink, const struct steering *steering, unsigned int *added);

int steering_remove(struct netlink *netlink);
