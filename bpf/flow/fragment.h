/* Fragments. Later ones borrow the ports of the first, and are then packets like any other. */
#pragma once

#include "bpf/flow/create.h"
#include "bpf/flow/fragment_replay.h"

/* A sender's further datagrams in a tick go to a second table, where they push out only their like.
 */
#define FRAGMENTS_PER_TICK 128

WEFT_INLINE bool fragment_is_in_share(const struct packet *pkt)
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

/* If this fails, the rest of the datagram counts as having overtaken its first fragment. */
STAGE weft_fragment_insert(const struct fragment_key *wanted, const struct fragment_value *first)
{
	const struct packet *pkt = packet_state();
	struct fragment_value value;
	struct fragment_key key;

	if (!pkt || !wanted || !first)
		return 0;
	key = *wanted;
	value = *first;
	if (fragment_is_in_share(pkt))
		bpf_map_update_elem(&weft_fragments, &key, &value, BPF_ANY);
	else
		bpf_map_update_elem(&weft_fragments2, &key, &value, BPF_ANY);
	return 0;
}

/* OUTCOME_ABSENT means that this fragment overtook the first. */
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
		pkt->overtaken = recent && !known->has_first;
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
 * A fragment without ports goes on only where no address has to change. That is safe, since it
 * is useless unless policy also admits the first.
 */
STAGE weft_fragment_early(struct __sk_buff *skb)
{
	struct packet *pkt = packet_state();
	const struct tuple *in;
	struct plan *plan;
	int why;

	if (!pkt)
		return DROP_IMPOSSIBLE;
	plan = &pkt->plan;
	in = &pkt->head.key.tuple;
	weft_fragment_keep(skb);
	if (on_uplink(pkt) && !endpoint_find(&in->daddr))
		return OUTCOME_PASS;
	plan_from_packet(skb, pkt);
	plan->key.proto = RULE_PROTO_FRAGMENT;
	why = weft_plan_source();
	if (why)
		return why;
	if (weft_plan_route(skb) || weft_plan_policy() || weft_plan_nat() ||
	    !tuple_equal(&plan->forward.out, in))
		return DROP_FIRST_LOGICAL_DATAGRAM_FRAGMENT_NOT_FOUND;
	conn_copy_way(&pkt->conn, &plan->forward);
	return 0;
}

/* Whether the fragments that came before this first one needed translation too. */
WEFT_INLINE bool fragment_is_stranded(const struct packet *pkt)
{
	const struct tuple *in = &pkt->head.key.tuple;

	return pkt->overtaken && (!addr_equal(&in->saddr, &pkt->conn.out.saddr) ||
				  !addr_equal(&in->daddr, &pkt->conn.out.daddr));
}
