/*
 * A pod's query: remembering it for its answer, and holding it to the names that the pod may ask
 * for. Where that filter applies, whatever cannot be read exactly as the resolver will read it is
 * dropped. Start at weft_dns_query().
 */
#pragma once

#include "bpf/dns/packet.h"

#define TCP_URG 0x20
#define SEGMENT_HASHED_MAX 4096

/* Whether only rules that name the allowed queries let this flow pass. */
SUBPROG weft_query_is_filtered(void)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();

	if (!pkt || !work || !(pkt->conn.flags & CONN_DNS_RULE) ||
	    !(work->pod.flags & ENDPOINT_DNS_FILTER))
		return false;
	rule_key_fill(&work->trial.key, work->pod.egress_set, &pkt->conn.out.daddr,
		      pkt->head.key.proto, pkt->conn.out.dport);
	weft_trial_automaton();
	return weft_trial_verdict(VARIANT_UNFILTERED) > VERDICT_AUDIT;
}

SUBPROG weft_name_may_be_asked(const struct dns_name *name)
{
	struct dns_work *work = dns_work();

	if (!work)
		return false;
	work->trial.excluded = work->trial.pattern = 0;
	work->trial.required = MATCH_QUERY;
	work->trial.decision = DECISION(VERDICT_ISOLATED, 0);
	weft_trial_matches(weft_name_walk(name, work->trial.automaton));
	return DECISION_VERDICT(work->trial.decision) <= VERDICT_AUDIT;
}

/* Reads up to the next question, and counts it as allowed or refused. Returns the event. */
SUBPROG weft_query_event(struct __sk_buff *skb, struct dns_reader *reader)
{
	struct dns_work *work = dns_work();
	__u64 slot, start;
	int event;

	if (!work || !reader)
		return READ_MALFORMED;
	start = work->input.off + reader->skip + 2 * reader->is_stream;
	event = weft_dns_read(skb, reader, &work->input);
	if (event != READ_QUESTION)
		return event;
	if (question_settle(work, reader) &&
	    (!work->is_filtered || weft_name_may_be_asked(&reader->name))) {
		work->allowed++;
		return event;
	}
	slot = work->refused++;
	barrier_var(slot);
	work->refused_off[slot % REFUSED_MAX] = start;
	return event;
}

WEFT_INLINE int query_datagram(struct __sk_buff *skb, const struct packet *pkt,
			       struct dns_work *work)
{
	/* The rest of the datagram, or the other datagrams of a GSO packet, would go unread. */
	if (work->is_filtered && (pkt->head.traits & TRAIT_FRAGMENT || skb->gso_size))
		return DROP_DNS_UNREADABLE;
	if (!(pkt->head.traits & TRAIT_LATER_FRAGMENT) &&
	    !reader_begin_datagram(&work->datagram, false, datagram_size(skb, &pkt->head)))
		weft_query_event(skb, &work->datagram);
	if (work->allowed)
		return weft_query_remember(&work->datagram);
	if (!work->is_filtered)
		return 0;
	if (!work->refused)
		return DROP_DNS_UNREADABLE;
	work->refusal = REFUSE_WITH_ANSWER;
	return DROP_DNS_QUERY_DENIED;
}

/* Mixes a part of the payload into work->digest.hash. Returns whether more follows. */
SUBPROG weft_segment_hash_part(struct __sk_buff *skb, __u32 part)
{
	struct dns_work *work = dns_work();
	__u64 off, size;

	if (!work)
		return false;
	off = work->input.off + part * sizeof(work->name.word);
	size = verifier_bound(work->input.end - off, sizeof(work->name.word));
	__builtin_memset(work->name.word, 0, sizeof(work->name.word));
	bpf_skb_load_bytes(skb, off, work->name.word, size);
	for (int i = 0; i < 32; i++)
		work->digest.hash = name_mix(work->digest.hash, work->name.word[i]);
	return off + size < work->input.end;
}

/*
 * Returns 0 for the next segment of the stream, and OUTCOME_PASS for an exact copy of a recent one.
 * Any other overlap could make the resolver divide the stream into other messages than we did.
 */
SUBPROG weft_segment_place(struct __sk_buff *skb, __u32 seq)
{
	struct dns_work *work = dns_work();
	struct dns_stream *stream;
	__u32 size;

	if (!work || !(stream = stream_find(work)))
		return DROP_DNS_UNREADABLE;
	size = work->input.end - work->input.off;
	if (size > SEGMENT_HASHED_MAX)
		return DROP_DNS_UNREADABLE;
	if ((__s32)(seq - stream->query_next) > 0) {
		work->refusal = REFUSE_SILENTLY;
		return DROP_DNS_UNREADABLE;
	}
	work->digest.hash = name_mix(work->salt, (__u64)size << 32 | seq);
	for (__u32 part = 0; part < SEGMENT_HASHED_MAX / sizeof(work->name.word); part++)
		if (!weft_segment_hash_part(skb, part))
			break;
	if (seq == stream->query_next) {
		stream->segment_hash[stream->segments++ % SEGMENTS_KEPT] = work->digest.hash;
		stream->query_next += size;
		return 0;
	}
	for (int i = 0; i < SEGMENTS_KEPT; i++)
		if (stream->segment_hash[i] == work->digest.hash)
			return OUTCOME_PASS;
	return DROP_DNS_UNREADABLE;
}

SUBPROG weft_segment_read(struct __sk_buff *skb, struct dns_reader *reader)
{
	for (int i = 0; i < DNS_EVENTS_MAX; i++) {
		int event = weft_query_event(skb, reader);

		if (event != READ_QUESTION)
			return event == READ_END;
	}
	return false;
}

WEFT_INLINE int segment_filter(struct __sk_buff *skb, struct dns_work *work,
			       struct dns_stream *stream, __u32 seq)
{
	bool was_idle =
		stream->asked == stream->answered && reader_is_between_messages(&stream->queries);
	int why = weft_segment_place(skb, seq);

	if (why)
		return why == OUTCOME_PASS ? 0 : why;
	if (!weft_segment_read(skb, &stream->queries))
		return DROP_DNS_UNREADABLE;
	stream->asked += work->allowed;
	if (!work->refused)
		return 0;
	/* Only then can the segment itself be turned into the answers. */
	if (was_idle && !work->allowed && work->refused <= REFUSED_MAX &&
	    reader_is_between_messages(&stream->queries))
		work->refusal = REFUSE_WITH_ANSWER;
	return DROP_DNS_QUERY_DENIED;
}

/* For a segment with data. A connection that cannot be followed any more is reset. */
SUBPROG weft_query_segment_filter(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	struct dns_stream *stream;
	int why;

	/* The resolver would take an urgent byte out of the stream. */
	if (!pkt || !work || pkt->head.tcp_flags & (TCP_SYN | TCP_URG))
		return DROP_DNS_UNREADABLE;
	stream = stream_find(work);
	if (stream && !stream_acquire(stream, STREAM_QUERIES))
		return DROP_DNS_UNREADABLE;
	work->refusal = REFUSE_WITH_RESET;
	if (!stream)
		return DROP_DNS_UNREADABLE;
	why = DROP_DNS_UNREADABLE;
	if (stream->is_open && !stream->off_track)
		why = segment_filter(skb, work, stream, bpf_ntohl(pkt->head.tcp_seq));
	stream->off_track |= why && work->refusal != REFUSE_SILENTLY;
	stream_release(stream, STREAM_QUERIES);
	return why;
}

/*
 * Whether the segment may belong to another connection than the stream's, which would let the pod
 * choose where messages seem to start. The tuple may lead to another backend once it has a new
 * entry, and a resolver that uses SYN cookies honours every handshake that it has answered.
 */
WEFT_INLINE bool leaves_stream(const struct packet *pkt, const struct dns_stream *stream)
{
	const struct headers *head = &pkt->head;

	if (head->traits & TRAIT_FRAGMENT || head->tcp_flags & TCP_RST)
		return true;
	if (pkt->conn.phase == PHASE_OPENING)
		return !is_syn(head) || stream->start != bpf_ntohl(head->tcp_seq) ||
		       stream->is_open || stream->has_answers;
	return head->tcp_flags & TCP_ACK && !stream->has_answers &&
	       (!stream->is_open || bpf_ntohl(head->tcp_ack) != stream->answer_next);
}

/* Opens, renews or closes the stream of a pod's segment. */
SUBPROG weft_segment_track(void)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	const struct dns_stream *stream;
	const struct headers *head;

	if (!pkt || !work)
		return 0;
	head = &pkt->head;
	stream = stream_find(work);
	if (stream && !leaves_stream(pkt, stream)) {
		if (work->input.off < work->input.end || head->tcp_flags & TCP_FIN)
			weft_stream_keep(!(head->tcp_flags & TCP_FIN));
		return 0;
	}
	if (is_syn(head) && pkt->conn.phase == PHASE_OPENING && !(head->traits & TRAIT_FRAGMENT))
		return weft_stream_open(bpf_ntohl(head->tcp_seq));
	return stream ? weft_stream_close() : 0;
}

WEFT_INLINE int query_segment(struct __sk_buff *skb, const struct packet *pkt,
			      struct dns_work *work)
{
	const struct headers *head;
	struct dns_stream *stream;

	head = &pkt->head;
	if (!(pkt->conn.flags & CONN_DNS_RULE) &&
	    !resolver_is_listed(&head->key.tuple.daddr, head->key.tuple.dport, pkt->conn.flags))
		return 0;
	weft_segment_track();
	if (head->traits & TRAIT_FRAGMENT)
		return work->is_filtered ? DROP_DNS_UNREADABLE : 0;
	if (work->input.off == work->input.end)
		return 0;
	if (work->is_filtered)
		return weft_query_segment_filter(skb);
	stream = stream_find(work);
	if (stream)
		stream->off_track = true;
	if (!(work->pod.flags & ENDPOINT_NAME_RULES) ||
	    (stream && (stream->is_open || is_syn(head))))
		return 0;
	/* The answer could not be read, so the client had better connect again. */
	work->refusal = REFUSE_WITH_RESET;
	return DROP_DNS_UNREADABLE;
}

/* For a packet that a pod sends in the original direction. */
SUBPROG weft_dns_query(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();

	if (!pkt || !work)
		return DROP_IMPOSSIBLE;
	if (!weft_dns_begin(skb))
		return 0;
	work->allowed = work->refused = 0;
	work->is_filtered = weft_query_is_filtered();
	if (pkt->head.key.proto == IPPROTO_TCP)
		return query_segment(skb, pkt, work);
	if (pkt->head.key.proto == IPPROTO_UDP)
		return query_datagram(skb, pkt, work);
	return work->is_filtered ? DROP_DNS_UNREADABLE : 0;
}
