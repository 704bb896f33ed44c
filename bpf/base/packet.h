/*
 * The state of the packet that this CPU is working on. It is too large for the BPF stack, so it
 * lives in a per-CPU map, where every function can find it.
 */
#pragma once

#include "bpf/base/common.h"

enum trait {
	TRAIT_V6 = 1 << 0,
	TRAIT_DONT_FRAGMENT = 1 << 1,
	TRAIT_FIRST_FRAGMENT = 1 << 2,
	TRAIT_LATER_FRAGMENT = 1 << 3,
	TRAIT_ICMP_ERROR = 1 << 4,
	TRAIT_ECHO_REQUEST = 1 << 5,
	TRAIT_ECHO_REPLY = 1 << 6,
	TRAIT_SCTP_INIT = 1 << 7,
};

#define TRAIT_FRAGMENT (TRAIT_FIRST_FRAGMENT | TRAIT_LATER_FRAGMENT)
#define TRAIT_ECHO (TRAIT_ECHO_REQUEST | TRAIT_ECHO_REPLY)

struct icmp_header {
	__u8 type;
	__u8 code;
	__sum16 check;
	__be16 id;
	__be16 sequence; /* in IPv4's "fragmentation needed", this is the MTU */
};

/* What the parser found. Offsets count from the start of the frame. */
struct headers {
	struct conn_key key;
	__u32 fragment_id;
	__be32 tcp_seq;
	__be32 tcp_ack;
	__be16 tcp_window;
	__u16 ip_size; /* as the IP header gives it */
	__u16 l3_off;
	__u16 l4_off;
	__u16 payload_off;
	__u8 traits; /* enum trait */
	__u8 ttl;
	__u8 tcp_flags;
	__u8 icmp_type;
	__u8 icmp_code;
} __attribute__((aligned(8)));

/*
 * A flow as the slow path resolves it, step by step, from the Service, route and policy tables. It
 * always describes the original direction. For a new flow, `orig` and `reply` become the entries.
 */
struct flow {
	struct conn_key key;
	struct conn_value orig;
	struct conn_key reply_key;
	struct conn_value reply;
	struct endpoint_value client; /* zeroes unless it is a local pod */
	struct endpoint_value server;
	__u32 frontend_flags;
	__u8 route_kind;
	bool via_host;	  /* it goes to the host's stack only so that netfilter sees it */
	__u8 source_kind; /* enum route_kind, of a flow from an uplink or the tunnel */
};

WEFT_INLINE bool flow_is_from_outside(const struct flow *flow)
{
	return flow->key.scope == SCOPE_UPLINK || flow->key.scope == SCOPE_TUNNEL;
}

#define QUOTE_MAX 128
#define REFRAGMENT_MAX 9216

/*
 * Reports and rejections are rate-limited on each CPU, so that a flood cannot multiply the work.
 * Senders are hashed into groups. Once the limit is reached, each group still gets a small share,
 * so that a flood does not use up the answers that other senders are due.
 */
#define RATE_GROUPS 64
#define RATE_POD_GROUPS 48
#define RATE_GROUP_SHARE 32

enum rate_limit {
	RATE_DROP_REPORTS,
	RATE_DNS_REPORTS,
	RATE_REJECTS,
	RATE_PATH_ERRORS,
	RATE_COUNT,
};

struct packet {
	struct headers head;
	struct conn_value conn; /* how it leaves: a copy of the forwarding part of its entry */
	__u32 tick;
	__u32 generation; /* read before any table, so that a change is never missed */
	__be32 outer_source;
	__u32 egress_id; /* the VNI, on the hop to or from an egress gateway; else 0 in the tunnel
			  */
	__u8 hook;
	bool probe_neighbour;
	bool header_added; /* on an uplink: it came without a link-layer header, and has one now */

	/* Only the slow path uses these. */
	bool out_of_order; /* this is a first fragment, and a later one has already arrived */
	__u8 tunnel_mark;  /* a buffer for tunnel_says_from_world(), to spare the stack */
	__u32 egress;	   /* policy decisions, for the report of a drop */
	__u32 ingress;
	struct route_value path; /* to the other node, if encryption is on */
	struct headers quoted;
	struct flow flow;
	__u8 quote[QUOTE_MAX] __attribute__((aligned(8)));
	struct dns_event event;

	/* The rate limiter's counts, which persist from packet to packet. */
	__u32 rate_tick;
	__u32 spent[RATE_COUNT];
	__u8 group_spent[RATE_COUNT][RATE_GROUPS] __attribute__((aligned(8)));

	/* Doubled, because the verifier adds the largest offset to the largest size. */
	__u8 fragment_data[2 * REFRAGMENT_MAX];
};

/* tc runs with bottom halves off, so no second packet can interrupt the first. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct packet);
} weft_scratch SEC(".maps");

WEFT_INLINE struct packet *packet_state(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_scratch, &zero);
}

/* The entry of the flow being `resolved`, or else the packet's. It avoids a variable offset. */
WEFT_INLINE struct conn_value *packet_entry(struct packet *pkt, bool resolved)
{
	struct conn_value *conn = &pkt->conn;

	if (resolved) {
		barrier_var(conn);
		conn = &pkt->flow.orig;
	}
	return conn;
}

/* The verifier demands a NULL check even after the lookup of a single-entry array. */
#define DROP_IMPOSSIBLE DROP_PACKET_REWRITE_FAILED

/* Counts one use of an enum rate_limit, whose limit is per tick. Returns whether it is allowed. */
SUBPROG weft_rate_allows(__u32 rate_limit, __u32 limit)
{
	struct packet *pkt = packet_state();
	const struct conn_key *key;
	__u8 *group_spent;
	__u64 group;

	if (!pkt)
		return false;
	if (pkt->rate_tick != pkt->tick) {
		pkt->rate_tick = pkt->tick;
		__builtin_memset(pkt->spent, 0, sizeof(pkt->spent));
		__builtin_memset(pkt->group_spent, 0, sizeof(pkt->group_spent));
	}
	key = &pkt->head.key;
	group = scope_is_pod(key->scope)
			? key->scope % RATE_POD_GROUPS
			: RATE_POD_GROUPS + backend_hash(&key->tuple.saddr, 0) %
						    (RATE_GROUPS - RATE_POD_GROUPS);
	barrier_var(group);
	group_spent = &pkt->group_spent[rate_limit % RATE_COUNT][group % RATE_GROUPS];
	if (pkt->spent[rate_limit % RATE_COUNT]++ >= limit && *group_spent >= RATE_GROUP_SHARE)
		return false;
	*group_spent += *group_spent < RATE_GROUP_SHARE;
	return true;
}

WEFT_INLINE bool is_syn(const struct headers *head)
{
	return (head->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_SYN;
}

/* Such a packet asks for a new connection, even if an entry has its tuple. */
WEFT_INLINE bool is_syn_or_init(const struct headers *head)
{
	return is_syn(head) || head->traits & TRAIT_SCTP_INIT;
}

WEFT_INLINE bool has_syn_fin_or_rst(const struct headers *head)
{
	return head->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST);
}

WEFT_INLINE bool is_midstream(const struct headers *head)
{
	return head->key.proto == IPPROTO_TCP && !is_syn(head);
}

/* The size that the counters record: an Ethernet frame without the tunnel's headers. */
WEFT_INLINE __u32 frame_size(const struct __sk_buff *skb, const struct headers *head)
{
	return skb->len + ETH_HLEN - head->l3_off;
}
