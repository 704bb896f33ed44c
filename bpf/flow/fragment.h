/*
 * IP fragments, which are never reassembled. The first fragment's ports are stored, and later
 * fragments take them from there and are then handled like any other packet.
 */
#pragma once

#include "bpf/flow/create.h"
#include "bpf/flow/fragment_replay.h"

/*
 * Beyond this rate a sender's datagrams go to a second LRU table, so that a flood evicts only the
 * records of other floods.
 */
#define FRAGMENTS_PER_TICK 128

WEFT_INLINE bool fragment_is_within_rate(const struct packet *pkt)
{
	struct conn_usage *usage = usage_get();
	__u32 *sent;

	if (!usage)
		return true;
	sent = &usage->fragments[fragment_sender(&pkt->head.key)];
	if (*sent - (pkt->tick << 8) > 0xff)
		*sent = pkt->tick << 8;
	if ((*sent & 0xff) >= FRAGMENTS_PER_TICK)
		return false;
	++*sent;
	return true;
}

/* If this fails, the later fragments are treated as if they had arrived before the first. */
SUBPROG weft_fragment_insert(const struct fragment_key *wanted, const struct fragment_value *first)
{
	const struct packet *pkt = packet_state();
	struct fragment_value value;
	struct fragment_key key;

	if (!pkt || !wanted || !first)
		return 0;
	key = *wanted;
	value = *first;
	if (fragment_is_within_rate(pkt))
		bpf_map_update_elem(&weft_fragments, &key, &value, BPF_ANY);
	else
		bpf_map_update_elem(&weft_fragments2, &key, &value, BPF_ANY);
	return 0;
}

/* Stores or recalls the ports. OUTCOME_ABSENT means that the first fragment has not arrived. */
WEFT_INLINE int fragment_match(struct packet *pkt)
{
	struct headers *head = &pkt->head;
	struct fragment_key key = fragment_key_of(head);
	struct fragment_value *known = bpf_map_lookup_elem(&weft_fragments, &key);
	struct fragment_value value = { .seen_tick = pkt->tick };
	bool recent;

	if (!known)
		known = bpf_map_lookup_elem(&weft_fragments2, &key);
	recent = known && pkt->tick - known->seen_tick <= FRAGMENT_TICKS;
	if (head->traits & TRAIT_FIRST_FRAGMENT) {
		pkt->out_of_order = recent && !known->has_first;
		value.sport = head->key.tuple.sport;
		value.dport = head->key.tuple.dport;
		value.proto = head->key.proto;
		value.has_first = true;
	} else if (recent && known->has_first) {
		head->key.tuple.sport = known->sport;
		head->key.tuple.dport = known->dport;
		head->key.proto = known->proto;
		return 0;
	}
	if (known)
		*known = value;
	else
		weft_fragment_insert(&key, &value);
	return value.has_first ? 0 : OUTCOME_ABSENT;
}

/*
 * The ports are not known yet, so the fragment is forwarded only if no address has to change. That
 * is safe, because the datagram cannot be reassembled unless policy also allows its first fragment.
 */
SUBPROG weft_fragment_before_first(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct tuple *in;
	struct flow *flow;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	flow = &pkt->flow;
	in = &pkt->head.key.tuple;
	weft_fragment_save(skb);
	if (on_uplink(pkt) && !endpoint_find(&in->daddr))
		return OUTCOME_PASS;
	flow_from_packet(skb, pkt);
	flow->key.proto = RULE_PROTO_FRAGMENT;
	why = weft_flow_check_source();
	if (why)
		return why;
	if (weft_flow_route(skb) || weft_flow_check_policy() || weft_flow_snat() ||
	    !tuple_equal(&flow->orig.out, in))
		return DROP_FIRST_LOGICAL_DATAGRAM_FRAGMENT_NOT_FOUND;
	conn_copy_forwarding(&pkt->conn, &flow->orig);
	return 0;
}

/* Whether the fragments that came before this first one needed translation too. */
WEFT_INLINE bool fragment_needs_replay(const struct packet *pkt)
{
	const struct tuple *in = &pkt->head.key.tuple;

	return pkt->out_of_order && (!addr_equal(&in->saddr, &pkt->conn.out.saddr) ||
				     !addr_equal(&in->daddr, &pkt->conn.out.daddr));
}
