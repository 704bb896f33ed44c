/* Packet tables: each row is a packet, where it enters the node, and what must become of it. */
#pragma once

#include "test/bpf/check.h"
#include "test/bpf/rig.h"

enum entrance {
	FROM_A = 1,
	FROM_B,
	FROM_WIRE,
	FROM_N2,     /* tunnelled, at the uplink's hook */
	FROM_N3,     /* the same from another node */
	FROM_DEVICE, /* tunnelled by n2, through the kernel's device; only counts can be seen */
	HOST_TO_A,
	HOST_TO_WIRE,
	HOST_TO_TUNNEL,
	FORWARDED_TO_A,	     /* by the host's stack */
	A_FORWARDED_TO_WIRE, /* the same, from a's link and not the uplink */
	FORWARDED_TO_WIRE,
	FORWARDED_TO_TUNNEL,
	XDP_FROM_WIRE,
	XDP_FROM_N2,
	XDP_FROM_N3,
	CHANGE, /* no packet: the row's function runs */
};

enum result {
	DROPPED,
	UNTOUCHED, /* passed on, byte for byte */
	PASSED,	   /* passed on as `out` */
	TO_A,
	TO_B,
	TO_WIRE,
	TO_N2,	   /* in the tunnel, written by the program */
	TO_DEVICE, /* to the tunnel device */
	TO_HOST,   /* into the stack, by the uplink */
	TO_LOOPBACK,
	BACK, /* answered with `out` */
};

struct step {
	enum entrance from;
	const char *in;
	enum result to;
	const char *out; /* NULL for the same as in. The source port "?" is any, and sets "$". */
	enum drop drop;
	uint32_t gso_size;
	void (*change)(void);
};

#define SEND(from_, in_, to_)                             \
	{                                                 \
		.from = (from_), .in = (in_), .to = (to_) \
	}
#define SEND_AS(from_, in_, to_, out_)                                   \
	{                                                                \
		.from = (from_), .in = (in_), .to = (to_), .out = (out_) \
	}
#define DROP(from_, in_, why)                                    \
	{                                                        \
		.from = (from_), .in = (in_), .drop = DROP_##why \
	}
#define ANSWER(from_, in_, why, out_)                                                       \
	{                                                                                   \
		.from = (from_), .in = (in_), .to = BACK, .out = (out_), .drop = DROP_##why \
	}
#define THEN(function)                               \
	{                                            \
		.from = CHANGE, .change = (function) \
	}

#define STEPS_MAX 16

struct script {
	const char *name;
	struct step steps[STEPS_MAX];
	bool only_v4;
};

#define SCRIPT(name_, ...)                                \
	{                                                 \
		.name = (name_), .steps = { __VA_ARGS__ } \
	}
#define SCRIPT_V4(name_, ...)                                              \
	{                                                                  \
		.name = (name_), .steps = { __VA_ARGS__ }, .only_v4 = true \
	}

/* False for a forwarded packet on Linux 5.15, whose test runs cannot name an ingress link. */
bool entrance_exists(enum entrance from);

const char *entrance_program(enum entrance from);

/* Checks the verdict, every byte, the drop counters and the drop's report. */
void step_run(const struct step *step);

/* Runs a packet and returns what it became, checking nothing. */
int step_send(enum entrance from, const char *in, struct frame *out);

/* The same for a frame of any content. */
int step_send_frame(enum entrance from, struct frame *frame, uint32_t gso_size);

/* A test that needs more than a table. It runs once for each family, on a fresh rig. */
struct scenario {
	const char *name;
	void (*run)(void);
};

#define SCENARIO(function)          \
	{                           \
		#function, function \
	}

/* A test program's main(). */
int scripts_main(const char *group, const struct script *scripts, size_t script_count,
		 const struct scenario *scenarios, size_t scenario_count);
