/*
 * How the connection table is shared. Flows that are not established can be evicted: they are
 * counted and queued by sender, and the sender with the most loses its oldest. Established
 * connections are never evicted, so a quota limits how many each client and server may have.
 */
#pragma once

#include <linux/bpf.h>

#include "weft/conntrack.h"

/*
 * A sender is the source of a flow's first packet, hashed into one of these ranges: the host,
 * addresses outside the cluster, addresses inside it, and local pods. The outside has only a few
 * numbers, so that a flood with forged sources cannot pass for many small senders.
 */
#define SENDERS 1024
#define SENDER_HOST 1
#define SENDER_OUTSIDE 2
#define SENDER_OUTSIDE_COUNT 16
#define SENDER_CLUSTER (SENDER_OUTSIDE + SENDER_OUTSIDE_COUNT)
#define SENDER_POD 512

/* An established connection counts in two quota buckets, its client's and its server's. */
#define QUOTA_BUCKETS 16384
#define BUCKET_NONE 0
#define BUCKET_HOST 1
#define BUCKET_OUTSIDE 2
#define BUCKET_ADDRESS 3
#define BUCKET_CLIENT_POD 8192
#define BUCKET_SERVER_POD 12288
#define BUCKET_POD_COUNT 4096

/* ---- weft_usage: one value, which the agent maps into its memory ---- */

/* Races can leave a count slightly off. The agent's sweep sets it right. */
struct conn_counts {
	__s32 evictable;
	__s32 established;
	__s32 streams; /* the established flows that are UDP */
	__s32 sender_evictable[SENDERS];
	__s32 sender_streams[SENDERS];
	__s32 bucket_established[QUOTA_BUCKETS];
};

#define ENDED_SLOTS 2048

struct conn_usage {
	__u32 capacity; /* in flows */
	__u32 affinity_capacity;
	__s32 affinities;

	/*
	 * A cache of the sender with the most evictable flows, and 15/16 of its count. No sender's
	 * count exceeds largest_floor by more than a fifteenth.
	 */
	__s32 largest_floor;
	__u32 largest_sender;
	struct ip_addr last_evicted; /* the source of the latest flow evicted */
	struct conn_counts counts;

	/* The upper 24 bits are a tick, and the lower 8 count the fragmented datagrams in it. */
	__u32 fragments[SENDERS];
	__u8 fragment_copies[SENDERS]; /* made so far, which gives the next slot */

	__u32 ended[ENDED_SLOTS]; /* see bpf/conntrack/ended.h */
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
	__sync_fetch_and_add(&counts->bucket_established[owner->client % QUOTA_BUCKETS], change);
	if (owner->server != BUCKET_NONE)
		__sync_fetch_and_add(&counts->bucket_established[owner->server % QUOTA_BUCKETS],
				     change);
	if (state & STATE_STREAM) {
		__sync_fetch_and_add(&counts->streams, change);
		__sync_fetch_and_add(&counts->sender_streams[owner->sender % SENDERS], change);
	}
}

/* ---- weft_queues: one for each sender, and one more for all established connections ---- */

/*
 * A queue lists flows' keys, oldest first, at the positions from `head` to `tail`. Keys leave only
 * at the head. So when a flow ends, or is queued again, its key stays behind as a stale one, which
 * is skipped when it reaches the head.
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

/* ---- weft_tickets: the keys in the queues, in pages that exist only while in use ---- */

#define QUEUE_PAGE_KEYS 24

struct queue_page_key {
	__u32 queue;
	__u32 page;
};

struct queue_page {
	struct conn_key keys[QUEUE_PAGE_KEYS];
};

WEFT_INLINE __u32 queue_pages(__u32 flows)
{
	return 2 * flows / QUEUE_PAGE_KEYS + (QUEUE_SLACK / QUEUE_PAGE_KEYS + 3) * SENDERS;
}

/*
 * ---- weft_holds: reservations, by __u32 block number ----
 *
 * A reservation marks a tuple that has no connection entry but that source NAT must not hand out,
 * because the peer or the host still uses it. The map is a set-associative cache.
 */

enum reservation_kind {
	RESERVED_TIME_WAIT,	      /* the peer accepts a later sequence number */
	RESERVED_TIME_WAIT_TIMESTAMP, /* it also wants a later timestamp */
	RESERVED_HALF_OPEN,	      /* the peer accepts no other SYN */
	RESERVED_IN_USE,	      /* by the host */
};

struct reservation {
	__u32 fingerprint; /* of the key that replies would have */
	__u32 expires_tick;
	__u32 seq;
	__u32 timestamp;
	__u32 origin : 30; /* a hash of the untranslated key; that client may reuse the tuple */
	__u32 kind : 2;	   /* enum reservation_kind */
};

#define RESERVATION_SETS 8
#define RESERVATION_SET_SIZE 6

struct reservation_block {
	struct reservation sets[RESERVATION_SETS][RESERVATION_SET_SIZE];
};

WEFT_INLINE __u32 reservation_blocks(__u32 flows)
{
	return flows < 4096 ? 256 : flows / 16;
}

/* ---- The input of weft_sweep: cb[0] is a job, and the packet's data is a list of keys ---- */

enum sweep_job {
	SWEEP_EXPIRED,
	SWEEP_POD_GONE, /* the keys are of entries that lead to a pod which has gone */
	SWEEP_MIGRATE,	/* the keys are of the old table */
	SWEEP_TRIM,	/* cb[1] is a queue; the result says whether it is still too long */
	SWEEP_REPORT,	/* the keys are of entries for which conn_has_unreported() */
	SWEEP_JOB_COUNT,
};

#define SWEEP_KEYS_OFFSET 16
#define SWEEP_KEYS_MAX 64
