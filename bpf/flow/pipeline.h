/*
 * The steps that all tc hooks share. Start at pipeline().
 *
 * The fast path is one lookup in the connection table. Every other packet takes slow_path(), which
 * updates its connection or creates one. Both leave the result in pkt->conn, which forward_packet()
 * then carries out. All drops leave through weft_drop().
 */
#pragma once

#include "bpf/flow/dns.h"
#include "bpf/flow/fragment.h"
#include "bpf/flow/icmp_error.h"
#include "bpf/flow/update.h"
#include "bpf/net/reject.h"

/* Whether another of Weft's hooks has handled the packet. Removes the mark that says so. */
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

/* Resets pkt->conn, so that the report of an early drop shows the packet untranslated. */
WEFT_INLINE void packet_clear_forwarding(struct packet *pkt)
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
		packet_clear_forwarding(pkt);
	return why;
}

/* The packet's entry, or NULL if the packet must take the slow path. */
WEFT_INLINE struct conn_value *fast_path_lookup(struct packet *pkt, const bool tunnelled)
{
	struct conn_value *conn;

	if (pkt->head.traits & (TRAIT_FRAGMENT | TRAIT_ICMP_ERROR | TRAIT_SCTP_INIT) ||
	    has_syn_fin_or_rst(&pkt->head))
		return NULL;
	conn = bpf_map_lookup_elem(&weft_conns, &pkt->head.key);
	if (!conn || !conn_is_current(conn, &pkt->head, pkt->tick, pkt->generation) ||
	    (tunnelled && !conn_has_tunnel_peer(conn, pkt->outer_source)))
		return NULL;
	return conn;
}

WEFT_INLINE void fast_path_apply(const struct __sk_buff *skb, struct packet *pkt,
				 struct conn_value *conn)
{
	conn_copy_forwarding(&pkt->conn, conn);
	conn_note_packet(conn, &pkt->head, frame_size(skb, &pkt->head));
}

/*
 * Whether the host's stack forwarded a packet that has a pod's source but came from another link.
 * The stack does not catch that itself, since IPv6 has no rp_filter.
 */
WEFT_INLINE bool stack_forged_source(const struct __sk_buff *skb, const struct packet *pkt)
{
	const struct endpoint_value *pod;

	if ((pkt->hook != HOOK_TO_POD && pkt->hook != HOOK_TO_TUNNEL) || !skb->ingress_ifindex)
		return false;
	pod = endpoint_find(&pkt->head.key.tuple.saddr);
	return pod && pod->ifindex != skb->ingress_ifindex;
}

SUBPROG weft_slow_path_prepare(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();

	if (!pkt)
		return DROP_IMPOSSIBLE;
	packet_clear_forwarding(pkt);
	pkt->out_of_order = false;
	pkt->egress = 0;
	pkt->ingress = 0;
	if (stack_forged_source(skb, pkt))
		return DROP_INVALID_SOURCE_IP;
	/* Other packets are checked by their entry if they have one, or else when it is made. */
	if (pkt->head.traits & (TRAIT_FRAGMENT | TRAIT_ICMP_ERROR) && !tunnel_source_fits(pkt))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	return pkt->head.traits & TRAIT_FRAGMENT ? fragment_match(pkt) : 0;
}

/* Fills pkt->conn for a packet that fast_path_lookup() did not match. */
WEFT_INLINE int slow_path(struct __sk_buff *skb, struct packet *pkt)
{
	int why = weft_slow_path_prepare(skb);

	if (why)
		return why == OUTCOME_ABSENT ? weft_fragment_before_first(skb) : why;
	if (pkt->head.traits & TRAIT_ICMP_ERROR)
		return weft_icmp_error(skb);

	why = weft_conn_update(skb);
	if (why == OUTCOME_ABSENT)
		why = weft_conn_create(skb);
	if (why == OUTCOME_AGAIN)
		why = weft_conn_update(skb);
	if (why == OUTCOME_ABSENT)
		return DROP_CT_MAP_INSERTION_FAILED;
	if (!why && fragment_needs_replay(pkt))
		return weft_fragment_replay(skb);
	return why;
}

/* Every drop ends here, to be counted, reported and perhaps answered. Returns tc's action. */
SUBPROG weft_drop(struct __sk_buff *skb, int why)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();

	if (!pkt || !node)
		return TC_ACT_SHOT;
	report_drop(skb, pkt, why);
	if (link_ensure_header(skb, pkt))
		return TC_ACT_SHOT;
	return reject_build(skb, pkt, node, why) ? send_back(skb, pkt, node) : TC_ACT_SHOT;
}

/* A packet that passes gets TC_ACT_UNSPEC, so that other software's filters still run. */
WEFT_INLINE int tc_action(struct __sk_buff *skb, int outcome)
{
	if (outcome == OUTCOME_REDIRECTED)
		return TC_ACT_REDIRECT;
	if (outcome == OUTCOME_CONSUMED)
		return TC_ACT_STOLEN;
	if (outcome == OUTCOME_PASS)
		return TC_ACT_UNSPEC;
	return weft_drop(skb, outcome);
}

/* Handles a parsed packet, and returns tc's action. */
WEFT_INLINE int pipeline(struct __sk_buff *skb, struct packet *pkt, const struct node_state *node,
			 const enum hook hook)
{
	struct conn_value *conn = fast_path_lookup(pkt, hook == HOOK_FROM_TUNNEL);
	int why = 0;

	if (conn)
		fast_path_apply(skb, pkt, conn);
	else
		why = slow_path(skb, pkt);
	if (!why)
		why = dns_inspect(skb, pkt, hook);
	if (!why)
		why = forward_packet(skb, pkt, node, hook);
	return tc_action(skb, why);
}
