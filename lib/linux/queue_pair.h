/*
 * A veth pair that only queues one pod's packets. Each end has a token bucket over three priority
 * bands, all of which every distribution's kernel has. Functions return 0 or a negative errno.
 */
#pragma once

#include "lib/linux/netlink.h"

#define QUEUE_PAIR_ENDS 2

struct queue_pair {
	int ifindex[QUEUE_PAIR_ENDS];
};

/* The ifindex of the pod's veth that a link queues for, or 0 if it is no end of such a pair. */
uint32_t queue_pair_owner(const struct link_info *link);

/* -ENODEV if the pod has none. */
int queue_pair_find(struct netlink *netlink, uint32_t owner, struct queue_pair *out);

/* Both ends start down. Each band of each end holds `length` packets. */
int queue_pair_create(struct netlink *netlink, uint32_t owner, uint32_t length);

/* Brings up the ends that are down. */
int queue_pair_start(struct netlink *netlink, const struct queue_pair *pair);

/* Sets or changes the rate of what one end sends. Waiting packets stay. */
int queue_set_rate(struct netlink *netlink, int ifindex, uint64_t bytes_per_second,
		   uint32_t burst_bytes);
