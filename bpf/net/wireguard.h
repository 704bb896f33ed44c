/*
 * Sending a packet to another node through WireGuard. Start at weft_wireguard_send().
 *
 * Such a packet is never given to a NIC or to the kernel's routes. It goes straight to a WireGuard
 * device, or there by way of loopback, so it is lost rather than exposed if anything is missing.
 */
#pragma once

#include "bpf/base/report.h"
#include "bpf/net/egress_hop.h"
#include "bpf/net/jumbo.h"
#include "bpf/net/tunnel.h"

#define LOOPBACK_NETWORK 0x7f000000
#define LOOPBACK_HOST_MASK 0x00ffffff

/*
 * Marks a packet that came out of WireGuard. It may pass netfilter, so it avoids the two bits with
 * which Kubernetes asks for masquerading and for a drop.
 */
WEFT_INLINE __u32 decrypted_mark(const struct node_state *node)
{
	return ((node->handled_mark ^ 2) & ~0xc000) | 0x10000;
}

WEFT_INLINE bool was_decrypted(const struct __sk_buff *skb, const struct node_state *node)
{
	return node_encrypts(node) && skb->mark == decrypted_mark(node);
}

WEFT_INLINE bool on_wireguard(const struct __sk_buff *skb, const struct node_state *node)
{
	return has_feature(FEATURE_ENCRYPTION) && (skb->ifindex == node->wireguard_ifindex[0] ||
						   skb->ifindex == node->wireguard_ifindex[1]);
}

WEFT_INLINE struct route_value wireguard_path_find(const struct ip_addr *addr)
{
	struct ip_prefix key = { .bits = ADDR_BITS, .addr = *addr };
	const struct route_value *path = bpf_map_lookup_elem(&weft_encrypted, &key);

	return path ? *path : (struct route_value){ .kind = ROUTE_OUTSIDE };
}

/* The largest packet that can be encrypted for pkt->path. */
WEFT_INLINE __u32 wireguard_path_mtu(const struct packet *pkt, const struct node_state *node)
{
	return wireguard_pod_mtu(mtu_to_node(node, pkt->path.tunnel, node->uplink[0].mtu));
}

/* 0 to encrypt, OUTCOME_ABSENT to send in clear, or a drop. */
WEFT_INLINE int wireguard_path_verdict(struct route_value path, const struct node_state *node)
{
	if (path.flags & PATH_ENCRYPTED)
		return 0;
	return node->encryption == ENCRYPTION_REQUIRED ? DROP_NO_ENCRYPTION_KEY : OUTCOME_ABSENT;
}

/*
 * Whether a packet to a node's address is a pod's, or belongs to a Service that one node passes to
 * another. The hosts' own traffic stays in clear, since a node needs it to get the others' keys.
 */
WEFT_INLINE bool is_cluster_traffic(const struct conn_value *conn)
{
	return conn->encrypted ||
	       (conn->flags & (CONN_SERVICE | CONN_REPLY | CONN_FROM_NODE)) == CONN_SERVICE ||
	       source_pod_find(&conn->out.saddr);
}

/*
 * Sets pkt->path for pkt->flow.orig if `resolved`, or else for pkt->conn, either of which leaves by
 * the tunnel or an uplink. Returns as wireguard_path_verdict() does.
 */
SUBPROG weft_wireguard_choose(int resolved)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct packet *pkt = packet_state();
	const struct conn_value *conn;
	struct ip_addr peer;
	int verdict;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	conn = packet_entry(pkt, resolved);
	peer = conn->via == VIA_TUNNEL ? addr_from_v4(conn->peer) : conn->out.daddr;
	pkt->path = wireguard_path_find(&peer);
	/* This comes first, so that fewer values take stack during the lookups below. */
	verdict = wireguard_path_verdict(pkt->path, node);
	barrier_var(verdict);
	if (conn->via != VIA_TUNNEL && pkt->path.kind != ROUTE_PODS &&
	    (pkt->path.kind == ROUTE_OUTSIDE || !is_cluster_traffic(conn)))
		return OUTCOME_ABSENT;
	return verdict;
}

/* Makes the entry if there is none. NULL if the table is full. */
WEFT_INLINE struct machine_value *machine_get(const struct ip_addr *addr)
{
	struct ip_prefix key = { .bits = ADDR_BITS, .addr = *addr };
	struct machine_value *machine = bpf_map_lookup_elem(&weft_machines, &key);

	if (machine)
		return machine;
	bpf_map_update_elem(&weft_machines, &key, &(struct machine_value){}, BPF_NOEXIST);
	return bpf_map_lookup_elem(&weft_machines, &key);
}

/*
 * Judges a packet of the host that weft_wireguard_choose() would send in clear, in case it is for a
 * pod that this node has not heard of. Returns OUTCOME_ABSENT or a drop.
 */
SUBPROG weft_wireguard_check_unknown(void)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	const struct packet *pkt = packet_state();
	struct machine_value *machine;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	if (pkt->hook != HOOK_TO_UPLINK || pkt->path.kind != ROUTE_UNASSIGNED ||
	    node->encryption != ENCRYPTION_REQUIRED || is_neighbour_discovery(&pkt->head))
		return OUTCOME_ABSENT;
	machine = machine_get(&pkt->conn.out.daddr);
	if (!machine)
		return DROP_NO_ENCRYPTION_KEY;
	if (machine->wanted_tick != pkt->tick)
		machine->wanted_tick = pkt->tick;
	if (pkt->conn.out.dport == bpf_htons(DNS_PORT))
		machine->queried_tick = pkt->tick;
	return pkt->tick < machine->open_until_tick ? OUTCOME_ABSENT : DROP_NO_ENCRYPTION_KEY;
}

/* The TTL says which slot the source belongs to. The UDP checksum would no longer be right. */
WEFT_INLINE void wireguard_set_addresses(struct tunnel_header *outer, __be32 saddr, __be32 daddr,
					 __u32 slot)
{
	outer->ip.saddr = saddr;
	outer->ip.daddr = daddr;
	outer->ip.ttl = TUNNEL_TTL + slot;
	outer->ip.check = 0;
	outer->ip.check = ~sum_fold(sum_of(outer, sizeof(outer->ip)));
	outer->udp.check = 0;
}

/* Gives a VXLAN frame to the device of pkt->path. The kernel removes the Ethernet header. */
SUBPROG weft_wireguard_transmit(struct __sk_buff *skb)
{
	struct tunnel_header *outer = CONTEXT_POINTER(skb, data) + ETH_HLEN;
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	const struct packet *pkt = packet_state();
	__u32 local, remote;

	if (!pkt || !node || (void *)(outer + 1) > CONTEXT_POINTER(skb, data_end))
		return DROP_PACKET_REWRITE_FAILED;
	local = pkt->path.flags & PATH_LOCAL_SLOT;
	remote = (pkt->path.flags & PATH_REMOTE_SLOT) / PATH_REMOTE_SLOT;
	wireguard_set_addresses(outer, wireguard_slot_address(node->addr[FAMILY_V4].word[3], local),
				wireguard_slot_address(pkt->path.tunnel, remote), local);
	skb->mark = node->handled_mark;
	bpf_redirect(node->wireguard_ifindex[local], 0);
	return OUTCOME_REDIRECTED;
}

/*
 * Only the kernel's VXLAN device can encapsulate some packets, and it then routes them. So it is
 * told to send them to a loopback address, where wireguard_diverted_peer() recognises them. That
 * address holds three bytes of the peer's, and the TTL holds the fourth.
 *
 * The host's own packets also go this way, because it replaces their route. WireGuard would pad
 * them by that route's MTU, and so past the uplink's.
 */
SUBPROG weft_wireguard_send_by_loopback(struct __sk_buff *skb, __be32 peer, __u32 vni,
					int from_world)
{
	struct ethhdr *eth = CONTEXT_POINTER(skb, data);
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	struct bpf_tunnel_key key = {
		.tunnel_id = vni,
		.remote_ipv4 = LOOPBACK_NETWORK | (bpf_ntohl(peer) & LOOPBACK_HOST_MASK),
		.tunnel_ttl = bpf_ntohl(peer) >> 24,
	};

	if (!node || (void *)(eth + 1) > CONTEXT_POINTER(skb, data_end))
		return DROP_INVALID_PACKET_DROPPED;
	tunnel_set_macs(eth, from_world);
	if (bpf_skb_set_tunnel_key(skb, &key, TUNNEL_KEY_SIZE, BPF_F_ZERO_CSUM_TX))
		return DROP_PACKET_REWRITE_FAILED;
	skb->mark = node->handled_mark;
	bpf_redirect(node->tunnel_ifindex, 0);
	return OUTCOME_REDIRECTED;
}

WEFT_INLINE __be32 wireguard_diverted_peer(const struct tunnel_header *outer)
{
	return bpf_htonl((__u32)outer->ip.ttl << 24 |
			 (bpf_ntohl(outer->ip.daddr) & LOOPBACK_HOST_MASK));
}

/*
 * Whether an oversized packet is to be encrypted all the same, and fragmented afterwards. A host
 * that is told of a smaller MTU to another node applies it to WireGuard's own packets too, and
 * would then fragment every full one. A pod from before encryption keeps the MTU of its interface,
 * and only TCP would recover from the error without a loss that the application sees.
 */
SUBPROG weft_wireguard_takes_oversized(__u32 size)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	const struct packet *pkt = packet_state();
	enum route_kind from, to;

	if (!pkt || !node ||
	    (pkt->conn.mtu != wireguard_pod_mtu(node->uplink[0].mtu) &&
	     pkt->conn.mtu != wireguard_pod_mtu(node->jumbo_mtu)))
		return false;
	if (pkt->hook == HOOK_FROM_POD)
		return pkt->head.key.proto != IPPROTO_TCP && size <= node->uplink[0].mtu;
	from = route_find(&pkt->head.key.tuple.saddr).kind;
	to = route_find(&pkt->head.key.tuple.daddr).kind;
	return (from == ROUTE_LOCAL || from == ROUTE_NODE) &&
	       (to == ROUTE_LOCAL || to == ROUTE_NODE);
}

/*
 * Encrypts a translated frame that pkt->conn sends by the tunnel or an uplink, if it is one that
 * must be. OUTCOME_ABSENT means that it is not, and the frame is unchanged.
 */
SUBPROG weft_wireguard_send(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_ENCRYPTION);
	const struct packet *pkt = packet_state();
	__u32 size = skb->len - ETH_HLEN;
	int why = weft_wireguard_choose(false);
	struct tunnel_header *outer;
	__u32 vni;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	if (why)
		return why == OUTCOME_ABSENT ? weft_wireguard_check_unknown() : why;
	/* Hosts, and pods from before encryption, announce a segment size that does not fit. */
	clamp_mss(skb, pkt);
	vni = pkt->conn.via == VIA_TUNNEL ? tunnel_vni(pkt) : WIREGUARD_NATIVE_VNI;
	if ((pkt->hook != HOOK_FROM_POD && pkt->hook != HOOK_FROM_UPLINK) || !tunnel_make_room(skb))
		return weft_wireguard_send_by_loopback(skb, pkt->path.tunnel, vni,
						       pkt->conn.from_world);

	outer = CONTEXT_POINTER(skb, data) + ETH_HLEN;
	if ((void *)(outer + 1) > CONTEXT_POINTER(skb, data_end))
		return DROP_PACKET_REWRITE_FAILED;
	tunnel_write_header(outer, node, &pkt->conn, size, pkt->head.traits & TRAIT_V6);
	outer->vni = bpf_htonl(vni << 8);
	return weft_wireguard_transmit(skb);
}
