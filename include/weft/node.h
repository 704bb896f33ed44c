/* What the dataplane knows about its own node. */
#pragma once

#include "weft/addr.h"

/* The dataplane's clock is CLOCK_MONOTONIC in units of 2^30 ns, a little over a second. */
#define TICK_SHIFT 30

/* Parts of the tc programs that are left out when they are loaded, unless the node uses them. */
enum feature {
	FEATURE_ENCRYPTION = 1 << 0,
	FEATURE_EGRESS_GATEWAY = 1 << 1,
	FEATURE_JUMBO = 1 << 2,
};

/* ---- weft_node: one value, which the agent maps into its memory ---- */

#define UPLINKS_MAX 4

struct node_uplink {
	__u32 ifindex; /* 0 for an unused slot */
	__u16 mtu;
	__u8 mac[6];			   /* zeroes for a link that has no link-layer header */
	struct ip_addr addr[FAMILY_COUNT]; /* what traffic that leaves here is masqueraded to */
};

/* weft_links maps the __u32 ifindex of each of the host's other links to a node_uplink. */

enum node_flag {
	NODE_REJECT_DENIED = 1 << 0, /* answer a policy drop with a reset or an ICMP error */
	NODE_BLOCK_IMDS = 1 << 1,    /* no Service leads an outside client to IMDS */
	NODE_REPORT_FLOWS = 1 << 2,
	NODE_REPORT_DNS = 1 << 3,
	NODE_VNET = 1 << 15, /* the network routes pods' addresses, even if there is a tunnel */
};

enum conn_timeout {
	TIMEOUT_TCP_OPENING,
	TIMEOUT_TCP_OPEN,
	TIMEOUT_TCP_CLOSING,
	TIMEOUT_TCP_CLOSED,
	TIMEOUT_DATAGRAM, /* unanswered, or one short exchange */
	TIMEOUT_DATAGRAM_OPEN,
	TIMEOUT_TCP_UNACKNOWLEDGED,
	TIMEOUT_COUNT,
};

/*
 * When an upgrade replaces the programs together with their maps, the new tc filters are attached
 * in front of the old ones. This says what the new ones do.
 */
enum handover_stage {
	HANDOVER_NONE,
	HANDOVER_STANDBY,   /* they pass every packet to the old filters */
	HANDOVER_EXCLUSIVE, /* they handle every packet, and the old filters see none */
};

struct node_state {
	__u32 version;		 /* MAPS_VERSION */
	__u32 generation;	 /* a change makes every connection revalidate its entries */
	__u64 host_netns_cookie; /* 0 without the socket hooks */
	__u32 flags;		 /* enum node_flag */
	__u32 sweep_ticks;	 /* with no sweep for this long, the dataplane sweeps by itself */
	__u32 tunnel_ifindex;	 /* 0 without the VXLAN device */
	__be16 tunnel_port;
	__u16 pod_mtu;	     /* without jumbo frames, so that it fits a pod from before them too */
	__u16 node_port_min; /* source NAT stays out of this range */
	__u16 node_port_max;
	__u32 handover;	    /* enum handover_stage */
	__u32 report_ticks; /* between reports on a long connection; 0 for none */
	__u32 timeout_ticks[TIMEOUT_COUNT];
	struct ip_addr addr[FAMILY_COUNT]; /* as other nodes know us; tunnels use the IPv4 one */
	struct node_uplink uplink[UPLINKS_MAX];
	/* marks packets that Weft has handled; random, so no pod can guess it */
	__u32 handled_mark;
	__u32 handover_handle; /* the tc handle of the new filters */
	__u32 loopback_tcp;    /* set by the dataplane once TCP on loopback needs translation */
	__u32 wireguard_ifindex[2]; /* by slot; 0 for one that has no device */
	__u16 wireguard_port;	    /* of slot 0, in host order */
	__u16 encryption;	    /* enum encryption_mode */
	__u16 jumbo_mtu;	    /* to the addresses in weft_jumbo; 0 for none */
	__u16 uplinks_raised;	    /* or about to be: their real MTU no longer limits the host */
	__u32 reserved[51];
};
ASSERT_SIZE(node_state, 512);
