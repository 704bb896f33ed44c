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

WEFT_INLINE __u64 query_fingerprint(const struct dns_work *work, const struct dns_reader *reader)
{
	return name_mix(work->digest.hash ^ work->flow_id, reader->id);
}

WEFT_INLINE __u64 query_bucket(__u64 fingerprint)
{
	return verifier_bound(((fingerprint >> 48) * QUERY_BUCKETS >> 16) + 1, QUERY_BUCKETS) - 1;
}

WEFT_INLINE __u64 query_overflow_page(__u64 fingerprint)
{
	return 1 + (__u32)fingerprint % (QUERY_PAGES - 1);
}

/* Another CPU may already be in the next tick. */
WEFT_INLINE bool query_is_recent(__u64 way, __u32 tick)
{
	return way && (__u16)(tick + 1 - way) <= QUERY_TICKS;
}

/* Returns false if page 0 has no room. */
SUBPROG weft_query_put(__u64 number, __u64 fingerprint)
{
	__u64 bucket = query_bucket(fingerprint), *way;
	struct dns_work *work = dns_work();
	struct query_page *page;
	bool has_room;

	if (!work || !(page = entry_get(&weft_queries, pod_key(work, number), &zeroes)))
		return !dns_count(NAME_NO_ROOM);
	bpf_spin_lock(&page->lock);
	way = &page->way[bucket][page->oldest[bucket] % QUERY_WAYS];
	has_room = number || !query_is_recent(*way, work->tick);
	if (has_room) {
		*way = fingerprint << 16 | (__u16)work->tick;
		page->oldest[bucket]++;
	}
	bpf_spin_unlock(&page->lock);
	return has_room;
}

SUBPROG weft_query_remember(const struct dns_reader *reader)
{
	const struct dns_work *work = dns_work();
	__u64 fingerprint;

	if (!work || !reader)
		return 0;
	fingerprint = query_fingerprint(work, reader);
	if (!weft_query_put(0, fingerprint))
		weft_query_put(query_overflow_page(fingerprint), fingerprint);
	return 0;
}

WEFT_INLINE bool query_find(struct dns_work *work, __u64 number, __u64 fingerprint)
{
	const struct query_page *page = bpf_map_lookup_elem(&weft_queries, pod_key(work, number));
	const __u64 *ways;

	if (!page)
		return false;
	ways = page->way[query_bucket(fingerprint)];
	for (int i = 0; i < QUERY_WAYS; i++) {
		__u64 way = *(volatile const __u64 *)&ways[i];

		if ((way ^ fingerprint << 16) >> 16 == 0 && query_is_recent(way, work->tick))
			return true;
	}
	return false;
}

/* Whether the pod has lately sent a query with this tuple, id and name. */
SUBPROG weft_query_was_sent(const struct dns_reader *reader)
{
	struct dns_work *work = dns_work();
	__u64 fingerprint;

	if (!work || !reader)
		return false;
	fingerprint = query_fingerprint(work, reader);
	return query_find(work, 0, fingerprint) ||
	       query_find(work, query_overflow_page(fingerprint), fingerprint);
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
