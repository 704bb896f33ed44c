/* Keeps a trie of routes equal to a list, a few milliseconds at a time. Nothing here logs. */
#pragma once

#include "agent/datapath/datapath.h"
#include "agent/fabric/route_plan.h"
#include "lib/base/array.h"

struct route_table {
	struct datapath *datapath;
	enum table which;
	struct route_list wanted;
	uint8_t *states;		    /* an enum entry_state for each wanted entry */
	ARRAY(, struct ip_prefix) unwanted; /* still to be deleted */
	struct table_cursor cursor;	    /* of the verification */

	/* The pass of route_table_write() that is under way, if `writing` is set. */
	bool writing;
	size_t next_wanted;
	int error;
};

/* Starts with what an earlier agent left in the table as the wanted list. */
int route_table_load(struct route_table *table, struct datapath *datapath, enum table which);
void route_table_clear(struct route_table *table);

/* Takes over the list, even on failure. No pass may be under way. */
int route_table_set(struct route_table *table, struct route_list *wanted);

/* Returns as a reconciler's step does. After an error, the next call retries what failed. */
int route_table_write(struct route_table *table, uint64_t deadline_ns);

/*
 * Returns as a reconciler's verify does, and adds to *damaged the number of entries that something
 * else has changed. route_table_write() repairs them.
 */
int route_table_verify(struct route_table *table, bool restart, uint64_t deadline_ns,
		       size_t *damaged);
