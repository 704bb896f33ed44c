/* Source NAT: whether a flow needs it, and the address that it gets. */
#pragma once

#include "bpf/flow/route.h"

WEFT_INLINE bool nat_is_needed(const struct plan *plan, const struct node_state *node)
{
	const struct ip_addr *saddr = &plan->key.tuple.saddr;
	const struct conn_value *forward = &plan->forward;

	if (forward->via == VIA_STACK)
		return false;
	if (plan->client.ifindex && forward->via == VIA_UPLINK && plan->route_kind == ROUTE_OUTSIDE)
		return true;
	if (scope_is_pod(plan->key.scope))
		return plan_is_hairpin(plan);
	if (plan_is_outside(plan))
		return forward->flags & CONN_SERVICE &&
		       (forward->via != VIA_POD || !(plan->frontend_flags & FRONTEND_KEEP_SOURCE));
	/* Other nodes take only the sources that this one owns from its tunnel. */
	if (forward->via == VIA_TUNNEL)
		return !plan->client.ifindex && !addr_equal(saddr, addr_like(node->addr, saddr)) &&
		       !endpoint_find(saddr);
	return forward->via == VIA_UPLINK && forward->flags & CONN_SERVICE &&
	       !(forward->flags & CONN_FROM_NODE);
}

WEFT_INLINE bool nat_address(struct ip_addr *out, const struct plan *plan,
			     const struct node_state *node)
{
	const struct node_uplink *uplink = uplink_find(node, plan->forward.ifindex);
	const struct ip_addr *pair = node->addr;

	if (plan->forward.via == VIA_UPLINK && uplink)
		pair = uplink->addr;
	*out = *addr_like(pair, &plan->key.tuple.saddr);
	return !addr_is_unset(out);
}

/* Unless the network carries a gateway's range, it sees the gateway's own address instead. */
WEFT_INLINE void nat_to_gateway(struct plan *plan)
{
	const struct gateway_value *gateway = gateway_find(&plan->key.tuple.saddr);

	if (gateway && !(gateway->flags & GATEWAY_ROUTED))
		plan->forward.out.saddr = gateway->pod;
}

/* Whoever can send to a tunnel port from a node's address can forge that node's pods. */
WEFT_INLINE bool reaches_tunnel_port(const struct plan *plan, const struct node_state *node,
				     bool translated)
{
	return node->tunnel_ifindex && plan->key.proto == IPPROTO_UDP &&
	       plan->forward.out.dport == node->tunnel_port &&
	       !(plan->forward.flags & CONN_FROM_NODE) && plan->forward.via != VIA_POD &&
	       plan->route_kind != ROUTE_PODS &&
	       (translated || plan->route_kind == ROUTE_LOCAL || plan->route_kind == ROUTE_NODE);
}

STAGE weft_plan_nat(void)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct plan *plan;
	bool needed;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	needed = nat_is_needed(plan, node);
	if (reaches_tunnel_port(plan, node, needed || plan->via_host))
		return DROP_TUNNEL_PORT_BLOCKED;
	if (needed && !nat_address(&plan->forward.out.saddr, plan, node))
		return DROP_NO_MAPPING_FOR_NAT_MASQUERADE;
	if (!needed && plan->client.ifindex && plan->forward.via == VIA_UPLINK)
		nat_to_gateway(plan);

	/* From the host to itself: the frontend stands in, so that the reply comes back here. */
	if (plan->key.scope == SCOPE_HOST && plan->forward.via == VIA_STACK &&
	    plan->forward.flags & CONN_SERVICE)
		plan->forward.out.saddr = plan->key.tuple.daddr;
	return 0;
}
