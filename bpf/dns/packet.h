/* What the inspection of a query and that of an answer have in common. */
#pragma once

#include "bpf/base/report.h"
#include "bpf/dns/grants.h"
#include "bpf/dns/match.h"
#include "bpf/net/gateway.h"

/* Reading stops this often for one packet, at most: once for each message, or batch of addresses.
 */
#define DNS_EVENTS_MAX 128

WEFT_INLINE __u64 flow_id_of(__u64 salt, const struct ip_addr *resolver, __u32 ports, __u8 proto)
{
	return name_mix(name_mix_addr(salt, resolver), ports | (__u64)proto << 32) | 1;
}

/* Fills the work for a DNS packet of a local pod. Returns whether the packet needs to be read. */
SUBPROG weft_dns_begin(struct __sk_buff *skb)
{
	const struct name_settings *settings = name_settings();
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	const struct endpoint_value *pod;
	const struct headers *head;
	struct tuple tuple;
	__u32 end;

	if (!pkt || !work || !settings)
		return false;
	head = &pkt->head;
	if (pkt->conn.flags & CONN_REPLY)
		tuple_reverse(&tuple, &pkt->conn.out);
	else
		tuple = head->key.tuple;
	pod = source_pod_find(&tuple.saddr);
	if (!pod || !proto_has_ports(head->key.proto) ||
	    !(settings->learn_always || pod->flags & (ENDPOINT_NAME_RULES | ENDPOINT_DNS_RULES)))
		return false;
	work->pod = *pod;
	work->tick = pkt->tick;
	work->salt = settings->salt;
	work->grace_ticks = settings->grace_ticks;
	work->flow_id = flow_id_of(settings->salt, &tuple.daddr,
				   tuple.sport | (__u32)tuple.dport << 16, head->key.proto);
	work->stream_id = work->flow_id;
	work->refusal = REFUSE_SILENTLY;
	end = skb->gso_size ? skb->len : min_branchless(skb->len, head->l3_off + head->ip_size);
	work->input.end = end;
	work->input.off = min_branchless(head->payload_off, end);
	work->input.count = 0;
	return true;
}

/* Whether the address that the pod sends to is that of a resolver which everyone trusts. */
WEFT_INLINE bool resolver_is_listed(const struct ip_addr *addr, __be16 port, __u8 conn_flags)
{
	const __u32 *kind = bpf_map_lookup_elem(&weft_resolvers, addr);

	return kind && port == bpf_htons(DNS_PORT) &&
	       (*kind == RESOLVER_SERVICE || !(conn_flags & CONN_SERVICE));
}

/* The size of a UDP datagram's payload, as its header gives it. */
WEFT_INLINE __u32 datagram_size(struct __sk_buff *skb, const struct headers *head)
{
	__u8 length[2];

	if (bpf_skb_load_bytes(skb, head->l4_off + offsetof(struct udphdr, len), length, 2) ||
	    load_be16(length) < sizeof(struct udphdr))
		return 0;
	return load_be16(length) - sizeof(struct udphdr);
}

/* Puts the question in lower case, and its id in work->digest.hash. False if it has no id. */
WEFT_INLINE bool question_settle(struct dns_work *work, struct dns_reader *reader)
{
	bool is_plain;

	work->digest.hash = work->salt;
	is_plain = weft_name_settle(reader, &work->digest);
	work->digest.hash |= 1;
	return is_plain;
}

/* ---- Matching an answer to its query, over UDP ---- */

#define QUERY_HASHES 3

WEFT_INLINE __u64 query_fingerprint(const struct dns_work *work, const struct dns_reader *reader)
{
	return name_mix(work->digest.hash ^ work->flow_id, reader->id);
}

WEFT_INLINE __u16 *query_stamp(struct recent_queries *recent, __u64 fingerprint, const int nth)
{
	__u64 index = (fingerprint >> 16 * nth & 0xffff) * QUERY_STAMPS >> 16;

	return &recent->stamp[verifier_bound(index + 1, QUERY_STAMPS) - 1];
}

/* The top bit tells a stamp from a slot that was never written. */
WEFT_INLINE __u16 stamp_of(__u32 tick)
{
	return tick | 0x8000;
}

SUBPROG weft_query_remember(const struct dns_reader *reader)
{
	struct dns_work *work = dns_work();
	struct recent_queries *recent;

	if (!work || !reader || !(recent = entry_get(&weft_queries, pod_key(work, 0), &zeroes)))
		return 0;
	for (int i = 0; i < QUERY_HASHES; i++)
		*query_stamp(recent, query_fingerprint(work, reader), i) = stamp_of(work->tick);
	return 0;
}

/* Whether the pod has lately sent a query with this tuple, id and name. */
SUBPROG weft_query_was_sent(const struct dns_reader *reader)
{
	struct dns_work *work = dns_work();
	struct recent_queries *recent;

	if (!work || !reader || !(recent = bpf_map_lookup_elem(&weft_queries, pod_key(work, 0))))
		return false;
	for (int i = 0; i < QUERY_HASHES; i++) {
		__u16 stamp = *query_stamp(recent, query_fingerprint(work, reader), i);

		/* Another CPU may already be in the next tick. */
		if (!stamp || ((work->tick + 1 - stamp) & 0x7fff) > QUERY_TICKS)
			return false;
	}
	return true;
}

/* ---- Streams ---- */

WEFT_INLINE struct dns_stream *stream_find(struct dns_work *work)
{
	return bpf_map_lookup_elem(&weft_streams, pod_key(work, work->stream_id));
}

/* Starts the stream of work->stream_id afresh. */
SUBPROG weft_stream_open(__u32 start)
{
	struct dns_work *work = dns_work();
	struct dns_stream *stream;

	if (!work || !weft_stream_keep(true))
		return 0;
	bpf_map_delete_elem(&weft_streams, pod_key(work, work->stream_id));
	stream = entry_get(&weft_streams, &work->key, &zeroes);
	if (!stream)
		return dns_count(NAME_NO_ROOM);
	stream->start = start;
	stream->query_next = start + 1;
	reader_begin_stream(&stream->queries, false);
	reader_begin_stream(&stream->answers, true);
	return 0;
}

SUBPROG weft_stream_close(void)
{
	struct dns_work *work = dns_work();

	if (work && !bpf_map_delete_elem(&weft_streams, pod_key(work, work->stream_id)))
		weft_stream_keep(false);
	return 0;
}

#define STREAM_QUERIES 1
#define STREAM_ANSWERS 2

/* Only one CPU at a time may read a direction. No lock can be held across the calls of that. */
WEFT_INLINE bool stream_acquire(struct dns_stream *stream, const __u32 direction)
{
	__u32 was;

	bpf_spin_lock(&stream->lock);
	was = stream->busy;
	stream->busy = was | direction;
	bpf_spin_unlock(&stream->lock);
	return !(was & direction);
}

WEFT_INLINE void stream_release(struct dns_stream *stream, const __u32 direction)
{
	bpf_spin_lock(&stream->lock);
	stream->busy &= ~direction;
	bpf_spin_unlock(&stream->lock);
}
