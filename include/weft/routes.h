/* Where addresses lead: the local pods, and the routes to everything else. */
#pragma once

#include "weft/addr.h"

/* ---- weft_endpoints: struct ip_addr of a local pod ---- */

enum endpoint_flag {
	ENDPOINT_NO_SERVICES = 1 << 0, /* the pod does its own Service translation */
	ENDPOINT_NO_IMDS = 1 << 1,
	ENDPOINT_CAPTURE = 1 << 2, /* deliver through the host end, where a packet socket sees it */
	ENDPOINT_SHAPED = 1 << 6,  /* the same, because its ingress bandwidth is limited there */
	ENDPOINT_EGRESS_CLOSED = 1 << 7, /* weft_egress has no room for it, so it stays inside */
	ENDPOINT_NAME_RULES = 1 << 8,	 /* its egress set allows destinations by DNS name */
	ENDPOINT_DNS_RULES = 1 << 9,	 /* it has rules about DNS queries */
	ENDPOINT_DNS_FILTER = 1 << 10,	 /* some of which allow only certain names */
	ENDPOINT_OBSERVED = 1 << 11, /* as ENDPOINT_CAPTURE, for the programs of bpf/tap.bpf.c */
};

#define ENDPOINT_THROUGH_VETH (ENDPOINT_CAPTURE | ENDPOINT_SHAPED | ENDPOINT_OBSERVED)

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
	ROUTE_PODS,	  /* in another node's block of pod addresses */
	ROUTE_UNASSIGNED, /* pod addresses that nobody is known to hold */
	ROUTE_NATIVE,	  /* the network routes it, and pods reach it without masquerading */
	ROUTE_SERVICES, /* a Service range, whose addresses are refused unless they are frontends */
	ROUTE_GATEWAY,	/* behind a local pod, which weft_gateways names */
};

enum route_flag {
	ROUTE_NODE_PORTS = 1 << 0, /* this local or node address serves NodePorts */
	ROUTE_VIA_HOST = 1 << 1, /* pods reach it through the host's stack, and so its netfilter */
	ROUTE_BEHIND_POD = 1 << 2, /* a gateway's range, on any node; only the agent reads this */
	ROUTE_SWITCHED = 1 << 3,   /* another plugin may route this block too; also for the agent */
};

struct route_value {
	__be32 tunnel; /* the owning node, for ROUTE_NODE and ROUTE_PODS; 0 without an overlay */
	__u8 kind;     /* enum route_kind */
	__u8 flags;    /* enum route_flag */
	__u16 pad;
};
ASSERT_SIZE(route_value, 8);

/* ---- weft_gateways: trie of the struct ip_prefix ranges that local pods route for ---- */

enum gateway_flag {
	GATEWAY_ROUTED = 1 << 0, /* the network carries the range to and from this node */
};

struct gateway_value {
	struct ip_addr pod; /* of the range's family */
	__u32 flags;	    /* enum gateway_flag */
};
ASSERT_SIZE(gateway_value, 20);
