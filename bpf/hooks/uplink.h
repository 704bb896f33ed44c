/*
 * The node's NICs, and the links of links.h. Whatever is not Weft's, malformed packets included,
 * passes untouched.
 */
#pragma once

#include <linux/if_packet.h>

#include "bpf/flow/pipeline.h"

WEFT_INLINE bool is_direct_pod(const struct ip_addr *addr)
{
	const struct endpoint_value *pod = endpoint_find(addr);

	return pod && !(pod->flags & ENDPOINT_CAPTURE);
}

/*
 * Delivers a tunnelled packet to a local pod. Anything else, a drop included, is left to the
 * kernel's device, whose hook decides again and can answer.
 */
WEFT_INLINE int uplink_decapsulate(struct __sk_buff *skb, struct packet *pkt,
				   const struct node_state *node)
{
	struct conn_value *conn;

	if (!parse_plain(&pkt->head, CONTEXT_POINTER(skb, data), CONTEXT_POINTER(skb, data_end),
			 TUNNEL_OVERHEAD) ||
	    pkt->head.ttl <= 1)
		return OUTCOME_PASS;
	/*
	 * No helper clears the marks that say a large packet is tunnelled. TCP takes such a packet
	 * whole, but UDP must split it into its datagrams, and would look for the tunnel's header.
	 */
	if (pkt->head.key.proto == IPPROTO_UDP && skb->gso_size)
		return OUTCOME_PASS;
	pkt->head.key.scope = SCOPE_TUNNEL;
	pkt->hook = HOOK_FROM_TUNNEL;

	conn = way_known(pkt, true);
	if (conn && conn->via == VIA_POD && !(conn->flags & CONN_CAPTURE))
		way_take(skb, pkt, conn);
	else if (conn || !is_direct_pod(&pkt->head.key.tuple.daddr) || way_find(skb, pkt) ||
		 pkt->conn.via != VIA_POD)
		return OUTCOME_PASS;

	if (is_dns(pkt))
		weft_report_dns(skb);
	return tunnel_strip(skb, &pkt->head) ?:
		       rewrite(skb, pkt, true)	     ?:
						       forward_to_pod(skb, pkt, node, HOOK_FROM_UPLINK);
}

WEFT_INLINE int from_uplink(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();

	if (on_loopback(skb))
		return loopback_receive(skb);
	if (!pkt || !node || was_handled(skb, node) || skb->pkt_type != PACKET_HOST ||
	    skb->vlan_present)
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_FROM_UPLINK);
	pkt->header_added = false;
	if (is_ethernet_uplink(node, skb->ifindex)) {
		pkt->outer_source = tunnel_sender(node, CONTEXT_POINTER(skb, data),
						  CONTEXT_POINTER(skb, data_end));
		if (pkt->outer_source)
			return finish(skb, uplink_decapsulate(skb, pkt, node));
		if (packet_parse(skb, pkt, SCOPE_UPLINK))
			return TC_ACT_UNSPEC;
	} else if (!weft_link_parse(skb)) {
		return TC_ACT_UNSPEC;
	}
	return pipeline(skb, pkt, node, HOOK_FROM_UPLINK);
}

WEFT_INLINE int to_uplink(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt;

	if (!node || was_handled(skb, node) || loopback_ignores(skb, node))
		return TC_ACT_UNSPEC;
	pkt = packet_state();
	if (!pkt)
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_TO_UPLINK);
	pkt->header_added = false;
	if (is_ethernet_uplink(node, skb->ifindex) || on_loopback(skb)) {
		if (packet_parse(skb, pkt, SCOPE_HOST))
			return TC_ACT_UNSPEC;
	} else if (!weft_link_parse(skb)) {
		return TC_ACT_UNSPEC;
	}
	if (pkt->head.key.proto == IPPROTO_UDP && node->tunnel_ifindex &&
	    pkt->head.key.tuple.dport == node->tunnel_port)
		return TC_ACT_UNSPEC;
	return pipeline(skb, pkt, node, HOOK_TO_UPLINK);
}
