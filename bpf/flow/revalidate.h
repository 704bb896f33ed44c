/*
 * Checking an existing connection against the tables again. The agent changes node->generation
 * after it changes a table, and every connection comes here with its next packet.
 */
#pragma once

#include "bpf/flow/snat.h"
#include "bpf/flow/socket_failover.h"

WEFT_INLINE bool snat_address_is_valid(const struct flow *flow, const struct tuple *out)
{
	const struct node_state *node = node_get();
	const struct gateway_value *gateway;
	struct ip_addr current;

	if (addr_equal(&out->saddr, &flow->key.tuple.saddr) ||
	    addr_equal(&out->saddr, &flow->key.tuple.daddr) ||
	    route_find(&out->saddr).kind == ROUTE_LOCAL)
		return true;
	/* A link that goes down loses its IPv6 address, which remains the one for SNAT. */
	if (node && snat_address(&current, flow, node) && addr_equal(&out->saddr, &current))
		return true;
	gateway = gateway_find(&flow->key.tuple.saddr);
	return gateway && addr_equal(&out->saddr, &gateway->pod);
}

/*
 * Repeats the steps of a first packet for the connection in pkt->flow, keeping its translation.
 * OUTCOME_ABSENT means that the connection is no longer valid and must be removed. A drop leaves
 * the entries in place: both directions stop, and resume if the tables allow it again. With
 * `check_backend`, its backend must still be in the Service.
 */
WEFT_INLINE int flow_revalidate(struct __sk_buff *skb, struct packet *pkt, bool check_backend)
{
	struct conn_value *orig;
	struct flow *flow;
	__u32 ifindex;
	__u8 via;
	int why;

	flow = &pkt->flow;
	orig = &flow->orig;
	via = orig->via;
	ifindex = orig->ifindex;
	orig->flags &= ~CONN_CAPTURE;

	why = weft_flow_check_source();
	if (why)
		return scope_is_pod(flow->key.scope) ? OUTCOME_ABSENT : why;
	if (!snat_address_is_valid(flow, &orig->out) || !backend_is_valid(skb, check_backend))
		return OUTCOME_ABSENT;
	if (via != VIA_UPLINK)
		orig->ifindex = 0;
	why = weft_flow_route(skb);
	if (why)
		return via == VIA_POD ? OUTCOME_ABSENT : egress_explain_drop(why);
	if (orig->via != via || (via == VIA_POD && orig->ifindex != ifindex))
		return OUTCOME_ABSENT;
	return weft_flow_check_policy();
}
