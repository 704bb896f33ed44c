/*
 * Consulting the tables about a flow: who sends it, which backend it reaches, and by which way.
 * The same steps serve a first packet and a connection whose generation has passed.
 */
#pragma once

#include "bpf/net/gateway.h"
#include "bpf/net/next_hop.h"
#include "bpf/policy/policy.h"
#include "bpf/service/select.h"

/* The caller then sets the key, and the forward entry's tuple and flags. */
WEFT_INLINE void plan_clear(struct plan *plan)
{
	__builtin_memset(plan, 0, sizeof(*plan));
}

WEFT_INLINE void plan_from_packet(const struct __sk_buff *skb, struct packet *pkt)
{
	plan_clear(&pkt->plan);
	pkt->plan.key = pkt->head.key;
	pkt->plan.forward.out = pkt->head.key.tuple;
	if (pkt->hook >= HOOK_TO_POD && !skb->ingress_ifindex)
		pkt->plan.forward.flags = CONN_FROM_NODE;
}

WEFT_INLINE void hop_to_pod(struct conn_value *conn, const struct endpoint_value *pod)
{
	conn->via = VIA_POD;
	conn->ifindex = pod->ifindex;
	mac_copy(conn->mac, pod->mac);
	if (pod->flags & ENDPOINT_CAPTURE)
		conn->flags |= CONN_CAPTURE;
}

WEFT_INLINE bool belongs_in_tunnel(enum route_kind kind, const struct node_state *node)
{
	return node->tunnel_ifindex && (kind == ROUTE_PODS || kind == ROUTE_UNASSIGNED);
}

/* Such a source reaches this node from a pod's link or from the tunnel, and never by an uplink. */
WEFT_INLINE bool belongs_inside(enum route_kind kind, const struct node_state *node)
{
	return kind == ROUTE_GATEWAY || belongs_in_tunnel(kind, node);
}

WEFT_INLINE bool source_fits_uplink(const struct ip_addr *saddr, enum route_kind kind,
				    const struct node_state *node)
{
	return kind != ROUTE_LOCAL && !belongs_inside(kind, node) && !endpoint_find(saddr);
}

/* True also for a packet that did not come through the tunnel. */
WEFT_INLINE bool tunnel_source_fits(const struct packet *pkt)
{
	return pkt->head.key.scope != SCOPE_TUNNEL ||
	       (pkt->outer_source &&
		route_find(&pkt->head.key.tuple.saddr).tunnel == pkt->outer_source);
}

/* Checks that the source belongs where the flow came from, and sets the way back. */
STAGE weft_plan_source(void)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct endpoint_value *pod;
	const struct ip_addr *saddr;
	struct route_value route;
	struct plan *plan;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	saddr = &plan->key.tuple.saddr;

	switch (plan->key.scope) {
	case SCOPE_HOST:
		plan->reply.via = VIA_STACK;
		/* A pod's flow is still the pod's after the stack, which may have redirected it. */
		pod = plan->forward.flags & CONN_FROM_NODE ? NULL : sender_find(saddr);
		if (pod)
			plan->client = *pod;
		return 0;
	case SCOPE_UPLINK:
		plan->reply.via = VIA_UPLINK;
		plan->source_kind = route_find(saddr).kind;
		return source_fits_uplink(saddr, plan->source_kind, node) ? 0
									  : DROP_INVALID_SOURCE_IP;
	case SCOPE_TUNNEL:
		plan->reply.via = VIA_TUNNEL;
		route = route_find(saddr);
		plan->reply.peer = route.tunnel;
		plan->source_kind = route.kind;
		return plan->reply.peer ? 0 : DROP_STALE_OR_UNROUTABLE_IP;
	}
	pod = sender_find(saddr);
	if (!pod)
		return DROP_INVALID_SOURCE_IP;
	plan->client = *pod;
	if ((plan->client.ifindex & SCOPE_MASK) != plan->key.scope)
		return DROP_INVALID_SOURCE_IP;
	hop_to_pod(&plan->reply, &plan->client);
	return 0;
}

WEFT_INLINE bool plan_is_outside(const struct plan *plan)
{
	return plan->key.scope == SCOPE_UPLINK || plan->key.scope == SCOPE_TUNNEL;
}

/* A pod's traffic to another node's NodePort is translated here, which saves it a hop. */
WEFT_INLINE bool plan_frontend(const struct plan *plan, struct frontend_value *out)
{
	const struct tuple *tuple = &plan->key.tuple;

	if (plan->client.flags & ENDPOINT_NO_SERVICES)
		return false;
	return frontend_find(out, &tuple->daddr, tuple->dport, plan->key.proto,
			     scope_is_pod(plan->key.scope));
}

/* Translates the destination if it is a frontend. */
STAGE weft_plan_service(void)
{
	struct packet *pkt = packet_state();
	struct frontend_value frontend;
	struct service_client client;
	struct affinity_value backend;
	struct plan *plan;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	if (!plan_frontend(plan, &frontend))
		return 0;
	plan->frontend_flags = frontend.flags;
	plan->forward.flags |= CONN_SERVICE;
	if (is_midstream(&pkt->head))
		return DROP_CONNECTION_NOT_FOUND;

	client.addr = plan->key.tuple.saddr;
	client.outside = plan_is_outside(plan);
	client.consistent = client.outside;
	client.hash = client.outside ? backend_hash(&client.addr, plan->key.tuple.sport)
				     : bpf_get_prandom_u32();
	why = service_choose(&backend, &frontend, &client);
	if (why)
		return why;
	plan->forward.out.daddr = backend.addr;
	plan->forward.out.dport = backend.port;
	return 0;
}

/* Whether the flow with the plan's key may go on to the plan's destination. */
STAGE weft_plan_service_holds(void)
{
	struct packet *pkt = packet_state();
	struct frontend_value frontend;
	const struct plan *plan;

	if (!pkt)
		return false;
	plan = &pkt->plan;
	if (!plan_frontend(plan, &frontend))
		return !(plan->forward.flags & CONN_SERVICE);
	return plan->forward.flags & CONN_SERVICE &&
	       frontend_admits(&frontend, &plan->key.tuple.saddr) &&
	       backend_keeps_flows(&frontend, plan_is_outside(plan), &plan->forward.out.daddr,
				   plan->forward.out.dport);
}

/* Between nodes only a pod's address needs the tunnel: the reply to a node would not take it. */
WEFT_INLINE enum conn_via route_via(const struct plan *plan, struct route_value route)
{
	if (route.kind == ROUTE_LOCAL)
		return VIA_STACK;
	if (route.tunnel && (route.kind == ROUTE_PODS || plan->client.ifindex))
		return VIA_TUNNEL;
	return VIA_UPLINK;
}

/*
 * A connection that went straight to an uplink stays there when its range comes to be sent through
 * the host, since netfilter never saw it begin. A new flow's way starts as VIA_STACK.
 */
WEFT_INLINE bool takes_host_stack(const struct plan *plan, struct route_value route)
{
	return route.flags & ROUTE_VIA_HOST && scope_is_pod(plan->key.scope) &&
	       plan->forward.via == VIA_STACK;
}

WEFT_INLINE int route_to_pod(struct plan *plan, const struct endpoint_value *pod)
{
	plan->server = *pod;
	plan->route_kind = ROUTE_PODS;
	hop_to_pod(&plan->forward, &plan->server);
	plan->forward.peer = plan->reply.peer;
	return 0;
}

WEFT_INLINE int route_to_gateway(struct plan *plan)
{
	const struct endpoint_value *pod = gateway_endpoint(&plan->forward.out.daddr);

	/* A gateway whose own link is down sends its range to its default route, which is here. */
	if (!pod || (pod->ifindex == plan->client.ifindex && !(plan->forward.flags & CONN_SERVICE)))
		return DROP_STALE_OR_UNROUTABLE_IP;
	return route_to_pod(plan, pod);
}

/* Sets the way to the destination. */
STAGE weft_plan_route(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct endpoint_value *pod;
	struct conn_value *forward;
	struct route_value route;
	struct plan *plan;
	int why;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	forward = &plan->forward;
	why = platform_check(plan, node);
	if (why)
		return why;

	pod = endpoint_find(&forward->out.daddr);
	if (pod)
		return route_to_pod(plan, pod);

	route = route_find(&forward->out.daddr);
	plan->route_kind = route.kind;
	if (route.kind == ROUTE_GATEWAY)
		return route_to_gateway(plan);
	plan->via_host = takes_host_stack(plan, route);
	forward->via = plan->via_host ? VIA_STACK : route_via(plan, route);
	if (route.kind == ROUTE_UNASSIGNED || addr_is_loopback(&forward->out.daddr))
		return DROP_STALE_OR_UNROUTABLE_IP;
	if (route.kind == ROUTE_SERVICES && !plan->via_host)
		return DROP_SERVICE_NOT_FOUND;
	forward->peer = forward->via == VIA_TUNNEL ? route.tunnel : plan->reply.peer;
	if (forward->via == VIA_STACK)
		return 0;
	/* This node is no router for others. */
	if (plan_is_outside(plan) && !(forward->flags & CONN_SERVICE))
		return DROP_STALE_OR_UNROUTABLE_IP;
	if (plan->reply.via != VIA_TUNNEL)
		plan->reply.peer = forward->peer;
	/* The stack has chosen this pod's uplink, perhaps by a mark that a lookup here would miss.
	 */
	if (pkt->hook == HOOK_TO_UPLINK && plan->client.ifindex && !forward->ifindex &&
	    !(forward->flags & CONN_SERVICE))
		forward->ifindex = skb->ifindex;

	why = weft_hop_resolve(skb, true);
	if (why != OUTCOME_PASS)
		return why;
	/* Some other link of the host leads there, such as a bridge or a VPN. */
	if (forward->via == VIA_UPLINK) {
		forward->via = VIA_STACK;
		forward->ifindex = 0;
	}
	return 0;
}
