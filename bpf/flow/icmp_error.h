/*
 * ICMP errors, which netfilter calls RELATED. An error follows the connection whose packet it
 * quotes, and both the error and the quoted packet are translated.
 */
#pragma once

#include "bpf/flow/create.h"
#include "bpf/net/checksum.h"
#include "bpf/net/parse.h"

#define PATH_MTU_MIN 576
#define PATH_MTU_TICKS 560 /* ten minutes, as in the kernel */

/* Records a smaller path MTU to another node. A pod learns of it with its next large packet. */
WEFT_INLINE void icmp_error_learn_mtu(struct __sk_buff *skb, const struct packet *pkt,
				      const struct node_state *node)
{
	const struct conn_key *quoted = &pkt->quoted.key;
	struct path_mtu path = { .expires_tick = pkt->tick + PATH_MTU_TICKS };
	struct icmp_header icmp;

	if (pkt->head.traits & TRAIT_V6 || quoted->proto != IPPROTO_UDP ||
	    quoted->tuple.dport != node->tunnel_port ||
	    !addr_equal(&quoted->tuple.saddr, &node->addr[FAMILY_V4]) ||
	    bpf_skb_load_bytes(skb, pkt->head.l4_off, &icmp, sizeof(icmp)) ||
	    icmp.type != ICMP4_UNREACHABLE || icmp.code != ICMP4_CODE_TOO_BIG ||
	    route_find(&quoted->tuple.daddr).kind != ROUTE_NODE)
		return;
	path.mtu = bpf_ntohs(icmp.sequence);
	if (path.mtu >= PATH_MTU_MIN)
		bpf_map_update_elem(&weft_path_mtu, &quoted->tuple.daddr.word[3], &path, BPF_ANY);
}

/* Translates the quoted packet. A checksum cancels out each change, so skb->csum stays right. */
SUBPROG weft_icmp_error_rewrite(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct headers *quoted;
	__u32 check_off, delta;
	struct tuple to;
	__sum16 check;
	long error = 0;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	quoted = &pkt->quoted;
	tuple_reverse(&to, &pkt->conn.out);
	delta = delta_of_addrs(&quoted->key.tuple, &to);
	if (quoted->traits & TRAIT_V6) {
		error |= bpf_skb_store_bytes(skb, quoted->l3_off + offsetof(struct ipv6hdr, saddr),
					     &to, 2 * sizeof(to.saddr), 0);
	} else {
		__be32 addrs[2] = { to.saddr.word[3], to.daddr.word[3] };

		error |= bpf_skb_store_bytes(skb, quoted->l3_off + offsetof(struct iphdr, saddr),
					     addrs, sizeof(addrs), 0);
		error |= bpf_l3_csum_replace(skb, quoted->l3_off + offsetof(struct iphdr, check), 0,
					     delta, 0);
		delta = 0;
	}

	delta += delta_of_ports(&quoted->key.tuple, &to);
	if (proto_has_ports(quoted->key.proto)) {
		error |= bpf_skb_store_bytes(skb, quoted->l4_off, &to.sport, 2 * sizeof(to.sport),
					     0);
	} else if (quoted->traits & TRAIT_ECHO) {
		__be16 id = to.sport | to.dport;

		error |= bpf_skb_store_bytes(skb, quoted->l4_off + offsetof(struct icmp_header, id),
					     &id, sizeof(id), 0);
	}

	check_off = pkt->head.l4_off + offsetof(struct icmp_header, check);
	error |= bpf_skb_load_bytes(skb, check_off, &check, sizeof(check));
	check = checksum_adjust(check, delta);
	error |= bpf_skb_store_bytes(skb, check_off, &check, sizeof(check), 0);
	return error ? DROP_PACKET_REWRITE_FAILED : 0;
}

/* A strict rp_filter accepts another node's address only on the uplink. */
WEFT_INLINE void icmp_error_choose_link(struct packet *pkt, const struct node_state *node)
{
	if (pkt->hook == HOOK_FROM_TUNNEL && pkt->conn.via == VIA_STACK && !pkt->conn.ifindex &&
	    route_find(&pkt->conn.out.saddr).kind == ROUTE_NODE)
		pkt->conn.ifindex = node->uplink[0].ifindex;
}

/* An error about no known connection passes only if the host sent it or is its destination. */
SUBPROG weft_icmp_error_unrelated(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (on_uplink(pkt) && !endpoint_find(&pkt->head.key.tuple.daddr))
		return OUTCOME_PASS;
	flow_from_packet(skb, pkt);
	why = weft_flow_check_source();
	if (why)
		return why;
	if (weft_flow_route(skb) ||
	    !(pkt->flow.orig.flags & CONN_FROM_NODE ||
	      (pkt->hook == HOOK_FROM_TUNNEL && pkt->flow.orig.via == VIA_STACK)))
		return DROP_UNRELATED_ICMP_ERROR;
	conn_copy_forwarding(&pkt->conn, &pkt->flow.orig);
	return 0;
}

WEFT_INLINE bool icmp_error_find_conn(struct packet *pkt, const struct node_state *node)
{
	const struct conn_value *conn, *reverse;
	struct conn_key *key = &pkt->flow.key;

	if (pkt->head.traits & TRAIT_FRAGMENT ||
	    pkt->quoted.traits & (TRAIT_ICMP_ERROR | TRAIT_LATER_FRAGMENT) ||
	    !addr_equal(&pkt->head.key.tuple.daddr, &pkt->quoted.key.tuple.saddr))
		return false;
	tuple_reverse(&key->tuple, &pkt->quoted.key.tuple);
	key->proto = pkt->quoted.key.proto;
	key->scope = pkt->head.key.scope;
	weft_migrate(key);
	conn = bpf_map_lookup_elem(&weft_conns, key);
	reverse = conn ? conn_find_reverse(&pkt->flow.reply_key, key, conn) : NULL;
	if (!reverse || conn_is_expired(node, key->proto, conn, reverse, pkt->tick))
		return false;
	if (came_by_egress_hop(pkt) &&
	    (!(conn->flags & CONN_EGRESS_GATEWAY) || conn->peer != pkt->outer_source))
		return false;
	/* A pod may send an error only from the address that the connection leads to. */
	if (scope_is_pod(key->scope) && !addr_equal(&pkt->head.key.tuple.saddr, &key->tuple.saddr))
		return false;
	conn_copy_forwarding(&pkt->conn, conn);
	return true;
}

SUBPROG weft_icmp_error(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct tuple *out;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	if (weft_parse(skb, true))
		return weft_icmp_error_unrelated(skb);
	if (!icmp_error_find_conn(pkt, node)) {
		if (pkt->hook == HOOK_FROM_UPLINK)
			icmp_error_learn_mtu(skb, pkt, node);
		return weft_icmp_error_unrelated(skb);
	}

	why = pkt->conn.flags & CONN_NAT ? weft_icmp_error_rewrite(skb) : 0;
	if (why)
		return why;
	if ((pkt->conn.via == VIA_UPLINK || pkt->conn.via == VIA_TUNNEL) && !pkt->conn.mtu)
		weft_next_hop_resolve(skb, false);

	/* The error keeps its router's address, unless the connection has source NAT. */
	out = &pkt->conn.out;
	if (addr_equal(&out->saddr, &pkt->flow.key.tuple.saddr))
		out->saddr = pkt->head.key.tuple.saddr;
	out->sport = 0;
	out->dport = 0;
	icmp_error_choose_link(pkt, node);
	return 0;
}
