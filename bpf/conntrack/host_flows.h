/*
 * The host's own flows have no entries, but share the node's address with masqueraded ones. Its
 * open TCP and UDP sockets can be looked up. Everything else that it uses is noted as a hold: other
 * protocols, flows that netfilter translates, and connections that the peer may keep in TIME_WAIT.
 */
#pragma once

#include "bpf/conntrack/source_port.h"
#include "bpf/net/parse.h"

/* As netfilter keeps a flow of an unknown protocol: ten minutes. */
#define HOST_HOLD_TICKS 560

WEFT_INLINE bool host_flow_has_socket(const struct __sk_buff *skb, const struct headers *head)
{
	return !skb->ingress_ifindex &&
	       (head->key.proto == IPPROTO_TCP || head->key.proto == IPPROTO_UDP);
}

/*
 * For a packet that the host's stack sends by an uplink. Returns whether its flow needs entries,
 * because it must have another source port.
 */
STAGE weft_host_flow(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	const struct packet *pkt = packet_state();
	const struct node_uplink *uplink;
	struct tuple_hold hold = {};
	const struct headers *head;
	struct conn_key reply;

	if (!pkt || !node || !(uplink = uplink_find(node, skb->ifindex)))
		return false;
	head = &pkt->head;
	if (!addr_equal(&head->key.tuple.saddr, addr_like(uplink->addr, &head->key.tuple.saddr)))
		return false;
	tuple_reverse(&reply.tuple, &head->key.tuple);
	reply.proto = head->key.proto;
	reply.scope = SCOPE_UPLINK;
	weft_adopt(&reply);
	if (is_syn(head) && weft_port_is_held(skb, &reply, 0))
		return true;

	hold.origin = hold_origin(&head->key);
	if (head->tcp_flags & TCP_FIN) {
		weft_tcp_describe(skb, &hold);
	} else if (host_flow_has_socket(skb, head) || head->traits & TRAIT_ECHO_REPLY) {
		return false;
	} else {
		hold.kind = HOLD_IN_USE;
		hold.expires_tick = pkt->tick + HOST_HOLD_TICKS;
	}
	weft_hold_write(&reply, &hold);

	/* Without ports, only one flow can have this peer, and the host's comes before a pod's. */
	if (!proto_has_ports(reply.proto) && !is_icmp(head) && !skb->ingress_ifindex)
		weft_retire(&reply, RETIRE_ALWAYS);
	return false;
}
