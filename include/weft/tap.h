/*
 * The tap copies the TCP payload of pods that opted in to the agent, which reads HTTP and TLS from
 * it. Its maps are not pinned, so nothing here is a stored format.
 */
#pragma once

#include "weft/conntrack.h"

#define TAP_CONNECTIONS 16384
#define TAP_RING_SIZE (4 << 20)
#define TAP_PIECE_MAX 8192

enum tap_side {
	TAP_CLIENT,
	TAP_SERVER,
	TAP_SIDES,
};

struct tap_key {
	struct tuple tuple; /* as the pod sends it */
	__u32 ifindex;
};
ASSERT_SIZE(tap_key, 40);

/* What one side sends. Offsets count from its first byte, and do not wrap. */
struct tap_stream {
	__u64 end;    /* of the furthest segment */
	__u64 limit;  /* nothing from here on is copied */
	__u64 wanted; /* where the body or chunk that is being left out ends */
	__u32 first_seq;
	__u32 acked;	  /* by the furthest segment */
	__u32 chunk_size; /* as far as its digits have come */
	__u8 has_digits;
	__u8 chunked;
	__u8 after_head; /* the last segment ended with a message's head */
	__u8 finished;
};

struct tap_connection {
	__u64 id; /* 0 for one whose start was not seen */
	struct tap_stream streams[TAP_SIDES];
	__u32 pod_side; /* enum tap_side */
	__u32 pad;
};
ASSERT_SIZE(tap_connection, 96);

/*
 * A record of the ring, which the bytes follow. One without bytes ends the connection: its offset
 * and `acked` are then all that the two sides have sent.
 */
struct tap_event {
	__u64 id;
	__u64 time_ns; /* CLOCK_MONOTONIC */
	__u64 offset;
	__u64 acked; /* how much of the other side's stream the sender had received */
	struct tap_key key;
	__u32 side;
	__u32 pod_side;
};
ASSERT_SIZE(tap_event, 80);

struct tap_counters {
	__u64 midstream; /* connections whose start was not seen */
	__u64 lost_bytes;
};
