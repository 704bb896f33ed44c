/*
 * Which name a key had at which time, in fixed memory. A connection's end is reported long after
 * its start, when its pod may be gone and the address given to another. This is a set-associative
 * cache: when a set is full, the span that was used least recently is forgotten.
 */
#pragma once

#include "lib/flow/record/flow.h"

#define TIMELINE_SETS 512
#define TIMELINE_SET_SIZE 8
#define TIMELINE_FOREVER UINT64_MAX

struct timeline_key {
	struct ip_addr addr;
	uint32_t qualifier;
};

struct timeline_span {
	struct timeline_key key;
	uint32_t used;
	uint64_t since_ns;
	uint64_t until_ns; /* TIMELINE_FOREVER until it is ended */
	struct flow_name *name;
};

/* All zeroes is an empty one. */
struct timeline {
	uint32_t clock;
	struct timeline_span spans[TIMELINE_SETS][TIMELINE_SET_SIZE];
};

void timeline_clear(struct timeline *timeline);

/* The name at that time, borrowed, or NULL. */
struct flow_name *timeline_find(struct timeline *timeline, const struct timeline_key *key,
				uint64_t time_ns);

/*
 * Gives the key this name from since_ns on, or from the end of its last span if that is later.
 * Does nothing if the key has a current span or the name is NULL. Takes its own reference.
 */
void timeline_begin(struct timeline *timeline, const struct timeline_key *key,
		    struct flow_name *name, uint64_t since_ns);

/* Ends the key's current span, if it has one. */
void timeline_end(struct timeline *timeline, const struct timeline_key *key, uint64_t time_ns);
