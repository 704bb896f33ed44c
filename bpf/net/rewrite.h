/*
 * Changing a packet's TTL, addresses and ports under tc. The kernel's helpers adjust the transport
 * checksum, because only they know whether it is complete or offloaded to the NIC.
 */
#pragma once

#include "bpf/net/checksum.h"
#include "bpf/net/crc32c.h"
#include "bpf/net/parse.h"

/* What an IPv4 header's sum changes by when the TTL falls by one. */
#define DELTA_OF_TTL ((__u16)~bpf_htons(0x0100))

struct sctp_header {
	__u32 ports;
	__be32 tag;
	__le32 check;
};

/* Both ports, as they lie in a packet. */
WEFT_INLINE __u32 ports_of(const struct tuple *tuple)
{
	return tuple->sport | (__u32)tuple->dport << 16;
}

WEFT_INLINE void rewrite_ipv4(struct iphdr *ip, const struct tuple *out, __u32 delta, bool routed)
{
	if (routed) {
		ip->ttl--;
		delta += DELTA_OF_TTL;
	}
	ip->saddr = out->saddr.word[3];
	ip->daddr = out->daddr.word[3];
	ip->check = checksum_adjust(ip->check, delta);
}

/* IPv6 has no header checksum to cancel out the change, so skb->csum must be recomputed. */
WEFT_INLINE long rewrite_ipv6(struct __sk_buff *skb, struct packet *pkt, bool nat, bool routed)
{
	long error = 0;

	if (routed) {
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

/*
 * SCTP's checksum covers the ports and the payload, but no address. While it is offloaded the field
 * is zero and must stay zero, because the device includes it in its calculation.
 */
SUBPROG weft_rewrite_sctp(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	const struct headers *head;
	struct sctp_header sctp;
	__u32 ports;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	head = &pkt->head;
	ports = ports_of(&pkt->conn.out);
	if (head->traits & TRAIT_LATER_FRAGMENT || ports == ports_of(&head->key.tuple))
		return 0;
	/* The new checksum depends on the packet's size, which only the last fragment shows. */
	if (head->traits & TRAIT_FIRST_FRAGMENT)
		return DROP_PORT_TRANSLATION_UNSUPPORTED;
	if (bpf_skb_load_bytes(skb, head->l4_off, &sctp, sizeof(sctp)))
		return DROP_INVALID_PACKET_DROPPED;

	if (sctp.check)
		sctp.check ^= weft_crc_change(sctp.ports ^ ports,
					      head->l3_off + head->ip_size - head->l4_off);
	sctp.ports = ports;
	if (bpf_skb_store_bytes(skb, head->l4_off, &sctp, sizeof(sctp), BPF_F_RECOMPUTE_CSUM))
		return DROP_PACKET_REWRITE_FAILED;
	return 0;
}

/* Adjusting the checksum has made the header writable, so this needs no helper. */
WEFT_INLINE long rewrite_ports(struct __sk_buff *skb, const struct headers *head,
			       const struct tuple *out)
{
	/* The mask is for the verifier: even six extension headers come to less. */
	__be16 *ports = CONTEXT_POINTER(skb, data) + (head->l4_off & 0x7fff);

	if ((void *)(ports + 2) > CONTEXT_POINTER(skb, data_end))
		return -EFAULT;
	ports[0] = out->sport;
	ports[1] = out->dport;
	return 0;
}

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
	if (error || (in->sport == out->sport && in->dport == out->dport))
		return error;
	error = bpf_l4_csum_replace(skb, check_off, 0, delta_of_ports(in, out), flags);
	if (error)
		return error;
	if (head->traits & TRAIT_ECHO) {
		__be16 id = out->sport | out->dport;

		return bpf_skb_store_bytes(skb, check_off + sizeof(__sum16), &id, sizeof(id), 0);
	}
	return rewrite_ports(skb, head, out);
}

/* Applies the NAT in pkt->conn to a packet with no tunnel header. If `routed`, lowers its TTL. */
WEFT_INLINE int rewrite(struct __sk_buff *skb, struct packet *pkt, bool routed)
{
	bool nat = pkt->conn.flags & CONN_NAT;
	__u32 delta = nat ? delta_of_addrs(&pkt->head.key.tuple, &pkt->conn.out) : 0;

	if (pkt->head.traits & TRAIT_V6) {
		if (rewrite_ipv6(skb, pkt, nat, routed))
			return DROP_PACKET_REWRITE_FAILED;
	} else {
		struct iphdr *ip = CONTEXT_POINTER(skb, data) + ETH_HLEN;

		if ((void *)(ip + 1) > CONTEXT_POINTER(skb, data_end))
			return DROP_PACKET_REWRITE_FAILED;
		rewrite_ipv4(ip, &pkt->conn.out, delta, routed);
	}
	if (!nat)
		return 0;
	if (pkt->head.key.proto == IPPROTO_SCTP)
		return weft_rewrite_sctp(skb);
	return rewrite_transport(skb, pkt, delta) ? DROP_PACKET_REWRITE_FAILED : 0;
}
