/*
 * Garbage collection of the connection table. The agent finds candidates and runs weft_sweep on
 * their keys, so that the same code removes every connection. Each run also postpones a BPF timer.
 * If the agent stops, that timer fires and walks the eviction queues, a short slice at a time.
 */
#pragma once

#include "bpf/conntrack/host_drops.h"
#include "bpf/conntrack/migrate.h"

#define CLOCK_MONOTONIC 1

/* A slice is the square of this many steps. */
#define SWEEP_TURNS 16
#define SWEEP_PAUSE_NS 1000000

struct sweeper {
	struct bpf_timer timer;
	__u32 queue; /* the next to be started */
	__u32 position;
	__u32 end;
};

MAP(weft_sweeper, ARRAY, __u32, struct sweeper, 1, 0);

WEFT_INLINE struct sweeper *sweeper_get(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&weft_sweeper, &zero);
}

/* Checks one key, or moves on to the next queue. Returns false at the end of the last. */
SUBPROG weft_sweep_step(void)
{
	struct sweeper *sweeper = sweeper_get();
	const struct conn_queue *queue;
	struct conn_key key;

	if (!sweeper)
		return false;
	if (sweeper->position != sweeper->end) {
		if (queue_read(&key, sweeper->queue - 1, sweeper->position++))
			weft_conn_remove(&key, REMOVE_IF_EXPIRED);
		return true;
	}
	if (weft_queue_trim(sweeper->queue - 1))
		return true;
	queue = queue_get(sweeper->queue++);
	if (!queue) {
		sweeper->queue = 0;
		return false;
	}
	sweeper->position = queue->head;
	sweeper->end = queue->tail;
	return true;
}

SUBPROG weft_sweep_steps(void)
{
	for (int i = 0; i < SWEEP_TURNS; i++)
		if (!weft_sweep_step())
			return false;
	return true;
}

WEFT_INLINE void sweeper_postpone(struct sweeper *sweeper)
{
	const struct node_state *node = node_get();

	if (node)
		bpf_timer_start(&sweeper->timer, (__u64)(node->sweep_ticks ?: 1) << TICK_SHIFT, 0);
}

static int sweep_slice(void *map, const __u32 *key, struct sweeper *sweeper)
{
	for (int i = 0; i < SWEEP_TURNS; i++) {
		if (!weft_sweep_steps()) {
			sweeper_postpone(sweeper);
			return 0;
		}
	}
	bpf_timer_start(&sweeper->timer, SWEEP_PAUSE_NS, 0);
	return 0;
}

/* Reports what a connection that has fallen silent would otherwise keep until its end. */
SUBPROG weft_sweep_report(const struct conn_key *wanted)
{
	const struct node_state *node = node_get();
	struct conn_value *conn, *reverse;
	struct conn_key key, reverse_key;
	__u32 now = tick_now();

	if (!wanted)
		return 0;
	key = *wanted;
	conn = bpf_map_lookup_elem(&weft_conns, &key);
	reverse = conn ? conn_find_reverse(&reverse_key, &key, conn) : NULL;
	if (!reverse || !node || conn_is_recent(conn, now) || conn_is_recent(reverse, now))
		return 0;
	if (conn->flags & CONN_REPLY) {
		host_drops_report(&reverse_key, reverse, conn);
		if (health_is_overdue(node, reverse, conn, now))
			weft_report_update(&reverse_key, reverse, conn);
	} else if (health_is_overdue(node, conn, reverse, now)) {
		weft_report_update(&key, conn, reverse);
	}
	return 0;
}

/* Returns whether there is more to do. */
SUBPROG weft_sweep_one(struct __sk_buff *skb, __u32 index)
{
	enum sweep_job job = skb->cb[0];
	struct conn_key key;

	if (job == SWEEP_TRIM)
		return weft_queue_trim(skb->cb[1]);
	if (bpf_skb_load_bytes(skb, SWEEP_KEYS_OFFSET + index * sizeof(key), &key, sizeof(key)))
		return false;
	if (job == SWEEP_MIGRATE)
		migrate_flow(&key);
	else if (job == SWEEP_REPORT)
		weft_sweep_report(&key);
	else
		weft_conn_remove(&key,
				 job == SWEEP_POD_GONE ? REMOVE_IF_POD_GONE : REMOVE_IF_EXPIRED);
	return true;
}

/* The agent calls this with BPF_PROG_TEST_RUN. weft/eviction.h describes its input. */
SEC("tc")
int weft_sweep(struct __sk_buff *skb)
{
	struct sweeper *sweeper = sweeper_get();

	if (sweeper) {
		bpf_timer_init(&sweeper->timer, &weft_sweeper, CLOCK_MONOTONIC);
		bpf_timer_set_callback(&sweeper->timer, sweep_slice);
		sweeper_postpone(sweeper);
	}
	for (__u32 i = 0; i < SWEEP_KEYS_MAX; i++)
		if (!weft_sweep_one(skb, i))
			return false;
	return skb->cb[0] == SWEEP_TRIM;
}
