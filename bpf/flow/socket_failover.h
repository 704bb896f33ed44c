/*
 * Moving a connected UDP socket of the host to another backend. The socket hooks gave it a backend
 * as its peer, which cannot change. Once that backend has left the frontend, the socket's packets
 * are translated as if they were addressed to the frontend, and replies seem to come from the
 * first backend. The stack may by then route that address anywhere, so replies go by loopback.
 */
#pragma once

#include "bpf/flow/snat.h"
#include "bpf/net/loopback.h"
#include "bpf/service/socket_frontend.h"

enum socket_backend {
	SOCKET_UNRECORDED, /* the packet is not from a socket that the hooks connected */
	SOCKET_BACKEND_HOLDS,
	SOCKET_BACKEND_LEFT,
};

/* The stages that know Services take the frontend from the plan's key. */
WEFT_INLINE void plan_address_to(struct plan *plan, const struct ip_addr *addr, __be16 port)
{
	plan->key.tuple.daddr = *addr;
	plan->key.tuple.dport = port;
}

/* Whether the frontend that the packet's socket asked for leads to the plan's destination. */
STAGE weft_socket_backend(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct connected_value *record;
	struct conn_value *forward;
	__u8 flags;
	int holds;

	if (!pkt)
		return SOCKET_UNRECORDED;
	forward = &pkt->plan.forward;
	record = socket_connected(skb, &pkt->head.key);
	if (!record || !tuple_equal(&pkt->plan.key.tuple, &pkt->head.key.tuple))
		return SOCKET_UNRECORDED;

	flags = forward->flags;
	plan_address_to(&pkt->plan, &record->meant.addr, record->meant.port);
	forward->flags = flags | CONN_SERVICE;
	holds = weft_plan_service_holds();
	/* While there is no such frontend, the flow goes to the address that was asked for. */
	if (!holds && forward->out.dport == record->meant.port &&
	    addr_equal(&forward->out.daddr, &record->meant.addr)) {
		forward->flags = flags & ~CONN_SERVICE;
		holds = weft_plan_service_holds();
	}
	forward->flags = flags;
	plan_address_to(&pkt->plan, &pkt->head.key.tuple.daddr, pkt->head.key.tuple.dport);
	return holds ? SOCKET_BACKEND_HOLDS : SOCKET_BACKEND_LEFT;
}

/* Whether a known flow may keep its destination. Most must be checked only if `choosing`. */
WEFT_INLINE bool backend_holds(struct __sk_buff *skb, bool choosing)
{
	int backend = weft_socket_backend(skb);

	if (backend != SOCKET_UNRECORDED)
		return backend == SOCKET_BACKEND_HOLDS;
	return !choosing || weft_plan_service_holds();
}

/* Gives a new flow another backend, if its socket's own has left. */
STAGE weft_socket_move(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct connected_value *record;
	struct plan *plan;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (pkt->head.key.scope != SCOPE_HOST || weft_socket_backend(skb) != SOCKET_BACKEND_LEFT)
		return 0;
	record = socket_connected(skb, &pkt->head.key);
	if (!record)
		return 0;

	plan = &pkt->plan;
	plan_address_to(plan, &record->meant.addr, record->meant.port);
	plan->forward.out = plan->key.tuple;
	plan->reply.ifindex = LOOPBACK_IFINDEX;
	why = weft_plan_service();
	if (why == OUTCOME_AGAIN)
		why = weft_plan_service();
	plan_address_to(plan, &pkt->head.key.tuple.daddr, pkt->head.key.tuple.dport);
	if (why)
		return why == OUTCOME_AGAIN ? DROP_STALE_OR_UNROUTABLE_IP : why;
	/* This was a hostPort on loopback, and its pod has gone. */
	return addr_is_loopback(&plan->forward.out.daddr) ? DROP_SERVICE_BACKEND_NOT_FOUND : 0;
}

WEFT_INLINE bool host_serves_itself(const struct plan *plan)
{
	return plan->forward.flags & CONN_FROM_NODE && plan->forward.flags & CONN_SERVICE &&
	       plan->forward.via == VIA_STACK && plan->route_kind == ROUTE_LOCAL;
}

/*
 * Sets the source of a flow whose replies go by loopback. The stack chose it for another
 * destination, so the backend might be unable to answer it.
 */
STAGE weft_socket_source(struct __sk_buff *skb)
{
	struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct plan *plan;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	if (!on_loopback(skb) && plan->reply.ifindex != LOOPBACK_IFINDEX &&
	    !host_serves_itself(plan))
		return 0;
	if (plan->forward.via != VIA_STACK)
		return nat_address(&plan->forward.out.saddr, plan, node)
			       ? 0
			       : DROP_NO_MAPPING_FOR_NAT_MASQUERADE;

	/* The route leaves by a link without programs, so no hook would see the replies. */
	if (plan->route_kind != ROUTE_LOCAL)
		return DROP_STALE_OR_UNROUTABLE_IP;
	plan->forward.out.saddr = plan->key.tuple.saddr;
	plan->forward.ifindex = LOOPBACK_IFINDEX;
	if (plan->key.proto == IPPROTO_TCP)
		node->loopback_tcp = true;
	return 0;
}
