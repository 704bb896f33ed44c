/* Lowering the segment size that a TCP handshake announces, for a path with a tunnel in it. */
#pragma once

#include "bpf/base/packet.h"

#define TCP_OPTION_MSS 2

struct mss_option {
	__u8 kind;
	__u8 length;
	__be16 mss;
};

/* Makes a SYN's MSS fit pkt->conn.mtu. Every known stack sends that option first. */
WEFT_INLINE void clamp_mss(struct __sk_buff *skb, const struct packet *pkt)
{
	const struct headers *head = &pkt->head;
	__u32 option_off = head->l4_off + sizeof(struct tcphdr);
	__u16 largest = pkt->conn.mtu - (option_off - head->l3_off);
	__be16 mss = bpf_htons(largest);
	struct mss_option option;

	if (head->key.proto != IPPROTO_TCP || !(head->tcp_flags & TCP_SYN) || !pkt->conn.mtu ||
	    head->payload_off < option_off + sizeof(option) ||
	    bpf_skb_load_bytes(skb, option_off, &option, sizeof(option)) ||
	    option.kind != TCP_OPTION_MSS || option.length != sizeof(option) ||
	    bpf_ntohs(option.mss) <= largest)
		return;
	if (!bpf_skb_store_bytes(skb, option_off + offsetof(struct mss_option, mss), &mss,
				 sizeof(mss), 0))
		bpf_l4_csum_replace(skb, head->l4_off + offsetof(struct tcphdr, check), option.mss,
				    mss, sizeof(mss));
}
