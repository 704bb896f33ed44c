/*
 * The host's loopback device, to which the uplinks' programs are also attached. It carries the
 * host's packets to frontends at its own addresses, when no socket hook has translated them. Weft
 * also uses it to reach a socket of the host when rp_filter would refuse the packet on every other
 * link.
 */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/net/parse.h"

WEFT_INLINE bool on_loopback(const struct __sk_buff *skb)
{
	return skb->ifindex == LOOPBACK_IFINDEX;
}

/* TCP on loopback is skipped without a lookup, as long as the socket hooks translate all of it. */
WEFT_INLINE bool loopback_ignores(struct __sk_buff *skb, const struct node_state *node)
{
	const struct ipv6hdr *ip6;
	const struct iphdr *ip;

	if (!on_loopback(skb) || !node->host_netns_cookie || node->loopback_tcp)
		return false;
	ip = CONTEXT_POINTER(skb, data) + ETH_HLEN;
	ip6 = (const void *)ip;
	if ((const void *)(ip + 1) > CONTEXT_POINTER(skb, data_end))
		return false;
	return (skb->protocol == bpf_htons(ETH_P_IP) ? ip->protocol : ip6->nexthdr) == IPPROTO_TCP;
}

/* Loopback's MTU is large, so the host sends unfragmented datagrams that a veth would refuse. */
WEFT_INLINE bool loopback_exceeds_veth(const struct __sk_buff *skb, const struct node_state *node)
{
	return on_loopback(skb) && !skb->gso_size && skb->len > node->pod_mtu + ETH_HLEN;
}

/* Hands a translated packet to loopback_receive(). */
WEFT_INLINE int loopback_deliver(struct __sk_buff *skb, const struct node_state *node)
{
	struct ethhdr *eth = CONTEXT_POINTER(skb, data);

	if ((void *)(eth + 1) > CONTEXT_POINTER(skb, data_end))
		return DROP_PACKET_REWRITE_FAILED;
	/* The stack discards a frame unless it has the device's own address, which is zero. */
	MAC_SET(eth->h_dest, {});
	skb->mark = node->handled_mark;
	bpf_redirect(LOOPBACK_IFINDEX, BPF_F_INGRESS);
	return OUTCOME_REDIRECTED;
}

/*
 * The ingress hook, which returns tc's action. A packet that was redirected here has no route, and
 * the kernel would check its source while finding one. Sending it through the device once more
 * gives it an output route instead, as the host's own packets have. The egress hook removes the
 * mark on the way.
 */
WEFT_INLINE int loopback_receive(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	const struct endpoint_value *pod = NULL;
	struct packet *pkt;
	struct ethhdr *eth;

	if (!node || skb->mark != node->handled_mark)
		return TC_ACT_UNSPEC;
	pkt = packet_state();
	if (pkt && !weft_parse(skb, false))
		pod = endpoint_find(&pkt->head.key.tuple.daddr);
	if (!pod)
		return bpf_redirect_neigh(LOOPBACK_IFINDEX, NULL, 0, 0);

	/* Only an ingress hook can put a packet straight into a pod, which no MTU limits. */
	eth = CONTEXT_POINTER(skb, data);
	if ((void *)(eth + 1) > CONTEXT_POINTER(skb, data_end))
		return TC_ACT_SHOT;
	mac_copy(eth->h_dest, pod->mac);
	skb->mark = 0;
	return bpf_redirect_peer(pod->ifindex, 0);
}
