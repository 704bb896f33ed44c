/*
 * The hooks on the kernel's VXLAN device, weft0. It carries the host's traffic to and from remote
 * pods, and the packets that the other hooks cannot encapsulate or decapsulate themselves.
 */
#pragma once

#include "bpf/flow/pipeline.h"
#include "bpf/hooks/wireguard.h"
#include "bpf/net/neighbour.h"

WEFT_INLINE int from_tunnel(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	int why, action;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	if (was_handled(skb, node))
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_FROM_TUNNEL);
	action = node_encrypts(node) ? weft_wireguard_before_tunnel(skb) : WIREGUARD_CONTINUE;
	if (action != WIREGUARD_CONTINUE)
		return action;
	pkt->outer_source = weft_tunnel_key_source(skb);
	why = packet_parse(skb, pkt, SCOPE_TUNNEL);
	if (skb->mark == replayed_mark(node)) {
		skb->mark = 0;
		pkt->outer_source = route_find(&pkt->head.key.tuple.saddr).tunnel;
	}
	action = why ? weft_drop(skb, why) : pipeline(skb, pkt, node, HOOK_FROM_TUNNEL);
	return node_encrypts(node) ? weft_wireguard_after_ingress(skb, action) : action;
}

WEFT_INLINE int to_tunnel(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	int why;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	if (was_handled(skb, node))
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_TO_TUNNEL);
	why = packet_parse(skb, pkt, SCOPE_HOST);
	if (why)
		return weft_drop(skb, why);
	return stays_on_link(&pkt->head) ? TC_ACT_SHOT : pipeline(skb, pkt, node, HOOK_TO_TUNNEL);
}
