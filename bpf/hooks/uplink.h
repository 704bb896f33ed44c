/*
 * The hooks on the node's NICs, on loopback, and on the other links of net/links.h. Packets from
 * other nodes arrive at from_uplink(). Whatever is not Weft's passes untouched, even if malformed.
 */
#pragma once

#include <linux/if_packet.h>

#include "bpf/flow/pipeline.h"
#include "bpf/hooks/wireguard.h"

/*
 * Delivers a tunnelled packet straight to a local pod. Any other packet, even one to be dropped,
 * goes on to the kernel's VXLAN device, where from_tunnel() decides again and can send an answer.
 */
WEFT_INLINE int uplink_decapsulate(struct __sk_buff *skb, struct packet *pkt,
				   const struct node_state *node)
{
	struct conn_value *conn;
	int why;

	if (!parse_plain(&pkt->head, CONTEXT_POINTER(skb, data), CONTEXT_POINTER(skb, data_end),
			 TUNNEL_OVERHEAD) ||
	    pkt->head.ttl <= 1)
		return OUTCOME_PASS;
	/*
	 * No helper clears a GSO packet's tunnel flags. TCP takes such a packet whole, but UDP must
	 * split it into datagrams, and would then look for the tunnel header that we removed.
	 */
	if (pkt->head.key.proto == IPPROTO_UDP && skb->gso_size)
		return OUTCOME_PASS;
	pkt->head.key.scope = SCOPE_TUNNEL;
	pkt->hook = HOOK_FROM_TUNNEL;
	pkt->egress_id = 0;

	conn = fast_path_lookup(pkt, true);
	if (conn && conn->via == VIA_POD && !(conn->flags & CONN_CAPTURE))
		fast_path_apply(skb, pkt, conn);
	else if (conn || !is_direct_pod(&pkt->head.key.tuple.daddr) || slow_path(skb, pkt) ||
		 pkt->conn.via != VIA_POD)
		return OUTCOME_PASS;

	why = dns_inspect(skb, pkt, HOOK_FROM_TUNNEL);
	if (why)
		return why;
	why = tunnel_remove_header(skb, &pkt->head);
	if (why)
		return why;
	why = rewrite(skb, pkt, true);
	if (why)
		return why;
	return forward_to_pod(skb, pkt, node, HOOK_FROM_UPLINK);
}

WEFT_INLINE int uplink_receive(struct __sk_buff *skb, struct packet *pkt,
			       const struct node_state *node)
{
	if (is_ethernet_uplink(node, skb->ifindex) || on_wireguard(skb, node)) {
		pkt->outer_source = tunnel_outer_source(node, CONTEXT_POINTER(skb, data),
							CONTEXT_POINTER(skb, data_end));
		if (pkt->outer_source)
			return tc_action(skb, uplink_decapsulate(skb, pkt, node));
		if (packet_parse(skb, pkt, SCOPE_UPLINK))
			return TC_ACT_UNSPEC;
	} else if (!weft_link_parse(skb)) {
		return TC_ACT_UNSPEC;
	}
	return pipeline(skb, pkt, node, HOOK_FROM_UPLINK);
}

WEFT_INLINE int from_uplink(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	int action;

	if (on_loopback(skb))
		return loopback_receive(skb);
	if (!pkt || !node || was_handled(skb, node) || skb->pkt_type != PACKET_HOST ||
	    skb->vlan_present)
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_FROM_UPLINK);
	pkt->header_added = false;
	action = node_encrypts(node) ? weft_wireguard_before_ingress(skb) : WIREGUARD_CONTINUE;
	if (action != WIREGUARD_CONTINUE)
		return action;
	action = uplink_receive(skb, pkt, node);
	return node_encrypts(node) ? weft_wireguard_after_ingress(skb, action) : action;
}

/*
 * The host's stack takes a raised uplink's MTU for that of every path. This holds its packets to
 * the former MTU, as the next router would if it said so. Returns tc's action.
 */
SUBPROG weft_jumbo_limit_host(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_JUMBO);
	struct packet *pkt = packet_state();
	const struct node_uplink *uplink;
	const struct conn_key *key;
	__u32 size;

	if (!pkt || !node || !(uplink = uplink_slot(node, skb->ifindex)) ||
	    link_is_headerless(uplink) || weft_parse(skb, PARSE_FRAME))
		return TC_ACT_UNSPEC;
	key = &pkt->head.key;
	size = wire_size(skb, &pkt->head);
	if ((size <= uplink->mtu && !(pkt->head.tcp_flags & TCP_SYN)) ||
	    (key->proto == IPPROTO_UDP && key->tuple.sport == bpf_htons(JUMBO_PROBE_PORT) &&
	     key->tuple.dport == key->tuple.sport && !skb->ingress_ifindex))
		return TC_ACT_UNSPEC;
	pkt->head.key.scope = SCOPE_HOST;
	packet_clear_forwarding(pkt);
	pkt->conn.mtu = weft_jumbo_conn_mtu(false, uplink->mtu);
	if (size > pkt->conn.mtu)
		return weft_drop(skb, DROP_PACKET_TOO_BIG);
	weft_jumbo_clamp_mss(skb);
	return TC_ACT_UNSPEC;
}

WEFT_INLINE int uplink_send(struct __sk_buff *skb, struct packet *pkt,
			    const struct node_state *node)
{
	int action = node_encrypts(node) ? weft_wireguard_before_egress(skb) : WIREGUARD_CONTINUE;

	if (action != WIREGUARD_CONTINUE)
		return action;
	if (is_ethernet_uplink(node, skb->ifindex) || on_loopback(skb)) {
		if (packet_parse(skb, pkt, SCOPE_HOST))
			return wireguard_untracked_egress(skb, node);
	} else if (!weft_link_parse(skb)) {
		return TC_ACT_UNSPEC;
	}
	if (pkt->head.key.proto == IPPROTO_UDP && node_is_overlay(node) &&
	    pkt->head.key.tuple.dport == node->tunnel_port)
		return wireguard_untracked_egress(skb, node);
	action = pipeline(skb, pkt, node, HOOK_TO_UPLINK);
	if (action == TC_ACT_UNSPEC && pkt->conn.via == VIA_STACK)
		return wireguard_untracked_egress(skb, node);
	return action;
}

/* Sees what the host's stack sends or forwards. Pods' redirected packets are already handled. */
WEFT_INLINE int to_uplink(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt;
	int action;

	if (!node || was_handled(skb, node) || loopback_ignores(skb, node))
		return TC_ACT_UNSPEC;
	pkt = packet_state();
	if (!pkt)
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_TO_UPLINK);
	pkt->header_added = false;
	action = uplink_send(skb, pkt, node);
	if (action == TC_ACT_UNSPEC && node_has_jumbo(node))
		return weft_jumbo_limit_host(skb);
	return action;
}
