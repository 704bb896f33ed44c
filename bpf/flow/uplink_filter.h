/* Which first packets on an uplink are Weft's to handle. */
#pragma once

#include "bpf/flow/socket_failover.h"

/* The stack has forwarded this from a pod, so unless it is a reply it has yet to be masqueraded. */
WEFT_INLINE bool forwarded_from_pod(const struct __sk_buff *skb, const struct ip_addr *saddr)
{
	const struct endpoint_value *pod = sender_find(saddr);

	return pod && pod->ifindex == skb->ingress_ifindex && skb->tc_index != INDEX_KEEPS_SOURCE;
}

WEFT_INLINE bool destination_is_wanted(const struct packet *pkt, const struct node_state *node)
{
	enum route_kind kind = route_find(&pkt->head.key.tuple.daddr).kind;

	/* To be dropped: the host and the VNet would pass it back and forth. */
	if (kind == ROUTE_UNASSIGNED)
		return !node->tunnel_ifindex;
	if (pkt->hook == HOOK_FROM_UPLINK)
		return kind == ROUTE_GATEWAY;
	return kind == ROUTE_SERVICES && !is_midstream(&pkt->head);
}

/*
 * An uplink mostly carries the host's own traffic, which has no entries. The exceptions are flows
 * to a pod, a frontend or the Service range, those that the stack forwards from a pod, those of a
 * socket whose backend has left, those of the host that chose a port that source NAT or a frontend
 * uses, and those to the host from a client port that also reaches it through a Service.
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
	if ((!node->tunnel_ifindex || !is_midstream(&pkt->head)) &&
	    destination_is_wanted(pkt, node))
		return true;
	/* The blocks also hold for a pod that kube-proxy has masqueraded in the stack. */
	if (pkt->hook == HOOK_TO_UPLINK && skb->ingress_ifindex &&
	    (forwarded_from_pod(skb, &key->tuple.saddr) ||
	     platform_blocks(&key->tuple, key->proto, node->flags & NODE_BLOCK_IMDS)))
		return true;
	if (is_midstream(&pkt->head))
		return false;
	/* To be dropped: IPv6 has no reverse-path filter to keep a forged pod from the host. */
	if (pkt->hook == HOOK_FROM_UPLINK && pkt->head.traits & TRAIT_V6 &&
	    belongs_inside(route_find(&key->tuple.saddr).kind, node))
		return true;
	if (frontend_find(&frontend, &key->tuple.daddr, key->tuple.dport, key->proto, false))
		return true;
	/* Without an entry, the answer would be taken for a call to the frontend. */
	if (pkt->hook == HOOK_TO_UPLINK && key->proto == IPPROTO_UDP && !skb->ingress_ifindex &&
	    frontend_find(&frontend, &key->tuple.saddr, key->tuple.sport, key->proto, false))
		return true;
	if (pkt->hook == HOOK_FROM_UPLINK && !proto_has_ports(key->proto))
		return false;
	/* Or it would be taken for the answer to a translated flow that has this tuple. */
	tuple_reverse(&reply.tuple, &key->tuple);
	reply.proto = key->proto;
	reply.scope = pkt->hook == HOOK_FROM_UPLINK ? SCOPE_HOST : SCOPE_UPLINK;
	return bpf_map_lookup_elem(&weft_conns, &reply) != NULL;
}

WEFT_INLINE bool on_uplink(const struct packet *pkt)
{
	return pkt->hook == HOOK_FROM_UPLINK || pkt->hook == HOOK_TO_UPLINK;
}
