/*
 * Bandwidth limits. A limited pod has a veth pair of its own that serves only as a queue: each end
 * has a token bucket for one direction. bpf/hooks/bandwidth.h sends the pod's packets through it.
 */
#pragma once

#include <linux/bpf.h>

#include "weft/addr.h"

/* As the pod sees it. */
enum shaper_direction {
	SHAPER_INGRESS,
	SHAPER_EGRESS,
	SHAPER_DIRECTIONS,
};

/* ---- weft_shapers: by the __u32 shaper_key() of a pod's veth and a direction ---- */

WEFT_INLINE __u32 shaper_key(__u32 ifindex, enum shaper_direction direction)
{
	return ifindex << 1 | direction;
}

#define SHAPER_FLOWS 512

/* The most packets that can wait in the ordinary band, and in the priority band. */
#define SHAPER_QUEUE_MAX 4096
#define SHAPER_PRIORITY_MAX 128

/* What the agent writes. */
struct shaper_config {
	__u64 bits_per_second;
	__u32 entrance;	   /* the end of the pair that has this direction's token bucket */
	__u32 exit;	   /* its other end */
	__u32 limit;	   /* of the ordinary band, in packets */
	__u32 stall_ticks; /* a band that releases nothing for this long has lost its packets */
};

/*
 * Packets of the ordinary band are numbered as they enter it, and a GSO packet takes a number for
 * each segment. Those from `head` to `tail` are waiting.
 */
struct shaper_value {
	struct shaper_config config;
	struct bpf_spin_lock lock;
	__u32 head;
	__u32 tail;
	__u32 moved_tick;
	__u32 priority_spent; /* bytes, which the ordinary band's releases pay back */
	__u32 pad;
	__u32 flow_tail[SHAPER_FLOWS]; /* by hash: the tail after the flow's latest packet */
};
ASSERT_SIZE(shaper_value, 2096);
