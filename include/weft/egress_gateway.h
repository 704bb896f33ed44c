/*
 * Egress gateways: nodes from whose address chosen pods reach chosen outside ranges.
 *
 * The pod's node sends such a flow through the tunnel, with the policy's id in place of the usual
 * VNI. The gateway takes the source address from that id, so it need not have heard of the pod.
 */
#pragma once

#include "weft/addr.h"

/* Ids are the upper half of the VNIs. Replies carry the lowest, which no policy has. */
#define EGRESS_ID_REPLY 0x800000
#define EGRESS_ID_MAX 0xffffff

/*
 * A probe is a datagram to this port of a gateway, sent through the tunnel device, that starts with
 * a policy's __u32 id. The gateway's dataplane sends it back if it has an address for that policy.
 */
#define EGRESS_PROBE_PORT 9

/* ---- weft_egress: trie of the destinations that a local pod reaches by a gateway ---- */

struct egress_key {
	__u32 bits;   /* EGRESS_SOURCE_BITS, and those of the destination's struct ip_prefix */
	__u32 source; /* egress_source() */
	struct ip_addr destination;
};
ASSERT_SIZE(egress_key, 24);

#define EGRESS_SOURCE_BITS 32

/* With the family in it, ::/0 does not match IPv4. */
WEFT_INLINE __u32 egress_source(__u32 pod_ifindex, enum family family)
{
	return pod_ifindex << 1 | family;
}

/* The value of weft_egress, where an id of 0 excludes a range, and the key of weft_exits. */
struct egress_choice {
	__u32 id;
	__be32 gateway; /* its tunnel address; 0 if none answers */
};
ASSERT_SIZE(egress_choice, 8);

/* ---- weft_exits: the gateways that a policy's connections may go on using ---- */

struct egress_exit {
	/* These two are zeroes unless the gateway is this node. */
	struct ip_addr addr[FAMILY_COUNT]; /* unset for a family that it cannot serve */
	__u32 ifindex;			   /* 0 for whichever uplink the routes choose */

	/* With these, new flows leave a dead gateway even while this node's agent is down. */
	__be32 next;		/* the policy's gateways form a ring */
	__u32 unanswered_since; /* set by the dataplane, in units of 2^20 ns; 0 after any reply */
};
ASSERT_SIZE(egress_exit, 44);
