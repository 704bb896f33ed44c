/*
 * Tuples that have no entry in the connection table but are not free: the peer keeps them in
 * TIME_WAIT, or the host is using them. A full set forgets the hold that ends soonest.
 */
#pragma once

#include "bpf/base/maps.h"

/* Linux keeps TIME_WAIT for 60 s, and its timer may be an eighth late. */
#define TIME_WAIT_TICKS 64

WEFT_INLINE __u64 hash_add(__u64 hash, __u32 high, __u32 low)
{
	hash = (hash ^ ((__u64)high << 32 | low)) * 0x9e3779b97f4a7c15ULL;
	return hash ^ hash >> 29;
}

WEFT_INLINE __u64 key_hash(const struct conn_key *key, __u64 seed)
{
	const __u32 *word = (const __u32 *)key;

#pragma unroll
	for (__u32 i = 0; i < sizeof(*key) / sizeof(*word); i += 2)
		seed = hash_add(seed, word[i], word[i + 1]);
	return hash_add(seed, 0, 0);
}

WEFT_INLINE __u16 hold_origin(const struct conn_key *key)
{
	return key_hash(key, 0) >> 32;
}

/* The set for a key, or NULL if it has never been used and is not to be made. */
WEFT_INLINE struct tuple_hold *hold_set(const struct conn_key *reply_key, __u32 *fingerprint,
					const bool make)
{
	const struct conn_usage *usage = usage_get();
	const struct node_state *node = node_get();
	struct hold_block *block;
	__u32 number;
	__u64 hash;

	if (!usage || !node)
		return NULL;
	hash = key_hash(reply_key, node->handled_mark);
	*fingerprint = hash >> 32;
	number = (__u32)hash / HOLD_SETS % hold_blocks(usage->capacity);
	block = bpf_map_lookup_elem(&weft_holds, &number);
	if (!block && make) {
		bpf_map_update_elem(&weft_holds, &number, &zeroes.block, BPF_NOEXIST);
		block = bpf_map_lookup_elem(&weft_holds, &number);
	}
	if (!block)
		return NULL;
	barrier_var(block); /* or clang would add to the pointer before it is checked */
	return block->sets[hash % HOLD_SETS];
}

/* Sets the hold's fingerprint, and stores it. */
STAGE weft_hold_write(const struct conn_key *reply_key, struct tuple_hold *hold)
{
	struct tuple_hold *set;
	__u64 best = 0;

	if (!reply_key || !hold || !(set = hold_set(reply_key, &hold->fingerprint, true)))
		return 0;
#pragma unroll
	for (__u64 way = 0; way < HOLD_WAYS; way++) {
		__u64 rank =
			set[way].fingerprint == hold->fingerprint ? 0 : set[way].expires_tick + 1;

		best = way ? least(best, rank << 3 | way) : rank << 3;
	}
	best &= 7;
	barrier_var(best);
	if (best < HOLD_WAYS)
		set[best] = *hold;
	return 0;
}

/* Returns whether the key is held. */
STAGE weft_hold_read(const struct conn_key *reply_key, struct tuple_hold *out)
{
	const struct tuple_hold *set;
	__u32 fingerprint;

	if (!reply_key || !out || !(set = hold_set(reply_key, &fingerprint, false)))
		return false;
#pragma unroll
	for (int way = 0; way < HOLD_WAYS; way++) {
		if (set[way].fingerprint == fingerprint) {
			*out = set[way];
			return out->expires_tick > tick_now();
		}
	}
	return false;
}

/* As RFC 6191 and Linux decide, except that both numbers must be later, which any peer accepts. */
WEFT_INLINE bool hold_admits(const struct tuple_hold *hold, const struct tuple_hold *syn)
{
	if (hold->origin == syn->origin)
		return true;
	if (hold->kind >= HOLD_HALF_OPEN || syn->kind == HOLD_IN_USE ||
	    (__s32)(syn->seq - hold->seq) <= 0)
		return false;
	return hold->kind != HOLD_TIME_WAIT_TIMESTAMP || syn->kind != HOLD_TIME_WAIT_TIMESTAMP ||
	       (__s32)(syn->timestamp - hold->timestamp) > 0;
}

/*
 * How long after its last SYN-ACK a server may still hold a half-open connection. It resends after
 * 1, 2, 4... seconds, up to an eighth late, so silence for longer means that it gave up, or sent a
 * cookie.
 */
WEFT_INLINE __u64 half_open_ns(const struct conn_value *reply)
{
	__u64 sent = reply->packets < 7 ? reply->packets : 7;

	return NS_PER_SECOND + (NS_PER_SECOND * 9 / 16 << sent);
}
