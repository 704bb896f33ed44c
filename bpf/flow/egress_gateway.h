/*
 * Flows that leave by an egress gateway. On the pod's node they are tunnelled to the gateway, and
 * there they are masqueraded to the policy's address. Their entries on both nodes have
 * CONN_EGRESS_GATEWAY, and name the other node in `peer`. A flow that cannot go that way is
 * dropped.
 */
#pragma once

#include "bpf/net/egress_hop.h"
#include "bpf/net/next_hop.h"
#include "bpf/policy/policy.h"

/* In units of 2^20 ns. It is a little less than the second after which TCP repeats a SYN. */
#define GATEWAY_PATIENCE 850
#define GATEWAYS_TRIED 8

WEFT_INLINE bool is_other_node(__be32 tunnel_addr)
{
	struct ip_addr addr = addr_from_v4(tunnel_addr);

	return route_find(&addr).kind == ROUTE_NODE;
}

/* Link-local addresses and the wireserver speak to each node about itself, so they are exempt. */
WEFT_INLINE bool egress_may_reach(const struct flow *flow)
{
	const struct ip_addr *daddr = &flow->orig.out.daddr;

	if ((flow->route_kind != ROUTE_OUTSIDE && flow->route_kind != ROUTE_NATIVE) ||
	    addr_is_loopback(daddr))
		return false;
	if (!addr_is_v4(daddr))
		return !is_link_local(daddr);
	return bpf_ntohl(daddr->word[3]) >> 16 != IMDS_ADDR >> 16 &&
	       daddr->word[3] != bpf_htonl(WIRESERVER_ADDR);
}

/* The address that this node gives the flows of a policy, or NULL. */
WEFT_INLINE const struct ip_addr *egress_address(const struct egress_exit *exit,
						 const struct ip_addr *daddr)
{
	const struct ip_addr *addr;

	if (!exit)
		return NULL;
	addr = addr_of_family(exit->addr, daddr);
	return addr_is_unset(addr) ? NULL : addr;
}

/* Makes pkt->flow leave this node from the policy's address. */
SUBPROG weft_egress_take_exit(__u32 id)
{
	const struct node_state *node = node_with(FEATURE_EGRESS_GATEWAY);
	struct packet *pkt = packet_state();
	const struct egress_exit *exit;
	const struct ip_addr *addr;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	exit = egress_exit_find(id, node->addr[FAMILY_V4].word[3]);
	addr = egress_address(exit, &pkt->flow.orig.out.daddr);
	if (!exit || !addr)
		return DROP_NO_EGRESS_GATEWAY;
	pkt->flow.orig.via = VIA_UPLINK;
	pkt->flow.orig.out.saddr = *addr;
	pkt->flow.orig.ifindex = exit->ifindex;
	return 0;
}

WEFT_INLINE __u32 gateway_clock(void)
{
	return bpf_ktime_get_coarse_ns() >> 20 | 1;
}

/* While the agent runs, the answers to its probes keep a working gateway from this. */
WEFT_INLINE bool gateway_is_silent(const struct egress_exit *exit)
{
	__u32 since = exit->unanswered_since;

	return since && gateway_clock() - since > GATEWAY_PATIENCE;
}

WEFT_INLINE void gateway_note_reply(__u32 id, __be32 gateway)
{
	struct egress_exit *exit = egress_exit_find(id, gateway);

	if (exit && exit->unanswered_since)
		exit->unanswered_since = 0;
}

/*
 * The gateway for a new flow: the agent's choice, or else the next that is not silent. If all are,
 * the destinations may be at fault, so flows try them at random until one gets a reply.
 */
SUBPROG weft_egress_pick(__u32 id, __be32 gateway)
{
	const struct node_state *node = node_with(FEATURE_EGRESS_GATEWAY);
	/* The verifier of Linux 6.1 must see this bound, even once it is spilled to the stack. */
	__u64 steps = verifier_bound(GATEWAYS_TRIED + bpf_get_prandom_u32() % GATEWAYS_TRIED,
				     2 * GATEWAYS_TRIED);

	for (__u32 i = 0; node && i < steps; i++) {
		struct egress_exit *exit = egress_exit_find(id, gateway);

		if (!exit || gateway == node->addr[FAMILY_V4].word[3])
			break;
		if (!gateway_is_silent(exit)) {
			if (!exit->unanswered_since)
				exit->unanswered_since = gateway_clock();
			break;
		}
		gateway = exit->next;
	}
	return gateway;
}

/*
 * Routes a local pod's flow to its gateway, which may be this node. OUTCOME_PASS means that no
 * policy applies. An existing connection stays with its gateway for as long as weft_exits has that.
 */
SUBPROG weft_egress_choose(void)
{
	const struct node_state *node = node_with(FEATURE_EGRESS_GATEWAY);
	struct packet *pkt = packet_state();
	const struct egress_exit *held = NULL;
	struct egress_choice choice;
	struct conn_value *orig;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	orig = &pkt->flow.orig;
	choice = egress_choice_find(pkt->flow.client.ifindex, &orig->out.daddr);
	if (!choice.id && !(pkt->flow.client.flags & ENDPOINT_EGRESS_CLOSED))
		return OUTCOME_PASS;
	if (!egress_may_reach(&pkt->flow))
		return OUTCOME_PASS;
	if (!choice.gateway || pkt->flow.client.flags & ENDPOINT_EGRESS_CLOSED)
		return DROP_NO_EGRESS_GATEWAY;

	if (orig->flags & CONN_EGRESS_GATEWAY)
		held = egress_exit_find(choice.id, orig->peer);
	if (!held || (is_syn(&pkt->head) && gateway_is_silent(held)))
		orig->peer = weft_egress_pick(choice.id, choice.gateway);
	orig->flags |= CONN_EGRESS_GATEWAY;
	pkt->flow.reply.peer = orig->peer;
	if (orig->peer == node->addr[FAMILY_V4].word[3])
		return weft_egress_take_exit(choice.id);
	orig->via = VIA_TUNNEL;
	return node->tunnel_ifindex ? 0 : DROP_NO_EGRESS_GATEWAY;
}

/*
 * The step of weft_flow_route() for a destination that is no local pod. OUTCOME_PASS means that the
 * flow takes no gateway.
 */
WEFT_INLINE int egress_route(struct __sk_buff *skb, const struct packet *pkt, struct flow *flow)
{
	int why;

	/* The agent closes a pod that needs a gateway before the programs for it have loaded. */
	if (!has_feature(FEATURE_EGRESS_GATEWAY))
		return flow->client.flags & ENDPOINT_EGRESS_CLOSED && egress_may_reach(flow)
			       ? DROP_NO_EGRESS_GATEWAY
			       : OUTCOME_PASS;
	if (flow->client.ifindex) {
		why = weft_egress_choose();
		if (why == OUTCOME_PASS)
			flow->orig.flags &= ~CONN_EGRESS_GATEWAY;
	} else if (!(flow->orig.flags & CONN_EGRESS_GATEWAY)) {
		why = OUTCOME_PASS;
	} else if (!egress_may_reach(flow)) {
		why = DROP_NO_EGRESS_GATEWAY;
	} else {
		/* Only a first packet has no address yet. See weft_egress_check_hop(). */
		why = flow->orig.via == VIA_UPLINK ? 0 : weft_egress_take_exit(pkt->egress_id);
	}
	if (why)
		return why;
	why = weft_next_hop_resolve(skb, true);
	return why == OUTCOME_PASS ? DROP_FIB_LOOKUP_FAILED : why;
}

/*
 * Takes the drop of weft_flow_route(). A flow that network policy denies is dropped for that
 * reason. This is no part of routing, because calls would then nest too deep.
 */
WEFT_INLINE int egress_explain_drop(int why)
{
	return has_feature(FEATURE_EGRESS_GATEWAY) && why == DROP_NO_EGRESS_GATEWAY
		       ? weft_flow_check_policy() ?: why
		       : why;
}

/* Whether revalidation has given a connection another gateway or address, or taken it off one. */
WEFT_INLINE bool egress_route_changed(const struct conn_value *held, const struct conn_value *now)
{
	if (!has_feature(FEATURE_EGRESS_GATEWAY))
		return held->flags & CONN_EGRESS_GATEWAY;
	if (!((held->flags | now->flags) & CONN_EGRESS_GATEWAY))
		return false;
	return (held->flags ^ now->flags) & CONN_EGRESS_GATEWAY || held->peer != now->peer ||
	       !addr_equal(&held->out.saddr, &now->out.saddr);
}

/*
 * Checks a tunnelled packet against its entry, if either belongs to the hop. OUTCOME_ABSENT means
 * that the gateway's entry is out of date: the pod has another policy, or that has another address.
 */
SUBPROG weft_egress_check_hop(const struct conn_value *conn)
{
	const struct node_state *node = node_with(FEATURE_EGRESS_GATEWAY);
	const struct packet *pkt = packet_state();
	const struct ip_addr *addr;

	if (!conn || !pkt || !node)
		return DROP_IMPOSSIBLE;
	if (!(conn->flags & CONN_EGRESS_GATEWAY))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	if (conn->peer != pkt->outer_source)
		return !(conn->flags & CONN_REPLY) && pkt->egress_id &&
				       is_other_node(pkt->outer_source)
			       ? OUTCOME_ABSENT
			       : DROP_TUNNEL_SOURCE_MISMATCH;
	if (conn->flags & CONN_REPLY)
		gateway_note_reply(egress_choice_find(conn->ifindex, &pkt->head.key.tuple.saddr).id,
				   conn->peer);
	/* A replayed fragment has lost its id. */
	if (conn->flags & CONN_REPLY || !pkt->egress_id)
		return 0;
	addr = egress_address(egress_exit_find(pkt->egress_id, node->addr[FAMILY_V4].word[3]),
			      &conn->out.daddr);
	return addr && addr_equal(addr, &conn->out.saddr) ? 0 : OUTCOME_ABSENT;
}

/* Nothing else travels through the tunnel from one node's address to another's. */
WEFT_INLINE bool may_be_egress_probe(const struct packet *pkt)
{
	const struct conn_key *key = &pkt->head.key;

	return has_feature(FEATURE_EGRESS_GATEWAY) &&
	       (pkt->hook == HOOK_TO_TUNNEL || came_by_egress_hop(pkt)) &&
	       key->proto == IPPROTO_UDP &&
	       (key->tuple.dport == bpf_htons(EGRESS_PROBE_PORT) ||
		key->tuple.sport == bpf_htons(EGRESS_PROBE_PORT));
}

/*
 * Fills pkt->conn to send a probe, to answer it, or to give the answer to the agent. None has an
 * entry. OUTCOME_ABSENT means that the packet is no probe.
 */
SUBPROG weft_egress_probe(struct __sk_buff *skb)
{
	const struct node_state *node = node_with(FEATURE_EGRESS_GATEWAY);
	struct packet *pkt = packet_state();
	const struct ip_addr *here, *there;
	const struct tuple *in;
	bool sending;
	__u32 id;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	in = &pkt->head.key.tuple;
	sending = pkt->hook == HOOK_TO_TUNNEL;
	here = sending ? &in->saddr : &in->daddr;
	there = sending ? &in->daddr : &in->saddr;
	if (!addr_equal(here, &node->addr[FAMILY_V4]) || route_find(there).kind != ROUTE_NODE ||
	    (sending ? skb->ingress_ifindex : there->word[3] != pkt->outer_source) ||
	    bpf_skb_load_bytes(skb, pkt->head.payload_off, &id, sizeof(id)) ||
	    id <= EGRESS_ID_REPLY || id > EGRESS_ID_MAX)
		return OUTCOME_ABSENT;

	if (sending) {
		pkt->egress_id = id;
		pkt->conn.flags = CONN_EGRESS_GATEWAY | CONN_FROM_NODE;
	} else if (pkt->egress_id == EGRESS_ID_REPLY) {
		gateway_note_reply(id, there->word[3]);
		/* A strict rp_filter accepts another node's address only on the uplink. */
		pkt->conn.ifindex = node->uplink[0].ifindex;
		return 0;
	} else if (egress_exit_find(id, here->word[3])) {
		tuple_reverse(&pkt->conn.out, in);
		pkt->conn.flags = CONN_EGRESS_GATEWAY | CONN_REPLY | CONN_NAT;
	} else {
		return OUTCOME_CONSUMED;
	}
	pkt->conn.via = VIA_TUNNEL;
	pkt->conn.peer = there->word[3];
	return 0;
}
