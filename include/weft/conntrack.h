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
	CONN_KEEPS_SOURCE = 1 << 5, /* it began under format 1, which masqueraded only on uplinks */
};

enum conn_phase {
	PHASE_OPENING,	/* no reply yet */
	PHASE_ANSWERED, /* TCP: the handshake's last step is missing. Others: one short exchange. */
	PHASE_OPEN,
	PHASE_CLOSING,	/* one FIN */
	PHASE_CLOSED,	/* both FINs, with all data acknowledged; or a reset */
	PHASE_LAST_ACK, /* both FINs, but more is unacknowledged or something has been resent */
};

/* What one direction of a TCP connection has sent. */
enum conn_sent {
	SENT_FIN = 1 << 0,
	SENT_RST = 1 << 1,
	SENT_SYN = 1 << 2,
	SENT_NUMBERS = 1 << 3,	 /* any segment, so next_seq and ack are known */
	SENT_FIN_FIRST = 1 << 4, /* before it had the other's FIN, so it will be in TIME_WAIT */
	SENT_AGAIN = 1 << 5,	 /* a retransmission, after both FINs */
};

/* Why one direction's next packet needs a closer look. */
enum conn_awaited {
	AWAITED_ACK = 1 << 0,	  /* it has been silent since it was sent data */
	AWAITED_FIN_ACK = 1 << 1, /* it was sent a FIN out of order */
	AWAITED_NUMBERS = 1 << 2,
	AWAITED_DISPROOF = 1 << 3, /* there has been a reset */
};

enum conn_state {
	STATE_CONNECTED = 1 << 0,   /* TCP's handshake has been completed */
	STATE_ESTABLISHED = 1 << 1, /* it is never evicted */
	STATE_STREAM = 1 << 2,	    /* it is established, and UDP */
	STATE_ENDED = 1 << 3,	    /* its entries are being deleted */
};

/* Who a flow is charged to: see weft/eviction.h. */
struct conn_owner {
	__u16 sender;
	__u16 client; /* holders */
	__u16 server;
};

struct conn_value {
	struct tuple out; /* the packet as it leaves; reversed, it is the other entry's key */
	__u32 generation;
	__u32 seen_tick;
	__u8 flags;    /* enum conn_flag */
	__u8 via;      /* enum conn_via */
	__u8 phase;    /* enum conn_phase, the same in both entries */
	__u8 sent;     /* enum conn_sent */
	__u32 ifindex; /* of the pod or the uplink */
	__be32 peer;   /* the node that it is tunnelled to, or else from */
	__u8 mac[6];   /* of the next hop; zero while unknown */
	__u16 mtu;
	__u64 packets;
	__u64 bytes;	/* of Ethernet frames, without the tunnel's headers */
	__u32 next_seq; /* what follows this direction's latest TCP segment */
	__u32 ack;	/* in that segment */
	__u8 awaited;	/* enum conn_awaited */
	__u8 state;	/* enum conn_state, the same in both entries, as is the owner */
	struct conn_owner owner;
	__u32 fin_seq;	      /* what follows this direction's FIN */
	__u32 forwarded_from; /* the link of the pod whose flow the stack has forwarded, or 0 */
	union {
		struct {
			__u64 start_ns;
			__u32 egress; /* decisions */
			__u32 ingress;
			__u32 queue;
			__u32 ticket;
		} forward;
		struct {
			__u64 last_ns; /* exact for TCP that closed, otherwise within a tick */
			__u32 handshake_us;
			__u32 pad[3];
		} reply;
	};
};
ASSERT_SIZE(conn_value, 128);

/* Format 1 is the same as far as `bytes`. The start of the union follows, and ends the entry. */
#define CONN_V1_SAME_SIZE 80
#define CONN_V1_SIZE 96
#define CONN_V1_FLAGS (CONN_REPLY | CONN_SERVICE | CONN_FROM_NODE | CONN_NAT | CONN_CAPTURE)
_Static_assert(__builtin_offsetof(struct conn_value, next_seq) == CONN_V1_SAME_SIZE, "format 1");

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
	if (phase <= PHASE_ANSWERED || phase == PHASE_LAST_ACK)
		return TIMEOUT_TCP_OPENING;
	return TIMEOUT_TCP_OPEN + phase - PHASE_OPEN;
}

/* ---- weft_fragments and weft_fragments2: the ports of a datagram's first fragment ---- */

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

/* Short, because an IPv4 sender soon uses an id again. */
#define FRAGMENT_TICKS 3

/* ---- weft_frag_copy: fragments that overtook the first, by a __u32 slot ---- */

/* For each sender: enough for the largest datagram, in fragments of IPv6's least size. */
#define FRAGMENT_COPIES 64
#define FRAGMENT_COPIES_MAX 2048
#define FRAGMENT_COPY_SIZE 3968

struct fragment_copy {
	struct fragment_key key;
	__u32 seen_tick;
	__u32 size;
	__u8 bytes[FRAGMENT_COPY_SIZE]; /* from the IP header on */
};

/* ---- weft_path_mtu: by a node's __be32 tunnel address; written by the dataplane ---- */

struct path_mtu {
	__u32 mtu;
	__u32 expires_tick;
};
