/*
 * The tables that policy writes. The order of its writes is what keeps every update exact, so they
 * go through this interface, behind which a test can check packets after each one.
 */
#pragma once

#include "agent/datapath/datapath.h"
#include "agent/datapath/grace.h"

/* These are the calls of datapath.h and grace.h. Every value is a __u32. */
struct policy_tables {
	int (*put)(void *self, enum table table, const void *key, uint32_t value);
	int (*remove)(void *self, enum table table, const void *key);
	int (*scan)(void *self, enum table table, struct table_cursor *cursor,
		    table_visit_fn *visit, void *context);
	/* The exception: a value of TABLE_PATTERNS is CHUNK_CELLS of them. */
	int (*put_chunk)(void *self, const struct chunk_key *key, const uint32_t *cells);
	bool (*has_chunk)(void *self, const struct chunk_key *key, const uint32_t *cells);
	uint32_t (*count)(void *self, enum table table);
	uint32_t (*capacity)(void *self, enum table table);
	uint64_t (*grace_begin)(void *self);
	bool (*grace_has_passed)(void *self, uint64_t period);
	void *self;
};

struct policy_datapath {
	struct datapath *datapath;
	struct grace *grace;
};

/* The kernel's tables. `kernel` must outlast them. */
struct policy_tables policy_tables_of(struct policy_datapath *kernel);
