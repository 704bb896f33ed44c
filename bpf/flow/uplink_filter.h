/* Which new flows on an uplink Weft must track. The rest are the host's, and pass untouched. */
#pragma once

#include "bpf/flow/socket_failover.h"

/* The stack has forwarded this from a pod, so unless it is a reply it has yet to be masqueraded. */
WEFT_INLINE bool forwarded_from_pod(const struct __sk_buff *skb, const struct ip_addr *saddr)
{
	const struct endpoint_value *pod = source_pod_find(saddr);

	return pod && pod->ifindex == skb->ingress_ifindex && skb->tc_index != INDEX_KEEPS_SOURCE;
}

WEFT_INLINE bool destination_needs_tracking(const struct packet *pkt, const struct node_state *node)
{
	enum route_kind kind = route_find(&pkt->head.key.tuple.daddr).kind;

	/* Take it in order to drop it, or the host and the VNet would bounce it back and forth. */
	if (kind == ROUTE_UNASSIGNED)
		return !node_is_overlay(node);
	if (pkt->hook == HOOK_FROM_UPLINK)
		return kind == ROUTE_GATEWAY;
	return kind == ROUTE_SERVICES && !is_midstream(&pkt->head);
}

/*
 * An uplink mostly carries the host's own traffic, which has no entries. These flows are tracked:
 * - those to a pod, a frontend or the Service range
 * - those that the stack forwards from a pod
 * - those that another node has encrypted, whose replies must be encrypted too
 * - those of a connected socket whose backend has been removed
 * - those of the host whose source port is in use by source NAT or a frontend
 * - those to the host from a client port that also reaches it through a Service
 */
SUBPROG weft_uplink_needs_tracking(struct __sk_buff *skb)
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
		flow_from_packet(skb, pkt);
		if (weft_socket_check_backend(skb) == SOCKET_BACKEND_REMOVED)
			return true;
	}
	/* A backend that the socket hooks chose may have the address and port of a frontend. */
	if (on_loopback(skb))
		return proto_has_ports(key->proto) && !is_midstream(&pkt->head) &&
		       frontend_find(&frontend, &key->tuple.daddr, key->tuple.dport, key->proto,
				     false) &&
		       !socket_frontend_find(skb, key);
	if (pkt->hook == HOOK_FROM_UPLINK && endpoint_find(&key->tuple.daddr))
		return true;
	if (was_decrypted(skb, node) && route_find(&key->tuple.saddr).kind == ROUTE_NODE)
		return true;
	if ((!node_is_overlay(node) || !is_midstream(&pkt->head)) &&
	    destination_needs_tracking(pkt, node))
		return true;
	/* Metadata endpoints stay blocked for a pod that kube-proxy has masqueraded. */
	if (pkt->hook == HOOK_TO_UPLINK && skb->ingress_ifindex &&
	    (forwarded_from_pod(skb, &key->tuple.saddr) ||
	     platform_blocks(&key->tuple, key->proto, node->flags & NODE_BLOCK_IMDS)))
		return true;
	if (is_midstream(&pkt->head))
		return false;
	/* Take a forged pod source in order to drop it, since IPv6 has no rp_filter. */
	if (pkt->hook == HOOK_FROM_UPLINK && pkt->head.traits & TRAIT_V6 &&
	    belongs_inside(route_find(&key->tuple.saddr).kind, node))
		return true;
	if (frontend_find(&frontend, &key->tuple.daddr, key->tuple.dport, key->proto, false))
		return true;
	/* Without an entry, the reply would be mistaken for a new flow to the frontend. */
	if (pkt->hook == HOOK_TO_UPLINK && key->proto == IPPROTO_UDP && !skb->ingress_ifindex &&
	    frontend_find(&frontend, &key->tuple.saddr, key->tuple.sport, key->proto, false))
		return true;
	if (pkt->hook == HOOK_FROM_UPLINK && !proto_has_ports(key->proto))
		return false;
	/* Without an entry, its replies would match a translated flow that has this tuple. */
	tuple_reverse(&reply.tuple, &key->tuple);
	reply.proto = key->proto;
	reply.scope = pkt->hook == HOOK_FROM_UPLINK ? SCOPE_HOST : SCOPE_UPLINK;
	return bpf_map_lookup_elem(&weft_conns, &reply) != NULL;
}

WEFT_INLINE bool on_uplink(const struct packet *pkt)
{
	return pkt->hook == HOOK_FROM_UPLINK || pkt->hook == HOOK_TO_UPLINK;
}
