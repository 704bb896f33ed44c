/*
 * ARP and IPv6 neighbour discovery on a pod's veth. The dataplane answers requests for the pod's
 * default gateway. The host receives only the pod's replies about its own addresses, and never a
 * router advertisement, a redirect or multicast.
 */
#pragma once

#include "bpf/net/reject.h"

#define ARP_ETHERNET 1
#define ARP_REQUEST 1
#define ARP_REPLY 2
#define MLD_QUERY 130
#define MLD_V2_REPORT 143
#define ND_ROUTER_ADVERTISEMENT 134
#define ND_HOP_LIMIT 255
#define ND_ROUTER_SOLICITED_OVERRIDE 0xe000
#define ND_OPTION_TARGET_MAC 2

struct arp_frame {
	struct ethhdr eth;
	__be16 hardware;
	__be16 protocol;
	__u8 hardware_size;
	__u8 protocol_size;
	__be16 operation;
	__u8 sender_mac[ETH_ALEN];
	__be32 sender;
	__u8 target_mac[ETH_ALEN];
	__be32 target;
} __attribute__((packed, aligned(2)));

struct advertisement {
	struct icmp_header icmp;
	struct ip_addr target;
	__u8 option;
	__u8 option_size;
	__u8 mac[ETH_ALEN];
};

WEFT_INLINE bool pod_has_address(const struct __sk_buff *skb, const struct ip_addr *addr)
{
	const struct endpoint_value *pod = endpoint_find(addr);

	return pod && pod->ifindex == skb->ifindex;
}

WEFT_INLINE bool is_multicast(const struct ip_addr *addr)
{
	if (addr_is_v4(addr))
		return bpf_ntohl(addr->word[3]) >> 28 == 0xe || addr->word[3] == INADDR_BROADCAST;
	return bpf_ntohl(addr->word[0]) >> 24 == 0xff;
}

WEFT_INLINE bool stays_on_link(const struct headers *head)
{
	const struct ip_addr *daddr = &head->key.tuple.daddr;

	if (is_multicast(daddr) || is_link_local(daddr))
		return true;
	if (!is_icmp(head) || head->traits & TRAIT_LATER_FRAGMENT)
		return false;
	if (head->traits & TRAIT_V6)
		return is_neighbour_discovery(head);
	return head->icmp_type == ICMP4_REDIRECT;
}

/* Multicast that every kernel sends by itself, and that is therefore dropped without a report. */
WEFT_INLINE bool is_link_control(const struct headers *head)
{
	__u8 type = head->icmp_type;

	if (!(head->traits & TRAIT_V6))
		return head->key.proto == IPPROTO_IGMP;
	return type == MLD_V2_REPORT ||
	       (type >= MLD_QUERY && type <= ICMP6_NEIGHBOUR_ADVERTISEMENT &&
		type != ND_ROUTER_ADVERTISEMENT);
}

/* Returns tc's action. */
SUBPROG weft_arp(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct arp_frame *arp;
	struct ip_addr sender;

	if (!pkt || !node || bpf_skb_pull_data(skb, sizeof(*arp)))
		return TC_ACT_SHOT;
	arp = (void *)frame_of(skb, sizeof(*arp));
	if (!arp || arp->hardware != bpf_htons(ARP_ETHERNET) ||
	    arp->protocol != bpf_htons(ETH_P_IP) || arp->hardware_size != ETH_ALEN ||
	    arp->protocol_size != sizeof(arp->sender))
		return TC_ACT_SHOT;
	sender = addr_from_v4(arp->sender);
	if (arp->operation == bpf_htons(ARP_REPLY))
		return pod_has_address(skb, &sender) ? TC_ACT_UNSPEC : TC_ACT_SHOT;
	if (arp->operation != bpf_htons(ARP_REQUEST) || arp->target != bpf_htonl(GATEWAY_V4))
		return TC_ACT_SHOT;

	arp->operation = bpf_htons(ARP_REPLY);
	mac_copy(arp->target_mac, arp->sender_mac);
	arp->target = sender.word[3];
	MAC_SET(arp->sender_mac, GATEWAY_MAC);
	arp->sender = bpf_htonl(GATEWAY_V4);
	return send_back(skb, pkt, node);
}

/* Returns tc's action. */
SUBPROG weft_neighbour_discovery(struct __sk_buff *skb)
{
	const __u32 icmp_off = ETH_HLEN + sizeof(struct ipv6hdr);
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct advertisement advert = {};
	struct ip_addr *target = &advert.target;

	if (!pkt || !node || !(pkt->head.traits & TRAIT_V6) || !is_icmp(&pkt->head) ||
	    pkt->head.l4_off != icmp_off ||
	    bpf_skb_load_bytes(skb, pkt->head.payload_off, target, sizeof(*target)))
		return TC_ACT_SHOT;
	if (pkt->head.icmp_type == ICMP6_NEIGHBOUR_ADVERTISEMENT)
		return pod_has_address(skb, target) &&
				       pod_has_address(skb, &pkt->head.key.tuple.saddr)
			       ? TC_ACT_UNSPEC
			       : TC_ACT_SHOT;
	if (pkt->head.icmp_type != ICMP6_NEIGHBOUR_SOLICITATION ||
	    target->word[0] != bpf_htonl(0xfe800000) || target->word[1] || target->word[2] ||
	    target->word[3] != bpf_htonl(1) || addr_is_unset(&pkt->head.key.tuple.saddr))
		return TC_ACT_SHOT;

	pkt->conn.out.saddr = *target;
	pkt->conn.out.daddr = pkt->head.key.tuple.saddr;
	advert.icmp.type = ICMP6_NEIGHBOUR_ADVERTISEMENT;
	advert.icmp.id = bpf_htons(ND_ROUTER_SOLICITED_OVERRIDE);
	advert.option = ND_OPTION_TARGET_MAC;
	advert.option_size = 1;
	MAC_SET(advert.mac, GATEWAY_MAC);
	advert.icmp.check =
		~sum_fold((__u64)sum_of(&advert, sizeof(advert)) +
			  sum_of_pseudo(&pkt->conn.out, IPPROTO_ICMPV6, sizeof(advert)));
	if (bpf_skb_change_tail(skb, icmp_off + sizeof(advert), 0) ||
	    weft_write_ip_header(skb, IPPROTO_ICMPV6, sizeof(advert), ND_HOP_LIMIT) ||
	    bpf_skb_store_bytes(skb, icmp_off, &advert, sizeof(advert), 0))
		return TC_ACT_SHOT;
	return send_back(skb, pkt, node);
}
