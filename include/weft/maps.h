/*
 * Every map key and value, for both sides. Pinned maps outlive the agent, so these layouts are a
 * stored format: a change needs a new MAPS_VERSION and a migration. Padding must be zero.
 */
#pragma once

#include "weft/addr.h"

#define MAPS_VERSION 1

#define ASSERT_SIZE(type, size) _Static_assert(sizeof(struct type) == (size), #type)

/* The dataplane's clock is CLOCK_MONOTONIC in units of 2^30 ns, a little over a second. */
#define TICK_SHIFT 30

/* ---- weft_node: one value, which the agent maps into its memory ---- */

#define UPLINKS_MAX 4

struct node_uplink {
	__u32 ifindex; /* 0 for an unused slot */
	__u16 mtu;
	__u8 mac[6];
	struct ip_addr addr[FAMILY_COUNT]; /* what traffic that leaves here is masqueraded to */
};

enum node_flag {
	NODE_REJECT_DENIED = 1 << 0, /* answer a policy drop with a reset or an ICMP error */
	NODE_BLOCK_IMDS = 1 << 1,    /* no Service leads an outside client to IMDS */
	NODE_REPORT_FLOWS = 1 << 2,
	NODE_REPORT_DNS = 1 << 3,
};

enum conn_timeout {
	TIMEOUT_TCP_OPENING,
	TIMEOUT_TCP_OPEN,
	TIMEOUT_TCP_CLOSING,
	TIMEOUT_TCP_CLOSED,
	TIMEOUT_DATAGRAM, /* unanswered, or one short exchange */
	TIMEOUT_DATAGRAM_OPEN,
	TIMEOUT_COUNT,
};

struct node_state {
	__u32 version;	  /* MAPS_VERSION */
	__u32 generation; /* moving it makes every connection consult the tables again */
	__u64 host_netns_cookie;
	__u32 flags;	      /* enum node_flag */
	__u32 deputy_ticks;   /* with no sweep for this long, the dataplane sweeps by itself */
	__u32 tunnel_ifindex; /* 0 without an overlay */
	__be16 tunnel_port;
	__u16 pod_mtu;
	__u16 node_port_min; /* source NAT stays out of this range */
	__u16 node_port_max;
	__u32 pod_quota;    /* unanswered flows that one pod may hold */
	__u32 shared_quota; /* the same for each of the outside, other nodes and the host */
	__u32 report_ticks; /* between reports on a long connection; 0 for none */
	__u32 timeout_ticks[TIMEOUT_COUNT];
	struct ip_addr addr[FAMILY_COUNT]; /* as other nodes know us; tunnels use the IPv4 one */
	struct node_uplink uplink[UPLINKS_MAX];
	__u32 handled_mark;    /* a random skb->mark, so that no pod can set it */
	__u32 tentative_quota; /* flows with CONN_TENTATIVE that a sender may hold; 0 for any */
	__u32 reserved[56];
};
ASSERT_SIZE(node_state, 512);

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

/* ---- weft_frontends ---- */

/*
 * A NodePort, or a hostPort without a hostIP, has addr_wildcard() as its address. An entry with
 * port and protocol 0 and no backends refuses the ports of a ClusterIP that no other entry names.
 */
struct frontend_key {
	struct ip_addr addr;
	__be16 port;
	__u8 proto;
	__u8 pad;
};
ASSERT_SIZE(frontend_key, 20);

enum frontend_flag {
	FRONTEND_CLUSTER_IP = 1 << 0,  /* yields if the host holds the address */
	FRONTEND_HOST_PORT = 1 << 1,   /* as a wildcard: every local address, but no other node's */
	FRONTEND_KEEP_SOURCE = 1 << 2, /* outside clients of a local backend keep their address */
	FRONTEND_DROP_INSIDE = 1 << 3, /* with no inside backends, drop instead of refusing */
	FRONTEND_DROP_OUTSIDE = 1 << 4, /* the same for outside backends */
};

/* Names entries 0 to count - 1 of weft_backends. A set never changes while a frontend uses it. */
struct backend_set {
	__u32 id;
	__u32 count;
};

#define BACKEND_SET_MAX 65535

struct frontend_value {
	struct backend_set inside;  /* for this node's pods and host */
	struct backend_set outside; /* for whatever arrives by an uplink or the tunnel */
	__u32 affinity_id; /* shared by a Service port's frontends, and the same after a restart */
	__u32 affinity_seconds; /* 0 for no affinity */
	__u32 source_set;	/* in weft_sources; 0 admits every client */
	__u32 flags;		/* enum frontend_flag */
};
ASSERT_SIZE(frontend_value, 32);

/* ---- weft_backends: each set is in rising order of hash ---- */

struct backend_key {
	__u32 set;
	__u32 slot;
};

struct backend_value {
	struct ip_addr addr;
	__be16 port;
	__u16 pad;
	__u32 hash; /* backend_hash() */
};
ASSERT_SIZE(backend_value, 24);

WEFT_INLINE __u32 hash_mix(__u32 a, __u32 b)
{
	__u64 x = ((__u64)a << 32 | b) * 0x9e3779b97f4a7c15ULL;

	x ^= x >> 32;
	return (x * 0xd6e8feb86659fd93ULL) >> 32;
}

/* Has no secret, because every node must rank backends alike. */
WEFT_INLINE __u32 backend_hash(const struct ip_addr *addr, __be16 port)
{
	return hash_mix(hash_mix(hash_mix(addr->word[0], addr->word[1]), addr->word[2] ^ port),
			addr->word[3]);
}

/* ---- weft_sources: trie of the clients that a frontend admits; the value is one unused byte ----
 */

struct source_key {
	__u32 bits; /* 32 for the set, plus the prefix's bits */
	__u32 set;
	struct ip_addr addr;
};

/* ---- weft_affinity: written by the dataplane ---- */

struct affinity_key {
	struct ip_addr client;
	__u32 id;
};

struct affinity_value {
	struct ip_addr addr;
	__be16 port;
	__u16 pad;
	__u32 expires_seconds; /* CLOCK_MONOTONIC */
};

/* ---- weft_sockets: the frontend_key that a host UDP socket meant; written by the dataplane ----
 */

struct socket_key {
	__u64 cookie;
	struct ip_addr backend;
	__be16 port;
	__u16 pad[3];
};
ASSERT_SIZE(socket_key, 32);

/* ---- weft_connected: the same for connected UDP, by __u64 cookie, and never evicted ---- */

struct connected_value {
	struct frontend_key meant;
	struct ip_addr backend;
	__be16 port;
	__u16 pad;
};
ASSERT_SIZE(connected_value, 40);

/*
 * ---- Policy ----
 * A peer's class is its __u32 in weft_peers (a hash of struct ip_addr), else in weft_prefixes (a
 * trie of struct ip_prefix), else CLASS_ANY. The verdict is the longest match in the weft_rules
 * trie for (set, class, protocol, port), else for (set, CLASS_ANY, protocol, port), else
 * VERDICT_ISOLATED. Protocols without ports are looked up with port 0.
 */

#define CLASS_ANY 0

/* Looked up, with port 0, for a fragment that overtook the one with the ports. */
#define RULE_PROTO_FRAGMENT 44

struct rule_key {
	__u32 bits; /* 64 for every protocol, 72 for every port, 88 for one port */
	__u32 set;
	__u32 peer_class;
	__u8 proto;
	__u8 port[2]; /* network order */
	__u8 pad;
};
ASSERT_SIZE(rule_key, 16);

#define RULE_BITS_CLASS 64
#define RULE_BITS_PROTO 72
#define RULE_BITS_PORT 88

enum verdict {
	VERDICT_ALLOW,
	VERDICT_AUDIT,	  /* passes, but would be dropped */
	VERDICT_ISOLATED, /* nothing allows it; a pod that reaches itself by a Service is exempt */
	VERDICT_DENY,	  /* a rule denies it */
};

/* A weft_rules value is a __u32: a verdict, and the agent's id for what decided it (0 for none). */
#define DECISION_RULE_BITS 30
#define DECISION(verdict, rule) ((__u32)(verdict) << DECISION_RULE_BITS | (rule))
#define DECISION_VERDICT(decision) ((enum verdict)((decision) >> DECISION_RULE_BITS))
#define DECISION_RULE(decision) ((decision) & ((1U << DECISION_RULE_BITS) - 1))

/* ---- weft_conns: one entry for each direction; written by the dataplane ---- */

/* Where a packet came from: one of these, or else the low 24 bits of a pod's host ifindex. */
#define SCOPE_MASK 0xffffff
#define SCOPE_HOST 0xffffff
#define SCOPE_UPLINK 0xfffffe
#define SCOPE_TUNNEL 0xfffffd

/* An ICMP echo has its identifier as the requester's port, and 0 as the other. */
struct tuple {
	struct ip_addr saddr;
	struct ip_addr daddr;
	__be16 sport;
	__be16 dport;
};

struct conn_key {
	struct tuple tuple;
	__u32 proto : 8;
	__u32 scope : 24;
};
ASSERT_SIZE(conn_key, 40);

enum conn_via {
	VIA_STACK,
	VIA_POD,
	VIA_TUNNEL,
	VIA_UPLINK,
};

enum conn_flag {
	CONN_REPLY = 1 << 0,
	CONN_SERVICE = 1 << 1,
	CONN_FROM_NODE = 1 << 2, /* this host opened it, so ingress policy does not apply */
	CONN_NAT = 1 << 3,	 /* the tuple changes */
	CONN_CAPTURE = 1 << 4,
	CONN_TENTATIVE = 1 << 5, /* of a forward entry: it has never reached PHASE_OPEN */
	CONN_FROM_REMOTE_POD = 1 << 6,
	CONN_QUOTA_FLAGS = CONN_TENTATIVE | CONN_FROM_REMOTE_POD, /* left out of events */
};

enum conn_phase {
	PHASE_OPENING,	/* no reply yet */
	PHASE_ANSWERED, /* TCP: the handshake's last step is missing. Others: one short exchange. */
	PHASE_OPEN,
	PHASE_CLOSING,	 /* one FIN */
	PHASE_CLOSED,	 /* both FINs, or a reset */
	PHASE_RESENDING, /* both FINs, but something was lost and the sender is backing off */
};

enum conn_sent {
	SENT_FIN = 1 << 0,
	SENT_RST = 1 << 1,
};

struct conn_value {
	struct tuple out; /* the packet as it leaves; reversed, it is the other entry's key */
	__u32 generation;
	__u32 seen_tick;
	__u8 flags;    /* enum conn_flag */
	__u8 via;      /* enum conn_via */
	__u8 phase;    /* enum conn_phase, the same in both entries */
	__u8 sent;     /* enum conn_sent, by this direction */
	__u32 ifindex; /* of the pod or the uplink */
	__be32 peer;   /* the node that it is tunnelled to, or else from */
	__u8 mac[6];   /* of the next hop; zero while unknown */
	__u16 mtu;
	__u64 packets;
	__u64 bytes; /* of Ethernet frames, without the tunnel's headers */
	union {
		struct {
			__u64 start_ns;
			__u32 egress; /* decisions */
			__u32 ingress;
		} forward;
		struct {
			__u64 last_ns; /* exact for TCP that closed, otherwise within a tick */
			__u32 handshake_us;
			__u32 pad;
		} reply;
	};
};
ASSERT_SIZE(conn_value, 96);

WEFT_INLINE void tuple_reverse(struct tuple *to, const struct tuple *from)
{
	to->saddr = from->daddr;
	to->daddr = from->saddr;
	to->sport = from->dport;
	to->dport = from->sport;
}

WEFT_INLINE void conn_twin_key(struct conn_key *twin, const struct conn_key *key,
			       const struct conn_value *conn)
{
	__u32 scope = conn->ifindex;

	if (conn->via == VIA_STACK)
		scope = SCOPE_HOST;
	else if (conn->via == VIA_TUNNEL)
		scope = SCOPE_TUNNEL;
	else if (conn->via == VIA_UPLINK)
		scope = SCOPE_UPLINK;
	tuple_reverse(&twin->tuple, &conn->out);
	twin->proto = key->proto;
	twin->scope = scope;
}

WEFT_INLINE enum conn_timeout conn_timeout(bool tcp, enum conn_phase phase)
{
	if (!tcp)
		return phase == PHASE_OPEN ? TIMEOUT_DATAGRAM_OPEN : TIMEOUT_DATAGRAM;
	if (phase <= PHASE_ANSWERED || phase == PHASE_RESENDING)
		return TIMEOUT_TCP_OPENING;
	return TIMEOUT_TCP_OPEN + phase - PHASE_OPEN;
}

/* The input of the sweep program. */
#define SWEEP_KEYS_OFFSET 16
#define SWEEP_KEYS_MAX 64

/* ---- weft_quotas: a __s32 count for each account, which is a __u32 ---- */

/* A sender's account counts its unanswered flows. With this bit, it counts its tentative ones. */
#define ACCOUNT_TENTATIVE (1U << 31)

/* Other nodes' pods are spread over a fixed number of accounts, so that the table cannot fill. */
#define ACCOUNT_REMOTE_POD (1U << 30)
#define REMOTE_POD_ACCOUNTS 1024

WEFT_INLINE __u32 quota_account(const struct conn_key *key, __u8 forward_flags)
{
	if (forward_flags & CONN_FROM_REMOTE_POD)
		return ACCOUNT_REMOTE_POD |
		       backend_hash(&key->tuple.saddr, 0) % REMOTE_POD_ACCOUNTS;
	return key->scope;
}

/* ---- weft_fragments: the ports of a datagram's first fragment; written by the dataplane ---- */

struct fragment_key {
	struct ip_addr saddr;
	struct ip_addr daddr;
	__u32 id; /* for IPv4, with the protocol */
	__u32 scope;
};

struct fragment_value {
	__be16 sport;
	__be16 dport;
	__u8 proto;
	__u8 has_first;
	__u16 pad;
	__u32 seen_tick;
};

/* ---- weft_path_mtu: by a node's __be32 tunnel address; written by the dataplane ---- */

struct path_mtu {
	__u32 mtu;
	__u32 expires_tick;
};
