/* Learning from an answer that is about to be delivered to a pod. Start at weft_dns_answer(). */
#pragma once

#include "bpf/dns/packet.h"
#include "bpf/net/parse.h"

/* Whether to believe the resolver at all. Sets work->is_trusted. */
SUBPROG weft_resolver_check(void)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	const struct tuple *in;

	if (!pkt || !work)
		return false;
	work->is_trusted =
		resolver_is_listed(&pkt->conn.out.saddr, pkt->conn.out.sport, pkt->conn.flags);
	if (work->is_trusted || !(pkt->conn.flags & CONN_DNS_RULE))
		return work->is_trusted;
	in = &pkt->head.key.tuple;
	rule_key_fill(&work->trial.key, work->pod.egress_set, &in->saddr, pkt->head.key.proto,
		      in->sport);
	work->is_trusted = weft_trial_verdict(VARIANT_CLUSTER_RESOLVERS) == VERDICT_ALLOW;
	return true;
}

/* Settles the question, and checks once for each message that the pod has asked it. */
SUBPROG weft_answer_is_wanted(struct dns_reader *reader)
{
	struct dns_work *work = dns_work();

	if (!work || !reader)
		return false;
	if (!question_settle(work, reader))
		return dns_count(NAME_MALFORMED);
	if (!work->is_solicited && !weft_query_was_sent(reader))
		return dns_count(NAME_UNSOLICITED);
	work->is_solicited = true;
	return true;
}

/* Returns whether another address follows. */
SUBPROG weft_learn_address(__u32 index, __u32 expires_tick)
{
	struct dns_work *work = dns_work();
	__u64 slot = index;

	barrier_var(slot);
	if (!work)
		return false;
	work->grant.addr = work->input.addr[slot % DNS_BATCH];
	work->grant.expires_tick = expires_tick;
	weft_grant_put(address_bucket(work->salt, &work->grant.addr));
	return index + 1 < work->input.count;
}

/* Stores the question's name, and prepares work->grant for its addresses. */
SUBPROG weft_learn_name(const struct dns_reader *reader)
{
	struct dns_work *work = dns_work();

	if (!work || !reader)
		return false;
	work->grant = (struct grant){
		.id = work->digest.hash,
		/* A tick is 1.074 s, and the present one may be nearly over. */
		.expires_tick = work->tick + (reader->ttl * 954 >> 10) + 1 + work->grace_ticks,
		.trusted = work->is_trusted,
	};
	if (work->pod.flags & ENDPOINT_NAME_RULES) {
		weft_trial_automaton();
		work->grant.matched = weft_name_walk(&reader->name, work->trial.automaton);
	}
	if (!weft_name_keep())
		return false;
	if (bpf_map_lookup_elem(&weft_names, pod_key(work, work->grant.id)))
		return true;
	work->name = reader->name;
	if (!entry_get(&weft_names, &work->key, &work->name))
		return dns_count(NAME_NO_ROOM);
	return true;
}

/* Grants the addresses that have been read so far. */
SUBPROG weft_learn(struct dns_reader *reader)
{
	struct dns_work *work = dns_work();
	__u32 expires_tick;

	if (!work || !work->input.count)
		return 0;
	if (weft_answer_is_wanted(reader) && weft_learn_name(reader)) {
		expires_tick = work->grant.expires_tick;
		for (__u32 i = 0; i < DNS_BATCH; i++)
			if (!weft_learn_address(i, expires_tick))
				break;
		dns_count(NAME_LEARNED);
	}
	work->input.count = 0;
	return 0;
}

/* ---- CoreDNS's autopath ---- */

/* Compares a byte of the question with the alias in work->bytes, or with the cluster's domain. */
SUBPROG weft_alias_byte(const struct dns_name *name, __u32 index)
{
	const struct name_settings *settings = name_settings();
	struct dns_work *work = dns_work();
	__u64 at = index, in_domain;
	__u8 byte, other;

	barrier_var(at);
	if (!name || !work || !settings)
		return false;
	byte = name->text[at & 0xff];
	in_domain = at + settings->domain_size - name->size;
	if (in_domain < settings->domain_size &&
	    byte != (__u8)settings->domain[in_domain % NAME_DOMAIN_MAX])
		return false;
	if (index + 1 >= work->input.alias_size)
		return true;
	other = work->bytes[(at + 1) & 0xff];
	if (index + 1 != work->alias_label)
		return byte != '.' && byte == (other >= 'A' && other <= 'Z' ? other | 0x20 : other);
	work->alias_label += other + 1;
	return byte == '.' && other <= DNS_LABEL_MAX;
}

/*
 * Asked for NAME with a search suffix, autopath answers with a CNAME to NAME. Only then does the
 * alias stand for the question: if any target did, a hostile zone could claim any name.
 */
SUBPROG weft_answer_alias(struct __sk_buff *skb, struct dns_reader *reader)
{
	const struct name_settings *settings = name_settings();
	struct dns_work *work = dns_work();
	__u64 size;

	if (!work || !reader || !settings || !settings->domain_size)
		return 0;
	size = work->input.alias_size;
	if (size < 3 || size - 2 + settings->domain_size > reader->name.size ||
	    reader->name.text[(size - 2) & 0xff] != '.' ||
	    work->input.off + size > work->input.end ||
	    bpf_skb_load_bytes(skb, work->input.off, work->bytes, verifier_bound(size, 256)) ||
	    work->bytes[(size - 1) & 0xff] || !weft_answer_is_wanted(reader))
		return 0;
	work->alias_label = work->bytes[0] + 1;
	for (__u32 i = 0; i < NAME_TEXT_MAX; i++) {
		if (!weft_alias_byte(&reader->name, i))
			return 0;
		if (i + 1 == reader->name.size)
			break;
	}
	reader->name.size = work->input.alias_size - 2;
	/* This counts the labels that remain. */
	question_settle(work, reader);
	reader->labels = work->digest.dots + 1;
	return 0;
}

/* ---- Packets ---- */

/* Reads up to an event, acts on it, and returns it. */
SUBPROG weft_answer_event(struct __sk_buff *skb, struct dns_reader *reader)
{
	struct dns_work *work = dns_work();
	int event;

	if (!work)
		return READ_END;
	event = weft_dns_read(skb, reader, &work->input);
	if (event == READ_MALFORMED) {
		work->input.count = 0;
		dns_count(NAME_MALFORMED);
	} else if (event == READ_ALIAS) {
		weft_answer_alias(skb, reader);
	} else if (event != READ_ON) {
		/* At the end of a packet too, since the addresses cannot wait for the next. */
		weft_learn(reader);
	}
	work->messages += event == READ_ANSWERS || event == READ_MALFORMED;
	return event;
}

/* Returns whether it has read all of the input. work->messages counts the messages. */
SUBPROG weft_answer_read(struct __sk_buff *skb, struct dns_reader *reader)
{
	for (int i = 0; i < DNS_EVENTS_MAX; i++)
		if (weft_answer_event(skb, reader) == READ_END)
			return true;
	return dns_count(NAME_INCOMPLETE);
}

/* Reads the new part of a segment or a fragment. False if there is a gap before it. */
WEFT_INLINE bool stream_read_answers(struct __sk_buff *skb, struct dns_work *work,
				     struct dns_stream *stream, __u32 position)
{
	__u32 size = work->input.end - work->input.off;
	__s32 seen;

	if (!stream_acquire(stream, STREAM_ANSWERS))
		return false;
	seen = stream->answer_next - position;
	if (seen >= 0 && (__u32)seen < size) {
		work->input.off += seen;
		work->messages = 0;
		stream->answer_next = position + size;
		stream->has_answers = true;
		if (!weft_answer_read(skb, &stream->answers))
			stream->is_open = false;
		stream->answered += work->messages;
	}
	stream_release(stream, STREAM_ANSWERS);
	return seen >= 0;
}

/*
 * A pod with rules by name must not get ahead of the reader, so a segment that comes early is
 * dropped, and the resolver sends it again. A stream that was lost is never picked up again,
 * because the data of a record could pass for the start of a message.
 */
WEFT_INLINE int answer_segment(struct __sk_buff *skb, const struct packet *pkt,
			       struct dns_work *work)
{
	const struct headers *head;
	struct dns_stream *stream;
	__u32 seq;

	head = &pkt->head;
	seq = bpf_ntohl(head->tcp_seq) + !!(head->tcp_flags & TCP_SYN);
	stream = stream_find(work);
	if (stream && head->tcp_flags & TCP_SYN && !stream->is_open && !stream->has_answers &&
	    (stream->off_track || bpf_ntohl(head->tcp_ack) == stream->query_next)) {
		stream->answer_next = seq;
		stream->is_open = true;
	}
	if (!stream || !stream->is_open || head->traits & TRAIT_FRAGMENT)
		return work->input.off < work->input.end ? dns_count(NAME_INCOMPLETE) : 0;
	work->is_solicited = true;
	if (work->input.off < work->input.end && !stream_read_answers(skb, work, stream, seq))
		return work->pod.flags & ENDPOINT_NAME_RULES ? DROP_DNS_UNREADABLE
							     : dns_count(NAME_INCOMPLETE);
	if (head->tcp_flags & (TCP_FIN | TCP_RST) && (__s32)(stream->answer_next - seq) >= 0)
		weft_stream_close();
	return 0;
}

/* Returns 0 at the answer's end, OUTCOME_AGAIN before it, and OUTCOME_ABSENT after a gap. */
WEFT_INLINE int stream_read_fragment(struct __sk_buff *skb, struct dns_work *work,
				     struct dns_stream *stream, __u32 position)
{
	work->is_solicited = stream->is_open;
	if (!stream_read_answers(skb, work, stream, position))
		return OUTCOME_ABSENT;
	stream->is_open = work->is_solicited;
	if (stream->answers.field != FIELD_NONE)
		return OUTCOME_AGAIN;
	return weft_stream_close();
}

WEFT_INLINE int answer_fragment(struct __sk_buff *skb, const struct packet *pkt,
				struct dns_work *work)
{
	__u32 position = sizeof(struct udphdr);
	struct dns_stream *stream;

	work->stream_id = name_mix(work->flow_id, pkt->head.fragment_id) | 1;
	if (pkt->head.traits & TRAIT_FIRST_FRAGMENT)
		weft_stream_open(0);
	else
		position = fragment_offset(skb, &pkt->head);
	stream = stream_find(work);
	if (!stream)
		return 0;
	if (pkt->head.traits & TRAIT_FIRST_FRAGMENT) {
		stream->answer_next = position;
		reader_begin_datagram(&stream->answers, true, datagram_size(skb, &pkt->head));
	}
	return stream_read_fragment(skb, work, stream, position);
}

/* For a reply whose client is a local pod. Returns a drop, or as stream_read_fragment() does. */
SUBPROG weft_dns_answer(struct __sk_buff *skb)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	__u32 size;

	if (!pkt || !work || !weft_dns_begin(skb))
		return 0;
	if (!weft_resolver_check())
		return work->input.off < work->input.end ? dns_count(NAME_UNTRUSTED) : 0;
	if (pkt->head.key.proto == IPPROTO_TCP)
		return answer_segment(skb, pkt, work);
	if (pkt->head.key.proto != IPPROTO_UDP)
		return 0;
	if (pkt->head.traits & TRAIT_FRAGMENT)
		return answer_fragment(skb, pkt, work);
	work->is_solicited = false;
	size = datagram_size(skb, &pkt->head);
	if (size > work->input.end - work->input.off ||
	    reader_begin_datagram(&work->datagram, true, size))
		return dns_count(NAME_MALFORMED);
	weft_answer_read(skb, &work->datagram);
	return 0;
}
