/* ICMP errors. One follows the connection that it quotes, translated inside and out. */
#pragma once

#include "bpf/flow/create.h"
#include "bpf/net/checksum.h"
#include "bpf/net/parse.h"

#define PATH_MTU_MIN 576
#define PATH_MTU_TICKS 560 /* ten minutes, as in the kernel */

/* The sender of a tunnelled packet is told on its next large one. */
WEFT_INLINE void related_learn_mtu(struct __sk_buff *skb, const struct packet *pkt,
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

/* Every change is offset in a checksum, so a sum that the NIC took stays right. */
STAGE weft_related_rewrite(struct __sk_buff *skb)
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

/* A strict reverse-path filter takes a node's address only from the uplink. */
WEFT_INLINE void related_choose_entrance(struct packet *pkt, const struct node_state *node)
{
	if (pkt->hook == HOOK_FROM_TUNNEL && pkt->conn.via == VIA_STACK && !pkt->conn.ifindex &&
	    route_find(&pkt->conn.out.saddr).kind == ROUTE_NODE)
		pkt->conn.ifindex = node->uplink[0].ifindex;
}

/* The host's own errors, and those sent to it, are the kernel's business. */
STAGE weft_related_to_nothing(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (on_uplink(pkt) && !endpoint_find(&pkt->head.key.tuple.daddr))
		return OUTCOME_PASS;
	plan_from_packet(skb, pkt);
	why = weft_plan_source();
	if (why)
		return why;
	if (weft_plan_route(skb) ||
	    !(pkt->plan.forward.flags & CONN_FROM_NODE ||
	      (pkt->hook == HOOK_FROM_TUNNEL && pkt->plan.forward.via == VIA_STACK)))
		return DROP_UNRELATED_ICMP_ERROR;
	conn_copy_way(&pkt->conn, &pkt->plan.forward);
	return 0;
}

WEFT_INLINE bool related_find(struct packet *pkt, const struct node_state *node)
{
	const struct conn_value *conn, *twin;
	struct conn_key *key = &pkt->plan.key;

	if (pkt->head.traits & TRAIT_FRAGMENT ||
	    pkt->quoted.traits & (TRAIT_ICMP_ERROR | TRAIT_LATER_FRAGMENT) ||
	    !addr_equal(&pkt->head.key.tuple.daddr, &pkt->quoted.key.tuple.saddr))
		return false;
	tuple_reverse(&key->tuple, &pkt->quoted.key.tuple);
	key->proto = pkt->quoted.key.proto;
	key->scope = pkt->head.key.scope;
	weft_adopt(key);
	conn = bpf_map_lookup_elem(&weft_conns, key);
	twin = conn ? conn_twin(&pkt->plan.reply_key, key, conn) : NULL;
	if (!twin || conn_is_expired(node, key->proto, conn, twin, pkt->tick))
		return false;
	/* A pod speaks only for itself. */
	if (scope_is_pod(key->scope) && !addr_equal(&pkt->head.key.tuple.saddr, &key->tuple.saddr))
		return false;
	conn_copy_way(&pkt->conn, conn);
	return true;
}

STAGE weft_related(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct tuple *out;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	if (weft_parse(skb, true))
		return weft_related_to_nothing(skb);
	if (!related_find(pkt, node)) {
		if (pkt->hook == HOOK_FROM_UPLINK)
			related_learn_mtu(skb, pkt, node);
		return weft_related_to_nothing(skb);
	}

	why = pkt->conn.flags & CONN_NAT ? weft_related_rewrite(skb) : 0;
	if (why)
		return why;
	if ((pkt->conn.via == VIA_UPLINK || pkt->conn.via == VIA_TUNNEL) && !pkt->conn.mtu)
		weft_hop_resolve(skb, false);

	/* A router's address shows through, unless the connection's own source is translated. */
	out = &pkt->conn.out;
	if (addr_equal(&out->saddr, &pkt->plan.key.tuple.saddr))
		out->saddr = pkt->head.key.tuple.saddr;
	out->sport = 0;
	out->dport = 0;
	related_choose_entrance(pkt, node);
	return 0;
}
