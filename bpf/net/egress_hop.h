/* The hop between a pod's node and its egress gateway, which weft/egress_gateway.h describes. */
#pragma once

#include "bpf/net/gateway.h"
#include "bpf/net/mss.h"
#include "bpf/net/parse.h"

/* All zeroes if the pod reaches the destination without a gateway. */
WEFT_INLINE struct egress_choice egress_choice_find(__u32 pod_ifindex, const struct ip_addr *daddr)
{
	struct egress_key key = {
		.bits = EGRESS_SOURCE_BITS + ADDR_BITS,
		.source = egress_source(pod_ifindex, addr_family(daddr)),
		.destination = *daddr,
	};
	const struct egress_choice *choice = bpf_map_lookup_elem(&weft_egress, &key);

	return choice ? *choice : (struct egress_choice){};
}

WEFT_INLINE struct egress_exit *egress_exit_find(__u32 id, __be32 gateway)
{
	struct egress_choice key = { id, gateway };

	return bpf_map_lookup_elem(&weft_exits, &key);
}

WEFT_INLINE bool takes_egress_gateway(const struct conn_value *conn)
{
	return has_feature(FEATURE_EGRESS_GATEWAY) && conn->flags & CONN_EGRESS_GATEWAY;
}

WEFT_INLINE bool came_by_egress_hop(const struct packet *pkt)
{
	return has_feature(FEATURE_EGRESS_GATEWAY) && pkt->head.key.scope == SCOPE_TUNNEL &&
	       pkt->egress_id;
}

/* The VNI with which pkt->conn sends the packet. */
WEFT_INLINE __u32 tunnel_vni(const struct packet *pkt)
{
	return takes_egress_gateway(&pkt->conn) ? pkt->egress_id : TUNNEL_VNI;
}

/* Readies a packet that pkt->conn sends over the hop, and sets pkt->egress_id. A probe has its id.
 */
SUBPROG weft_egress_hop_prepare(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct endpoint_value *pod;

	if (!pkt || !has_feature(FEATURE_EGRESS_GATEWAY))
		return DROP_IMPOSSIBLE;
	/* A pod with a VNet address announces too much, and Azure's NAT passes on no ICMP error. */
	clamp_mss(skb, pkt);
	if (pkt->conn.flags & CONN_REPLY) {
		pkt->egress_id = EGRESS_ID_REPLY;
	} else if (!(pkt->conn.flags & CONN_FROM_NODE)) {
		pod = source_pod_find(&pkt->conn.out.saddr);
		pkt->egress_id =
			pod ? egress_choice_find(pod->ifindex, &pkt->conn.out.daddr).id : 0;
	}
	return pkt->egress_id ? 0 : DROP_NO_EGRESS_GATEWAY;
}
