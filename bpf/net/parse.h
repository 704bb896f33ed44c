/*
 * Parsing a packet into struct headers. parse_plain() reads ordinary TCP and UDP in place, for tc
 * and XDP. weft_parse() is slower but reads any packet, even from a non-linear skb. The caller sets
 * the key's scope.
 */
#pragma once

#include "bpf/base/packet.h"

#define IP_DF 0x4000
#define IP_MF 0x2000
#define IP_OFFSET 0x1fff
#define IP6_OFFSET 0xfff8
#define EXTENSION_HEADERS_MAX 6
#define TCP_FLAGS_OFFSET 13

enum icmp4_type {
	ICMP4_ECHO_REPLY = 0,
	ICMP4_UNREACHABLE = 3,
	ICMP4_REDIRECT = 5,
	ICMP4_ECHO_REQUEST = 8,
	ICMP4_TIME_EXCEEDED = 11,
	ICMP4_PARAMETER_PROBLEM = 12,
};

#define ICMP4_CODE_PORT 3
#define ICMP4_CODE_TOO_BIG 4
#define ICMP4_CODE_PROHIBITED 13

enum icmp6_type {
	ICMP6_UNREACHABLE = 1,
	ICMP6_TOO_BIG = 2,
	ICMP6_TIME_EXCEEDED = 3,
	ICMP6_ECHO_REQUEST = 128,
	ICMP6_ECHO_REPLY = 129,
	ICMP6_ROUTER_SOLICITATION = 133,
	ICMP6_NEIGHBOUR_SOLICITATION = 135,
	ICMP6_NEIGHBOUR_ADVERTISEMENT = 136,
	ICMP6_REDIRECT = 137,
};

#define ICMP6_CODE_PROHIBITED 1
#define ICMP6_CODE_PORT 4

WEFT_INLINE void parse_ipv4_fields(struct headers *head, const struct iphdr *ip)
{
	head->key.tuple.saddr = addr_from_v4(ip->saddr);
	head->key.tuple.daddr = addr_from_v4(ip->daddr);
	head->key.proto = ip->protocol;
	head->ttl = ip->ttl;
	head->ip_size = bpf_ntohs(ip->tot_len);
	head->traits = ip->frag_off & bpf_htons(IP_DF) ? TRAIT_DONT_FRAGMENT : 0;
}

/* An IPv4-mapped address in an IPv6 packet would pass for IPv4 in every table. */
WEFT_INLINE bool parse_ipv6_fields(struct headers *head, const struct ipv6hdr *ip)
{
	head->key.tuple.saddr = *(const struct ip_addr *)&ip->saddr;
	head->key.tuple.daddr = *(const struct ip_addr *)&ip->daddr;
	head->key.proto = ip->nexthdr;
	head->ttl = ip->hop_limit;
	head->ip_size = sizeof(*ip) + bpf_ntohs(ip->payload_len);
	head->traits = TRAIT_V6 | TRAIT_DONT_FRAGMENT;
	return ip->version == 6 && !addr_is_v4(&head->key.tuple.saddr) &&
	       !addr_is_v4(&head->key.tuple.daddr);
}

WEFT_INLINE bool parse_plain_ports(struct headers *head, const void *l4, const void *end,
				   __u8 proto, const __u16 l4_off)
{
	const struct tcphdr *tcp = l4;
	const struct udphdr *udp = l4;

	if (l4 + sizeof(*udp) > end)
		return false;
	head->key.tuple.sport = udp->source;
	head->key.tuple.dport = udp->dest;
	head->l4_off = l4_off;
	if (proto == IPPROTO_UDP) {
		head->tcp_flags = 0;
		head->payload_off = l4_off + sizeof(*udp);
		return true;
	}
	if (proto != IPPROTO_TCP || l4 + sizeof(*tcp) > end || tcp->doff < sizeof(*tcp) / 4)
		return false;
	head->tcp_flags = ((const __u8 *)l4)[TCP_FLAGS_OFFSET];
	head->tcp_seq = tcp->seq;
	head->tcp_ack = tcp->ack_seq;
	head->tcp_window = tcp->window;
	head->payload_off = l4_off + tcp->doff * 4;
	return true;
}

/* True for unfragmented TCP or UDP without IP options, whose Ethernet header is at eth_off. */
WEFT_INLINE bool parse_plain(struct headers *head, const void *data, const void *end,
			     const __u16 eth_off)
{
	const struct ethhdr *eth = data + eth_off;
	const struct ipv6hdr *ip6 = (const void *)(eth + 1);
	const struct iphdr *ip = (const void *)(eth + 1);

	if ((const void *)(ip + 1) > end)
		return false;
	head->l3_off = eth_off + ETH_HLEN;
	head->icmp_type = 0;
	head->icmp_code = 0;
	if (eth->h_proto == bpf_htons(ETH_P_IP)) {
		if (*(const __u8 *)ip != 0x45 || ip->frag_off & bpf_htons(IP_MF | IP_OFFSET))
			return false;
		parse_ipv4_fields(head, ip);
		return parse_plain_ports(head, ip + 1, end, ip->protocol,
					 eth_off + ETH_HLEN + sizeof(*ip));
	}
	if (eth->h_proto != bpf_htons(ETH_P_IPV6) || (const void *)(ip6 + 1) > end)
		return false;
	return parse_ipv6_fields(head, ip6) && parse_plain_ports(head, ip6 + 1, end, ip6->nexthdr,
								 eth_off + ETH_HLEN + sizeof(*ip6));
}

/* Refuses source routes, which would take a packet to a destination that policy never checked. */
SUBPROG weft_check_options(struct __sk_buff *skb, __u32 off, __u32 end)
{
	for (int i = 0; i < MAX_IPOPTLEN && off < end; i++) {
		__u8 option[2];

		if (bpf_skb_load_bytes(skb, off, option, sizeof(option)))
			return DROP_INVALID_PACKET_DROPPED;
		if (option[0] == IPOPT_END)
			break;
		if (option[0] == IPOPT_NOOP)
			option[1] = 1;
		else if (option[0] == IPOPT_LSRR || option[0] == IPOPT_SSRR || option[1] < 2)
			return DROP_INVALID_PACKET_DROPPED;
		off += option[1];
	}
	return 0;
}

/* These two set *end to where the IP header says that the packet ends. */
WEFT_INLINE int parse_ipv4(struct __sk_buff *skb, struct headers *head, __u32 *end)
{
	struct iphdr ip;

	if (bpf_skb_load_bytes(skb, head->l3_off, &ip, sizeof(ip)) || ip.version != 4 || ip.ihl < 5)
		return DROP_INVALID_PACKET_DROPPED;
	parse_ipv4_fields(head, &ip);
	/* IPv4 has no such protocol, and policy would mistake it for RULE_PROTO_FRAGMENT. */
	if (ip.protocol == RULE_PROTO_FRAGMENT)
		return DROP_INVALID_PACKET_DROPPED;
	head->l4_off = head->l3_off + ip.ihl * 4;
	head->fragment_id = (__u32)ip.protocol << 16 | ip.id;
	*end = head->l3_off + bpf_ntohs(ip.tot_len);
	if (ip.frag_off & bpf_htons(IP_OFFSET))
		head->traits |= TRAIT_LATER_FRAGMENT;
	else if (ip.frag_off & bpf_htons(IP_MF))
		head->traits |= TRAIT_FIRST_FRAGMENT;
	return ip.ihl == 5 ? 0 : weft_check_options(skb, head->l3_off + sizeof(ip), head->l4_off);
}

WEFT_INLINE int parse_ipv6(struct __sk_buff *skb, struct headers *head, __u32 *end)
{
	struct ipv6hdr ip;

	if (bpf_skb_load_bytes(skb, head->l3_off, &ip, sizeof(ip)) || !parse_ipv6_fields(head, &ip))
		return DROP_INVALID_PACKET_DROPPED;
	head->l4_off = head->l3_off + sizeof(ip);
	*end = head->l4_off + bpf_ntohs(ip.payload_len);

	for (int i = 0; i <= EXTENSION_HEADERS_MAX; i++) {
		__u8 proto = head->key.proto;
		struct {
			__u8 next;
			__u8 length;
			__be16 fragment;
			__u32 id;
		} extension;

		if (head->traits & TRAIT_LATER_FRAGMENT ||
		    (proto != IPPROTO_HOPOPTS && proto != IPPROTO_DSTOPTS &&
		     proto != IPPROTO_FRAGMENT && proto != IPPROTO_ROUTING))
			return 0;
		if (proto == IPPROTO_ROUTING ||
		    bpf_skb_load_bytes(skb, head->l4_off, &extension, sizeof(extension)))
			break;
		head->key.proto = extension.next;
		head->l4_off += sizeof(extension);
		if (proto != IPPROTO_FRAGMENT) {
			head->l4_off += extension.length * sizeof(extension);
			continue;
		}
		if (head->traits & TRAIT_FRAGMENT)
			break;
		head->fragment_id = extension.id;
		head->traits |= extension.fragment & bpf_htons(IP6_OFFSET) ? TRAIT_LATER_FRAGMENT
									   : TRAIT_FIRST_FRAGMENT;
	}
	return DROP_INVALID_PACKET_DROPPED;
}

/* The type that answers this one, or that it answers. Most have none, and stand for themselves. */
WEFT_INLINE __u8 icmp_counterpart(__u8 type)
{
	/* Timestamp, information and address mask; and ICMPv6's node information. */
	if ((__u8)(type - 13) < 6 || (__u8)(type - 139) < 2)
		return ((type - 1) ^ 1) + 1;
	/* The extended echoes. */
	return type / 2 == 42 / 2 || type / 2 == 160 / 2 ? type ^ 1 : type;
}

WEFT_INLINE void parse_icmp(struct headers *head, const struct icmp_header *icmp)
{
	bool v6 = head->traits & TRAIT_V6;
	__u8 type = icmp->type;

	head->icmp_type = type;
	head->icmp_code = icmp->code;
	if (type == (v6 ? ICMP6_ECHO_REQUEST : ICMP4_ECHO_REQUEST)) {
		head->traits |= TRAIT_ECHO_REQUEST;
		head->key.tuple.sport = icmp->id;
	} else if (type == (v6 ? ICMP6_ECHO_REPLY : ICMP4_ECHO_REPLY)) {
		head->traits |= TRAIT_ECHO_REPLY;
		head->key.tuple.dport = icmp->id;
	} else if (v6 ? type < ICMP6_ECHO_REQUEST
		      : type == ICMP4_UNREACHABLE || type == ICMP4_TIME_EXCEEDED ||
				   type == ICMP4_PARAMETER_PROBLEM) {
		head->traits |= TRAIT_ICMP_ERROR;
	} else {
		head->key.tuple.sport = bpf_htons(ICMP_TYPE_PORT | type);
		head->key.tuple.dport = bpf_htons(ICMP_TYPE_PORT | icmp_counterpart(type));
	}
}

WEFT_INLINE bool is_icmp(const struct headers *head)
{
	return head->key.proto == (head->traits & TRAIT_V6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
}

/* Of a packet that an ICMP error quotes, only the first eight transport bytes are certain. */
WEFT_INLINE int parse_transport(struct __sk_buff *skb, struct headers *head, bool quoted)
{
	union {
		struct tcphdr tcp;
		struct udphdr udp;
		struct icmp_header icmp;
		__u8 bytes[sizeof(struct tcphdr)];
	} l4;

	head->payload_off = head->l4_off;
	if (head->traits & TRAIT_LATER_FRAGMENT ||
	    (!proto_has_ports(head->key.proto) && !is_icmp(head)))
		return 0;
	if (bpf_skb_load_bytes(skb, head->l4_off, &l4, sizeof(l4.udp)))
		return DROP_INVALID_PACKET_DROPPED;
	head->payload_off += sizeof(l4.udp);
	if (is_icmp(head)) {
		parse_icmp(head, &l4.icmp);
		return 0;
	}
	head->key.tuple.sport = l4.udp.source;
	head->key.tuple.dport = l4.udp.dest;
	/* Only an INIT has a verification tag of zero. */
	if (head->key.proto == IPPROTO_SCTP && !l4.udp.len && !l4.udp.check)
		head->traits |= TRAIT_SCTP_INIT;
	if (head->key.proto != IPPROTO_TCP || quoted)
		return 0;
	if (bpf_skb_load_bytes(skb, head->l4_off, &l4, sizeof(l4.tcp)) ||
	    l4.tcp.doff < sizeof(l4.tcp) / 4)
		return DROP_INVALID_PACKET_DROPPED;
	head->tcp_flags = l4.bytes[TCP_FLAGS_OFFSET];
	head->tcp_seq = l4.tcp.seq;
	head->tcp_ack = l4.tcp.ack_seq;
	head->tcp_window = l4.tcp.window;
	head->payload_off = head->l4_off + l4.tcp.doff * 4;
	return 0;
}

enum parse_subject {
	PARSE_FRAME,
	PARSE_QUOTED,	  /* what the packet's ICMP error quotes */
	PARSE_HEADERLESS, /* a packet that starts with its IP header */
};

/* Fills pkt->head, or pkt->quoted for PARSE_QUOTED. */
SUBPROG weft_parse(struct __sk_buff *skb, enum parse_subject subject)
{
	bool quoted = subject == PARSE_QUOTED;
	struct packet *pkt = packet_state();
	struct headers *head;
	__u32 l3_off, end = 0;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	head = &pkt->head;
	if (quoted) {
		barrier_var(head);
		head = &pkt->quoted;
	}
	/* With no branch, so that the verifier walks the rest once for both kinds of link. */
	l3_off = ETH_HLEN * (1 - subject / PARSE_HEADERLESS);
	*head = (struct headers){ .l3_off = quoted ? pkt->head.payload_off : l3_off };

	if (skb->vlan_present)
		return DROP_UNSUPPORTED_L3_PROTOCOL;
	if (skb->protocol == bpf_htons(ETH_P_IP))
		why = parse_ipv4(skb, head, &end);
	else if (skb->protocol == bpf_htons(ETH_P_IPV6))
		why = parse_ipv6(skb, head, &end);
	else
		return DROP_UNSUPPORTED_L3_PROTOCOL;
	if (why)
		return why;
	why = parse_transport(skb, head, quoted);
	if (why || quoted)
		return why;

	/* Headers must lie inside the packet, or reassembly could replace the ports we check. */
	if (!skb->gso_size && (head->payload_off > end || end > skb->len))
		return DROP_INVALID_PACKET_DROPPED;
	if (head->payload_off > skb->len || bpf_skb_pull_data(skb, head->payload_off))
		return DROP_INVALID_PACKET_DROPPED;
	return 0;
}

WEFT_INLINE bool is_neighbour_discovery(const struct headers *head)
{
	return head->key.proto == IPPROTO_ICMPV6 && !(head->traits & TRAIT_LATER_FRAGMENT) &&
	       head->icmp_type >= ICMP6_ROUTER_SOLICITATION && head->icmp_type <= ICMP6_REDIRECT;
}

#define IP6_FRAGMENT_HEADER_SIZE 8

/* Where a fragment's data belongs in its datagram. */
WEFT_INLINE __u32 fragment_offset(struct __sk_buff *skb, const struct headers *head)
{
	bool v6 = head->traits & TRAIT_V6;
	__u32 off = v6 ? head->l4_off - IP6_FRAGMENT_HEADER_SIZE + 2
		       : head->l3_off + offsetof(struct iphdr, frag_off);
	__be16 field;

	if (bpf_skb_load_bytes(skb, off, &field, sizeof(field)))
		return 0;
	return v6 ? bpf_ntohs(field) & IP6_OFFSET : (bpf_ntohs(field) & IP_OFFSET) * 8;
}
