/* Where packets enter policy by name. weft/names.h has the design. */
#pragma once

#include "bpf/dns/answer.h"
#include "bpf/dns/query.h"
#include "bpf/dns/refuse.h"
#include "bpf/flow/fragment_replay.h"

/*
 * If the slot has the fragment that the answer goes on with, puts it after the packet's `size`
 * bytes and makes it the reader's input. The reader takes its bytes only from a packet.
 */
SUBPROG weft_dns_append_copy(struct __sk_buff *skb, __u32 slot, __u32 position, __u32 size)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	const struct fragment_copy *copy;
	struct fragment_key key;

	if (!pkt || !work)
		return false;
	key = fragment_key_of(&pkt->head);
	copy = fragment_copy_find(slot, &key);
	if (!copy || copy->offset != position || copy->header_size >= copy->size)
		return false;
	work->input.off = size + copy->header_size;
	work->input.end = size + copy->size;
	return !bpf_skb_change_tail(skb, work->input.end, 0) &&
	       !bpf_skb_store_bytes(skb, size, copy->bytes,
				    verifier_bound(copy->size, FRAGMENT_COPY_SIZE), 0);
}

SUBPROG weft_dns_append_next(struct __sk_buff *skb, __u32 size)
{
	const struct packet *pkt = packet_state();
	struct dns_work *work = dns_work();
	const struct dns_stream *stream;
	__u32 first_slot;

	if (!pkt || !work || !(stream = stream_find(work)))
		return false;
	first_slot = fragment_sender(&pkt->head.key) * FRAGMENT_COPIES;
	for (__u32 index = 0; index < FRAGMENT_COPIES; index++)
		if (weft_dns_append_copy(skb, first_slot + index, stream->answer_next, size))
			return true;
	return false;
}

/*
 * A fragment of an answer that comes after a gap is saved, and passes. The pod can use none of them
 * until it has all, so it is enough to read the saved ones before the one that fills the gap
 * passes.
 */
SUBPROG weft_dns_catch_up(struct __sk_buff *skb, int outcome)
{
	struct dns_work *work = dns_work();
	struct dns_stream *stream;
	__u32 size = skb->len;

	if (outcome == OUTCOME_ABSENT && !weft_fragment_save(skb))
		return dns_count(NAME_INCOMPLETE);
	for (int i = 0; work && i < FRAGMENT_COPIES; i++)
		if (!weft_dns_append_next(skb, size) || !(stream = stream_find(work)) ||
		    stream_read_fragment(skb, work, stream, stream->answer_next) != OUTCOME_AGAIN)
			break;
	return skb->len != size && bpf_skb_change_tail(skb, size, 0) ? DROP_DNS_UNREADABLE : 0;
}

WEFT_INLINE int dns_answer(struct __sk_buff *skb)
{
	int why = weft_dns_answer(skb);

	return why == OUTCOME_AGAIN || why == OUTCOME_ABSENT ? weft_dns_catch_up(skb, why) : why;
}

/* For an allowed packet, before it is translated. Returns 0 or a drop. */
WEFT_INLINE int dns_inspect(struct __sk_buff *skb, const struct packet *pkt, const enum hook hook)
{
	int why = 0;

	if (!is_dns(pkt))
		return 0;
	/* The host's stack sends to a pod by its veth, so no answer passes to_uplink(). */
	if (pkt->conn.flags & CONN_REPLY)
		why = hook != HOOK_TO_UPLINK && pkt->conn.via == VIA_POD ? dns_answer(skb) : 0;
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
