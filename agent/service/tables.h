/*
 * Writes frontends, and the backend and source sets that they name. A set is complete before a
 * frontend points at it, never changes, and outlives its last frontend by a grace period, so no
 * packet sees half an update. Frontends with equal content share a set.
 */
#pragma once

#include "agent/datapath/datapath.h"
#include "lib/service/frontend.h"

/* Far longer than a program that has read a frontend takes to read its sets. */
#define SERVICE_SET_GRACE_MS 100

/*
 * A new set needs room beside the one that it replaces. One part in this many of a table is closed
 * to frontends that grow, so that the others can still follow their pods when it is full.
 */
#define SERVICE_RESERVE_SHARE 8

struct service_tables;

/* Adopts what an earlier agent left, and changes none of it. */
int service_tables_open(struct service_tables **out, struct datapath *datapath);
void service_tables_close(struct service_tables *tables);
DEFINE_AUTO(struct service_tables *, service_tables_close)

/*
 * Writes nothing if the frontend is already right. On failure the frontend keeps its earlier
 * value, and *failed names the table that refused.
 */
int service_tables_put(struct service_tables *tables, const struct frontend_key *key,
		       const struct frontend_content *content, enum table *failed);
int service_tables_remove(struct service_tables *tables, const struct frontend_key *key);

/* What the dataplane holds, or -ENOENT. The lists are borrowed until the next change. */
int service_tables_get(const struct service_tables *tables, const struct frontend_key *key,
		       struct frontend_content *out);

/* Removes every frontend that is not wanted. */
int service_tables_prune(struct service_tables *tables,
			 bool (*wanted)(const struct frontend_key *key, void *context),
			 void *context);

/*
 * Compares the kernel's tables with a checksum of what was written. If someone else has changed
 * one, it names that table, adopts them all afresh and returns 1: put every frontend, then prune.
 */
int service_tables_check(struct service_tables *tables, enum table *drifted);

/* Deletes sets that no frontend has used for the grace period. Says whether others still wait. */
bool service_tables_collect(struct service_tables *tables, uint64_t now_ms);
