/*
 * Changing a packet's hop limit, addresses and ports under tc. The kernel's helpers adjust the
 * transport checksum, because only they know whether it is finished or left to the NIC.
 */
#pragma once

#include "checksum.h"
#include "parse.h"

/* Adds to an IPv4 header's sum what one hop takes from its TTL. */
#define DELTA_OF_HOP ((__u16)~bpf_htons(0x0100))

WEFT_INLINE void rewrite_ipv4(struct iphdr *ip, const struct tuple *out, __u32 delta, bool hop)
{
	if (hop) {
		ip->ttl--;
		delta += DELTA_OF_HOP;
	}
	ip->saddr = out->saddr.word[3];
	ip->daddr = out->daddr.word[3];
	ip->check = checksum_adjust(ip->check, delta);
}

/* IPv6 has no header checksum to offset the change in a sum that the NIC took of the packet. */
WEFT_INLINE long rewrite_ipv6(struct __sk_buff *skb, struct packet *pkt, bool nat, bool hop)
{
	long error = 0;

	if (hop) {
		pkt->head.ttl--;
		error = bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, hop_limit),
					    &pkt->head.ttl, 1, BPF_F_RECOMPUTE_CSUM);
	}
	if (nat)
		error |= bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, saddr),
					     &pkt->conn.out, 2 * sizeof(struct ip_addr),
					     BPF_F_RECOMPUTE_CSUM);
	return error;
}

/* SCTP's checksum covers no address, and its ports never change. */
WEFT_INLINE long rewrite_transport(struct __sk_buff *skb, const struct packet *pkt, __u32 delta)
{
	const struct headers *head = &pkt->head;
	const struct tuple *in = &head->key.tuple;
	const struct tuple *out = &pkt->conn.out;
	__u32 check_off = head->l4_off;
	__u64 flags = 0;
	long error = 0;

	if (head->traits & TRAIT_LATER_FRAGMENT)
		return 0;
	if (head->key.proto == IPPROTO_TCP) {
		check_off += offsetof(struct tcphdr, check);
	} else if (head->key.proto == IPPROTO_UDP) {
		check_off += offsetof(struct udphdr, check);
		flags = BPF_F_MARK_MANGLED_0;
	} else if (is_icmp(head)) {
		check_off += offsetof(struct icmp_header, check);
	} else {
		return 0;
	}

	if (head->key.proto != IPPROTO_ICMP)
		error = bpf_l4_csum_replace(skb, check_off, 0, delta, flags | BPF_F_PSEUDO_HDR);
	if (in->sport == out->sport && in->dport == out->dport)
		return error;
	error |= bpf_l4_csum_replace(skb, check_off, 0, delta_of_ports(in, out), flags);
	if (head->traits & TRAIT_ECHO) {
		__be16 id = out->sport | out->dport;

		return error |
		       bpf_skb_store_bytes(skb, check_off + sizeof(__sum16), &id, sizeof(id), 0);
	}
	return error |
	       bpf_skb_store_bytes(skb, head->l4_off, &out->sport, 2 * sizeof(out->sport), 0);
}

/* Makes an untunnelled packet match its way. */
WEFT_INLINE int rewrite(struct __sk_buff *skb, struct packet *pkt, bool hop)
{
	bool nat = pkt->conn.flags & CONN_NAT;
	__u32 delta = nat ? delta_of_addrs(&pkt->head.key.tuple, &pkt->conn.out) : 0;

	if (pkt->head.traits & TRAIT_V6) {
		if (rewrite_ipv6(skb, pkt, nat, hop))
			return DROP_PACKET_REWRITE_FAILED;
	} else {
		struct iphdr *ip = CONTEXT_POINTER(skb, data) + ETH_HLEN;

		if ((void *)(ip + 1) > CONTEXT_POINTER(skb, data_end))
			return DROP_PACKET_REWRITE_FAILED;
		rewrite_ipv4(ip, &pkt->conn.out, delta, hop);
	}
	return nat && rewrite_transport(skb, pkt, delta) ? DROP_PACKET_REWRITE_FAILED : 0;
}
