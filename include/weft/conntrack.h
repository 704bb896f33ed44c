/* The connection table, and the other tables in which the dataplane remembers traffic. */
#pragma once

#include "weft/node.h"
#include "weft/services.h"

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
