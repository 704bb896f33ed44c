/*
 * Making room in the connection table. The sender with the most flows that are not established
 * loses its oldest. Eviction starts a little before the table is full, so that a run of stale
 * tickets can be worked off over many packets.
 *
 * Loops are nested in pairs of functions, since the verifier walks every turn of a loop.
 */
#pragma once

#include "bpf/conntrack/entry.h"

#define EVICT_TURNS 8
#define SCAN_TURNS 32
#define TRIM_STEPS 3
_Static_assert(SCAN_TURNS *SCAN_TURNS == SENDERS, "the scan covers every sender");

enum queue_step {
	STEP_EMPTY,
	STEP_PASSED,
	STEP_EVICTED,
};

/* Takes a queue's oldest ticket. Unless `evicting`, an enum retire or 0, ends its flow, that gets a
 * new one. */
STAGE weft_queue_step(__u32 queue, __u32 evicting)
{
	struct conn_value *conn;
	struct conn_key key;
	__u32 ticket;

	if (!queue_pop(queue, &ticket))
		return STEP_EMPTY;
	if (!ticket_read(&key, queue, ticket))
		return STEP_PASSED;
	conn = bpf_map_lookup_elem(&weft_conns, &key);
	if (!conn || conn->flags & CONN_REPLY || conn->forward.ticket != ticket ||
	    conn->forward.queue != queue)
		return STEP_PASSED;
	if (evicting && weft_retire(&key, evicting))
		return STEP_EVICTED;
	weft_queue_push(&key, conn);
	return STEP_PASSED;
}

/* Works off a few stale tickets if they outnumber the others. Returns whether they still do. */
STAGE weft_queue_trim(__u32 number)
{
	const struct conn_queue *queue = queue_get(number);
	const struct conn_usage *usage = usage_get();

	if (!queue || !usage || !queue_needs_trim(queue, number, &usage->counts))
		return false;
	for (int i = 0; i < TRIM_STEPS; i++)
		weft_queue_step(number, 0);
	return true;
}

/* Ranks senders so that the one with the most evictable flows comes least. */
WEFT_INLINE __u64 sender_rank(const struct conn_usage *usage, __u32 sender)
{
	barrier_var(sender); /* or clang would drop the bound where it can prove it */
	sender %= SENDERS;
	return (INT32_MAX - (__s64)usage->counts.sender_evictable[sender]) * SENDERS + sender;
}

STAGE weft_largest_in_group(__u32 group)
{
	const struct conn_usage *usage = usage_get();
	__u64 best;

	if (!usage)
		return 0;
	best = sender_rank(usage, group * SCAN_TURNS);
	for (__u32 i = 1; i < SCAN_TURNS; i++)
		best = least(best, sender_rank(usage, group * SCAN_TURNS + i));
	return best % SENDERS;
}

/* The sender that holds the most, to within a sixteenth. Among equals it is the one who asks. */
STAGE weft_largest_sender(__u32 asking)
{
	struct conn_usage *usage = usage_get();
	const __s32 *counts;
	__u32 sender;
	__u64 best;

	if (!usage)
		return asking;
	counts = usage->counts.sender_evictable;
	sender = usage->largest_sender % SENDERS;
	if (counts[sender] < usage->largest_floor || counts[sender] <= 0) {
		best = sender_rank(usage, sender);
		for (__u32 group = 0; group < SCAN_TURNS; group++)
			best = least(best, sender_rank(usage, weft_largest_in_group(group)));
		sender = best % SENDERS;
		usage->largest_sender = sender;
		usage->largest_floor = nearly(counts[sender]);
	}
	return counts[asking % SENDERS] >= usage->largest_floor ? asking : sender;
}

STAGE weft_evict(__u32 asking, __u32 evicting)
{
	__u32 sender = weft_largest_sender(asking);

	for (int i = 0; i < EVICT_TURNS; i++) {
		int step = weft_queue_step(sender, evicting);

		if (step != STEP_PASSED)
			return step;
	}
	return STEP_PASSED;
}

WEFT_INLINE bool table_is_crowded(const struct conn_usage *usage)
{
	return usage->counts.evictable >= nearly(usage_room(usage));
}

/* Evicts while the table is crowded. After an insert has failed, evicts one flow in any case. */
STAGE weft_make_room(__u32 asking, int failed)
{
	const struct conn_usage *usage = usage_get();

	if (!usage || (!failed && !table_is_crowded(usage)))
		return 0;
	for (int i = 0; i < EVICT_TURNS; i++) {
		int step = weft_evict(asking, failed ? RETIRE_EVICTABLE_IN_USE : RETIRE_EVICTABLE);

		if (step == STEP_EMPTY || (step == STEP_EVICTED && !table_is_crowded(usage)))
			break;
	}
	return 0;
}
