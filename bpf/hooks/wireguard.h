/*
 * What the uplinks' and the tunnel's hooks do in addition while encryption is on. The uplinks'
 * programs also run on the WireGuard devices. A packet that comes out of one travels like this:
 *
 *   for a local pod, in the overlay:  device -> pod
 *   any other of the overlay:         device -> uplink -> weft0 -> from_tunnel()
 *   one that the network would route: device -> uplink -> weft0 -> uplink -> from_uplink()
 *
 * It visits the uplink first because rp_filter accepts a node's address only there, and it carries
 * decrypted_mark() all the way. Functions here return tc's action, or WIREGUARD_CONTINUE.
 */
#pragma once

#include "bpf/flow/pipeline.h"

#define WIREGUARD_CONTINUE (TC_ACT_UNSPEC - 1)

/* The frame's UDP header, if it is unfragmented IPv4 without options. */
WEFT_INLINE const struct udphdr *plain_udp(struct __sk_buff *skb)
{
	const struct iphdr *ip = CONTEXT_POINTER(skb, data) + ETH_HLEN;
	const struct udphdr *udp = (const void *)(ip + 1);

	if ((const void *)(udp + 1) > CONTEXT_POINTER(skb, data_end) ||
	    skb->protocol != bpf_htons(ETH_P_IP) || *(const __u8 *)ip != 0x45 ||
	    ip->protocol != IPPROTO_UDP || ip->frag_off & bpf_htons(IP_MF | IP_OFFSET))
		return NULL;
	return udp;
}

/* WireGuard's own packets are most of an uplink's traffic, and need no lookup of any kind. */
WEFT_INLINE bool is_ciphertext(struct __sk_buff *skb, const struct node_state *node,
			       __u32 local_off)
{
	const struct udphdr *udp = plain_udp(skb);
	const __be32 *local = (const void *)udp - sizeof(struct iphdr) + local_off;

	return udp && (__u16)(bpf_ntohs(udp->source) - node->wireguard_port) < WIREGUARD_SLOTS &&
	       (__u16)(bpf_ntohs(udp->dest) - node->wireguard_port) < WIREGUARD_SLOTS &&
	       *local == node->addr[FAMILY_V4].word[3] && is_ethernet_uplink(node, skb->ifindex);
}

WEFT_INLINE int wireguard_drop(struct __sk_buff *skb, struct packet *pkt, int why)
{
	packet_clear_forwarding(pkt);
	return weft_drop(skb, why);
}

/* With no source MAC, a new connection does not take it for the next hop of its replies. */
SUBPROG weft_wireguard_to_uplink(struct __sk_buff *skb, __u32 ifindex)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	const struct node_uplink *uplink = node ? uplink_slot(node, ifindex) : NULL;
	struct ethhdr *eth = frame_of(skb, ETH_HLEN);

	if (!uplink || !eth)
		return TC_ACT_SHOT;
	mac_copy(eth->h_dest, uplink->mac);
	MAC_SET(eth->h_source, {});
	return bpf_redirect(ifindex, BPF_F_INGRESS);
}

/*
 * Spares TCP for a local pod the way through weft0, and does what weft_wireguard_before_tunnel()
 * would do there. The choice is the same for all of a connection's packets, so their order holds.
 */
SUBPROG weft_wireguard_unwrap_native(struct __sk_buff *skb, __be32 sender)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct packet *pkt = packet_state();
	struct ethhdr *eth;

	if (!pkt || !node || node->uplink[1].ifindex)
		return 0;
	if (!parse_plain(&pkt->head, CONTEXT_POINTER(skb, data), CONTEXT_POINTER(skb, data_end),
			 TUNNEL_OVERHEAD) ||
	    pkt->head.key.proto != IPPROTO_TCP || !is_direct_pod(&pkt->head.key.tuple.daddr) ||
	    wireguard_path_find(&pkt->head.key.tuple.saddr).tunnel != sender)
		return 0;
	eth = tunnel_remove_header(skb, &pkt->head) ? NULL : frame_of(skb, ETH_HLEN);
	if (!eth)
		return DROP_PACKET_REWRITE_FAILED;
	eth->h_proto = skb->protocol;
	return 0;
}

/* Makes a decrypted packet look as it would on an uplink. Nothing but VXLAN may come this way. */
WEFT_INLINE int wireguard_receive(struct __sk_buff *skb, const struct node_state *node)
{
	struct tunnel_header *outer;
	const struct udphdr *udp;
	struct ethhdr *eth;

	if (bpf_skb_change_head(skb, ETH_HLEN, 0) ||
	    bpf_skb_pull_data(skb, ETH_HLEN + TUNNEL_OVERHEAD))
		return TC_ACT_SHOT;
	udp = plain_udp(skb);
	eth = frame_of(skb, ETH_HLEN + TUNNEL_OVERHEAD);
	if (!eth || !udp || udp->dest != node->tunnel_port)
		return TC_ACT_SHOT;
	eth->h_proto = bpf_htons(ETH_P_IP);
	outer = (void *)(eth + 1);
	wireguard_set_addresses(outer, wireguard_slot_address(outer->ip.saddr, outer->ip.ttl & 1),
				node->addr[FAMILY_V4].word[3], 0);
	skb->mark = decrypted_mark(node);
	if (outer->vni == bpf_htonl(TUNNEL_VNI << 8))
		return WIREGUARD_CONTINUE;
	if (outer->vni == bpf_htonl(WIREGUARD_NATIVE_VNI << 8) &&
	    (outer->ip.tos & ECN_CONGESTED) != ECN_CONGESTED &&
	    weft_wireguard_unwrap_native(skb, outer->ip.saddr))
		return TC_ACT_SHOT;
	return weft_wireguard_to_uplink(skb, node->uplink[0].ifindex);
}

WEFT_INLINE bool is_for_tunnel_port(const struct headers *head, const struct node_state *node)
{
	return head->key.proto == IPPROTO_UDP && head->key.tuple.dport == node->tunnel_port &&
	       route_find(&head->key.tuple.daddr).kind == ROUTE_LOCAL;
}

/* Whether the packet comes from a pod, or goes to one from a node or from what may be a pod. */
WEFT_INLINE bool should_have_been_encrypted(const struct tuple *tuple, enum route_kind source)
{
	return source == ROUTE_PODS || (source != ROUTE_OUTSIDE && endpoint_find(&tuple->daddr));
}

/* Notes that the packet's source is no pod, so that the host may send to it. */
SUBPROG weft_wireguard_note_cleartext(void)
{
	const struct packet *pkt = packet_state();
	struct machine_value *machine;

	if (!pkt || !has_feature(FEATURE_ENCRYPTION))
		return 0;
	machine = machine_get(&pkt->head.key.tuple.saddr);
	if (machine && machine->open_until_tick != pkt->tick + MACHINE_HEARD_TICKS)
		machine->open_until_tick = pkt->tick + MACHINE_HEARD_TICKS;
	return 0;
}

/* Runs before from_uplink(). A malformed packet is judged by as much as could be read of it. */
SUBPROG weft_wireguard_before_ingress(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct packet *pkt = packet_state();
	const struct node_uplink *link;
	enum route_kind source;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	if (on_wireguard(skb, node))
		return wireguard_receive(skb, node);
	if (is_ciphertext(skb, node, offsetof(struct iphdr, daddr)))
		return TC_ACT_UNSPEC;
	link = uplink_find(node, skb->ifindex);
	if (!link)
		return WIREGUARD_CONTINUE;
	weft_parse(skb, link_is_headerless(link) ? PARSE_HEADERLESS : PARSE_FRAME);
	pkt->head.key.scope = SCOPE_UPLINK;
	if (was_decrypted(skb, node))
		return is_for_tunnel_port(&pkt->head, node) ? TC_ACT_UNSPEC : WIREGUARD_CONTINUE;
	source = wireguard_path_find(&pkt->head.key.tuple.saddr).kind;
	if (node->encryption == ENCRYPTION_REQUIRED &&
	    (is_for_tunnel_port(&pkt->head, node) ||
	     should_have_been_encrypted(&pkt->head.key.tuple, source)))
		return wireguard_drop(skb, pkt, DROP_UNENCRYPTED_TRAFFIC);
	if (source == ROUTE_UNASSIGNED)
		weft_wireguard_note_cleartext();
	return WIREGUARD_CONTINUE;
}

/* Runs after from_uplink() and from_tunnel(), so that neither a pod nor the host sees the mark. */
SUBPROG weft_wireguard_after_ingress(struct __sk_buff *skb, int action)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);

	if (!node || !was_decrypted(skb, node))
		return action;
	if (action == TC_ACT_UNSPEC && on_wireguard(skb, node))
		return weft_wireguard_to_uplink(skb, node->uplink[0].ifindex);
	skb->mark = 0;
	return action;
}

/* The node that sent a frame with WIREGUARD_NATIVE_VNI, or 0. See weft_tunnel_key_source(). */
SUBPROG weft_wireguard_native_source(struct __sk_buff *skb)
{
	struct bpf_tunnel_key key = {};

	if (!has_feature(FEATURE_ENCRYPTION) ||
	    bpf_skb_get_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, 0) ||
	    key.tunnel_id != WIREGUARD_NATIVE_VNI)
		return 0;
	return bpf_htonl(key.remote_ipv4);
}

/*
 * Runs before from_tunnel(). Cleartext can still get here by a link that has no programs. A native
 * packet goes to the uplink that its replies are routed by, which for a pod subnet is not the
 * first.
 */
SUBPROG weft_wireguard_before_tunnel(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct packet *pkt = packet_state();
	__be32 sender = weft_wireguard_native_source(skb);
	bool decrypted;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	decrypted = was_decrypted(skb, node);
	if (skb->mark == replayed_mark(node) ||
	    (!sender && (decrypted || node->encryption != ENCRYPTION_REQUIRED)))
		return WIREGUARD_CONTINUE;
	weft_parse(skb, PARSE_FRAME);
	pkt->head.key.scope = SCOPE_TUNNEL;
	if (!decrypted)
		return wireguard_drop(skb, pkt, DROP_UNENCRYPTED_TRAFFIC);
	if (wireguard_path_find(&pkt->head.key.tuple.saddr).tunnel != sender)
		return wireguard_drop(skb, pkt, DROP_TUNNEL_SOURCE_MISMATCH);

	packet_clear_forwarding(pkt);
	pkt->conn.via = VIA_UPLINK;
	tuple_reverse(&pkt->conn.out, &pkt->head.key.tuple);
	if (!node->uplink[1].ifindex || weft_next_hop_resolve(skb, false))
		pkt->conn.ifindex = node->uplink[0].ifindex;
	return weft_wireguard_to_uplink(skb, pkt->conn.ifindex);
}

/*
 * Runs before to_uplink(), and takes the VXLAN packets that the host's stack sends: those that
 * weft_wireguard_send_by_loopback() asked for, and any to another node, such as a probe's.
 */
SUBPROG weft_wireguard_before_egress(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct packet *pkt = packet_state();
	const struct udphdr *udp = plain_udp(skb);
	const struct ethhdr *eth = frame_of(skb, ETH_HLEN + TUNNEL_OVERHEAD);
	const struct tunnel_header *outer = (const void *)(eth + 1);
	struct ip_addr peer;
	int why;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	if (!udp || !eth || (!on_loopback(skb) && !is_ethernet_uplink(node, skb->ifindex)))
		return WIREGUARD_CONTINUE;
	if (udp->dest != node->tunnel_port)
		return !skb->ingress_ifindex &&
				       is_ciphertext(skb, node, offsetof(struct iphdr, saddr))
			       ? TC_ACT_UNSPEC
			       : WIREGUARD_CONTINUE;

	peer = addr_from_v4(outer->ip.daddr);
	/* What the host only forwards must not gain the node's address, and so its authority. */
	if (on_loopback(skb) && addr_is_loopback(&peer))
		peer.word[3] = wireguard_diverted_peer(outer);
	else if (outer->ip.saddr != node->addr[FAMILY_V4].word[3])
		return WIREGUARD_CONTINUE;
	pkt->path = wireguard_path_find(&peer);
	why = wireguard_path_verdict(pkt->path, node);
	if (pkt->path.kind != ROUTE_NODE || why == OUTCOME_ABSENT)
		return WIREGUARD_CONTINUE;
	if (!why)
		why = weft_wireguard_transmit(skb);
	if (why == OUTCOME_REDIRECTED)
		return TC_ACT_REDIRECT;
	packet_parse(skb, pkt, SCOPE_HOST);
	return wireguard_drop(skb, pkt, why);
}

/* Runs for a parsed packet that to_uplink() would pass with no entry, such as the host's to a pod.
 */
SUBPROG weft_wireguard_untracked_egress(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct packet *pkt = packet_state();
	__u32 size;
	int why;

	if (!pkt || !node)
		return TC_ACT_SHOT;
	packet_clear_forwarding(pkt);
	pkt->conn.via = VIA_UPLINK;
	/* If the host refuses a decrypted packet, as it does without weft0, its error quotes it. */
	pkt->conn.encrypted = pkt->head.traits & TRAIT_ICMP_ERROR &&
			      pkt->quoted.key.proto == IPPROTO_UDP &&
			      pkt->quoted.key.tuple.dport == node->tunnel_port;
	why = weft_wireguard_choose(false);
	if (why == OUTCOME_ABSENT)
		why = weft_wireguard_check_unknown();
	if (why == OUTCOME_ABSENT)
		return TC_ACT_UNSPEC;
	pkt->conn.mtu = wireguard_path_mtu(pkt, node);
	size = wire_size(skb, &pkt->head);
	if (!why && size > pkt->conn.mtu && forbids_fragments(&pkt->head, size))
		why = DROP_PACKET_TOO_BIG;
	if (!why)
		why = link_ensure_header(skb, pkt);
	if (!why)
		why = weft_wireguard_send(skb);
	return tc_action(skb, why);
}

WEFT_INLINE int wireguard_untracked_egress(struct __sk_buff *skb, const struct node_state *node)
{
	return node_encrypts(node) && !on_loopback(skb) ? weft_wireguard_untracked_egress(skb)
							: TC_ACT_UNSPEC;
}
