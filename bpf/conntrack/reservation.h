/*
 * Reservations: tuples that have no connection entry but are not free, because the peer keeps them
 * in TIME_WAIT or the host is using them. A full set drops the reservation that expires first.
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

/*
 * Identifies the client that a tuple was reserved for, by its key before translation. Any other
 * with the same hash may take the tuple too, and a busy node tries 20,000 tuples a second.
 */
WEFT_INLINE __u32 reservation_origin(const struct conn_key *key)
{
	return key_hash(key, 0) >> 32;
}

/* The cache set for a key. NULL if its block does not exist, unless `make` creates that. */
WEFT_INLINE struct reservation *reservation_set(const struct conn_key *reply_key,
						__u32 *fingerprint, const bool make)
{
	const struct conn_usage *usage = usage_get();
	const struct node_state *node = node_get();
	struct reservation_block *block;
	__u32 number;
	__u64 hash;

	if (!usage || !node)
		return NULL;
	hash = key_hash(reply_key, node->handled_mark);
	*fingerprint = hash >> 32;
	number = (__u32)hash / RESERVATION_SETS % reservation_blocks(usage->capacity);
	block = bpf_map_lookup_elem(&weft_holds, &number);
	if (!block && make) {
		bpf_map_update_elem(&weft_holds, &number, &zeroes.block, BPF_NOEXIST);
		block = bpf_map_lookup_elem(&weft_holds, &number);
	}
	if (!block)
		return NULL;
	barrier_var(block); /* or clang would add to the pointer before it is checked */
	return block->sets[hash % RESERVATION_SETS];
}

/* Fills in the reservation's fingerprint, and stores the reservation. */
SUBPROG weft_reservation_write(const struct conn_key *reply_key, struct reservation *reservation)
{
	struct reservation *set;
	__u64 best = 0;

	if (!reply_key || !reservation ||
	    !(set = reservation_set(reply_key, &reservation->fingerprint, true)))
		return 0;
#pragma unroll
	for (__u64 slot = 0; slot < RESERVATION_SET_SIZE; slot++) {
		__u64 rank = set[slot].fingerprint == reservation->fingerprint
				     ? 0
				     : set[slot].expires_tick + 1;

		best = slot ? min_branchless(best, rank << 3 | slot) : rank << 3;
	}
	best &= 7;
	barrier_var(best);
	if (best < RESERVATION_SET_SIZE)
		set[best] = *reservation;
	return 0;
}

/* Returns whether the key has a reservation that is still in force. */
SUBPROG weft_reservation_read(const struct conn_key *reply_key, struct reservation *out)
{
	const struct reservation *set;
	__u32 fingerprint;

	if (!reply_key || !out || !(set = reservation_set(reply_key, &fingerprint, false)))
		return false;
#pragma unroll
	for (int slot = 0; slot < RESERVATION_SET_SIZE; slot++) {
		if (set[slot].fingerprint == fingerprint) {
			*out = set[slot];
			return out->expires_tick > tick_now();
		}
	}
	return false;
}

/*
 * Whether a new flow, described by `syn`, may use a reserved tuple. This follows RFC 6191, except
 * that the sequence number and the timestamp must both be later, which any peer accepts.
 */
WEFT_INLINE bool reservation_admits(const struct reservation *reservation,
				    const struct reservation *syn)
{
	if (reservation->origin == syn->origin)
		return true;
	if (reservation->kind >= RESERVED_HALF_OPEN || syn->kind == RESERVED_IN_USE ||
	    (__s32)(syn->seq - reservation->seq) <= 0)
		return false;
	return reservation->kind != RESERVED_TIME_WAIT_TIMESTAMP ||
	       syn->kind != RESERVED_TIME_WAIT_TIMESTAMP ||
	       (__s32)(syn->timestamp - reservation->timestamp) > 0;
}

/*
 * How long after its last SYN-ACK a server may still have a half-open connection. It retransmits
 * after 1, 2, 4... seconds, up to an eighth late. A longer silence means that it has given up, or
 * that it used a SYN cookie.
 */
WEFT_INLINE __u64 half_open_ns(const struct conn_value *reply)
{
	__u64 sent = reply->packets < 7 ? reply->packets : 7;

	return NS_PER_SECOND + (NS_PER_SECOND * 9 / 16 << sent);
}
