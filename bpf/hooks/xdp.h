/*
 * XDP acceleration for Service traffic between an outside client and a backend on another node,
 * which the driver sends straight back out. This is only a fast path: every other packet goes on to
 * tc, which creates and refreshes the entries. Checksums must be complete, as they are on a wire.
 */
#pragma once

#include "bpf/conntrack/entry.h"
#include "bpf/net/rewrite.h"
#include "bpf/net/tunnel.h"

WEFT_INLINE void xdp_rewrite_ports(void *l4, __sum16 *check, const struct headers *head,
				   const struct tuple *out, __u32 delta)
{
	struct udphdr *udp = l4;

	udp->source = out->sport;
	udp->dest = out->dport;
	if (head->key.proto == IPPROTO_UDP && !*check)
		return;
	*check = checksum_adjust(*check, delta + delta_of_ports(&head->key.tuple, out));
	if (head->key.proto == IPPROTO_UDP && !*check)
		*check = 0xffff;
}

WEFT_INLINE bool xdp_rewrite_transport(void *l4, const void *end, const struct headers *head,
				       const struct tuple *out, __u32 delta)
{
	struct tcphdr *tcp = l4;
	struct udphdr *udp = l4;

	if (head->key.proto == IPPROTO_TCP) {
		if ((void *)(tcp + 1) > end)
			return false;
		xdp_rewrite_ports(l4, &tcp->check, head, out, delta);
		barrier();
		return true;
	}
	if ((void *)(udp + 1) > end)
		return false;
	xdp_rewrite_ports(l4, &udp->check, head, out, delta);
	return true;
}

WEFT_INLINE bool xdp_rewrite(void *l3, const void *end, const struct headers *head,
			     const struct tuple *out)
{
	__u32 delta = delta_of_addrs(&head->key.tuple, out);
	struct ipv6hdr *ip6 = l3;
	struct iphdr *ip = l3;

	if (head->traits & TRAIT_V6) {
		if ((void *)(ip6 + 1) > end)
			return false;
		ip6->hop_limit--;
		*(struct ip_addr *)&ip6->saddr = out->saddr;
		*(struct ip_addr *)&ip6->daddr = out->daddr;
		return xdp_rewrite_transport(ip6 + 1, end, head, out, delta);
	}
	if ((void *)(ip + 1) > end)
		return false;
	rewrite_ipv4(ip, out, delta, true);
	return xdp_rewrite_transport(ip + 1, end, head, out, delta);
}

/*
 * Whether the packet came by this uplink's virtual function. With accelerated networking, hv_netvsc
 * hands its program to the VF, where most packets then arrive. The VF comes and goes while the
 * agent may be down, so it is known by the MAC that it shares with its uplink. If two uplinks have
 * that MAC, as a VLAN and its parent do, tc does the work.
 */
SUBPROG weft_xdp_is_on_vf(struct xdp_md *ctx, __u32 ifindex)
{
	const struct ethhdr *eth = CONTEXT_POINTER(ctx, data);
	const struct node_state *node = node_get();
	bool found = false;

	if (!node || (const void *)(eth + 1) > CONTEXT_POINTER(ctx, data_end) ||
	    mac_is_unset(eth->h_dest))
		return false;
	for (int i = 0; i < UPLINKS_MAX; i++) {
		const struct node_uplink *uplink = &node->uplink[i];

		if (uplink->ifindex == ctx->ingress_ifindex)
			return false;
		if (!mac_equal(uplink->mac, eth->h_dest))
			continue;
		if (uplink->ifindex != ifindex)
			return false;
		found = true;
	}
	return found;
}

WEFT_INLINE bool xdp_can_send(struct xdp_md *ctx, const struct node_state *node,
			      const struct headers *head, const struct conn_value *conn, __u32 size)
{
	return conn->flags & CONN_SERVICE && (conn->via == VIA_TUNNEL || conn->via == VIA_UPLINK) &&
	       !mac_is_unset(conn->mac) && size <= conn->mtu && head->ttl > 1 &&
	       (conn->ifindex == ctx->ingress_ifindex || weft_xdp_is_on_vf(ctx, conn->ifindex)) &&
	       conn_is_current(conn, head, tick_now(), node->generation);
}

/* The caller has made room for the tunnel's header if the entry needs one. */
WEFT_INLINE bool xdp_write(struct xdp_md *ctx, const struct node_state *node,
			   const struct headers *head, const struct conn_value *entry, __u32 size)
{
	const struct node_uplink *uplink = uplink_slot(node, entry->ifindex);
	struct ethhdr *eth = CONTEXT_POINTER(ctx, data);
	const void *end = CONTEXT_POINTER(ctx, data_end);
	struct tunnel_header *outer = (void *)(eth + 1);
	bool v6 = head->traits & TRAIT_V6;

	if (!uplink || (void *)(eth + 1) > end)
		return false;
	mac_copy(eth->h_dest, entry->mac);
	mac_copy(eth->h_source, uplink->mac);
	if (entry->via == VIA_UPLINK) {
		eth->h_proto = bpf_htons(v6 ? ETH_P_IPV6 : ETH_P_IP);
		return xdp_rewrite(eth + 1, end, head, &entry->out);
	}
	if ((void *)(outer + 1) > end)
		return false;
	eth->h_proto = bpf_htons(ETH_P_IP);
	tunnel_write_header(outer, node, entry, size, v6);
	return xdp_rewrite(outer + 1, end, head, &entry->out);
}

SEC("xdp")
int weft_xdp(struct xdp_md *ctx)
{
	const void *data = CONTEXT_POINTER(ctx, data);
	const void *end = CONTEXT_POINTER(ctx, data_end);
	struct counters *counters = counters_get();
	const struct node_state *node = node_get();
	struct conn_value entry, *conn;
	struct headers head = {};
	__be32 sender;
	__u32 size;
	int shift;

	/*
	 * Only tc can encrypt what would be sent here, and refuse what has come in clear. That
	 * holds too if this program was loaded before encryption was turned on.
	 */
	if (!node || !counters || node->encryption)
		return XDP_PASS;
	sender = tunnel_outer_source(node, data, end);
	if (sender ? !parse_plain(&head, data, end, TUNNEL_OVERHEAD)
		   : !parse_plain(&head, data, end, 0))
		return XDP_PASS;
	head.key.scope = sender ? SCOPE_TUNNEL : SCOPE_UPLINK;
	size = end - data - head.l3_off;
	conn = bpf_map_lookup_elem(&weft_conns, &head.key);
	if (!conn || !xdp_can_send(ctx, node, &head, conn, size) ||
	    (sender && !conn_has_tunnel_peer(conn, sender)))
		return XDP_PASS;

	conn_copy_forwarding(&entry, conn);
	shift = sender ? TUNNEL_OVERHEAD : entry.via == VIA_TUNNEL ? -TUNNEL_OVERHEAD : 0;
	if (shift && bpf_xdp_adjust_head(ctx, shift))
		return XDP_PASS;
	if (!xdp_write(ctx, node, &head, &entry, size)) {
		counters->drop_packets[DROP_PACKET_REWRITE_FAILED]++;
		counters->drop_bytes[DROP_PACKET_REWRITE_FAILED] += size + ETH_HLEN;
		return XDP_DROP;
	}
	conn_note_packet(conn, &head, size + ETH_HLEN);
	counters->xdp_packets++;
	return XDP_TX;
}
