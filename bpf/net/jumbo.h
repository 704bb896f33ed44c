/* Which packets may be jumbo frames. weft/jumbo.h describes the table. */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/net/mss.h"

WEFT_INLINE bool node_has_jumbo(const struct node_state *node)
{
	return has_feature(FEATURE_JUMBO) && node->uplinks_raised;
}

/* The largest packet that may go to an address, by an uplink whose ordinary MTU is given. */
WEFT_INLINE __u32 jumbo_path_mtu(const struct node_state *node, const struct ip_addr *addr,
				 __u32 mtu)
{
	struct ip_prefix key = { .bits = ADDR_BITS, .addr = *addr };

	return node->jumbo_mtu && bpf_map_lookup_elem(&weft_jumbo, &key) ? node->jumbo_mtu : mtu;
}

/* This is not inlined, to keep the key out of the caller's stack frame. */
SUBPROG weft_jumbo_node_mtu(__be32 peer, __u32 mtu)
{
	const struct node_state *node = node_with(FEATURE_JUMBO);
	struct ip_addr addr = addr_from_v4(peer);

	return node ? jumbo_path_mtu(node, &addr, mtu) : mtu;
}

WEFT_INLINE __u32 mtu_to_node(const struct node_state *node, __be32 peer, __u32 mtu)
{
	return node_has_jumbo(node) ? weft_jumbo_node_mtu(peer, mtu) : mtu;
}

/* The same for where pkt->flow.orig leads if `resolved`, or else pkt->conn. */
SUBPROG weft_jumbo_conn_mtu(int resolved, __u32 mtu)
{
	const struct node_state *node = node_with(FEATURE_JUMBO);
	const struct packet *pkt = packet_state();
	const struct conn_value *conn;
	struct ip_addr addr;

	if (!pkt || !node)
		return mtu;
	conn = &pkt->conn;
	if (resolved) {
		barrier_var(conn);
		conn = &pkt->flow.orig;
	}
	addr = conn->via == VIA_TUNNEL ? addr_from_v4(conn->peer) : conn->out.daddr;
	return jumbo_path_mtu(node, &addr, mtu);
}

SUBPROG weft_jumbo_clamp_mss(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();

	if (has_feature(FEATURE_JUMBO) && pkt)
		clamp_mss(skb, pkt);
	return 0;
}
