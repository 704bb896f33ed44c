/* What the benchmarks' wire shares with its loader and with the load generator. */
#pragma once

#include <linux/types.h>

/* The first two bytes of the lab's node subnet and pod range. */
#define WIRE_NODES (10 << 8 | 224)
#define WIRE_PODS (10 << 8 | 244)

struct wire_end {
	__u32 port;    /* the fabric's link to the node */
	__u8 macs[12]; /* the destination and the source of a frame to the node */
};

struct wire_time {
	__u64 ns;
};
