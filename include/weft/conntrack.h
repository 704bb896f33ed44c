/*
 * The connection table, and the other tables in which the dataplane remembers traffic.
 *
 * As in netfilter's conntrack, a connection has an original direction, that of its first packet,
 * and a reply direction. Each direction has its own entry. The key is a packet as it arrives, and
 * the value says how that packet leaves, so an established packet needs one lookup.
 */
#pragma once

#include "weft/node.h"
#include "weft/services.h"

/* ---- weft_conns: one entry for each direction; written by the dataplane ---- */

/*
 * A key's scope says where the packet entered the dataplane: one of these, or else the low 24 bits
 * of the ifindex of a pod's veth. So a packet with a forged source cannot match another's entry.
 */
#define SCOPE_MASK 0xffffff
#define SCOPE_HOST 0xffffff
#define SCOPE_UPLINK 0xfffffe
#define SCOPE_TUNNEL 0xfffffd

/*
 * An ICMP echo has its identifier as the requester's port, and 0 as the other. Any other ICMP
 * message but an error has ICMP_TYPE_PORT plus its type as its source port, and the same for the
 * type that answers it as its destination port. So one type never passes on another's entry.
 */
#define ICMP_TYPE_PORT 0x100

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

/* Where a packet goes next: to the host's stack, a local pod, another node by VXLAN, or a NIC. */
enum conn_via {
	VIA_STACK,
	VIA_POD,
	VIA_TUNNEL,
	VIA_UPLINK,
};

enum conn_flag {
	CONN_REPLY = 1 << 0,
	CONN_SERVICE = 1 << 1,
	CONN_FROM_NODE = 1 << 2, /* the host is the client, which only a deny of the host stops */
	CONN_NAT = 1 << 3,	 /* the tuple changes */
	CONN_CAPTURE = 1 << 4,	 /* the pod is reached through its veth: see ENDPOINT_CAPTURE */
	CONN_KEEPS_SOURCE = 1 << 5, /* from format 1, which masqueraded only on uplinks */
	CONN_EGRESS_GATEWAY = 1 << 6,
	CONN_DNS_RULE = 1 << 7, /* a rule about DNS queries applies, whatever the port is */
};

/* TCP's state, simplified. It selects the timeout. */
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
	SENT_SEQ = 1 << 3,	   /* any segment, so next_seq and ack are valid */
	SENT_FIN_FIRST = 1 << 4,   /* it closed first, so it will be in TIME_WAIT */
	SENT_RETRANSMIT = 1 << 5,  /* a retransmission, after both FINs */
	SENT_ZERO_WINDOW = 1 << 6, /* in its latest segment */
};

/* What the tracker expects of a direction. While any is set, its packets take the slow path. */
enum conn_awaited {
	AWAITED_ACK = 1 << 0,	    /* it has been silent since it was sent data */
	AWAITED_FIN_ACK = 1 << 1,   /* it was sent an out-of-order FIN, and may acknowledge it */
	AWAITED_SEQ = 1 << 2,	    /* migrated from format 1, which had no sequence numbers */
	AWAITED_AFTER_RST = 1 << 3, /* a reset was seen, which further traffic would disprove */
	AWAITED_RECOVERY = 1 << 4,  /* it is retransmitting, or its window is closed */
};

enum conn_state {
	STATE_CONNECTED = 1 << 0,   /* TCP's handshake has been completed */
	STATE_ESTABLISHED = 1 << 1, /* it is never evicted, as with netfilter's ASSURED */
	STATE_STREAM = 1 << 2,	    /* it is established, and UDP */
	STATE_DYING = 1 << 3,	    /* its entries are being deleted */
};

/* Whose limits a connection counts against. weft/eviction.h defines the numbers. */
struct conn_owner {
	__u16 sender;
	__u16 client; /* quota buckets */
	__u16 server;
};

/* Signs of trouble in what one direction of a TCP connection has sent. */
struct tcp_counts {
	__u32 retransmits;  /* in segments, as on the wire */
	__u32 zero_windows; /* how often it closed its receive window */
};

struct tcp_health {
	__u32 lag;     /* how far next_seq is behind the highest that it has been */
	__u32 skipped; /* how many sequence numbers below that have not been seen */
	struct tcp_counts total;
	struct tcp_counts unreported; /* the part of the total that no event has carried */
};

/*
 * The fields before `packets` are the forwarding part: all that is needed to translate a packet and
 * send it on. The union holds what is stored once for the connection, half in each entry.
 */
struct conn_value {
	struct tuple out; /* the packet as it leaves; reversed, it is the other entry's key */
	__u32 generation;
	__u32 seen_tick;
	__u8 flags;	     /* enum conn_flag */
	__u8 via : 6;	     /* enum conn_via */
	__u8 from_world : 1; /* in the tunnel, a node's address stands for an outside client's */
	__u8 encrypted : 1;  /* the first packet came or left by WireGuard */
	__u8 phase;	     /* enum conn_phase, the same in both entries */
	__u8 sent;	     /* enum conn_sent */
	__u32 ifindex;	     /* of the pod's veth or the uplink that the packet goes to */
	__be32 peer;	     /* the node that the packet is tunnelled to, or else came from */
	__u8 mac[6];	     /* of the next hop; zero while unknown */
	__u16 mtu;
	__u64 packets;
	__u64 bytes;	/* of Ethernet frames, without the tunnel's headers */
	__u32 next_seq; /* the sequence number after this direction's latest TCP segment */
	__u32 ack;	/* that segment's acknowledgement number */
	__u8 awaited;	/* enum conn_awaited */
	__u8 state;	/* enum conn_state, the same in both entries, as is the owner */
	struct conn_owner owner;
	__u32 fin_seq;	      /* the sequence number after this direction's FIN */
	__u32 forwarded_from; /* the client pod's veth, if the host's stack forwarded the flow */
	union {
		struct {
			__u64 start_ns;
			__u32 egress; /* policy decisions: see weft/policy.h */
			__u32 ingress;
			__u32 queue;
			__u32 position;
		} orig;
		struct {
			__u64 last_ns; /* exact for TCP that closed, otherwise within a tick */
			__u32 handshake_us;
			__u32 name_pattern; /* that allowed it; odd if the resolver was trusted */
			__u32 connect_reported; /* an event has had the handshake, or its failure */
			__u32 host_drops; /* how many SYNs have been reported as DROPPED_BY_HOST */
		} reply;
	};
	struct tcp_health health;
};
/* The kernel gives an entry 256 bytes, with its key and header, for any value of up to 160. */
ASSERT_SIZE(conn_value, 152);

/* An entry of format 1 has the fields up to `bytes`, and then the union's first 16 bytes. */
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

/* The key of the connection's other entry: what an answer to the translated packet looks like. */
WEFT_INLINE void conn_reverse_key(struct conn_key *reverse, const struct conn_key *key,
				  const struct conn_value *conn)
{
	__u32 scope = conn->ifindex;

	if (conn->via == VIA_STACK)
		scope = SCOPE_HOST;
	else if (conn->via == VIA_TUNNEL)
		scope = SCOPE_TUNNEL;
	else if (conn->via == VIA_UPLINK)
		scope = SCOPE_UPLINK;
	tuple_reverse(&reverse->tuple, &conn->out);
	reverse->proto = key->proto;
	reverse->scope = scope;
}

WEFT_INLINE enum conn_timeout conn_timeout(bool tcp, enum conn_phase phase)
{
	if (!tcp)
		return phase == PHASE_OPEN ? TIMEOUT_DATAGRAM_OPEN : TIMEOUT_DATAGRAM;
	if (phase <= PHASE_ANSWERED || phase == PHASE_LAST_ACK)
		return TIMEOUT_TCP_OPENING;
	return TIMEOUT_TCP_OPEN + phase - PHASE_OPEN;
}

/* Whether the entry of a TCP connection may know something of its health that the agent does not.
 */
WEFT_INLINE bool conn_has_unreported(const struct conn_value *conn)
{
	return conn->health.unreported.retransmits || conn->health.unreported.zero_windows ||
	       (conn->flags & CONN_REPLY && !conn->reply.connect_reported &&
		(conn->reply.handshake_us || conn->phase == PHASE_OPENING));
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

/* ---- weft_frag_copy: fragments that arrived early, by a __u32 slot ---- */

/* Each sender has this many slots: enough for a 64 KiB datagram at IPv6's minimum MTU. */
#define FRAGMENT_COPIES 64
#define FRAGMENT_COPIES_MAX 2048
#define FRAGMENT_COPY_SIZE 3968

struct fragment_copy {
	struct fragment_key key;
	__u32 seen_tick;
	__u32 size;
	__u16 header_size;
	__u16 offset;			/* of what follows the headers, in the datagram */
	__u8 bytes[FRAGMENT_COPY_SIZE]; /* from the IP header on */
};

/* ---- weft_path_mtu: by a node's __be32 tunnel address; written by the dataplane ---- */

struct path_mtu {
	__u32 mtu;
	__u32 expires_tick;
};
