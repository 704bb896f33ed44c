/* The hooks on the host end of a pod's veth: from_pod() at ingress, and to_pod() at egress. */
#pragma once

#include "bpf/flow/pipeline.h"
#include "bpf/net/neighbour.h"

WEFT_INLINE bool is_martian(const struct ip_addr *addr)
{
	struct ip_addr wildcard = addr_wildcard(addr_family(addr));

	return addr_equal(addr, &wildcard) || addr_is_loopback(addr);
}

/*
 * A gateway pod, or a router behind it, reports on a packet that it could not forward, as when a
 * VPN has a smaller MTU. The error is treated as if that packet's destination had sent it, so it
 * can only match a connection on this pod's link. Its real source has already been checked.
 */
SUBPROG weft_gateway_icmp_error(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	struct ip_addr router;
	int why;

	if (!pkt || !gateway_find(&pkt->quoted.key.tuple.daddr))
		return DROP_UNRELATED_ICMP_ERROR;
	router = pkt->head.key.tuple.saddr;
	pkt->head.key.tuple.saddr = pkt->quoted.key.tuple.daddr;
	why = weft_icmp_error(skb);
	pkt->head.key.tuple.saddr = router;
	if (why)
		return DROP_UNRELATED_ICMP_ERROR;
	pkt->conn.flags |= CONN_NAT;
	return 0;
}

/*
 * Everything that a pod sends starts here. This is pipeline() with checks for link-local traffic
 * between the fast and the slow path. The fast path needs no check of the source, because the key
 * includes this link.
 */
WEFT_INLINE int from_pod(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct conn_value *conn;
	int why, action;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	if (was_handled(skb, node))
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_FROM_POD);
	if (skb->protocol == bpf_htons(ETH_P_ARP))
		return weft_arp(skb);
	why = packet_parse(skb, pkt, skb->ifindex);
	if (why)
		return weft_drop(skb, why);

	conn = pkt->head.icmp_type ? NULL : fast_path_lookup(pkt, false);
	if (conn) {
		fast_path_apply(skb, pkt, conn);
	} else if (is_multicast(&pkt->head.key.tuple.daddr) && !is_link_control(&pkt->head)) {
		packet_clear_forwarding(pkt);
		why = DROP_MULTICAST_UNSUPPORTED;
	} else if (stays_on_link(&pkt->head) && !proto_has_ports(pkt->head.key.proto)) {
		return weft_neighbour_discovery(skb);
	} else if (is_martian(&pkt->head.key.tuple.daddr)) {
		packet_clear_forwarding(pkt);
		why = DROP_STALE_OR_UNROUTABLE_IP;
	} else {
		why = slow_path(skb, pkt);
		if (why == DROP_UNRELATED_ICMP_ERROR)
			why = weft_gateway_icmp_error(skb);
	}
	if (!why)
		why = dns_inspect(skb, pkt, HOOK_FROM_POD);
	if (!why)
		why = forward_packet(skb, pkt, node, HOOK_FROM_POD);
	action = tc_action(skb, why);
	/* This is not in weft_drop(), so that no other program has to verify it. */
	return is_dns_drop(why) && weft_dns_refuse(skb) ? send_back(skb, pkt, node) : action;
}

/* Sees only what the host's stack sends or forwards. Redirects bypass this hook. */
WEFT_INLINE int to_pod(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	int why;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	if (was_handled(skb, node) || skb->protocol == bpf_htons(ETH_P_ARP))
		return TC_ACT_UNSPEC;
	packet_begin(pkt, node, HOOK_TO_POD);
	why = packet_parse(skb, pkt, SCOPE_HOST);
	if (why)
		return weft_drop(skb, why);
	if (stays_on_link(&pkt->head))
		return skb->ingress_ifindex ? TC_ACT_SHOT : TC_ACT_UNSPEC;
	return pipeline(skb, pkt, node, HOOK_TO_POD);
}
