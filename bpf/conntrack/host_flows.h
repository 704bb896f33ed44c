/*
 * Keeping masqueraded flows from colliding with the host's own, which use the same address but have
 * no entries. The host's open TCP and UDP sockets can be looked up. Every other tuple that it uses
 * gets a reservation: other protocols, flows that netfilter translates, and connections that the
 * peer may keep in TIME_WAIT.
 */
#pragma once

#include "bpf/conntrack/source_port.h"
#include "bpf/net/parse.h"

/* As netfilter keeps a flow of an unknown protocol: ten minutes. */
#define HOST_RESERVATION_TICKS 560

WEFT_INLINE bool host_flow_has_socket(const struct __sk_buff *skb, const struct headers *head)
{
	return !skb->ingress_ifindex &&
	       (head->key.proto == IPPROTO_TCP || head->key.proto == IPPROTO_UDP);
}

/*
 * Reserves, if necessary, the tuple of a packet that the host's stack sends through an uplink.
 * Returns true if the tuple is already taken, so that the flow needs entries and another port.
 */
SUBPROG weft_host_flow_reserve(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	const struct packet *pkt = packet_state();
	const struct node_uplink *uplink;
	struct reservation reservation = {};
	const struct headers *head;
	struct conn_key reply;

	if (!pkt || !node || !(uplink = uplink_find(node, skb->ifindex)))
		return false;
	head = &pkt->head;
	if (!addr_equal(&head->key.tuple.saddr,
			addr_of_family(uplink->addr, &head->key.tuple.saddr)))
		return false;
	tuple_reverse(&reply.tuple, &head->key.tuple);
	reply.proto = head->key.proto;
	reply.scope = SCOPE_UPLINK;
	weft_migrate(&reply);
	if (is_syn(head) && weft_port_is_reserved(skb, &reply, 0))
		return true;

	reservation.origin = reservation_origin(&head->key);
	if (head->tcp_flags & TCP_FIN) {
		weft_tcp_fill_reservation(skb, &reservation);
	} else if (host_flow_has_socket(skb, head) || head->traits & TRAIT_ECHO_REPLY) {
		return false;
	} else {
		reservation.kind = RESERVED_IN_USE;
		reservation.expires_tick = pkt->tick + HOST_RESERVATION_TICKS;
	}
	weft_reservation_write(&reply, &reservation);

	/* Without ports only one flow can reach this peer, and the host's displaces a pod's. */
	if (!proto_has_ports(reply.proto) && !is_icmp(head) && !skb->ingress_ifindex)
		weft_conn_remove(&reply, REMOVE_ALWAYS);
	return false;
}
