/*
 * Fragments that arrive before the first have no ports, so they cannot be translated. A copy of
 * each is saved. If the first then turns out to need translation, it passes the hook again,
 * followed by the copies.
 */
#pragma once

#include "bpf/base/packet.h"
#include "bpf/conntrack/quota.h"
#include "bpf/net/parse.h"

WEFT_INLINE struct fragment_key fragment_key_of(const struct headers *head)
{
	return (struct fragment_key){
		.saddr = head->key.tuple.saddr,
		.daddr = head->key.tuple.daddr,
		.id = head->fragment_id,
		.scope = head->key.scope,
	};
}

WEFT_INLINE __u32 fragment_sender(const struct conn_key *key)
{
	__u32 sender = sender_of(key, route_find(&key->tuple.saddr).kind);

	barrier_var(sender); /* Linux 6.1 does not know the bounds of a remainder */
	return sender % SENDERS;
}

/* Each sender has its own ring of copies, so it overwrites nobody else's. False if it fails. */
SUBPROG weft_fragment_save(struct __sk_buff *skb)
{
	struct conn_usage *usage = usage_get();
	const struct packet *pkt = packet_state();
	struct fragment_copy *copy;
	__u32 sender, slot;
	__u64 size;

	if (!pkt || !usage || pkt->head.ip_size > FRAGMENT_COPY_SIZE)
		return false;
	sender = fragment_sender(&pkt->head.key);
	slot = sender * FRAGMENT_COPIES + usage->fragment_copies[sender]++ % FRAGMENT_COPIES;
	bpf_map_update_elem(&weft_frag_copy, &slot, &zeroes.copy, BPF_NOEXIST);
	copy = bpf_map_lookup_elem(&weft_frag_copy, &slot);
	if (!copy)
		return false;
	copy->key = fragment_key_of(&pkt->head);
	copy->seen_tick = pkt->tick;
	copy->header_size = pkt->head.payload_off - pkt->head.l3_off;
	copy->offset = fragment_offset(skb, &pkt->head);
	size = verifier_bound(pkt->head.ip_size, FRAGMENT_COPY_SIZE);
	copy->size = bpf_skb_load_bytes(skb, pkt->head.l3_off, copy->bytes, size) ? 0 : size;
	return copy->size != 0;
}

/* The copy in a slot, if it is a recent one of this datagram. */
WEFT_INLINE const struct fragment_copy *fragment_copy_find(__u32 slot,
							   const struct fragment_key *key)
{
	const struct fragment_copy *copy = bpf_map_lookup_elem(&weft_frag_copy, &slot);

	if (!copy || !copy->size || tick_now() - copy->seen_tick > FRAGMENT_TICKS ||
	    copy->key.id != key->id || copy->key.scope != key->scope ||
	    !addr_equal(&copy->key.saddr, &key->saddr) ||
	    !addr_equal(&copy->key.daddr, &key->daddr))
		return NULL;
	return copy;
}

/* What a replay needs. An egress hook runs again inside it, and overwrites the packet's state. */
struct replay {
	struct fragment_key key;
	__u32 first_slot;
	__u32 l3_off;
	__u32 flags; /* for bpf_clone_redirect() */
};

/* If a slot has a fragment of this datagram, copies it into the skb and sends a clone. */
SUBPROG weft_fragment_replay_one(struct __sk_buff *skb, const struct replay *replay, __u32 index)
{
	const struct fragment_copy *copy;
	__u32 slot;

	if (!replay)
		return 0;
	slot = replay->first_slot + index;
	copy = fragment_copy_find(slot, &replay->key);
	if (!copy)
		return 0;
	if (!bpf_skb_change_tail(skb, replay->l3_off + copy->size, 0) &&
	    !bpf_skb_store_bytes(skb, replay->l3_off, copy->bytes,
				 verifier_bound(copy->size, FRAGMENT_COPY_SIZE),
				 BPF_F_RECOMPUTE_CSUM))
		bpf_clone_redirect(skb, skb->ifindex, replay->flags);
	bpf_map_delete_elem(&weft_frag_copy, &slot);
	return 0;
}

/* A clone loses the tunnel's key, so this mark says that its sender has been checked. */
WEFT_INLINE __u32 replayed_mark(const struct node_state *node)
{
	return ~node->handled_mark;
}

/* Replays a first fragment that came late, and then the saved ones. This consumes the skb. */
SUBPROG weft_fragment_replay(struct __sk_buff *skb)
{
	const struct node_state *node = node_get();
	const struct packet *pkt = packet_state();
	struct replay replay;

	if (!pkt || !node)
		return DROP_IMPOSSIBLE;
	replay = (struct replay){
		.key = fragment_key_of(&pkt->head),
		.first_slot = fragment_sender(&pkt->head.key) * FRAGMENT_COPIES,
		.l3_off = pkt->head.l3_off,
		.flags = pkt->hook < HOOK_TO_POD ? BPF_F_INGRESS : 0,
	};
	if (pkt->hook == HOOK_FROM_TUNNEL)
		skb->mark = replayed_mark(node);
	bpf_clone_redirect(skb, skb->ifindex, replay.flags);
	for (__u32 index = 0; index < FRAGMENT_COPIES; index++)
		weft_fragment_replay_one(skb, &replay, index);
	return OUTCOME_CONSUMED;
}
