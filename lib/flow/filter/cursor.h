/*
 * How far one agent's stream of flows has got, so that a follower can ask again after a break and
 * see no record twice. It does no I/O. Times are Unix times by the agents' clocks.
 */
#pragma once

#include "lib/flow/filter/query.h"

/* All zeroes is a stream from which nothing has come. */
struct flow_cursor {
	uint64_t time_ns; /* all older records have been seen, or lie in a gap that was reported */
	char uuid[40];	  /* of the last record */
	bool joined;	  /* the node is new, so it had no flows before its agent started */

	uint64_t counted_ns; /* the totals that the agent has sent cover all older records */
	uint64_t resumed_ns; /* where the request in progress begins; 0 for the user's own */
	bool gap_unknown;    /* the agent has not said yet what it still holds */
};

/* A time for which a node's records may be missing. */
struct flow_gap {
	uint64_t from_ns, to_ns;
	const char *cause; /* a string constant */
};

/* The follower's clock, set by the agents' heartbeats, since a laptop's may be wrong. */
struct flow_clock {
	const struct selection *selection;
	uint64_t start_ns; /* by the local clock */
	int64_t offset_ns;
	bool is_set;
};

void flow_clock_init(struct flow_clock *clock, const struct selection *selection);
uint64_t flow_clock_now(const struct flow_clock *clock);

/* When the following began and when it ends, which is UINT64_MAX for never. */
uint64_t flow_clock_begin(const struct flow_clock *clock);
uint64_t flow_clock_end(const struct flow_clock *clock);

/* Whether to go on asking an agent that is down. That ends a little after the range does. */
bool flow_clock_still_waits(const struct flow_clock *clock);

/* Returns the path that asks for the rest, or NULL without memory. The caller frees it. */
char *flow_cursor_resume(struct flow_cursor *cursor, const struct flow_clock *clock);

/*
 * Takes the agent's next line, and returns whether it is news. Sets gap->cause if the line shows
 * that records are missing, and otherwise clears it.
 */
bool flow_cursor_advance(struct flow_cursor *cursor, struct flow_clock *clock, const cJSON *line,
			 struct flow_gap *gap);

/* The gap of a stream that is still broken at the end. Its cause is NULL if there is none. */
struct flow_gap flow_cursor_last_gap(const struct flow_cursor *cursor,
				     const struct flow_clock *clock, const char *cause);
