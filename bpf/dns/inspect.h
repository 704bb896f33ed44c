/* Where packets enter policy by name. weft/names.h has the design. */
#pragma once

#include "bpf/dns/answer.h"
#include "bpf/dns/query.h"
#include "bpf/dns/refuse.h"

/* For an allowed packet, before it is translated. Returns 0 or a drop. */
WEFT_INLINE int dns_inspect(struct __sk_buff *skb, const struct packet *pkt, const enum hook hook)
{
	int why = 0;

	if (!is_dns(pkt))
		return 0;
	/* The host's stack sends to a pod by its veth, so to_uplink() is spared the parser. */
	if (pkt->conn.flags & CONN_REPLY)
		why = hook != HOOK_TO_UPLINK && pkt->conn.via == VIA_POD ? weft_dns_answer(skb) : 0;
	else if (hook == HOOK_FROM_POD)
		why = weft_dns_query(skb);
	if (!why)
		weft_report_dns(skb);
	return why;
}

WEFT_INLINE bool is_dns_drop(int why)
{
	return why == DROP_DNS_QUERY_DENIED || why == DROP_DNS_UNREADABLE;
}
