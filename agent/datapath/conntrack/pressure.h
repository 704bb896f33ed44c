/* Occupancy of the connection table, and its evictions, for `weft status`, `weft doctor` and
 * metrics. */
#pragma once

#include "agent/core/agent.h"
#include "agent/datapath/datapath.h"

/* All zeroes is a valid start. */
struct pressure {
	bool has_counters;
	struct counters counters; /* as of the latest sample */
	uint64_t evicted_ms;	  /* when an unfinished flow was last evicted; 0 for never */
	uint64_t refused_ms;
};

/* Call it every few seconds, so that a report can tell what is recent. */
void pressure_sample(struct pressure *pressure, struct datapath *datapath);

void pressure_status(struct pressure *pressure, struct datapath *datapath, struct status *status);
void pressure_metrics(struct pressure *pressure, struct datapath *datapath,
		      struct metrics *metrics);
