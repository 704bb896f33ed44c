/* Source NAT: whether a flow needs it, and its address. conntrack/source_port.h picks the port. */
#pragma once

#include "bpf/flow/route.h"

/*
 * A pod keeps its address inside the cluster, even through a Service. The source is translated when
 * a pod leaves the cluster (masquerade) or reaches itself (hairpin), and when the backend's replies
 * might otherwise bypass this node, as for a NodePort's client.
 */
WEFT_INLINE bool snat_is_needed(const struct flow *flow, const struct node_state *node)
{
	const struct ip_addr *saddr = &flow->key.tuple.saddr;
	const struct conn_value *orig = &flow->orig;

	if (orig->via == VIA_STACK)
		return false;
	if (flow->client.ifindex && orig->via == VIA_UPLINK && flow->route_kind == ROUTE_OUTSIDE)
		return true;
	if (scope_is_pod(flow->key.scope))
		return flow_is_hairpin(flow);
	if (flow_is_from_outside(flow))
		return orig->flags & CONN_SERVICE &&
		       (orig->via != VIA_POD || !(flow->frontend_flags & FRONTEND_KEEP_SOURCE));
	/* Other nodes accept from our tunnel only the source addresses that this node owns. */
	if (orig->via == VIA_TUNNEL)
		return !flow->client.ifindex &&
		       !addr_equal(saddr, addr_of_family(node->addr, saddr)) &&
		       !endpoint_find(saddr);
	return orig->via == VIA_UPLINK && orig->flags & CONN_SERVICE &&
	       !(orig->flags & CONN_FROM_NODE);
}

WEFT_INLINE bool snat_address(struct ip_addr *out, const struct flow *flow,
			      const struct node_state *node)
{
	const struct node_uplink *uplink = uplink_find(node, flow->orig.ifindex);
	const struct ip_addr *pair = node->addr;

	if (flow->orig.via == VIA_UPLINK && uplink)
		pair = uplink->addr;
	*out = *addr_of_family(pair, &flow->key.tuple.saddr);
	return !addr_is_unset(out);
}

/* Unless the network carries a gateway's range, it sees the gateway's own address instead. */
WEFT_INLINE void snat_to_gateway(struct flow *flow)
{
	const struct gateway_value *gateway = gateway_find(&flow->key.tuple.saddr);

	if (gateway && !(gateway->flags & GATEWAY_ROUTED))
		flow->orig.out.saddr = gateway->pod;
}

/* Anyone who could send to a tunnel port from a node's address could forge that node's pods. */
WEFT_INLINE bool reaches_tunnel_port(const struct flow *flow, const struct node_state *node,
				     bool translated)
{
	return node->tunnel_ifindex && flow->key.proto == IPPROTO_UDP &&
	       flow->orig.out.dport == node->tunnel_port && !(flow->orig.flags & CONN_FROM_NODE) &&
	       flow->orig.via != VIA_POD && flow->route_kind != ROUTE_PODS &&
	       (translated || flow->route_kind == ROUTE_LOCAL || flow->route_kind == ROUTE_NODE);
}

SUBPROG weft_flow_snat(void)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct flow *flow;
	bool needed, by_gateway;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	needed = snat_is_needed(flow, node);
	by_gateway = takes_egress_gateway(&flow->orig);
	if (reaches_tunnel_port(flow, node, needed || by_gateway || flow->via_host))
		return DROP_TUNNEL_PORT_BLOCKED;
	/* Routing has given it its address. */
	if (by_gateway)
		return 0;
	if (needed && !snat_address(&flow->orig.out.saddr, flow, node))
		return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
	if (needed && flow->orig.via == VIA_TUNNEL && !(flow->orig.flags & CONN_FROM_NODE))
		flow->orig.from_world = route_find(&flow->key.tuple.saddr).kind == ROUTE_OUTSIDE;
	if (!needed && flow->client.ifindex && flow->orig.via == VIA_UPLINK)
		snat_to_gateway(flow);

	/* From the host to itself, the source becomes the frontend, so that replies pass a hook. */
	if (flow->key.scope == SCOPE_HOST && flow->orig.via == VIA_STACK &&
	    flow->orig.flags & CONN_SERVICE)
		flow->orig.out.saddr = flow->key.tuple.daddr;
	return 0;
}
