/* Asking the tables again about a connection that was opened before they changed. */
#pragma once

#include "bpf/flow/route.h"
#include "bpf/flow/socket_failover.h"

WEFT_INLINE bool nat_address_holds(const struct plan *plan, const struct tuple *out)
{
	const struct gateway_value *gateway;

	if (addr_equal(&out->saddr, &plan->key.tuple.saddr) ||
	    addr_equal(&out->saddr, &plan->key.tuple.daddr) ||
	    route_find(&out->saddr).kind == ROUTE_LOCAL)
		return true;
	gateway = gateway_find(&plan->key.tuple.saddr);
	return gateway && addr_equal(&out->saddr, &gateway->pod);
}

/*
 * Asks the tables about the connection whose key and forward entry are in the plan. OUTCOME_ABSENT
 * means that it leads nowhere now. A drop leaves it in place, so that both directions stop, and
 * go on if the tables allow it again. Only if `choosing` must its backend still be in the Service.
 */
WEFT_INLINE int review(struct __sk_buff *skb, struct packet *pkt, bool choosing)
{
	struct conn_value *forward;
	struct plan *plan;
	__u32 ifindex;
	__u8 via;
	int why;

	plan = &pkt->plan;
	forward = &plan->forward;
	via = forward->via;
	ifindex = forward->ifindex;
	forward->flags &= ~CONN_CAPTURE;

	why = weft_plan_source();
	if (why)
		return scope_is_pod(plan->key.scope) ? OUTCOME_ABSENT : why;
	if (!nat_address_holds(plan, &forward->out) || !backend_holds(skb, choosing))
		return OUTCOME_ABSENT;
	if (via != VIA_UPLINK)
		forward->ifindex = 0;
	why = weft_plan_route(skb);
	if (why)
		return via == VIA_POD ? OUTCOME_ABSENT : why;
	if (forward->via != via || (via == VIA_POD && forward->ifindex != ifindex))
		return OUTCOME_ABSENT;
	return weft_plan_policy();
}
