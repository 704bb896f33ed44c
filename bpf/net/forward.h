/*
 * The last step of a packet that is allowed: translating it as pkt->conn says, and redirecting it
 * to a pod, the tunnel, an uplink or the host's stack. Start at forward_packet().
 *
 * A redirect that will pass another of Weft's hooks sets node->handled_mark. That hook only removes
 * the mark, so that no packet is handled twice.
 */
#pragma once

#include "bpf/base/report.h"
#include "bpf/net/egress_hop.h"
#include "bpf/net/loopback.h"
#include "bpf/net/next_hop.h"
#include "bpf/net/refragment.h"
#include "bpf/net/rewrite.h"
#include "bpf/net/tunnel.h"

#define IPV6_MTU_MIN 1280
#define SCTP_HEADER_SIZE 12

/* This gso_size says that the segments of a GSO packet differ in size, as SCTP's do. */
#define GSO_BY_FRAGS 0xffff

WEFT_INLINE struct ethhdr *frame_of(struct __sk_buff *skb, const __u32 size)
{
	void *data = CONTEXT_POINTER(skb, data);

	return data + size > CONTEXT_POINTER(skb, data_end) ? NULL : data;
}

WEFT_INLINE bool is_uplink_hook(const enum hook hook)
{
	return hook == HOOK_FROM_UPLINK || hook == HOOK_TO_UPLINK;
}

WEFT_INLINE int redirect_handled(struct __sk_buff *skb, const struct node_state *node,
				 __u32 ifindex, __u64 flags)
{
	skb->mark = node->handled_mark;
	bpf_redirect(ifindex, flags);
	return OUTCOME_REDIRECTED;
}

/*
 * The size of the largest IP packet that results from segmentation. For SCTP only the mean is
 * known. If that hides a segment that is too large, SCTP retransmits it alone, and then gets the
 * error.
 */
WEFT_INLINE __u32 wire_size(const struct __sk_buff *skb, const struct headers *head)
{
	__u32 segment = skb->gso_size;
	__u32 chunks_off;

	if (!segment)
		return skb->len - head->l3_off;
	if (segment != GSO_BY_FRAGS)
		return head->payload_off + segment - head->l3_off;
	chunks_off = head->l4_off + SCTP_HEADER_SIZE;
	return chunks_off + (skb->len - chunks_off) / skb->gso_segs - head->l3_off;
}

WEFT_INLINE bool fits_veth(const struct __sk_buff *skb, const struct node_state *node)
{
	return skb->gso_size || skb->len <= node->pod_mtu + ETH_HLEN;
}

WEFT_INLINE bool ingress_is_shaped(__u32 ifindex)
{
	__u32 key = shaper_key(ifindex, SHAPER_INGRESS);

	return bpf_map_lookup_elem(&weft_shapers, &key);
}

WEFT_INLINE int forward_to_pod(struct __sk_buff *skb, const struct packet *pkt,
			       const struct node_state *node, const enum hook hook)
{
	struct ethhdr *eth = frame_of(skb, ETH_HLEN);
	const struct conn_value *conn = &pkt->conn;

	if (!eth)
		return DROP_PACKET_REWRITE_FAILED;
	mac_copy(eth->h_dest, conn->mac);
	MAC_SET(eth->h_source, GATEWAY_MAC);
	eth->h_proto = bpf_htons(pkt->head.traits & TRAIT_V6 ? ETH_P_IPV6 : ETH_P_IP);
	if (hook == HOOK_TO_POD && conn->ifindex == skb->ifindex)
		return OUTCOME_PASS;
	if (hook == HOOK_TO_UPLINK && loopback_exceeds_veth(skb, node))
		return loopback_deliver(skb, node);

	/*
	 * bpf_redirect_peer() puts the packet straight into the pod, but works only at ingress.
	 * During a capture the packet crosses the veth, where a packet socket sees it, unless it
	 * exceeds the veth's MTU. A bandwidth limit takes packets of any size from there.
	 */
	if (hook >= HOOK_TO_POD || (conn->flags & CONN_CAPTURE &&
				    (fits_veth(skb, node) || ingress_is_shaped(conn->ifindex))))
		return redirect_handled(skb, node, conn->ifindex, 0);
	bpf_redirect_peer(conn->ifindex, 0);
	return OUTCOME_REDIRECTED;
}

/*
 * Sends the packet through the kernel's neighbour table, which resolves or confirms the MAC.
 * OUTCOME_ABSENT means that the caller must use the cached MAC.
 *
 * Given no next hop, bpf_redirect_neigh() looks up a route, and before Linux 6.1.157 and the other
 * stable releases of its time it leaks the packet's old dst. That is harmless for a pod's packet,
 * which has none, but each packet from the tunnel device has a dst for its tunnel key.
 */
WEFT_INLINE int forward_to_neighbour(struct __sk_buff *skb, const struct conn_value *conn,
				     const enum hook hook)
{
	if (hook != HOOK_FROM_POD) {
		if (weft_next_hop_redirect(skb))
			return OUTCOME_REDIRECTED;
		if (!mac_is_unset(conn->mac))
			return OUTCOME_ABSENT;
		if (hook == HOOK_FROM_TUNNEL)
			return DROP_FIB_LOOKUP_FAILED;
	}
	bpf_redirect_neigh(conn->ifindex, NULL, 0, 0);
	return OUTCOME_REDIRECTED;
}

WEFT_INLINE int forward_to_uplink(struct __sk_buff *skb, const struct packet *pkt,
				  const struct node_state *node, const enum hook hook)
{
	const struct node_uplink *uplink = uplink_find(node, pkt->conn.ifindex);
	const struct conn_value *conn = &pkt->conn;
	struct ethhdr *eth;

	if (!uplink)
		return DROP_FIB_LOOKUP_FAILED;
	/* The veth has recorded queue 0, which would put every flow on the NIC's first queue. */
	skb->queue_mapping = 0;
	skb->mark = node->handled_mark;
	if ((pkt->probe_neighbour || mac_is_unset(conn->mac)) && !link_is_headerless(uplink)) {
		int outcome = forward_to_neighbour(skb, conn, hook);

		if (outcome != OUTCOME_ABSENT)
			return outcome;
	}
	eth = frame_of(skb, ETH_HLEN);
	if (!eth)
		return DROP_PACKET_REWRITE_FAILED;
	mac_copy(eth->h_dest, conn->mac);
	mac_copy(eth->h_source, uplink->mac);
	bpf_redirect(conn->ifindex, 0);
	return OUTCOME_REDIRECTED;
}

/*
 * Handles an IPv4 packet that exceeds its link's MTU and allows fragmentation. OUTCOME_ABSENT means
 * that it is to be sent as it is, for the network to fragment.
 */
SUBPROG weft_forward_oversized(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct ethhdr *eth = frame_of(skb, ETH_HLEN);
	struct packet *pkt = packet_state();
	const struct node_uplink *link;

	if (!pkt || !node || !eth || !can_refragment(&pkt->head))
		return OUTCOME_ABSENT;
	link = uplink_find(node, pkt->conn.ifindex);
	if (!link || (mac_is_unset(pkt->conn.mac) && !link_is_headerless(link)))
		return OUTCOME_ABSENT;
	mac_copy(eth->h_dest, pkt->conn.mac);
	mac_copy(eth->h_source, link->mac);
	skb->queue_mapping = 0;
	skb->mark = node->handled_mark;
	return weft_refragment(skb, pkt->conn.ifindex, pkt->conn.mtu);
}

/* Lets a packet continue on its link. If Weft added an Ethernet header, a redirect removes it. */
WEFT_INLINE int forward_in_place(struct __sk_buff *skb, const struct packet *pkt,
				 const struct node_state *node, const enum hook hook)
{
	if (!is_uplink_hook(hook) || !pkt->header_added)
		return OUTCOME_PASS;
	return redirect_handled(skb, node, skb->ifindex,
				hook == HOOK_FROM_UPLINK ? BPF_F_INGRESS : 0);
}

/*
 * A packet from a pod or an uplink gets its VXLAN header here and goes straight to the NIC. The
 * rest go through the kernel's device, which alone can fragment the outer packet.
 */
WEFT_INLINE int forward_to_tunnel(struct __sk_buff *skb, const struct packet *pkt,
				  const struct node_state *node, const enum hook hook,
				  bool oversized)
{
	__u32 size = skb->len - ETH_HLEN;
	struct ethhdr *eth;
	int why;

	if ((hook == HOOK_FROM_POD || hook == HOOK_FROM_UPLINK) && !oversized && pkt->conn.mtu &&
	    tunnel_make_room(skb)) {
		eth = frame_of(skb, ETH_HLEN + TUNNEL_OVERHEAD);
		if (!eth)
			return DROP_PACKET_REWRITE_FAILED;
		eth->h_proto = bpf_htons(ETH_P_IP);
		tunnel_write_header((void *)(eth + 1), node, &pkt->conn, size,
				    pkt->head.traits & TRAIT_V6);
		if (takes_egress_gateway(&pkt->conn))
			((struct tunnel_header *)(eth + 1))->vni = bpf_htonl(pkt->egress_id << 8);
		if (hook == HOOK_FROM_POD && skb->gso_size)
			weft_tunnel_set_checksum(skb);
		return forward_to_uplink(skb, pkt, node, hook);
	}
	why = weft_tunnel_set_key(skb, pkt->conn.peer, tunnel_vni(pkt), !oversized,
				  pkt->conn.from_world);
	if (why)
		return why;
	return hook == HOOK_TO_TUNNEL ? OUTCOME_PASS
				      : redirect_handled(skb, node, node->tunnel_ifindex, 0);
}

/*
 * If the entry names a link, the stack must receive the packet on that link to satisfy rp_filter.
 * That is so for replies to a flow that the host sent to a frontend through an uplink.
 */
WEFT_INLINE int forward_to_stack(struct __sk_buff *skb, const struct packet *pkt,
				 const struct node_state *node, const enum hook hook)
{
	__u32 ifindex = pkt->conn.ifindex;
	const struct node_uplink *uplink;
	struct ethhdr *eth;

	if (hook == HOOK_FROM_POD)
		skb->tc_index =
			pkt->conn.flags & (CONN_REPLY | CONN_KEEPS_SOURCE) ? INDEX_KEEPS_SOURCE : 0;
	if (hook < HOOK_TO_POD && (!ifindex || ifindex == skb->ifindex))
		return forward_in_place(skb, pkt, node, hook);
	ifindex = ifindex ?: skb->ifindex;
	if (ifindex == LOOPBACK_IFINDEX)
		return loopback_deliver(skb, node);
	uplink = uplink_find(node, ifindex);
	eth = frame_of(skb, ETH_HLEN);
	if (!uplink || !eth)
		return DROP_STALE_OR_UNROUTABLE_IP;
	mac_copy(eth->h_dest, uplink->mac);
	return redirect_handled(skb, node, ifindex, BPF_F_INGRESS);
}

WEFT_INLINE bool forbids_fragments(const struct headers *head, __u32 size)
{
	if (head->traits & TRAIT_V6)
		return size > IPV6_MTU_MIN;
	return head->traits & TRAIT_DONT_FRAGMENT;
}

/*
 * An uplink may carry more than its MTU here, which the `mtu` setting can lower. Any other link's
 * MTU is its driver's real limit.
 */
SUBPROG weft_link_refuses_oversized(void)
{
	const struct node_state *node = node_get();
	const struct packet *pkt = packet_state();
	const struct node_uplink *link;

	if (!pkt || !node || pkt->conn.via != VIA_UPLINK || can_refragment(&pkt->head) ||
	    uplink_slot(node, pkt->conn.ifindex))
		return false;
	link = uplink_find(node, pkt->conn.ifindex);
	return link && !link_is_headerless(link);
}

/* A socket that is routed by loopback cannot learn a smaller MTU, so the outer packet is split. */
WEFT_INLINE bool tunnel_splits_datagram(const struct __sk_buff *skb, const struct packet *pkt,
					const enum hook hook)
{
	return hook == HOOK_TO_UPLINK && on_loopback(skb) && pkt->conn.via == VIA_TUNNEL &&
	       pkt->head.key.proto == IPPROTO_UDP;
}

/*
 * Nothing on the way need fragment a jumbo frame. So even a sender that allows fragments is told
 * the path's MTU, unless the packet is split here or after it is encapsulated.
 */
SUBPROG weft_jumbo_refuses_oversized(void)
{
	const struct packet *pkt = packet_state();

	return has_feature(FEATURE_JUMBO) && pkt && pkt->conn.via == VIA_UPLINK &&
	       !pkt->conn.encrypted && !(pkt->hook < HOOK_TO_POD && can_refragment(&pkt->head));
}

/*
 * The TTL and MTU checks come before any rewrite, because an ICMP error must quote the packet as it
 * was sent. The node counts as a router for packets that never enter the host's stack.
 */
WEFT_INLINE int forward_packet(struct __sk_buff *skb, struct packet *pkt,
			       const struct node_state *node, const enum hook hook)
{
	const struct conn_value *conn = &pkt->conn;
	bool routed = hook < HOOK_TO_POD && conn->via != VIA_STACK;
	__u32 size = wire_size(skb, &pkt->head);
	bool oversized = conn->mtu && size > conn->mtu;
	int why;

	if (routed && pkt->head.ttl <= 1)
		return DROP_TTL_EXCEEDED;
	if (oversized && !tunnel_splits_datagram(skb, pkt, hook) &&
	    !(node_encrypts(node) && weft_wireguard_takes_oversized(size)) &&
	    (forbids_fragments(&pkt->head, size) || (routed && weft_link_refuses_oversized()) ||
	     (node_has_jumbo(node) && weft_jumbo_refuses_oversized())))
		return DROP_PACKET_TOO_BIG;
	if (is_uplink_hook(hook) && link_ensure_header(skb, pkt))
		return DROP_PACKET_REWRITE_FAILED;
	why = rewrite(skb, pkt, routed);
	if (!why && takes_egress_gateway(conn) && conn->via == VIA_TUNNEL)
		why = weft_egress_hop_prepare(skb);
	if (why)
		return why;
	if (node_has_jumbo(node) && pkt->head.tcp_flags & TCP_SYN)
		weft_jumbo_clamp_mss(skb);

	if (node_encrypts(node) && (conn->via == VIA_TUNNEL || conn->via == VIA_UPLINK)) {
		why = weft_wireguard_send(skb);
		if (why != OUTCOME_ABSENT)
			return why;
	}
	switch (conn->via) {
	case VIA_POD:
		return forward_to_pod(skb, pkt, node, hook);
	case VIA_TUNNEL:
		return forward_to_tunnel(skb, pkt, node, hook, oversized);
	case VIA_UPLINK:
		if (hook == HOOK_TO_UPLINK && conn->ifindex == skb->ifindex)
			return forward_in_place(skb, pkt, node, hook);
		why = routed && oversized ? weft_forward_oversized(skb) : OUTCOME_ABSENT;
		return why == OUTCOME_ABSENT ? forward_to_uplink(skb, pkt, node, hook) : why;
	default:
		return forward_to_stack(skb, pkt, node, hook);
	}
}
