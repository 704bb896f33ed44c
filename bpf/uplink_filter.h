/* Which first packets on an uplink are Weft's to handle. */
#pragma once

#include "socket_move.h"

/*
 * An uplink mostly carries the host's own traffic, which has no entries. The exceptions are flows
 * to a pod or a frontend, those of a socket whose backend has left, and those of the host that
 * chose a port that source NAT or a frontend uses.
 */
STAGE weft_uplink_wants(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct frontend_value frontend;
	const struct conn_key *key;
	struct conn_key reply;

	if (!pkt || !node)
		return false;
	key = &pkt->head.key;
	if (socket_connected(skb, key)) {
		plan_from_packet(skb, pkt);
		if (weft_socket_backend(skb) == SOCKET_BACKEND_LEFT)
			return true;
	}
	/* A backend that the socket hooks chose may have the address and port of a frontend. */
	if (on_loopback(skb))
		return proto_has_ports(key->proto) && !is_midstream(&pkt->head) &&
		       frontend_find(&frontend, &key->tuple.daddr, key->tuple.dport, key->proto,
				     false) &&
		       !frontend_dialled(skb, key);
	if (pkt->hook == HOOK_FROM_UPLINK && endpoint_find(&key->tuple.daddr))
		return true;
	/* To be dropped: the host and the VNet would pass it back and forth. */
	if (!node->tunnel_ifindex && route_find(&key->tuple.daddr).kind == ROUTE_UNASSIGNED)
		return true;
	/* To be dropped: kube-proxy can lead a pod there through the stack. */
	if (pkt->hook == HOOK_TO_UPLINK && skb->ingress_ifindex &&
	    platform_blocks(&key->tuple, key->proto, node->flags & NODE_BLOCK_IMDS))
		return true;
	if (is_midstream(&pkt->head))
		return false;
	/* To be dropped: IPv6 has no reverse-path filter to keep a forged pod from the host. */
	if (pkt->hook == HOOK_FROM_UPLINK && pkt->head.traits & TRAIT_V6 &&
	    belongs_in_tunnel(route_find(&key->tuple.saddr).kind, node))
		return true;
	if (frontend_find(&frontend, &key->tuple.daddr, key->tuple.dport, key->proto, false))
		return true;
	if (pkt->hook == HOOK_FROM_UPLINK)
		return false;
	/* Without an entry, the answer would be taken for a call to the frontend. */
	if (key->proto == IPPROTO_UDP && !skb->ingress_ifindex &&
	    frontend_find(&frontend, &key->tuple.saddr, key->tuple.sport, key->proto, false))
		return true;
	tuple_reverse(&reply.tuple, &key->tuple);
	reply.proto = key->proto;
	reply.scope = SCOPE_UPLINK;
	return bpf_map_lookup_elem(&weft_conns, &reply) != NULL;
}

WEFT_INLINE bool on_uplink(const struct packet *pkt)
{
	return pkt->hook == HOOK_FROM_UPLINK || pkt->hook == HOOK_TO_UPLINK;
}
