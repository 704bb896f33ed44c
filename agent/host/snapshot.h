/* Reads the host's links, addresses and routes, and picks the uplinks and other links from them. */
#pragma once

#include "agent/host/host.h"
#include "lib/linux/netlink.h"

struct snapshot {
	struct host_uplink uplinks[UPLINKS_MAX];
	size_t uplink_count;
	struct host_uplink *others; /* by ifindex */
	size_t other_count;
	const char *refusals[UPLINKS_MAX]; /* for each of the hints' names, why it is no uplink */
	struct ip_addr addr[FAMILY_COUNT];
	struct ip_addr *addrs; /* every address, in order */
	size_t addr_count;
};

struct snapshot_hints {
	const char *const *names;   /* the uplinks key */
	size_t name_count;	    /* at most UPLINKS_MAX */
	const char *const *ignored; /* the ignoredLinks key */
	size_t ignored_count;
	struct ip_addr internal_ip[FAMILY_COUNT]; /* the Node's InternalIPs; may be unset */
	const struct mac_list *wanted;		  /* uplinks besides the named or detected ones */

	/* Uplinks and addresses stay as they were while a link flaps or renews its lease. */
	const struct snapshot *previous;
};

/* Does not log. -ENODEV if no link can be the primary uplink; only the refusals are set then. */
int snapshot_take(struct snapshot *out, struct netlink *netlink,
		  const struct snapshot_hints *hints);
void snapshot_clear(struct snapshot *snapshot);

bool snapshot_equal(const struct snapshot *a, const struct snapshot *b);
bool snapshot_has_addr(const struct snapshot *snapshot, const struct ip_addr *addr);

/* NULL if the link is not of that kind. */
const struct host_uplink *snapshot_uplink(const struct snapshot *snapshot, int ifindex);
const struct host_uplink *snapshot_other_link(const struct snapshot *snapshot, int ifindex);
