/* Where addresses lead: the local pods, and the routes to everything else. */
#pragma once

#include "weft/addr.h"

/* ---- weft_endpoints: struct ip_addr of a local pod ---- */

enum endpoint_flag {
	ENDPOINT_NO_SERVICES = 1 << 0, /* the pod does its own Service translation */
	ENDPOINT_NO_IMDS = 1 << 1,
	ENDPOINT_CAPTURE = 1 << 2, /* deliver through the host end, where a packet socket sees it */
};

/* No policy applies in this direction. */
#define RULE_SET_NONE 0

struct endpoint_value {
	__u32 ifindex; /* of the host end */
	__u32 ingress_set;
	__u32 egress_set;
	__u8 mac[6]; /* of the pod end */
	__u16 flags; /* enum endpoint_flag */
};
ASSERT_SIZE(endpoint_value, 20);

/* ---- weft_routes: trie of struct ip_prefix. Anything absent is outside, and masqueraded. ---- */

enum route_kind {
	ROUTE_OUTSIDE,
	ROUTE_LOCAL,	  /* an address of this host, on any interface */
	ROUTE_NODE,	  /* an address of another node */
	ROUTE_PODS,	  /* another node's block */
	ROUTE_UNASSIGNED, /* pod addresses that nobody is known to hold */
	ROUTE_NATIVE,	  /* reached with the pod's own address */
};

enum route_flag {
	ROUTE_NODE_PORTS = 1 << 0, /* this local or node address serves NodePorts */
};

struct route_value {
	__be32 tunnel; /* the owning node, for ROUTE_NODE and ROUTE_PODS; 0 without an overlay */
	__u8 kind;     /* enum route_kind */
	__u8 flags;    /* enum route_flag */
	__u16 pad;
};
ASSERT_SIZE(route_value, 8);
