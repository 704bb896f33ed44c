/*
 * This node's own network, followed by netlink: its uplinks, addresses and MTU. agent->host is
 * valid once the host module has opened, and always has an uplink and a pod MTU: the last known, if
 * need be.
 */
#pragma once

#include <net/if.h>

#include "lib/base/addr.h"
#include "weft/maps.h"

struct host;

struct host_uplink {
	int ifindex;
	char name[IFNAMSIZ];
	unsigned int mtu;		   /* as it was before Weft raised it for jumbo frames */
	uint8_t mac[6];			   /* zeroes if its packets have no link-layer header */
	struct ip_addr addr[FAMILY_COUNT]; /* unset for a family that it lacks */
};

/* Returns the count. The first is the primary one. Valid until the loop next runs. */
size_t host_uplinks(const struct host *host, const struct host_uplink **out);

/* The same for the other links that have an address or a route, such as a VPN's or a bridge. */
size_t host_other_links(const struct host *host, const struct host_uplink **out);

/* Whether the link is in either list. */
bool host_uses_link(const struct host *host, int ifindex);

/* Takes off a link that was an uplink whichever programs it no longer needs. */
void host_release_uplink(struct host *host, int ifindex);

/* The link as the dataplane knows it. */
struct node_uplink host_link_value(const struct host_uplink *link);

struct mac_list {
	size_t count;
	uint8_t items[UPLINKS_MAX][6];
};

/* Makes the links with these MACs uplinks too, now or when they appear. Observers may be called. */
void host_want_uplinks(struct host *host, const struct mac_list *macs);

/* The address by which other nodes know this one. Unset for a family that it lacks. */
const struct ip_addr *host_addr(const struct host *host, enum family family);

/* Whether any of the host's interfaces holds the address. */
bool host_has_addr(const struct host *host, const struct ip_addr *addr);

/* All of those but the IPv6 link-local ones, in order. Returns the count. */
size_t host_addrs(const struct host *host, const struct ip_addr **out);

/* The largest packet that goes to any other node, and what that leaves for a pod. */
unsigned int host_fabric_mtu(const struct host *host);
unsigned int host_pod_mtu(const struct host *host);

/* Sets the size of jumbo frames, or 0 for none. It outlasts the agent. Observers may be called. */
void host_set_jumbo_mtu(struct host *host, unsigned int mtu);

/* Every function is optional, and is called from the loop. */
struct host_observer {
	/* The uplinks, the other links, any of the host's addresses or the pod MTU changed. */
	void (*changed)(void *context);

	/* A link was deleted, as a pod's veth is with its namespace. */
	void (*link_gone)(int ifindex, void *context);

	/*
	 * Someone removed a filter, qdisc, route or neighbour of this link, or changed the link
	 * itself. Notifications can be lost, here and for link_gone: then every reconciler
	 * verifies.
	 */
	void (*link_disturbed)(int ifindex, void *context);

	/* A rule changed, or a route that is not marked as Weft's. */
	void (*routing_changed)(void *context);
};

/* The observer must last. No call comes once the loop has ended. */
int host_observe(struct host *host, const struct host_observer *observer, void *context);

enum repair {
	REPAIR_FILTER,
	REPAIR_ROUTE,
	REPAIR_NEIGHBOUR,
	REPAIR_LINK,
	REPAIR_SYSCTL,
	REPAIR_TABLE, /* an entry of a BPF map */
	REPAIR_FILE,
	REPAIR_COUNT,
};

/* Logs, and counts in weft_repairs_total, that something of a link, map or file was put back. */
void host_count_repair(struct host *host, enum repair what, const char *name);
