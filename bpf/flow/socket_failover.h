/*
 * Moving a connected UDP socket of the host to another backend. The socket hooks made a backend the
 * socket's peer, which cannot be changed later. Once that backend is removed from the Service, tc
 * translates the socket's packets as if they were addressed to the frontend, and makes replies seem
 * to come from the old backend. The stack may by then route that address anywhere, so replies are
 * delivered through loopback.
 */
#pragma once

#include "bpf/flow/snat.h"
#include "bpf/net/loopback.h"
#include "bpf/service/dnat.h"
#include "bpf/service/socket_frontend.h"

enum socket_backend {
	SOCKET_UNRECORDED, /* the packet is not from a socket that the hooks connected */
	SOCKET_BACKEND_VALID,
	SOCKET_BACKEND_REMOVED,
};

/* service/dnat.h reads the frontend from the flow's key, so callers put it there for a moment. */
WEFT_INLINE void flow_set_destination(struct flow *flow, const struct ip_addr *addr, __be16 port)
{
	flow->key.tuple.daddr = *addr;
	flow->key.tuple.dport = port;
}

/* Whether the flow's destination is still a backend of the socket's frontend. */
SUBPROG weft_socket_check_backend(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct connected_value *record;
	struct conn_value *orig;
	__u8 flags;
	int valid;

	if (!pkt)
		return SOCKET_UNRECORDED;
	orig = &pkt->flow.orig;
	record = socket_connected(skb, &pkt->head.key);
	if (!record || !tuple_equal(&pkt->flow.key.tuple, &pkt->head.key.tuple))
		return SOCKET_UNRECORDED;

	flags = orig->flags;
	flow_set_destination(&pkt->flow, &record->frontend.addr, record->frontend.port);
	orig->flags = flags | CONN_SERVICE;
	valid = weft_flow_dnat_is_valid();
	/* While there is no such frontend, the flow goes to the address that was asked for. */
	if (!valid && orig->out.dport == record->frontend.port &&
	    addr_equal(&orig->out.daddr, &record->frontend.addr)) {
		orig->flags = flags & ~CONN_SERVICE;
		valid = weft_flow_dnat_is_valid();
	}
	orig->flags = flags;
	flow_set_destination(&pkt->flow, &pkt->head.key.tuple.daddr, pkt->head.key.tuple.dport);
	return valid ? SOCKET_BACKEND_VALID : SOCKET_BACKEND_REMOVED;
}

/* Whether an existing flow may keep its backend. A connected socket's flow is always checked. */
WEFT_INLINE bool backend_is_valid(struct __sk_buff *skb, bool check_backend)
{
	int backend = weft_socket_check_backend(skb);

	if (backend != SOCKET_UNRECORDED)
		return backend == SOCKET_BACKEND_VALID;
	return !check_backend || weft_flow_dnat_is_valid();
}

/* Gives a new flow another backend if its socket's peer has been removed from the Service. */
SUBPROG weft_socket_failover(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct connected_value *record;
	struct flow *flow;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	if (pkt->head.key.scope != SCOPE_HOST ||
	    weft_socket_check_backend(skb) != SOCKET_BACKEND_REMOVED)
		return 0;
	record = socket_connected(skb, &pkt->head.key);
	if (!record)
		return 0;

	flow = &pkt->flow;
	flow_set_destination(flow, &record->frontend.addr, record->frontend.port);
	flow->orig.out = flow->key.tuple;
	flow->reply.ifindex = LOOPBACK_IFINDEX;
	why = weft_flow_dnat();
	if (why == OUTCOME_AGAIN)
		why = weft_flow_dnat();
	flow_set_destination(flow, &pkt->head.key.tuple.daddr, pkt->head.key.tuple.dport);
	if (why)
		return why == OUTCOME_AGAIN ? DROP_STALE_OR_UNROUTABLE_IP : why;
	/* This was a hostPort on loopback, and its pod has gone. */
	return addr_is_loopback(&flow->orig.out.daddr) ? DROP_SERVICE_BACKEND_NOT_FOUND : 0;
}

WEFT_INLINE bool host_serves_itself(const struct flow *flow)
{
	return flow->orig.flags & CONN_FROM_NODE && flow->orig.flags & CONN_SERVICE &&
	       flow->orig.via == VIA_STACK && flow->route_kind == ROUTE_LOCAL;
}

/*
 * Sets the source of a flow whose replies go through loopback. The stack chose the source for
 * another destination, so the backend might have no route to it.
 */
SUBPROG weft_loopback_snat(struct __sk_buff *skb)
{
	struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	struct flow *flow;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	if (!on_loopback(skb) && flow->reply.ifindex != LOOPBACK_IFINDEX &&
	    !host_serves_itself(flow))
		return 0;
	if (flow->orig.via != VIA_STACK)
		return snat_address(&flow->orig.out.saddr, flow, node)
			       ? 0
			       : DROP_NO_MAPPING_FOR_NAT_MASQUERADE;

	/* The route leaves by a link without programs, so no hook would see the replies. */
	if (flow->route_kind != ROUTE_LOCAL)
		return DROP_STALE_OR_UNROUTABLE_IP;
	flow->orig.out.saddr = flow->key.tuple.saddr;
	flow->orig.ifindex = LOOPBACK_IFINDEX;
	if (flow->key.proto == IPPROTO_TCP)
		node->loopback_tcp = true;
	return 0;
}
