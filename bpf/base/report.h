/* Events for the agent, in a ring buffer that it polls. If that is full, they count as lost. */
#pragma once

#include "bpf/base/maps.h"
#include "bpf/base/packet.h"

#define DROP_REPORTS_PER_TICK 1000
#define DNS_REPORTS_PER_TICK 4000
#define DNS_PORT 53

WEFT_INLINE void report_lost(void)
{
	struct counters *counters = counters_get();

	if (counters)
		counters->events_lost++;
}

WEFT_INLINE void report_send(const void *event, __u64 size)
{
	if (bpf_ringbuf_output(&weft_events, (void *)event, size, BPF_RB_NO_WAKEUP))
		report_lost();
}

WEFT_INLINE void event_describe_conn(struct flow_event *event, enum event_type type,
				     const struct conn_key *key, const struct conn_value *orig,
				     const struct conn_value *reply)
{
	event->type = type;
	event->reason = 0;
	event->flags = orig->flags & ~CONN_KEEPS_SOURCE;
	event->via = orig->via;
	event->tcp_flags = 0;
	event->icmp_type = 0;
	event->icmp_code = 0;
	event->encrypted = orig->encrypted;
	event->start_ns = orig->orig.start_ns;
	event->key = *key;
	event->out = orig->out;
	event->egress = orig->orig.egress;
	event->ingress = orig->orig.ingress;
	event->handshake_us = reply->reply.handshake_us;
	event->packets[0] = orig->packets;
	event->packets[1] = reply->packets;
	event->bytes[0] = orig->bytes;
	event->bytes[1] = reply->bytes;
}

WEFT_INLINE void event_add_headers(struct flow_event *event, const struct headers *head)
{
	event->tcp_flags = head->tcp_flags;
	event->icmp_type = head->icmp_type;
	event->icmp_code = head->icmp_code;
}

WEFT_INLINE void event_describe_packet(struct flow_event *event, enum event_type type,
				       const struct __sk_buff *skb, const struct packet *pkt)
{
	__builtin_memset(event, 0, sizeof(*event));
	event->type = type;
	event->flags = pkt->conn.flags & ~CONN_KEEPS_SOURCE;
	event->via = pkt->conn.via;
	event->encrypted = type != EVENT_DROP && pkt->conn.encrypted;
	event->time_ns = bpf_ktime_get_ns();
	event->start_ns = event->time_ns;
	event->key = pkt->head.key;
	event->out = pkt->conn.out;
	event->packets[0] = 1;
	event->bytes[0] = frame_size(skb, &pkt->head);
	event_add_headers(event, &pkt->head);
}

/* Sends pkt->event with the start of the packet's payload, which must not be empty. */
WEFT_INLINE void report_with_payload(struct __sk_buff *skb, struct packet *pkt)
{
	__u64 size = verifier_bound(skb->len - pkt->head.payload_off, DNS_PAYLOAD_MAX);

	if (!bpf_skb_load_bytes(skb, pkt->head.payload_off, pkt->event.payload, size))
		report_send(&pkt->event, sizeof(pkt->event.flow) + size);
}

WEFT_INLINE void report_drop(struct __sk_buff *skb, struct packet *pkt, __u32 why)
{
	struct counters *counters = counters_get();
	struct flow_event *event = &pkt->event.flow;
	__u64 slot = why;

	barrier_var(slot);
	if (!counters || slot >= DROP_SLOTS)
		return;
	counters->drop_packets[slot]++;
	counters->drop_bytes[slot] += frame_size(skb, &pkt->head);
	if (!weft_rate_allows(RATE_DROP_REPORTS, DROP_REPORTS_PER_TICK)) {
		counters->events_lost++;
		return;
	}
	event_describe_packet(event, EVENT_DROP, skb, pkt);
	event->reason = why;
	if (why == DROP_POLICY_DENIED || why == DROP_POLICY_DENY) {
		event->egress = pkt->egress;
		event->ingress = pkt->ingress;
	}
	if (why == DROP_DNS_QUERY_DENIED)
		report_with_payload(skb, pkt);
	else
		report_send(event, sizeof(*event));
}

WEFT_INLINE bool is_dns(const struct packet *pkt)
{
	const struct tuple *in = &pkt->head.key.tuple;
	const struct tuple *out = &pkt->conn.out;
	const __be16 port = bpf_htons(DNS_PORT);

	if (pkt->conn.flags & CONN_DNS_RULE)
		return true;
	if (pkt->conn.flags & CONN_REPLY)
		return in->sport == port || out->sport == port;
	return in->dport == port || out->dport == port;
}

/* Sends the agent a copy of a pod's DNS message, from which it learns the names of addresses. */
SUBPROG weft_report_dns(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	struct packet *pkt = packet_state();
	const struct headers *head;

	if (!pkt || !node || !(node->flags & NODE_REPORT_DNS))
		return 0;
	head = &pkt->head;
	if ((head->key.proto != IPPROTO_UDP && head->key.proto != IPPROTO_TCP) ||
	    head->traits & TRAIT_LATER_FRAGMENT || skb->len <= head->payload_off ||
	    (!scope_is_pod(head->key.scope) && pkt->conn.via != VIA_POD))
		return 0;
	if (!weft_rate_allows(RATE_DNS_REPORTS, DNS_REPORTS_PER_TICK)) {
		report_lost();
		return 0;
	}

	event_describe_packet(&pkt->event.flow, EVENT_DNS, skb, pkt);
	report_with_payload(skb, pkt);
	return 0;
}
