/*
 * Routing a flow: checking its source, and deciding where each direction goes next. Both steps fill
 * in pkt->flow, for a new flow (create.h) or for one that is revalidated (revalidate.h).
 */
#pragma once

#include "bpf/flow/egress_gateway.h"
#include "bpf/net/tunnel.h"

/* The caller then sets the key, and the original entry's tuple and flags. */
WEFT_INLINE void flow_clear(struct flow *flow)
{
	__builtin_memset(flow, 0, sizeof(*flow));
}

WEFT_INLINE void flow_from_packet(const struct __sk_buff *skb, struct packet *pkt)
{
	flow_clear(&pkt->flow);
	pkt->flow.key = pkt->head.key;
	pkt->flow.orig.out = pkt->head.key.tuple;
	if (pkt->hook >= HOOK_TO_POD && !skb->ingress_ifindex)
		pkt->flow.orig.flags = CONN_FROM_NODE;
	if (pkt->head.key.scope == SCOPE_TUNNEL)
		pkt->flow.orig.from_world = tunnel_says_from_world(skb, pkt);
	if (came_by_egress_hop(pkt)) {
		pkt->flow.orig.flags = CONN_EGRESS_GATEWAY;
		pkt->flow.orig.peer = pkt->outer_source;
	}
}

WEFT_INLINE bool is_direct_pod(const struct ip_addr *addr)
{
	const struct endpoint_value *pod = endpoint_find(addr);

	return pod && !(pod->flags & ENDPOINT_THROUGH_VETH);
}

WEFT_INLINE void next_hop_to_pod(struct conn_value *conn, const struct endpoint_value *pod)
{
	conn->via = VIA_POD;
	conn->ifindex = pod->ifindex;
	mac_copy(conn->mac, pod->mac);
	if (pod->flags & ENDPOINT_THROUGH_VETH)
		conn->flags |= CONN_CAPTURE;
}

WEFT_INLINE bool belongs_in_tunnel(enum route_kind kind, const struct node_state *node)
{
	return node_is_overlay(node) && (kind == ROUTE_PODS || kind == ROUTE_UNASSIGNED);
}

/* Whether sources of this kind arrive only from a pod's link or the tunnel, never by an uplink. */
WEFT_INLINE bool belongs_inside(enum route_kind kind, const struct node_state *node)
{
	return kind == ROUTE_GATEWAY || belongs_in_tunnel(kind, node);
}

WEFT_INLINE bool source_fits_uplink(const struct ip_addr *saddr, enum route_kind kind,
				    const struct node_state *node)
{
	return kind != ROUTE_LOCAL && !belongs_inside(kind, node) && !endpoint_find(saddr);
}

/*
 * False if the packet came through the tunnel from a node that does not own its source address. One
 * on the hop of an egress gateway is checked against its entry instead.
 */
WEFT_INLINE bool tunnel_source_fits(const struct packet *pkt)
{
	if (came_by_egress_hop(pkt))
		return is_other_node(pkt->outer_source);
	return pkt->head.key.scope != SCOPE_TUNNEL ||
	       (pkt->outer_source &&
		route_find(&pkt->head.key.tuple.saddr).tunnel == pkt->outer_source);
}

/* Checks that the source belongs where the packet came in, and routes replies back there. */
SUBPROG weft_flow_check_source(void)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct endpoint_value *pod;
	const struct ip_addr *saddr;
	struct route_value route;
	struct flow *flow;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	saddr = &flow->key.tuple.saddr;

	switch (flow->key.scope) {
	case SCOPE_HOST:
		flow->reply.via = VIA_STACK;
		/* The stack may be forwarding for a pod, whose egress policy still applies. */
		pod = flow->orig.flags & CONN_FROM_NODE ? NULL : source_pod_find(saddr);
		if (pod)
			flow->client = *pod;
		return 0;
	case SCOPE_UPLINK:
		flow->reply.via = VIA_UPLINK;
		flow->source_kind = route_find(saddr).kind;
		return source_fits_uplink(saddr, flow->source_kind, node) ? 0
									  : DROP_INVALID_SOURCE_IP;
	case SCOPE_TUNNEL:
		flow->reply.via = VIA_TUNNEL;
		route = route_find(saddr);
		flow->reply.peer = route.tunnel;
		/* No node is known to own a VNet address, so a gateway takes any node's word. */
		if (takes_egress_gateway(&flow->orig) && !node_is_overlay(node) &&
		    is_other_node(flow->orig.peer))
			flow->reply.peer = flow->orig.peer;
		flow->source_kind = route.kind;
		return flow->reply.peer ? 0 : DROP_STALE_OR_UNROUTABLE_IP;
	}
	pod = source_pod_find(saddr);
	if (!pod)
		return DROP_INVALID_SOURCE_IP;
	flow->client = *pod;
	if ((flow->client.ifindex & SCOPE_MASK) != flow->key.scope)
		return DROP_INVALID_SOURCE_IP;
	next_hop_to_pod(&flow->reply, &flow->client);
	return 0;
}

/*
 * A packet is tunnelled if either end is a pod. Traffic from node to node is not, because its
 * replies would not come back through the tunnel.
 */
WEFT_INLINE enum conn_via route_via(const struct flow *flow, struct route_value route)
{
	if (route.kind == ROUTE_LOCAL)
		return VIA_STACK;
	if (route.tunnel && (route.kind == ROUTE_PODS || flow->client.ifindex))
		return VIA_TUNNEL;
	return VIA_UPLINK;
}

/*
 * Whether a pod's flow must pass through the host's stack. A new flow's `via` starts as VIA_STACK.
 * An existing connection that bypasses the stack goes on doing so, since netfilter never saw it
 * begin.
 */
WEFT_INLINE bool takes_host_stack(const struct flow *flow, struct route_value route)
{
	return route.flags & ROUTE_VIA_HOST && scope_is_pod(flow->key.scope) &&
	       flow->orig.via == VIA_STACK;
}

WEFT_INLINE int route_to_pod(struct flow *flow, const struct endpoint_value *pod)
{
	flow->server = *pod;
	flow->route_kind = ROUTE_PODS;
	next_hop_to_pod(&flow->orig, &flow->server);
	flow->orig.peer = flow->reply.peer;
	return 0;
}

WEFT_INLINE int route_to_gateway(struct flow *flow)
{
	const struct endpoint_value *pod = gateway_endpoint(&flow->orig.out.daddr);

	/* A gateway whose VPN is down sends its range back to us by its default route. */
	if (!pod || (pod->ifindex == flow->client.ifindex && !(flow->orig.flags & CONN_SERVICE)))
		return DROP_STALE_OR_UNROUTABLE_IP;
	return route_to_pod(flow, pod);
}

/*
 * Routes to the destination after DNAT: a local pod, else whatever weft_routes says. Another node's
 * pod is reached by the tunnel if the route names that node, and otherwise by an uplink.
 */
SUBPROG weft_flow_route(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct endpoint_value *pod;
	struct conn_value *orig;
	struct route_value route;
	struct flow *flow;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	orig = &flow->orig;
	why = platform_check(flow, node);
	if (why)
		return why;

	pod = endpoint_find(&orig->out.daddr);
	if (pod && flow->key.scope == SCOPE_TUNNEL && takes_egress_gateway(orig))
		return DROP_TUNNEL_SOURCE_MISMATCH;
	if (pod)
		return route_to_pod(flow, pod);

	route = route_find(&orig->out.daddr);
	flow->route_kind = route.kind;
	why = egress_route(skb, pkt, flow);
	if (why != OUTCOME_PASS)
		return why;
	if (route.kind == ROUTE_GATEWAY)
		return route_to_gateway(flow);
	flow->via_host = takes_host_stack(flow, route);
	orig->via = flow->via_host ? VIA_STACK : route_via(flow, route);
	if (route.kind == ROUTE_UNASSIGNED || addr_is_loopback(&orig->out.daddr))
		return DROP_STALE_OR_UNROUTABLE_IP;
	if (route.kind == ROUTE_SERVICES && !flow->via_host)
		return DROP_SERVICE_NOT_FOUND;
	orig->peer = orig->via == VIA_TUNNEL ? route.tunnel : flow->reply.peer;
	if (orig->via == VIA_STACK)
		return 0;
	/* A packet from outside is sent out again only on behalf of a Service. */
	if (flow_is_from_outside(flow) && !(orig->flags & CONN_SERVICE))
		return DROP_STALE_OR_UNROUTABLE_IP;
	if (flow->reply.via != VIA_TUNNEL)
		flow->reply.peer = orig->peer;
	/* Keep the uplink that the stack chose, perhaps by a mark that our lookup would miss. */
	if (pkt->hook == HOOK_TO_UPLINK && flow->client.ifindex && !orig->ifindex &&
	    !(orig->flags & CONN_SERVICE))
		orig->ifindex = skb->ifindex;

	why = weft_next_hop_resolve(skb, true);
	if (why != OUTCOME_PASS)
		return why;
	/* Some other link of the host leads there, such as a bridge or a VPN. */
	if (orig->via == VIA_UPLINK) {
		orig->via = VIA_STACK;
		orig->ifindex = 0;
	}
	return 0;
}
