/*
 * How the connection table makes room: who holds how much of it, and the order in which each
 * sender's flows are evicted.
 */
#pragma once

#include <linux/bpf.h>

#include "weft/conntrack.h"

/*
 * Senders are hashed to a fixed set of numbers. The outside has only a few, so that a flood with
 * forged sources cannot pass for many small senders.
 */
#define SENDERS 1024
#define SENDER_HOST 1
#define SENDER_OUTSIDE 2
#define SENDER_OUTSIDE_COUNT 16
#define SENDER_CLUSTER (SENDER_OUTSIDE + SENDER_OUTSIDE_COUNT)
#define SENDER_POD 512

/* Established connections are counted for both of their ends, which are hashed more finely. */
#define HOLDERS 16384
#define HOLDER_NONE 0
#define HOLDER_HOST 1
#define HOLDER_OUTSIDE 2
#define HOLDER_ADDRESS 3
#define HOLDER_CLIENT_POD 8192
#define HOLDER_SERVER_POD 12288
#define HOLDER_POD_COUNT 4096

/* ---- weft_usage: one value, which the agent maps into its memory ---- */

/* Races can leave a count slightly off. The agent's sweep sets it right. */
struct conn_counts {
	__s32 evictable;
	__s32 established;
	__s32 streams; /* the established flows that are UDP */
	__s32 sender_evictable[SENDERS];
	__s32 sender_streams[SENDERS];
	__s32 held[HOLDERS];
};

struct conn_usage {
	__u32 capacity; /* in flows */
	__u32 affinity_capacity;
	__s32 affinities;

	/* No sender's evictable flows exceed this by more than a fifteenth. */
	__s32 largest_floor;
	__u32 largest_sender;
	struct ip_addr last_evicted; /* the source of that flow */
	struct conn_counts counts;

	/* A tick, shifted left by eight bits, plus the sender's fragmented datagrams in that tick.
	 */
	__u32 fragments[SENDERS];
	__u8 fragment_copies[SENDERS]; /* made so far, which gives the next slot */
};

WEFT_INLINE void counts_add(struct conn_counts *counts, const struct conn_owner *owner, __u8 state,
			    __s32 change)
{
	if (!(state & STATE_ESTABLISHED)) {
		__sync_fetch_and_add(&counts->evictable, change);
		__sync_fetch_and_add(&counts->sender_evictable[owner->sender % SENDERS], change);
		return;
	}
	__sync_fetch_and_add(&counts->established, change);
	__sync_fetch_and_add(&counts->held[owner->client % HOLDERS], change);
	if (owner->server != HOLDER_NONE)
		__sync_fetch_and_add(&counts->held[owner->server % HOLDERS], change);
	if (state & STATE_STREAM) {
		__sync_fetch_and_add(&counts->streams, change);
		__sync_fetch_and_add(&counts->sender_streams[owner->sender % SENDERS], change);
	}
}

/* ---- weft_queues: one for each sender, and one more for all established connections ---- */

/*
 * A queue is a range of ticket numbers, and a ticket holds a flow's key. Tickets are only taken
 * from the head: one whose flow has ended, or has a newer ticket, is stale and is skipped there.
 */
#define QUEUE_ESTABLISHED 0

/* A queue is trimmed once it is longer than twice its flows, plus this. */
#define QUEUE_SLACK 64

struct conn_queue {
	struct bpf_spin_lock lock; /* also guards the phase and state of the sender's flows */
	__u32 head;
	__u32 tail;
};

WEFT_INLINE bool queue_needs_trim(const struct conn_queue *queue, __u32 number,
				  const struct conn_counts *counts)
{
	__s32 flows = number == QUEUE_ESTABLISHED ? counts->established
						  : counts->sender_evictable[number % SENDERS];
	__s32 length = queue->tail - queue->head;

	return length > QUEUE_SLACK && length > 2 * flows + QUEUE_SLACK;
}

/* ---- weft_tickets: pages of tickets, which exist only while a queue uses them ---- */

#define PAGE_TICKETS 24

struct ticket_page_key {
	__u32 queue;
	__u32 page;
};

struct ticket_page {
	struct conn_key keys[PAGE_TICKETS];
};

WEFT_INLINE __u32 ticket_pages(__u32 flows)
{
	return 2 * flows / PAGE_TICKETS + (QUEUE_SLACK / PAGE_TICKETS + 3) * SENDERS;
}

/* ---- weft_holds: a cache of tuples that have no entry but are not free, by __u32 block ---- */

enum hold_kind {
	HOLD_TIME_WAIT,		  /* the peer accepts a later sequence number */
	HOLD_TIME_WAIT_TIMESTAMP, /* it also wants a later timestamp */
	HOLD_HALF_OPEN,		  /* the peer accepts no other SYN */
	HOLD_IN_USE,		  /* by the host */
};

struct tuple_hold {
	__u32 fingerprint; /* of the key that replies would have */
	__u32 expires_tick;
	__u32 seq;
	__u32 timestamp;
	__u16 origin; /* a hash of the tuple before translation, whose sender may use it again */
	__u16 kind;   /* enum hold_kind */
};

#define HOLD_SETS 8
#define HOLD_WAYS 6

struct hold_block {
	struct tuple_hold sets[HOLD_SETS][HOLD_WAYS];
};

WEFT_INLINE __u32 hold_blocks(__u32 flows)
{
	return flows < 4096 ? 256 : flows / 16;
}

/* ---- The sweep program's input: cb[0] is a job, and keys follow the start of the packet ---- */

enum sweep_job {
	SWEEP_EXPIRED,
	SWEEP_ABANDONED, /* the keys are of entries that lead to a pod which has gone */
	SWEEP_ADOPT,	 /* the keys are of the old table */
	SWEEP_TRIM,	 /* cb[1] is a queue; the result says whether it is still too long */
	SWEEP_JOB_COUNT,
};

#define SWEEP_KEYS_OFFSET 16
#define SWEEP_KEYS_MAX 64
