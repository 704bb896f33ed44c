/*
 * Links that are not plain Ethernet uplinks, on which the uplinks' programs run as well.
 *
 * The host's other links, such as a VPN's or a bridge, serve NodePorts and hostPorts at the host's
 * addresses. Pods reach them through the host's stack, and are masqueraded as they leave.
 *
 * A link without a link-layer header, such as a TUN device, may be an uplink or another link. Its
 * packets are read as they are, and get an Ethernet header only when Weft has to change or answer
 * them. The kernel removes that header in any redirect to such a link.
 */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/net/parse.h"

WEFT_INLINE bool link_is_headerless(const struct node_uplink *link)
{
	return mac_is_unset(link->mac);
}

WEFT_INLINE bool is_ethernet_uplink(const struct node_state *node, __u32 ifindex)
{
	const struct node_uplink *uplink = uplink_slot(node, ifindex);

	return uplink && !link_is_headerless(uplink);
}

/*
 * Weft takes only packets that are addressed to the host. One that the host forwards is left to the
 * stack, and meets a hook when it leaves. So is one from the pod range, which may come from the
 * bridge of the CNI plugin that Weft is replacing.
 */
WEFT_INLINE bool is_for_the_host(const struct tuple *tuple)
{
	enum route_kind source = route_find(&tuple->saddr).kind;

	return source != ROUTE_PODS && source != ROUTE_UNASSIGNED &&
	       route_find(&tuple->daddr).kind == ROUTE_LOCAL;
}

/* Parses a packet on any link but an Ethernet uplink. Returns whether it may be Weft's. */
SUBPROG weft_link_parse(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct node_uplink *link;

	if (!pkt || !node)
		return false;
	link = uplink_find(node, skb->ifindex);
	if (!link || weft_parse(skb, link_is_headerless(link) ? PARSE_HEADERLESS : PARSE_FRAME))
		return false;
	pkt->outer_source = 0;
	if (pkt->hook == HOOK_TO_UPLINK) {
		pkt->head.key.scope = SCOPE_HOST;
		return true;
	}
	pkt->head.key.scope = SCOPE_UPLINK;
	return uplink_slot(node, skb->ifindex) || is_for_the_host(&pkt->head.key.tuple);
}

SUBPROG weft_link_add_header(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	__be16 proto = skb->protocol;

	if (!pkt || bpf_skb_change_head(skb, ETH_HLEN, 0))
		return DROP_PACKET_REWRITE_FAILED;
	pkt->head.l3_off += ETH_HLEN;
	pkt->head.l4_off += ETH_HLEN;
	pkt->head.payload_off += ETH_HLEN;
	pkt->header_added = true;
	if (bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_proto), &proto, sizeof(proto), 0))
		return DROP_PACKET_REWRITE_FAILED;
	return 0;
}

/* Call this before any step that expects an Ethernet header. */
WEFT_INLINE int link_ensure_header(struct __sk_buff *skb, const struct packet *pkt)
{
	return pkt->head.l3_off ? 0 : weft_link_add_header(skb);
}
