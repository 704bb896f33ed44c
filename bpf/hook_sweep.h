/*
 * Expiry. The agent finds candidates and runs weft_sweep on their keys, so that one piece of code
 * ends connections. Each run also puts off a timer, which sweeps by itself if the runs stop.
 */
#pragma once

#include "conn.h"

#define CLOCK_MONOTONIC 1

struct deputy {
	struct bpf_timer timer;
};

TABLE(weft_deputy, ARRAY, __u32, struct deputy, 1, 0);

static long sweep_entry(void *map, const struct conn_key *key, const struct conn_value *conn,
			void *context)
{
	const struct node_state *node = node_get();
	struct conn_key copy = *key;

	if (node && conn_is_expired(node, key->proto, conn->phase, conn->seen_tick, tick_now()))
		conn_retire(&copy, RETIRE_EXPIRED);
	return 0;
}

WEFT_INLINE void deputy_put_off(struct deputy *deputy)
{
	const struct node_state *node = node_get();

	if (node)
		bpf_timer_start(&deputy->timer, (__u64)(node->deputy_ticks ?: 1) << TICK_SHIFT, 0);
}

static int sweep_all(void *map, const __u32 *key, struct deputy *deputy)
{
	bpf_for_each_map_elem(&weft_conns, sweep_entry, NULL, 0);
	deputy_put_off(deputy);
	return 0;
}

STAGE weft_sweep_key(struct __sk_buff *skb, __u32 off)
{
	struct conn_key key;

	if (bpf_skb_load_bytes(skb, off, &key, sizeof(key)))
		return false;
	conn_retire(&key, RETIRE_EXPIRED);
	return true;
}

/* Never attached. Its "packet" is SWEEP_KEYS_OFFSET bytes, then up to SWEEP_KEYS_MAX keys. */
SEC("tc")
int weft_sweep(struct __sk_buff *skb)
{
	__u32 zero = 0;
	struct deputy *deputy = bpf_map_lookup_elem(&weft_deputy, &zero);

	if (deputy) {
		bpf_timer_init(&deputy->timer, &weft_deputy, CLOCK_MONOTONIC);
		bpf_timer_set_callback(&deputy->timer, sweep_all);
		deputy_put_off(deputy);
	}
	for (__u32 i = 0; i < SWEEP_KEYS_MAX; i++)
		if (!weft_sweep_key(skb, SWEEP_KEYS_OFFSET + i * sizeof(struct conn_key)))
			break;
	return 0;
}
