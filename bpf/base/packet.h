/* The state of the one packet that a CPU is working on. */
#pragma once

#include "bpf/base/common.h"

enum hook {
	HOOK_FROM_POD,
	HOOK_FROM_UPLINK,
	HOOK_FROM_TUNNEL,
	HOOK_TO_POD, /* from here on, the packet comes out of the host's stack */
	HOOK_TO_UPLINK,
	HOOK_TO_TUNNEL,
};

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
	__be16 sequence; /* of IPv4's "fragmentation needed", the MTU */
};

/* Offsets count from the start of the frame. */
struct headers {
	struct conn_key key;
	__u32 fragment_id;
	__be32 tcp_seq;
	__be32 tcp_ack;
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

/* What the tables say about a flow, in its opening direction. */
struct plan {
	struct conn_key key;
	struct conn_value forward;
	struct conn_key reply_key;
	struct conn_value reply;
	struct endpoint_value client; /* zeroes unless it is a local pod */
	struct endpoint_value server;
	__u32 frontend_flags;
	__u8 route_kind;
	bool via_host;	  /* the stack gets it only so that netfilter sees it */
	__u8 source_kind; /* enum route_kind, of a flow from an uplink or the tunnel */
};

#define QUOTE_MAX 128
#define REFRAGMENT_MAX 9216

/*
 * Work that a flood could multiply is limited on each CPU, tick by tick. Past the limit, each group
 * of senders still gets a little, so that a flood does not take the answers that others are due.
 */
#define BUDGET_GROUPS 64
#define BUDGET_POD_GROUPS 48
#define BUDGET_GROUP_SHARE 32

enum budget {
	BUDGET_DROP_REPORTS,
	BUDGET_DNS_REPORTS,
	BUDGET_REFUSALS,
	BUDGET_PATH_ERRORS,
	BUDGET_COUNT,
};

struct packet {
	struct headers head;
	struct conn_value conn; /* how it leaves: a copy of its entry, as far as the counters */
	__u32 tick;
	__u32 generation; /* read before any table, so that a change is never missed */
	__be32 outer_source;
	__u8 hook;
	bool probe_neighbour;
	bool header_added; /* on an uplink: it came without a link-layer header, and has one now */

	/* The rest serves packets that need more than one lookup. */
	bool overtaken; /* a first fragment, after a later one */
	__u32 egress;	/* decisions, for a drop's report */
	__u32 ingress;
	struct headers quoted;
	struct plan plan;
	__u8 quote[QUOTE_MAX] __attribute__((aligned(8)));
	struct dns_event event;

	/* This outlasts the packet. */
	__u32 budget_tick;
	__u32 spent[BUDGET_COUNT];
	__u8 group_spent[BUDGET_COUNT][BUDGET_GROUPS] __attribute__((aligned(8)));

	/* Twice the most that is used, since the verifier bounds an offset and a size apart. */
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

/* For the lookups of single-entry arrays, which cannot fail although the verifier thinks so. */
#define DROP_IMPOSSIBLE DROP_PACKET_REWRITE_FAILED

STAGE weft_budget_spend(__u32 budget, __u32 limit)
{
	struct packet *pkt = packet_state();
	const struct conn_key *key;
	__u8 *group_spent;
	__u64 group;

	if (!pkt)
		return false;
	if (pkt->budget_tick != pkt->tick) {
		pkt->budget_tick = pkt->tick;
		__builtin_memset(pkt->spent, 0, sizeof(pkt->spent));
		__builtin_memset(pkt->group_spent, 0, sizeof(pkt->group_spent));
	}
	key = &pkt->head.key;
	group = scope_is_pod(key->scope)
			? key->scope % BUDGET_POD_GROUPS
			: BUDGET_POD_GROUPS + backend_hash(&key->tuple.saddr, 0) %
						      (BUDGET_GROUPS - BUDGET_POD_GROUPS);
	barrier_var(group);
	group_spent = &pkt->group_spent[budget % BUDGET_COUNT][group % BUDGET_GROUPS];
	if (pkt->spent[budget % BUDGET_COUNT]++ >= limit && *group_spent >= BUDGET_GROUP_SHARE)
		return false;
	*group_spent += *group_spent < BUDGET_GROUP_SHARE;
	return true;
}

WEFT_INLINE bool is_syn(const struct headers *head)
{
	return (head->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_SYN;
}

/* Whatever entry has its ports, this packet asks for a new connection. */
WEFT_INLINE bool starts_afresh(const struct headers *head)
{
	return is_syn(head) || head->traits & TRAIT_SCTP_INIT;
}

WEFT_INLINE bool moves_tcp_state(const struct headers *head)
{
	return head->tcp_flags & (TCP_SYN | TCP_FIN | TCP_RST);
}

WEFT_INLINE bool is_midstream(const struct headers *head)
{
	return head->key.proto == IPPROTO_TCP && !is_syn(head);
}

/* Without the tunnel's headers. */
WEFT_INLINE __u32 frame_size(const struct __sk_buff *skb, const struct headers *head)
{
	return skb->len + ETH_HLEN - head->l3_off;
}
