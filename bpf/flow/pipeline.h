/* The steps that every tc hook shares: find the packet's way, and leave by one exit. */
#pragma once

#include "bpf/flow/fragment.h"
#include "bpf/flow/icmp_error.h"
#include "bpf/flow/update.h"
#include "bpf/net/reject.h"

/* True, once, for a packet that another of our hooks has dealt with. */
WEFT_INLINE bool was_handled(struct __sk_buff *skb, const struct node_state *node)
{
	if (skb->mark != node->handled_mark)
		return false;
	skb->mark = 0;
	return true;
}

WEFT_INLINE void packet_begin(struct packet *pkt, const struct node_state *node,
			      const enum hook hook)
{
	pkt->generation = *(volatile const __u32 *)&node->generation;
	pkt->tick = tick_now();
	pkt->hook = hook;
	pkt->probe_neighbour = false;
}

/* Until its way is known, a packet's report shows it unchanged. */
WEFT_INLINE void packet_clear_way(struct packet *pkt)
{
	__builtin_memset(&pkt->conn, 0, offsetof(struct conn_value, packets));
	pkt->conn.out = pkt->head.key.tuple;
}

WEFT_INLINE int packet_parse(struct __sk_buff *skb, struct packet *pkt, __u32 scope)
{
	int why = 0;

	if (skb->vlan_present ||
	    !parse_plain(&pkt->head, CONTEXT_POINTER(skb, data), CONTEXT_POINTER(skb, data_end), 0))
		why = weft_parse(skb, false);
	pkt->head.key.scope = scope;
	if (why)
		packet_clear_way(pkt);
	return why;
}

/* The packet's entry, if it needs nothing else. */
WEFT_INLINE struct conn_value *way_known(struct packet *pkt, const bool tunnelled)
{
	struct conn_value *conn;

	if (pkt->head.traits & (TRAIT_FRAGMENT | TRAIT_ICMP_ERROR | TRAIT_SCTP_INIT) ||
	    moves_tcp_state(&pkt->head))
		return NULL;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	if (!conn || !conn_is_current(conn, &pkt->head, pkt->tick, pkt->generation) ||
	    (tunnelled && !conn_knows_sender(conn, pkt->outer_source)))
		return NULL;
	return conn;
}

WEFT_INLINE void way_take(const struct __sk_buff *skb, struct packet *pkt, struct conn_value *conn)
{
	conn_copy_way(&pkt->conn, conn);
	conn_count(conn, &pkt->head, frame_size(skb, &pkt->head));
}

/* The stack forwards whatever it is given, and IPv6 has no reverse-path filter. */
WEFT_INLINE bool stack_forged_source(const struct __sk_buff *skb, const struct packet *pkt)
{
	const struct endpoint_value *pod;

	if ((pkt->hook != HOOK_TO_POD && pkt->hook != HOOK_TO_TUNNEL) || !skb->ingress_ifindex)
		return false;
	pod = endpoint_find(&pkt->head.key.tuple.saddr);
	return pod && pod->ifindex != skb->ingress_ifindex;
}

STAGE weft_way_prepare(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();

	if (!pkt)
		return DROP_IMPOSSIBLE;
	packet_clear_way(pkt);
	pkt->overtaken = false;
	pkt->egress = 0;
	pkt->ingress = 0;
	if (stack_forged_source(skb, pkt))
		return DROP_INVALID_SOURCE_IP;
	/* Other packets are checked by their entry if they have one, or else when it is made. */
	if (pkt->head.traits & (TRAIT_FRAGMENT | TRAIT_ICMP_ERROR) && !tunnel_source_fits(pkt))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	return pkt->head.traits & TRAIT_FRAGMENT ? fragment_match(pkt) : 0;
}

/* Finds the way of any packet that way_known() cannot place. */
WEFT_INLINE int way_find(struct __sk_buff *skb, struct packet *pkt)
{
	int why = weft_way_prepare(skb);

	if (why)
		return why == OUTCOME_ABSENT ? weft_fragment_early(skb) : why;
	if (pkt->head.traits & TRAIT_ICMP_ERROR)
		return weft_related(skb);

	why = weft_track(skb);
	if (why == OUTCOME_ABSENT)
		why = weft_open(skb);
	if (why == OUTCOME_AGAIN)
		why = weft_track(skb);
	if (why == OUTCOME_ABSENT)
		return DROP_CT_MAP_INSERTION_FAILED;
	if (!why && fragment_is_stranded(pkt))
		return weft_fragment_replay(skb);
	return why;
}

/* The exit of every drop. Returns tc's action. */
STAGE weft_drop(struct __sk_buff *skb, int why)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();

	if (!pkt || !node)
		return TC_ACT_SHOT;
	report_drop(skb, pkt, why);
	if (link_ensure_header(skb, pkt))
		return TC_ACT_SHOT;
	return answer_build(skb, pkt, node, why) ? answer_send(skb, pkt, node) : TC_ACT_SHOT;
}

/* Passing is TC_ACT_UNSPEC, so that other owners' filters still run. */
WEFT_INLINE int finish(struct __sk_buff *skb, int outcome)
{
	if (outcome == OUTCOME_REDIRECTED)
		return TC_ACT_REDIRECT;
	if (outcome == OUTCOME_CONSUMED)
		return TC_ACT_STOLEN;
	if (outcome == OUTCOME_PASS)
		return TC_ACT_UNSPEC;
	return weft_drop(skb, outcome);
}

/* Takes a parsed packet to its end. */
WEFT_INLINE int pipeline(struct __sk_buff *skb, struct packet *pkt, const struct node_state *node,
			 const enum hook hook)
{
	struct conn_value *conn = way_known(pkt, hook == HOOK_FROM_TUNNEL);
	int why = 0;

	if (conn)
		way_take(skb, pkt, conn);
	else
		why = way_find(skb, pkt);
	return finish(skb, why ?: forward(skb, pkt, node, hook));
}
