/*
 * Making room in the connection table. The sender with the most flows that are not established
 * loses its oldest. Eviction starts a little before the table is full, so that the work of skipping
 * a long run of stale keys is spread over many packets.
 *
 * Each long loop is split between two global functions, because the verifier walks every iteration.
 */
#pragma once

#include "bpf/conntrack/entry.h"

#define EVICT_TURNS 8
#define SCAN_TURNS 32
#define TRIM_STEPS 3
_Static_assert(SCAN_TURNS *SCAN_TURNS == SENDERS, "the scan covers every sender");

enum queue_step {
	STEP_EMPTY,
	STEP_SKIPPED,
	STEP_EVICTED,
};

/*
 * Takes the oldest key from a queue. `evicting` is the enum removal on which its flow is removed,
 * or 0 to remove nothing. A flow that survives goes back to the tail.
 */
SUBPROG weft_queue_step(__u32 queue, __u32 evicting)
{
	struct conn_value *conn;
	struct conn_key key;
	__u32 position;

	if (!queue_pop(queue, &position))
		return STEP_EMPTY;
	if (!queue_read(&key, queue, position))
		return STEP_SKIPPED;
	conn = bpf_map_lookup_elem(&weft_conns, &key);
	if (!conn || conn->flags & CONN_REPLY || conn->orig.position != position ||
	    conn->orig.queue != queue)
		return STEP_SKIPPED;
	if (evicting && weft_conn_remove(&key, evicting))
		return STEP_EVICTED;
	weft_queue_push(&key, conn);
	return STEP_SKIPPED;
}

/* Discards a few stale keys if the queue has too many. Returns whether it had. */
SUBPROG weft_queue_trim(__u32 number)
{
	const struct conn_queue *queue = queue_get(number);
	const struct conn_usage *usage = usage_get();

	if (!queue || !usage || !queue_needs_trim(queue, number, &usage->counts))
		return false;
	for (int i = 0; i < TRIM_STEPS; i++)
		weft_queue_step(number, 0);
	return true;
}

/* The sender with the most evictable flows gets the lowest rank. The low bits are the sender. */
WEFT_INLINE __u64 sender_rank(const struct conn_usage *usage, __u32 sender)
{
	barrier_var(sender); /* or clang would drop the bound where it can prove it */
	sender %= SENDERS;
	return (INT32_MAX - (__s64)usage->counts.sender_evictable[sender]) * SENDERS + sender;
}

SUBPROG weft_largest_in_group(__u32 group)
{
	const struct conn_usage *usage = usage_get();
	__u64 best;

	if (!usage)
		return 0;
	best = sender_rank(usage, group * SCAN_TURNS);
	for (__u32 i = 1; i < SCAN_TURNS; i++)
		best = min_branchless(best, sender_rank(usage, group * SCAN_TURNS + i));
	return best % SENDERS;
}

/* The sender with the most evictable flows, to within a sixteenth. Ties go to `new_sender`. */
SUBPROG weft_largest_sender(__u32 new_sender)
{
	struct conn_usage *usage = usage_get();
	const __s32 *counts;
	__u32 sender;
	__u64 best;

	if (!usage)
		return new_sender;
	counts = usage->counts.sender_evictable;
	sender = usage->largest_sender % SENDERS;
	if (counts[sender] < usage->largest_floor || counts[sender] <= 0) {
		best = sender_rank(usage, sender);
		for (__u32 group = 0; group < SCAN_TURNS; group++)
			best = min_branchless(best,
					      sender_rank(usage, weft_largest_in_group(group)));
		sender = best % SENDERS;
		usage->largest_sender = sender;
		usage->largest_floor = fifteen_sixteenths(counts[sender]);
	}
	return counts[new_sender % SENDERS] >= usage->largest_floor ? new_sender : sender;
}

SUBPROG weft_evict(__u32 new_sender, __u32 evicting)
{
	__u32 sender = weft_largest_sender(new_sender);

	for (int i = 0; i < EVICT_TURNS; i++) {
		int step = weft_queue_step(sender, evicting);

		if (step != STEP_SKIPPED)
			return step;
	}
	return STEP_SKIPPED;
}

WEFT_INLINE bool table_is_nearly_full(const struct conn_usage *usage)
{
	return usage->counts.evictable >= fifteen_sixteenths(quota_room(usage));
}

/* Evicts while the table is nearly full. After a failed insert, evicts one flow in any case. */
SUBPROG weft_make_room(__u32 new_sender, int failed)
{
	const struct conn_usage *usage = usage_get();

	if (!usage || (!failed && !table_is_nearly_full(usage)))
		return 0;
	for (int i = 0; i < EVICT_TURNS; i++) {
		int step = weft_evict(new_sender,
				      failed ? REMOVE_IF_EVICTABLE_OR_BUSY : REMOVE_IF_EVICTABLE);

		if (step == STEP_EMPTY || (step == STEP_EVICTED && !table_is_nearly_full(usage)))
			break;
	}
	return 0;
}
