/*
 * Answering a query that the pod may not ask, by turning its packet around. The answer is NXDOMAIN,
 * because on REFUSED musl gives up its search path, and glibc tries again.
 */
#pragma once

#include "bpf/dns/state.h"
#include "bpf/net/reject.h"

#define DNS_RECURSION_DESIRED 0x0100
#define DNS_RECURSION_AVAILABLE 0x0080
#define DNS_NXDOMAIN 3

/* Two NOPs, and the kind and length of a timestamp. */
#define TCP_TIMESTAMP_PREFIX 0x0101080a

WEFT_INLINE __u32 check_offset(const struct headers *head)
{
	return head->l4_off + (head->key.proto == IPPROTO_TCP ? offsetof(struct tcphdr, check)
							      : offsetof(struct udphdr, check));
}

/* Changes the two bytes at any offset, and the checksum with them. Returns 0 or an error. */
SUBPROG weft_refusal_store(struct __sk_buff *skb, __u32 off, __u32 kept_bits, __u32 new_bits)
{
	const struct packet *pkt = packet_state();
	__be16 old, new;

	if (!pkt || bpf_skb_load_bytes(skb, off, &old, sizeof(old)))
		return -1;
	new = (old & bpf_htons(kept_bits)) | bpf_htons(new_bits);
	if (bpf_skb_store_bytes(skb, off, &new, sizeof(new), 0))
		return -1;
	if ((off - pkt->head.l4_off) & 1) {
		old = __builtin_bswap16(old);
		new = __builtin_bswap16(new);
	}
	return bpf_l4_csum_replace(
		skb, check_offset(&pkt->head), old, new,
		sizeof(new) | (pkt->head.key.proto == IPPROTO_UDP ? BPF_F_MARK_MANGLED_0 : 0));
}

/* Exchanges two neighbouring words, which leaves the checksum as it is. */
WEFT_INLINE long swap_words(struct __sk_buff *skb, __u32 off)
{
	__u64 pair;

	if (bpf_skb_load_bytes(skb, off, &pair, sizeof(pair)))
		return -1;
	pair = pair << 32 | pair >> 32;
	return bpf_skb_store_bytes(skb, off, &pair, sizeof(pair), 0);
}

/* The segment acknowledges itself, and closes the connection, of which the resolver knows less. */
SUBPROG weft_refusal_turn_segment(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	const struct headers *head;
	__u32 options, ack;
	__be32 prefix;

	if (!pkt)
		return -1;
	head = &pkt->head;
	options = head->l4_off + sizeof(struct tcphdr);
	if (head->payload_off > options &&
	    (bpf_skb_load_bytes(skb, options, &prefix, sizeof(prefix)) ||
	     (prefix == bpf_htonl(TCP_TIMESTAMP_PREFIX) &&
	      swap_words(skb, options + sizeof(prefix)))))
		return -1;
	ack = bpf_ntohl(head->tcp_seq) + head->l3_off + head->ip_size - head->payload_off;
	return swap_words(skb, head->l4_off + offsetof(struct tcphdr, seq)) ||
	       weft_refusal_store(skb, head->l4_off + offsetof(struct tcphdr, ack_seq), 0,
				  ack >> 16) ||
	       weft_refusal_store(skb, head->l4_off + offsetof(struct tcphdr, ack_seq) + 2, 0,
				  ack & 0xffff) ||
	       weft_refusal_store(skb, head->l4_off + TCP_FLAGS_OFFSET - 1, 0xff00,
				  TCP_ACK | TCP_PSH | TCP_FIN);
}

/* Returns whether the dropped packet has been turned into an answer or a reset. */
SUBPROG weft_dns_refuse(struct __sk_buff *skb)
{
	const struct dns_work *work = dns_work();
	struct packet *pkt = packet_state();
	const struct headers *head;

	if (!pkt || !work || work->refusal == REFUSE_SILENTLY || pkt->head.tcp_flags & TCP_RST)
		return false;
	head = &pkt->head;
	tuple_reverse(&pkt->conn.out, &head->key.tuple);
	if (head->l4_off != ETH_HLEN + ip_header_size(head))
		return false;
	if (work->refusal == REFUSE_WITH_RESET || skb->gso_size)
		return reject_with_reset(skb, pkt);
	for (__u32 i = 0; i < REFUSED_MAX && i < work->refused; i++)
		if (weft_refusal_store(skb, work->refused_off[i] + 2, DNS_RECURSION_DESIRED,
				       DNS_RESPONSE | DNS_RECURSION_AVAILABLE | DNS_NXDOMAIN))
			return false;
	if (head->key.proto == IPPROTO_TCP && weft_refusal_turn_segment(skb))
		return false;
	return !bpf_skb_store_bytes(skb, head->l4_off, &pkt->conn.out.sport, 2 * sizeof(__be16),
				    0) &&
	       !weft_write_ip_header(skb, head->key.proto, head->ip_size - ip_header_size(head),
				     REJECT_TTL);
}
