/*
 * Splitting an IPv4 fragment that is too large for its link, as a router does. A pod fragments a
 * large datagram to its own MTU, and a VPN's MTU is usually smaller. Unfragmented packets cannot be
 * split here, because their checksum may still be offloaded.
 */
#pragma once

#include "bpf/net/checksum.h"
#include "bpf/net/links.h"

#define FRAGMENT_UNIT 8
#define FRAGMENT_DATA_OFF (ETH_HLEN + sizeof(struct iphdr))
#define PIECES_MAX 17 /* from an MTU of 9,000 bytes to one of 576 */

/* Replaces the packet's data with the part of pkt->fragment_data that starts at `offset`. */
SUBPROG weft_refragment_piece(struct __sk_buff *skb, __u32 offset, __u32 size, __u32 frag_off)
{
	__u64 start = verifier_bound(offset + 1, REFRAGMENT_MAX) - 1;
	__u64 length = verifier_bound(size, REFRAGMENT_MAX);
	struct packet *pkt = packet_state();
	struct iphdr ip;

	if (!pkt || bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return -1;
	ip.tot_len = bpf_htons(sizeof(ip) + length);
	ip.frag_off = bpf_htons(frag_off + offset / FRAGMENT_UNIT);
	ip.check = 0;
	ip.check = ~sum_fold(sum_of(&ip, sizeof(ip)));
	return bpf_skb_change_tail(skb, FRAGMENT_DATA_OFF + length, 0) ||
	       bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0) ||
	       bpf_skb_store_bytes(skb, FRAGMENT_DATA_OFF, pkt->fragment_data + start, length, 0);
}

WEFT_INLINE bool can_refragment(const struct headers *head)
{
	return head->traits & TRAIT_FRAGMENT && !(head->traits & TRAIT_V6) &&
	       head->l4_off == head->l3_off + sizeof(struct iphdr) &&
	       head->ip_size <= REFRAGMENT_MAX;
}

/*
 * Sends a frame, whose MACs are already set, in pieces. A VPN's link may encapsulate each piece and
 * send it through an uplink at once, and the program there overwrites the packet's state. So after
 * the first piece, this reads only pkt->fragment_data.
 */
SUBPROG weft_refragment(struct __sk_buff *skb, __u32 ifindex, __u32 mtu)
{
	__u32 step = (mtu - sizeof(struct iphdr)) & -FRAGMENT_UNIT;
	struct packet *pkt = packet_state();
	__u32 frag_off, offset = 0;
	struct iphdr ip;
	__u64 total;

	if (!pkt || bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return DROP_PACKET_REWRITE_FAILED;
	frag_off = bpf_ntohs(ip.frag_off);
	total = verifier_bound(bpf_ntohs(ip.tot_len) - sizeof(ip), REFRAGMENT_MAX);
	if ((frag_off & IP_OFFSET) + total / FRAGMENT_UNIT > IP_OFFSET ||
	    bpf_skb_load_bytes(skb, FRAGMENT_DATA_OFF, pkt->fragment_data, total))
		return DROP_INVALID_PACKET_DROPPED;

	for (int i = 1; i < PIECES_MAX && total - offset > step; i++, offset += step) {
		if (weft_refragment_piece(skb, offset, step, frag_off | IP_MF))
			return DROP_PACKET_REWRITE_FAILED;
		bpf_clone_redirect(skb, ifindex, 0);
	}
	if (weft_refragment_piece(skb, offset, total - offset, frag_off))
		return DROP_PACKET_REWRITE_FAILED;
	bpf_redirect(ifindex, 0);
	return OUTCOME_REDIRECTED;
}
