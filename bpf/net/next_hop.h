/*
 * Finding the next hop, in the kernel's FIB, of a packet that leaves by an uplink. The entry caches
 * the link, the MAC and the MTU, so that the fast path needs no route lookup.
 */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/base/packet.h"
#include "bpf/net/jumbo.h"
#include "bpf/net/wireguard.h"

/* Any length will do but 0, with which the lookup fails for a large packet. */
#define FIB_PROBE_LENGTH 64

/* `pinned` is the link that the route must use, or 0 for any. */
WEFT_INLINE int fib_find(struct __sk_buff *skb, struct bpf_fib_lookup *fib,
			 const struct conn_value *conn, const struct node_state *node, __u32 pinned)
{
	*fib = (struct bpf_fib_lookup){ .family = AF_INET, .tot_len = FIB_PROBE_LENGTH };
	fib->ifindex = pinned ?: node->uplink[0].ifindex;
	if (conn->via == VIA_TUNNEL) {
		fib->ipv4_src = node->addr[FAMILY_V4].word[3];
		fib->ipv4_dst = conn->peer;
	} else if (addr_is_v4(&conn->out.daddr)) {
		fib->ipv4_src = conn->out.saddr.word[3];
		fib->ipv4_dst = conn->out.daddr.word[3];
	} else {
		fib->family = AF_INET6;
		*(struct ip_addr *)fib->ipv6_src = conn->out.saddr;
		/* The FIB would refuse the link-local source of a load balancer's probe. */
		if (is_link_local(&conn->out.saddr))
			*(struct ip_addr *)fib->ipv6_src = node->addr[FAMILY_V6];
		*(struct ip_addr *)fib->ipv6_dst = conn->out.daddr;
	}
	return bpf_fib_lookup(skb, fib, sizeof(*fib), pinned ? BPF_FIB_LOOKUP_OUTPUT : 0);
}

/*
 * IPv6 takes the output link only as a hint, and with that hint, routing rules by source do not
 * match. So if the result is another link, this asks again without the hint.
 */
WEFT_INLINE int fib_find_by_link(struct __sk_buff *skb, struct bpf_fib_lookup *fib,
				 const struct conn_value *conn, const struct node_state *node,
				 __u32 pinned)
{
	int result = fib_find(skb, fib, conn, node, pinned);

	return pinned && fib->ifindex != pinned ? fib_find(skb, fib, conn, node, 0) : result;
}

WEFT_INLINE __u16 tunnel_mtu(__be32 peer, __u16 link_mtu, __u32 tick)
{
	const struct path_mtu *path = bpf_map_lookup_elem(&weft_path_mtu, &peer);

	if (path && (__s32)(path->expires_tick - tick) > 0 && path->mtu < link_mtu)
		link_mtu = path->mtu;
	return link_mtu - TUNNEL_OVERHEAD;
}

/*
 * Sets the link, MAC and MTU of pkt->flow.orig if `resolved`, or else of pkt->conn. A flow outside
 * the tunnel keeps the uplink that it has, and its last next hop if the kernel knows none.
 * OUTCOME_PASS means that the route uses a link by which only the host's stack may send it.
 */
SUBPROG weft_next_hop_resolve(struct __sk_buff *skb, int resolved)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct node_uplink *uplink;
	struct bpf_fib_lookup fib;
	struct conn_value *conn;
	__u32 pinned = 0, mtu;
	int result;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	conn = packet_entry(pkt, resolved);
	if (conn->via == VIA_UPLINK && uplink_find(node, conn->ifindex))
		pinned = conn->ifindex;

	result = fib_find_by_link(skb, &fib, conn, node, pinned);
	if (result == BPF_FIB_LKUP_RET_SUCCESS && (!pinned || fib.ifindex == pinned)) {
		conn->ifindex = fib.ifindex;
		mac_copy(conn->mac, fib.dmac);
	} else if (!pinned) {
		/* With forwarding off, as it may be for IPv6, the kernel routes each packet. */
		if (result != BPF_FIB_LKUP_RET_NO_NEIGH && result != BPF_FIB_LKUP_RET_FWD_DISABLED)
			return DROP_FIB_LOOKUP_FAILED;
		conn->ifindex = fib.ifindex;
		__builtin_memset(conn->mac, 0, sizeof(conn->mac));
	}

	/* A pod's new flow to a link that is no uplink must go through the host's firewall. */
	if (conn->via == VIA_UPLINK && (pinned || (resolved && !scope_is_pod(pkt->flow.key.scope))))
		uplink = uplink_find(node, conn->ifindex);
	else
		uplink = uplink_slot(node, conn->ifindex);
	if (!uplink)
		return OUTCOME_PASS;
	mtu = uplink->mtu;
	if (node_has_jumbo(node) && uplink_slot(node, conn->ifindex))
		mtu = weft_jumbo_conn_mtu(resolved, mtu);
	conn->mtu = conn->via == VIA_TUNNEL ? tunnel_mtu(conn->peer, mtu, pkt->tick) : mtu;
	if (node_encrypts(node) && !weft_wireguard_choose(resolved)) {
		conn->mtu = wireguard_path_mtu(pkt, node);
		conn->encrypted = true;
	}
	return 0;
}

/* Redirects the packet to the next hop that its route names, and returns whether there is one. */
SUBPROG weft_next_hop_redirect(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct bpf_redir_neigh next_hop;
	struct bpf_fib_lookup fib;
	int result;

	if (!pkt || !node)
		return false;
	result = fib_find_by_link(skb, &fib, &pkt->conn, node, pkt->conn.ifindex);
	if ((result != BPF_FIB_LKUP_RET_SUCCESS && result != BPF_FIB_LKUP_RET_NO_NEIGH) ||
	    fib.ifindex != pkt->conn.ifindex)
		return false;
	/* The lookup has replaced the destination by the gateway, if the route has one. */
	next_hop.nh_family = fib.family;
	__builtin_memcpy(next_hop.ipv6_nh, fib.ipv6_dst, sizeof(next_hop.ipv6_nh));
	bpf_redirect_neigh(fib.ifindex, &next_hop, sizeof(next_hop), 0);
	return true;
}
