/*
 * The tables that policy writes. The order of its writes is what keeps every update exact, so they
 * go through this seam, behind which a test can judge packets after each one.
 */
#pragma once

#include "agent/datapath/datapath.h"

/* The first six are datapath.h's calls. Every value is a __u32. */
struct policy_tables {
	int (*put)(void *self, enum table table, const void *key, uint32_t value);
	int (*remove)(void *self, enum table table, const void *key);
	int (*each)(void *self, enum table table, table_visit_fn *visit, void *context);
	uint32_t (*count)(void *self, enum table table);
	uint32_t (*capacity)(void *self, enum table table);
	void (*advance)(void *self);

	/* Returns once no packet is still acting on an id that it read earlier. Blocks. */
	void (*quiesce)(void *self);
	void *self;
};

struct policy_tables policy_tables_of(struct datapath *datapath);
