/* Writing a pod's records into its buckets of weft_grants, and choosing which one has to go. */
#pragma once

#include "bpf/dns/state.h"

/* A full bucket gives up its lowest rank first, and within a rank the least recently written. */
enum grant_rank {
	RANK_EXPIRED,
	RANK_UNMATCHED,
	RANK_REDUNDANT, /* the new record opens the same address to the same rules */
	RANK_NEEDED,
};

#define RANK_SHIFT 40

/* 1 or 0, with no branch for the verifier to explore. */
WEFT_INLINE __u64 is_nonzero(__u64 value)
{
	__u64 negated = -value;

	barrier_var(negated);
	return (value | negated) >> 63;
}

WEFT_INLINE __u64 addr_difference(const struct ip_addr *a, const struct ip_addr *b)
{
	const __u64 *left = (const __u64 *)a, *right = (const __u64 *)b;

	return (left[0] ^ right[0]) | (left[1] ^ right[1]);
}

WEFT_INLINE __u64 grant_rank(const struct grant *old, const struct grant *new, __u32 tick,
			     __u64 is_listing)
{
	__u64 is_live = ((__u32)(old->expires_tick - tick) >> 31) ^ 1;
	__u64 differs = addr_difference(&old->addr, &new->addr) | (old->matched ^ new->matched) |
			(old->trusted ^ new->trusted) | is_listing;

	barrier_var(is_live);
	return is_live * (RANK_UNMATCHED + is_nonzero(old->matched) * (1 + is_nonzero(differs)));
}

/* Returns the record that is the same as the new one, else an unused one, else GRANT_WAYS. */
WEFT_INLINE __u64 bucket_find(const struct locked_bucket *bucket, const struct grant *new)
{
	__u64 way;

	for (way = 0; way < GRANT_WAYS; way++) {
		const struct grant *old = &bucket->way[way];
		__u64 differs = (old->id ^ new->id) | (old->trusted ^ new->trusted) |
				addr_difference(&old->addr, &new->addr);

		if (!(is_nonzero(differs) & is_nonzero(old->id)))
			break;
	}
	return way;
}

/* The rank of the record that is to go, above its age, above its index. */
WEFT_INLINE __u64 bucket_victim(const struct locked_bucket *bucket, const struct dns_work *work,
				__u64 is_listing)
{
	__u64 best = (__u64)(RANK_NEEDED + 1) << RANK_SHIFT;

	for (__u64 way = 0; way < GRANT_WAYS; way++) {
		const struct grant *old = &bucket->way[way];
		__u64 youth = (__u32)(old->used - bucket->clock - 1);

		best = min_branchless(best, grant_rank(old, &work->grant, work->tick, is_listing)
							    << RANK_SHIFT |
						    youth << 8 | way);
	}
	return best;
}

/*
 * Writes work->grant into a bucket, and returns whether it is there. An expiry only ever moves
 * later. work->evicted_id is that of the record that it replaced, or 0.
 */
SUBPROG weft_grant_put(__u32 number)
{
	struct dns_work *work = dns_work();
	struct locked_bucket *bucket;
	struct grant *slot;
	__u64 way, rank;

	if (!work)
		return false;
	work->evicted_id = 0;
	bucket = entry_get(&weft_grants, pod_key(work, number), &zeroes);
	if (!bucket)
		return dns_count(NAME_NO_ROOM);
	bpf_spin_lock(&bucket->lock);
	way = bucket_find(bucket, &work->grant);
	if (way == GRANT_WAYS)
		way = bucket_victim(bucket, work, is_nonzero(number / ADDRESS_BUCKETS)) |
		      GRANT_WAYS;
	barrier_var(way);
	rank = way >> RANK_SHIFT;
	if (rank > RANK_UNMATCHED && !work->grant.matched) {
		bpf_spin_unlock(&bucket->lock);
		return false;
	}
	slot = &bucket->way[way % GRANT_WAYS];
	if (way & GRANT_WAYS)
		work->evicted_id = slot->id;
	else if (slot->id && (__s32)(slot->expires_tick - work->grant.expires_tick) > 0)
		work->grant.expires_tick = slot->expires_tick;
	work->grant.used = ++bucket->clock;
	*slot = work->grant;
	bpf_spin_unlock(&bucket->lock);
	if (rank == RANK_NEEDED)
		dns_count(NAME_EVICTED);
	return true;
}

/* Lists the name of work->grant among the pod's, and leaves that record as it was. */
SUBPROG weft_name_keep(void)
{
	struct dns_work *work = dns_work();
	struct grant saved;
	int kept;

	if (!work)
		return false;
	saved = work->grant;
	work->grant.addr = (struct ip_addr){};
	work->grant.trusted = 0;
	kept = weft_grant_put(ADDRESS_BUCKETS + (saved.id >> 32) % NAME_BUCKETS);
	work->grant = saved;
	if (work->evicted_id)
		bpf_map_delete_elem(&weft_names, pod_key(work, work->evicted_id));
	return kept;
}

/* Lists work->stream_id among the pod's streams. A closed one is the first to make room. */
SUBPROG weft_stream_keep(__u32 is_open)
{
	struct dns_work *work = dns_work();
	int kept;

	if (!work)
		return false;
	work->grant = (struct grant){
		.id = work->stream_id,
		.expires_tick = work->tick + DNS_TTL_MAX,
		.matched = is_open,
	};
	kept = weft_grant_put(ADDRESS_BUCKETS + NAME_BUCKETS +
			      (work->stream_id >> 32) % STREAM_BUCKETS);
	if (work->evicted_id)
		bpf_map_delete_elem(&weft_streams, pod_key(work, work->evicted_id));
	return kept;
}
