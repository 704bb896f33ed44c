/*
 * Reporting connections that the host's stack dropped, as AKS's IMDS restriction does. Weft hands a
 * pod's packets for a link-local address to the stack, and does not see what netfilter does there.
 * But whatever the stack sends on gets a second entry, and what it accepts gets an answer.
 *
 * Other ranges are left out, because netfilter may translate those, which hides the second entry.
 */
#pragma once

#include "bpf/conntrack/entry.h"

WEFT_INLINE bool is_link_local_in_either_family(const struct ip_addr *addr)
{
	if (addr_is_v4(addr))
		return (addr->word[3] & bpf_htonl(0xffff0000)) == bpf_htonl(0xa9fe0000);
	return is_link_local(addr);
}

WEFT_INLINE bool host_has_dropped(const struct conn_key *key, const struct conn_value *orig)
{
	struct conn_key onward = { .tuple = orig->out, .proto = key->proto, .scope = SCOPE_HOST };

	return orig->phase == PHASE_OPENING && orig->sent & SENT_SYN && orig->via == VIA_STACK &&
	       scope_is_pod(key->scope) && is_link_local_in_either_family(&orig->out.daddr) &&
	       !bpf_map_lookup_elem(&weft_conns, &onward);
}

/* Counts the SYNs that have vanished since the last call, and sends one event for them. */
WEFT_INLINE void host_drops_report(const struct conn_key *key, const struct conn_value *orig,
				   struct conn_value *reply)
{
	__u32 packets = orig->packets - reply->reply.host_drops;
	struct counters *counters = counters_get();
	struct flow_event event = {};

	if (!counters || !packets || !host_has_dropped(key, orig))
		return;
	reply->reply.host_drops += packets;
	event_describe_conn(&event, EVENT_DROP, key, orig, reply);
	event.reason = DROP_DROPPED_BY_HOST;
	event.tcp_flags = TCP_SYN;
	event.time_ns = reply->reply.last_ns;
	event.egress = 0;
	counters->drop_packets[DROP_DROPPED_BY_HOST] += packets;
	counters->drop_bytes[DROP_DROPPED_BY_HOST] += orig->bytes / orig->packets * packets;
	report_send(&event, sizeof(event));
}
