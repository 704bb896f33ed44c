/* Destination NAT: the step that takes a flow in pkt->flow from a frontend to a backend. */
#pragma once

#include "bpf/base/packet.h"
#include "bpf/service/select.h"

/* A pod's traffic to another node's NodePort is translated on this node, which saves a hop. */
WEFT_INLINE bool flow_find_frontend(const struct flow *flow, struct frontend_value *out)
{
	const struct tuple *tuple = &flow->key.tuple;

	if (flow->client.flags & ENDPOINT_NO_SERVICES)
		return false;
	return frontend_find(out, &tuple->daddr, tuple->dport, flow->key.proto,
			     scope_is_pod(flow->key.scope));
}

/*
 * If the destination is a frontend, replaces it with a backend. A pod or the host gets a random
 * backend. A client from outside gets one by consistent hashing, so that every node picks the same.
 */
SUBPROG weft_flow_dnat(void)
{
	struct packet *pkt = packet_state();
	struct frontend_value frontend;
	struct service_client client;
	struct affinity_value backend;
	struct flow *flow;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	if (!flow_find_frontend(flow, &frontend))
		return 0;
	flow->frontend_flags = frontend.flags;
	flow->orig.flags |= CONN_SERVICE;
	if (is_midstream(&pkt->head))
		return DROP_CONNECTION_NOT_FOUND;

	client.addr = flow->key.tuple.saddr;
	client.outside = flow_is_from_outside(flow);
	client.consistent = client.outside;
	client.hash = client.outside ? backend_hash(&client.addr, flow->key.tuple.sport)
				     : bpf_get_prandom_u32();
	why = service_choose(&backend, &frontend, &client);
	if (why)
		return why;
	flow->orig.out.daddr = backend.addr;
	flow->orig.out.dport = backend.port;
	return 0;
}

/* Whether the Service tables still lead from the flow's key to its translated destination. */
SUBPROG weft_flow_dnat_is_valid(void)
{
	struct packet *pkt = packet_state();
	struct frontend_value frontend;
	const struct flow *flow;

	if (!pkt)
		return false;
	flow = &pkt->flow;
	if (!flow_find_frontend(flow, &frontend))
		return !(flow->orig.flags & CONN_SERVICE);
	return flow->orig.flags & CONN_SERVICE &&
	       frontend_admits(&frontend, &flow->key.tuple.saddr) &&
	       backend_keeps_flows(&frontend, flow_is_from_outside(flow), &flow->orig.out.daddr,
				   flow->orig.out.dport);
}
