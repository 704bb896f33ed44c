/* The tap's maps, and copying to its ring. */
#pragma once

#include "bpf/base/common.h"
#include "weft/tap.h"

#define PIECES_MAX 64 /* of one packet, which with BIG TCP can have 512 KiB */

/* The agent polls, and is woken only when the ring has filled this far. */
#define WAKE_LEVEL (TAP_RING_SIZE / 8)

/*
 * While the ring is over half full, each pod may write its share for every MiB that the agent
 * reads. Beyond that, only small pieces are taken, up to three quarters. So a busy pod loses its
 * own bytes, and its bodies first.
 */
#define SHARE_BYTES (128 << 10)
#define SHARE_SHIFT 20
#define SHARES 1024
#define SMALL_PIECE 1024

/* The current packet. Offsets are its stream's. What a small packet touches is kept together. */
struct tap_state {
	__u64 start, end, limit;
	__u64 unsent;	/* what comes before has been copied or left out */
	__u64 text_end; /* of the last head or chunk size that was read */
	struct tap_stream stream;
	__u64 connections;
	__u32 payload_off;
	__u32 loaded; /* how many of `bytes` are this packet's */
	__u64 loaded_from;
	struct tap_event event;
	__u8 bytes[TAP_PIECE_MAX];
};

struct share {
	__u32 period;
	__u32 bytes;
};

MAP(weft_tap_conns, LRU_HASH, struct tap_key, struct tap_connection, TAP_CONNECTIONS, 0);
MAP(weft_tap_state, PERCPU_ARRAY, __u32, struct tap_state, 1, 0);
MAP(weft_tap_shares, ARRAY, __u32, struct share, SHARES, 0);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TAP_RING_SIZE);
} weft_tap_ring SEC(".maps");

struct tap_counters weft_tap_counters;

/* Copies part of the packet to state->bytes, unless it is there. The size must be bounded. */
WEFT_INLINE bool load_bytes(struct __sk_buff *skb, struct tap_state *state, __u64 from, __u64 size)
{
	if (from == state->loaded_from && size <= state->loaded)
		return true;
	state->loaded = 0;
	if (bpf_skb_load_bytes(skb, state->payload_off + (from - state->start), state->bytes, size))
		return false;
	state->loaded_from = from;
	state->loaded = size;
	return true;
}

WEFT_INLINE bool ring_admits(const struct tap_event *event, __u64 level, __u32 size)
{
	__u32 slot = event->key.ifindex % SHARES, period;
	struct share *share;

	/* A connection's end has no bytes, and tells the agent that it has missed some. */
	if (level < (size > sizeof(*event) ? TAP_RING_SIZE / 2 : TAP_RING_SIZE / 8 * 7))
		return true;
	share = bpf_map_lookup_elem(&weft_tap_shares, &slot);
	if (!share)
		return false;
	period = bpf_ringbuf_query(&weft_tap_ring, BPF_RB_CONS_POS) >> SHARE_SHIFT;
	if (share->period != period)
		*share = (struct share){ .period = period };
	if (size > SMALL_PIECE && share->bytes > SHARE_BYTES / 2)
		return false;
	if (share->bytes > SHARE_BYTES)
		return level < TAP_RING_SIZE / 4 * 3;
	share->bytes += size;
	return true;
}

/* Sends state->event, and this many of state->bytes. */
SUBPROG weft_tap_output(struct tap_state *state, __u64 size)
{
	__u64 level = bpf_ringbuf_query(&weft_tap_ring, BPF_RB_AVAIL_DATA), flags;

	if (!state)
		return 0;
	size = verifier_bound(size + sizeof(state->event), sizeof(state->event) + TAP_PIECE_MAX);

	/* Other CPUs may be writing too, so any record that lands near the level wakes the agent.
	 */
	flags = level + size - WAKE_LEVEL < 4 * size ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
	if (!ring_admits(&state->event, level, size) ||
	    bpf_ringbuf_output(&weft_tap_ring, &state->event, size, flags))
		__sync_fetch_and_add(&weft_tap_counters.lost_bytes, size - sizeof(state->event));
	return 0;
}

/* Copies what is unsent of the packet, up to an offset. */
SUBPROG weft_tap_send(struct __sk_buff *skb, struct tap_state *state, __u64 end)
{
	if (!state)
		return 0;
	end = min_branchless(end, state->limit);
	for (int i = 0; i < PIECES_MAX && state->unsent < end; i++) {
		__u64 size = verifier_bound(end - state->unsent, TAP_PIECE_MAX);

		if (!load_bytes(skb, state, state->unsent, size))
			break;
		if (!state->event.time_ns)
			state->event.time_ns = bpf_ktime_get_ns();
		state->event.offset = state->unsent;
		state->unsent += size;
		weft_tap_output(state, size);
	}
	return 0;
}
