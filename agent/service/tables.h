/*
 * Writes frontends, and the backend and source sets that they name. A set is complete before a
 * frontend points at it, never changes, and outlives its last frontend by a grace period, so no
 * packet sees half an update. Frontends with equal content share a set.
 */
#pragma once

#include "agent/service/sets.h"
#include "lib/service/frontend.h"

/* An address and port that the kernel has an entry for, or that an owner claims: see claims.h. */
struct frontend {
	struct hash_node node;
	struct claim *claims;
	struct frontend_key key;
	struct frontend_value value; /* zeroes unless written */
	bool written;
	bool unconfirmed; /* the current verification has yet to find it intact */
	bool orphaned;	  /* the value is that of an owner that no longer has the frontend */
};

struct service_tables;

/* Adopts what an earlier agent left, and changes none of it. */
int service_tables_open(struct service_tables **out, struct datapath *datapath);
void service_tables_close(struct service_tables *tables);
DEFINE_AUTO(struct service_tables *, service_tables_close)

struct frontend *service_tables_find(const struct service_tables *tables,
				     const struct frontend_key *key);

/* Finds the frontend, or makes one that is not written yet. NULL without memory. */
struct frontend *service_tables_add(struct service_tables *tables, const struct frontend_key *key);

/*
 * Writes nothing if the frontend is already right. On failure the frontend keeps its earlier
 * value, and *failed names the table that refused.
 */
int service_tables_put(struct service_tables *tables, struct frontend *frontend,
		       const struct frontend_content *content, enum table *failed);

/* Deletes the kernel's entry. If that succeeds and the frontend has no claims, it is freed too. */
int service_tables_remove(struct service_tables *tables, struct frontend *frontend);

/* What the dataplane holds. The lists are borrowed until the next change. */
struct frontend_content service_tables_content(const struct service_tables *tables,
					       const struct frontend *frontend);

/* Removes a batch of the frontends that have no claims. Returns 1 if more may be left. */
int service_tables_prune(struct service_tables *tables);

/*
 * Compares a batch of the kernel's entries with what was written, and repairs any difference.
 * Returns 1 until the pass is complete. For each table that it repairs, it sets bit `enum table` of
 * *repaired. Call it only after pruning, since it deletes frontends that have no claims.
 */
int service_tables_verify(struct service_tables *tables, bool restart, unsigned int *repaired);

/* Deletes sets whose grace period is over, until the deadline. Says whether others still wait. */
bool service_tables_collect(struct service_tables *tables, uint64_t now_ms, uint64_t deadline_ns);
