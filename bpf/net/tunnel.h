/*
 * VXLAN over IPv4. The programs add and remove the header themselves where they can. Other packets
 * go through the kernel's VXLAN device, weft0.
 */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/net/checksum.h"
#include "bpf/net/parse.h"

#define VXLAN_HAS_VNI 0x08000000
#define TUNNEL_TTL 64
#define ECN_CONGESTED 3

/* The struct has grown since Linux 5.15, which refuses a larger one. */
#define TUNNEL_KEY_SIZE (offsetof(struct bpf_tunnel_key, tunnel_label) + sizeof(__u32))

/* The kernel's device discards a frame that comes from its own MAC. */
#define TUNNEL_SOURCE_MAC                          \
	{                                          \
		0xee, 0x77, 0x65, 0x66, 0x74, 0x02 \
	}

/*
 * The inner source MAC ends in this byte instead if the packet is an outside client's, to which the
 * node has given its own address. Release 0.1.0 ignores that MAC, but would refuse another VNI.
 */
#define TUNNEL_FROM_WORLD 0x03

/* What follows the outer Ethernet header. */
struct tunnel_header {
	struct iphdr ip;
	struct udphdr udp;
	__be32 flags;
	__be32 vni;
	struct ethhdr inner;
} __attribute__((packed, aligned(2)));
_Static_assert(sizeof(struct tunnel_header) == TUNNEL_OVERHEAD, "tunnel header");

/*
 * The node that sent a packet of Weft's tunnel. 0 for any other packet, and for one that the kernel
 * must handle: an outer fragment, or one with IP options or a congestion mark.
 */
WEFT_INLINE __be32 tunnel_outer_source(const struct node_state *node, const void *data,
				       const void *end)
{
	const struct tunnel_header *outer = data + ETH_HLEN;
	const struct ethhdr *eth = data;

	if ((const void *)(outer + 1) > end || outer->udp.dest != node->tunnel_port ||
	    eth->h_proto != bpf_htons(ETH_P_IP) || *(const __u8 *)outer != 0x45 ||
	    outer->ip.protocol != IPPROTO_UDP ||
	    outer->ip.frag_off & bpf_htons(IP_MF | IP_OFFSET) ||
	    (outer->ip.tos & ECN_CONGESTED) == ECN_CONGESTED ||
	    outer->ip.daddr != node->addr[FAMILY_V4].word[3] || !node->tunnel_ifindex ||
	    outer->flags != bpf_htonl(VXLAN_HAS_VNI) || outer->vni != bpf_htonl(TUNNEL_VNI << 8))
		return 0;
	return outer->ip.saddr;
}

WEFT_INLINE void tunnel_set_macs(struct ethhdr *eth, bool from_world)
{
	MAC_SET(eth->h_dest, GATEWAY_MAC);
	MAC_SET(eth->h_source, TUNNEL_SOURCE_MAC);
	if (from_world)
		eth->h_source[ETH_ALEN - 1] = TUNNEL_FROM_WORLD;
}

/* The inner Ethernet header precedes the IP header, whether or not the outer ones are gone. */
WEFT_INLINE bool tunnel_says_from_world(const struct __sk_buff *skb, struct packet *pkt)
{
	__u32 offset = pkt->head.l3_off - ETH_HLEN + offsetof(struct ethhdr, h_proto) - 1;

	return !bpf_skb_load_bytes(skb, offset, &pkt->tunnel_mark, 1) &&
	       pkt->tunnel_mark == TUNNEL_FROM_WORLD;
}

/* `size` is that of the inner IP packet. The outer packet forbids fragmentation. */
WEFT_INLINE void tunnel_write_header(struct tunnel_header *outer, const struct node_state *node,
				     const struct conn_value *conn, __u32 size, bool v6)
{
	const struct tuple *out = &conn->out;
	__u32 flow = hash_mix(out->saddr.word[3] ^ out->sport, out->daddr.word[3] ^ out->dport);
	__be16 length = bpf_htons(size + sizeof(*outer));
	__be32 saddr = node->addr[FAMILY_V4].word[3];
	__be32 daddr = conn->peer;

	*(__be16 *)outer = bpf_htons(0x4500);
	outer->ip.tot_len = length;
	outer->ip.id = 0;
	outer->ip.frag_off = bpf_htons(IP_DF);
	outer->ip.ttl = TUNNEL_TTL;
	outer->ip.protocol = IPPROTO_UDP;
	outer->ip.check = ~sum_fold((__u64)saddr + daddr + length + bpf_htons(0x4500) +
				    bpf_htons(IP_DF) + bpf_htons(TUNNEL_TTL << 8 | IPPROTO_UDP));
	outer->ip.saddr = saddr;
	outer->ip.daddr = daddr;
	outer->udp.source = bpf_htons(TUNNEL_PORT_MIN + flow % TUNNEL_PORT_COUNT);
	outer->udp.dest = node->tunnel_port;
	outer->udp.len = bpf_htons(size + sizeof(*outer) - sizeof(outer->ip));
	outer->udp.check = 0;
	outer->flags = bpf_htonl(VXLAN_HAS_VNI);
	outer->vni = bpf_htonl(TUNNEL_VNI << 8);
	tunnel_set_macs(&outer->inner, conn->from_world);
	outer->inner.h_proto = bpf_htons(v6 ? ETH_P_IPV6 : ETH_P_IP);
}

/*
 * Gives a GSO packet of TCP an outer checksum, for which the receiving NIC can vouch, so that the
 * other node need not sum the data. No helper has the kernel compute one, and it copies this field
 * to every segment. But a TCP segment sums to the negation of its pseudo-header, and an IPv4 header
 * to zero, so one value is right for all segments of one length.
 *
 * GRO keeps packets with and without a checksum apart. PSH makes it release these before the next.
 */
SUBPROG weft_tunnel_set_checksum(struct __sk_buff *skb)
{
	struct tunnel_header *outer = CONTEXT_POINTER(skb, data) + ETH_HLEN;
	const struct packet *pkt = packet_state();
	const __u16 *inner = (const void *)(outer + 1);
	__u32 segment = skb->gso_size, tcp_size;
	const struct headers *head;
	__be16 udp_size;
	__u64 sum;

	if (!pkt || (void *)(inner + 4) > CONTEXT_POINTER(skb, data_end))
		return 0;
	head = &pkt->head;
	if (head->key.proto != IPPROTO_TCP || !(head->tcp_flags & TCP_PSH) || !segment ||
	    (skb->len - TUNNEL_OVERHEAD - head->payload_off) % segment)
		return 0;
	tcp_size = head->payload_off - head->l4_off + segment;
	udp_size =
		bpf_htons(sizeof(*outer) - sizeof(outer->ip) + head->l4_off - ETH_HLEN + tcp_size);

	/* The outer pseudo-header and headers, with a segment's length in place of the whole's. */
	sum = (__u64)outer->ip.saddr + outer->ip.daddr + bpf_htons(IPPROTO_UDP) + 2 * udp_size +
	      outer->udp.source + outer->udp.dest +
	      sum_of(&outer->flags, 2 * sizeof(__be32) + 2 * ETH_ALEN) + outer->inner.h_proto;
	if (!(head->traits & TRAIT_V6))
		sum += (__u16)~sum_of_pseudo(&pkt->conn.out, IPPROTO_TCP, tcp_size);
	else if (head->l4_off == ETH_HLEN + sizeof(struct ipv6hdr))
		/* The pseudo-header cancels the header's addresses and length. */
		sum += inner[0] + inner[1] + inner[3] + (__u16)~bpf_htons(IPPROTO_TCP);
	else
		return 0;
	outer->udp.check = (__u16)~sum_fold(sum) ?: 0xffff;
	return 0;
}

/* Fails, and leaves the packet unchanged, if the pod has already put it in a tunnel of its own. */
WEFT_INLINE bool tunnel_make_room(struct __sk_buff *skb)
{
	return !bpf_skb_adjust_room(skb, TUNNEL_OVERHEAD, BPF_ADJ_ROOM_MAC,
				    BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 |
					    BPF_F_ADJ_ROOM_ENCAP_L4_UDP |
					    BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
					    BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN));
}

/* The caller rewrites the Ethernet header. */
WEFT_INLINE int tunnel_remove_header(struct __sk_buff *skb, struct headers *head)
{
	int size = TUNNEL_OVERHEAD;

	/* Before Linux 6.3 only this helper changes skb->protocol. It widens the outer header. */
	if (head->traits & TRAIT_V6) {
		if (bpf_skb_change_proto(skb, bpf_htons(ETH_P_IPV6), 0))
			return DROP_PACKET_REWRITE_FAILED;
		size += sizeof(struct ipv6hdr) - sizeof(struct iphdr);
	}
	if (bpf_skb_adjust_room(skb, -size, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO))
		return DROP_PACKET_REWRITE_FAILED;
	head->l3_off -= TUNNEL_OVERHEAD;
	head->l4_off -= TUNNEL_OVERHEAD;
	head->payload_off -= TUNNEL_OVERHEAD;
	return 0;
}

/* Prepares a frame for the kernel's device, which takes the destination from the tunnel key. */
SUBPROG weft_tunnel_set_key(struct __sk_buff *skb, __be32 peer, __u32 vni, int dont_fragment,
			    int from_world)
{
	struct ethhdr *eth = CONTEXT_POINTER(skb, data);
	struct bpf_tunnel_key key = {
		.tunnel_id = vni,
		.remote_ipv4 = bpf_ntohl(peer),
		.tunnel_ttl = TUNNEL_TTL,
	};

	if ((void *)(eth + 1) > CONTEXT_POINTER(skb, data_end))
		return DROP_INVALID_PACKET_DROPPED;
	tunnel_set_macs(eth, from_world);
	if (bpf_skb_set_tunnel_key(skb, &key, TUNNEL_KEY_SIZE,
				   BPF_F_ZERO_CSUM_TX | (dont_fragment ? BPF_F_DONT_FRAGMENT : 0)))
		return DROP_PACKET_REWRITE_FAILED;
	return 0;
}

/*
 * The node that sent a frame which the kernel's device decapsulated, or 0. It also sets
 * pkt->egress_id. This is not inlined, to keep the key out of the hook's stack frame, which counts
 * toward the 512 bytes of every call chain.
 */
SUBPROG weft_tunnel_key_source(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	struct bpf_tunnel_key key = {};

	if (!pkt)
		return 0;
	pkt->egress_id = 0;
	if (bpf_skb_get_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, 0))
		return 0;
	if (has_feature(FEATURE_EGRESS_GATEWAY) && key.tunnel_id >= EGRESS_ID_REPLY)
		pkt->egress_id = key.tunnel_id;
	return key.tunnel_id == TUNNEL_VNI || pkt->egress_id ? bpf_htonl(key.remote_ipv4) : 0;
}
