/*
 * Rejecting a packet, as iptables' REJECT does: the dropped packet is rewritten in place into a TCP
 * reset or an ICMP error, and sent back by the link that it came from.
 */
#pragma once

#include "bpf/net/forward.h"

#define REJECT_TTL 64
#define REJECTS_PER_TICK 2000
#define PATH_ERRORS_PER_TICK 2000

WEFT_INLINE __u32 ip_header_size(const struct headers *head)
{
	return head->traits & TRAIT_V6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

/* Writes an IP header with the addresses in pkt->conn.out. */
SUBPROG weft_write_ip_header(struct __sk_buff *skb, __u32 proto, __u32 size, __u32 ttl)
{
	struct packet *pkt = packet_state();
	struct ipv6hdr ip6 = {};
	struct iphdr ip = {};

	if (!pkt)
		return -1;
	if (pkt->head.traits & TRAIT_V6) {
		ip6.version = 6;
		ip6.payload_len = bpf_htons(size);
		ip6.nexthdr = proto;
		ip6.hop_limit = ttl;
		*(struct ip_addr *)&ip6.saddr = pkt->conn.out.saddr;
		*(struct ip_addr *)&ip6.daddr = pkt->conn.out.daddr;
		return bpf_skb_store_bytes(skb, ETH_HLEN, &ip6, sizeof(ip6), 0);
	}
	ip.version = 4;
	ip.ihl = sizeof(ip) / 4;
	ip.tot_len = bpf_htons(sizeof(ip) + size);
	ip.frag_off = bpf_htons(IP_DF);
	ip.ttl = ttl;
	ip.protocol = proto;
	ip.saddr = pkt->conn.out.saddr.word[3];
	ip.daddr = pkt->conn.out.daddr.word[3];
	ip.check = ~sum_fold(sum_of(&ip, sizeof(ip)));
	return bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0);
}

/* The TCP header keeps its offset, because checksum offload may have recorded that offset. */
WEFT_INLINE bool reject_with_reset(struct __sk_buff *skb, const struct packet *pkt)
{
	const struct headers *head = &pkt->head;
	__u32 check_off = head->l4_off + offsetof(struct tcphdr, check);
	struct tcphdr in, out = { .doff = sizeof(out) / 4, .rst = 1 };

	if (bpf_skb_load_bytes(skb, head->l4_off, &in, sizeof(in)))
		return false;
	out.source = in.dest;
	out.dest = in.source;
	if (in.ack) {
		out.seq = in.ack_seq;
	} else {
		/* Data on a SYN is left unacknowledged: a frame's padding would count as data. */
		out.ack = 1;
		out.ack_seq = bpf_htonl(bpf_ntohl(in.seq) + in.syn + in.fin);
	}
	return !bpf_skb_change_tail(skb, head->l4_off + sizeof(out), 0) &&
	       !weft_write_ip_header(skb, IPPROTO_TCP, sizeof(out), REJECT_TTL) &&
	       !bpf_skb_store_bytes(skb, head->l4_off, &out, sizeof(out), 0) &&
	       !bpf_l4_csum_replace(skb, check_off, 0,
				    sum_of_pseudo(&pkt->conn.out, IPPROTO_TCP, sizeof(out)),
				    BPF_F_PSEUDO_HDR) &&
	       !bpf_l4_csum_replace(skb, check_off, 0, sum_of(&out, sizeof(out)), 0);
}

/*
 * The quoted packet's checksum may still be offloaded, and no helper cancels that. When the kernel
 * later completes it, the field must not change, or the ICMP checksum would be wrong. So the field
 * gets the one value that the calculation reproduces: half the negated sum of the rest.
 */
WEFT_INLINE void quote_fix_checksum(__u8 *quote, const __u32 l4_off, const __u32 field_off)
{
	__u16 *field = (__u16 *)(quote + l4_off + field_off);
	__u16 rest;

	*field = 0;
	rest = ~sum_fold(sum_of(quote + l4_off, QUOTE_MAX - l4_off));
	*field = rest >> 1 | rest << 15;
}

WEFT_INLINE void quote_fix_checksum_at(struct packet *pkt, const __u32 l4_off)
{
	if (pkt->head.l4_off != ETH_HLEN + l4_off || pkt->head.traits & TRAIT_FRAGMENT)
		return;
	if (pkt->head.key.proto == IPPROTO_TCP)
		quote_fix_checksum(pkt->quote, l4_off, offsetof(struct tcphdr, check));
	else if (pkt->head.key.proto == IPPROTO_UDP)
		quote_fix_checksum(pkt->quote, l4_off, offsetof(struct udphdr, check));
}

SUBPROG weft_reject_with_icmp(struct __sk_buff *skb, __u32 type, __u32 code, __u32 mtu)
{
	struct icmp_header icmp = { .type = type, .code = code, .sequence = bpf_htons(mtu) };
	__u64 size = verifier_bound(skb->len - ETH_HLEN, QUOTE_MAX);
	struct packet *pkt = packet_state();
	__u32 icmp_off, proto = IPPROTO_ICMP;
	__u64 sum = 0;

	if (!pkt)
		return false;
	__builtin_memset(pkt->quote, 0, sizeof(pkt->quote));
	if (bpf_skb_load_bytes(skb, ETH_HLEN, pkt->quote, size))
		return false;
	if (pkt->head.traits & TRAIT_V6) {
		proto = IPPROTO_ICMPV6;
		sum = sum_of_pseudo(&pkt->conn.out, proto, sizeof(icmp) + size);
		quote_fix_checksum_at(pkt, sizeof(struct ipv6hdr));
	} else {
		quote_fix_checksum_at(pkt, sizeof(struct iphdr));
	}
	icmp.check = ~sum_fold(sum + sum_of(&icmp, sizeof(icmp)) + sum_of(pkt->quote, QUOTE_MAX));

	icmp_off = ETH_HLEN + ip_header_size(&pkt->head);
	return !bpf_skb_change_tail(skb, ETH_HLEN + size, 0) &&
	       !bpf_skb_adjust_room(skb, icmp_off - ETH_HLEN + sizeof(icmp), BPF_ADJ_ROOM_MAC, 0) &&
	       !weft_write_ip_header(skb, proto, sizeof(icmp) + size, REJECT_TTL) &&
	       !bpf_skb_store_bytes(skb, icmp_off, &icmp, sizeof(icmp), 0) &&
	       !bpf_skb_store_bytes(skb, icmp_off + sizeof(icmp), pkt->quote, size, 0);
}

WEFT_INLINE bool reject_unreachable(struct __sk_buff *skb, struct packet *pkt, bool by_policy)
{
	const struct headers *head = &pkt->head;

	if (!weft_rate_allows(RATE_REJECTS, REJECTS_PER_TICK))
		return false;
	if (head->key.proto == IPPROTO_TCP && head->l4_off == ETH_HLEN + ip_header_size(head))
		return reject_with_reset(skb, pkt);
	if (head->traits & TRAIT_V6)
		return weft_reject_with_icmp(skb, ICMP6_UNREACHABLE,
					     by_policy ? ICMP6_CODE_PROHIBITED : ICMP6_CODE_PORT,
					     0);
	return weft_reject_with_icmp(skb, ICMP4_UNREACHABLE,
				     by_policy ? ICMP4_CODE_PROHIBITED : ICMP4_CODE_PORT, 0);
}

WEFT_INLINE bool reject_path_error(struct __sk_buff *skb, struct packet *pkt,
				   const struct node_state *node, int why)
{
	bool v6 = pkt->head.traits & TRAIT_V6;
	struct ip_addr *source = &pkt->conn.out.saddr;
	__u32 mtu = pkt->conn.mtu;

	if (!weft_rate_allows(RATE_PATH_ERRORS, PATH_ERRORS_PER_TICK))
		return false;
	if (why == DROP_TTL_EXCEEDED) {
		*source = *addr_of_family(node->addr, source);
		return !addr_is_unset(source) &&
		       weft_reject_with_icmp(skb, v6 ? ICMP6_TIME_EXCEEDED : ICMP4_TIME_EXCEEDED, 0,
					     0);
	}
	if (v6)
		return weft_reject_with_icmp(skb, ICMP6_TOO_BIG, 0,
					     mtu < IPV6_MTU_MIN ? IPV6_MTU_MIN : mtu);
	return weft_reject_with_icmp(skb, ICMP4_UNREACHABLE, ICMP4_CODE_TOO_BIG, mtu);
}

/* Returns whether this drop calls for an answer and the packet has been turned into one. */
WEFT_INLINE bool reject_build(struct __sk_buff *skb, struct packet *pkt,
			      const struct node_state *node, int why)
{
	__u32 drop_silently =
		pkt->head.key.scope == SCOPE_UPLINK || pkt->head.key.scope == SCOPE_TUNNEL
			? FRONTEND_DROP_OUTSIDE
			: FRONTEND_DROP_INSIDE;

	if (pkt->head.traits & (TRAIT_ICMP_ERROR | TRAIT_LATER_FRAGMENT) ||
	    pkt->head.tcp_flags & TCP_RST)
		return false;
	tuple_reverse(&pkt->conn.out, &pkt->head.key.tuple);
	switch (why) {
	case DROP_POLICY_DENIED:
	case DROP_POLICY_DENY:
		return node->flags & NODE_REJECT_DENIED && reject_unreachable(skb, pkt, true);
	case DROP_SERVICE_BACKEND_NOT_FOUND:
		return !(pkt->flow.frontend_flags & drop_silently) &&
		       reject_unreachable(skb, pkt, false);
	case DROP_SERVICE_NOT_FOUND:
	case DROP_CONNECTION_NOT_FOUND:
		return reject_unreachable(skb, pkt, false);
	case DROP_TTL_EXCEEDED:
	case DROP_PACKET_TOO_BIG:
		return reject_path_error(skb, pkt, node, why);
	default:
		return false;
	}
}

/* The answer to another node's packet quotes it, and so is encrypted as a reply would be. */
WEFT_INLINE int send_back_encrypted(struct __sk_buff *skb, struct packet *pkt,
				    const struct node_state *node)
{
	pkt->conn.via = pkt->hook == HOOK_FROM_TUNNEL ? VIA_TUNNEL : VIA_UPLINK;
	pkt->conn.peer = pkt->outer_source;
	pkt->conn.flags = CONN_REPLY | (came_by_egress_hop(pkt) ? CONN_EGRESS_GATEWAY : 0);
	pkt->egress_id = EGRESS_ID_REPLY;
	pkt->head.tcp_flags = 0;
	pkt->conn.encrypted = was_decrypted(skb, node);
	return weft_wireguard_send(skb);
}

/* Sends the frame back where it came from, and returns tc's action. */
WEFT_INLINE int send_back(struct __sk_buff *skb, struct packet *pkt, const struct node_state *node)
{
	__u8 sender_mac[ETH_ALEN] __attribute__((aligned(2)));
	struct ethhdr *eth;

	if (node_encrypts(node) &&
	    (pkt->hook == HOOK_FROM_UPLINK || pkt->hook == HOOK_FROM_TUNNEL)) {
		int outcome = send_back_encrypted(skb, pkt, node);

		if (outcome != OUTCOME_ABSENT)
			return outcome == OUTCOME_REDIRECTED ? TC_ACT_REDIRECT : TC_ACT_SHOT;
	}
	eth = frame_of(skb, ETH_HLEN);
	if (!eth)
		return TC_ACT_SHOT;
	mac_copy(sender_mac, eth->h_source);
	mac_copy(eth->h_source, eth->h_dest);
	mac_copy(eth->h_dest, sender_mac);
	if (pkt->hook == HOOK_FROM_POD)
		MAC_SET(eth->h_source, GATEWAY_MAC);
	if (pkt->hook == HOOK_FROM_TUNNEL &&
	    weft_tunnel_set_key(skb, pkt->outer_source,
				pkt->egress_id ? EGRESS_ID_REPLY : TUNNEL_VNI, false, false))
		return TC_ACT_SHOT;
	redirect_handled(skb, node, skb->ifindex, pkt->hook >= HOOK_TO_POD ? BPF_F_INGRESS : 0);
	return TC_ACT_REDIRECT;
}
