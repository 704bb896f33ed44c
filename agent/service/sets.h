/* The immutable, shared sets in weft_backends or weft_sources. Only tables.c uses them. */
#pragma once

#include "agent/datapath/datapath.h"
#include "lib/base/hash_index.h"

/* Far longer than a program that has read a frontend takes to read its sets. */
#define SERVICE_SET_GRACE_MS 100

/*
 * A new set needs room in addition to the one that it replaces. One part in this many of a table is
 * closed to frontends that grow, so that the others can still follow their pods when it is full.
 */
#define SERVICE_RESERVE_SHARE 8

struct service_set {
	struct hash_node by_id;
	struct hash_node by_content;
	struct service_set *prev, *next; /* in the idle list, while it has no users */
	uint64_t idle_since_ms;
	uint32_t id;   /* never 0 */
	uint32_t size; /* of the items, in bytes */
	uint32_t users;
	uint32_t count;
	uint32_t holes;	      /* slots that were missing when the set was adopted */
	uint32_t unconfirmed; /* items that the current verification has yet to find */
	uint32_t items[];     /* struct backend_value or struct ip_prefix */
};

struct service_sets {
	struct datapath *datapath;
	enum table table;
	struct hash_index by_id;
	struct hash_index by_content;
	struct service_set *idle; /* oldest first */
	uint32_t last_id;
};

/* Starts with the sets in the kernel, all idle. Clear it whatever this returns. */
int service_sets_adopt(struct service_sets *sets, struct datapath *datapath, enum table table);

/* Frees the memory, and leaves the kernel alone. */
void service_sets_clear(struct service_sets *sets);

struct service_set *service_sets_find(const struct service_sets *sets, uint32_t id);

/*
 * Finds or writes a set with this content, and holds it. An empty one has id 0. `replaced` is the
 * set that the caller will release in exchange: only a set no larger may use the reserve.
 */
int service_sets_acquire(struct service_sets *sets, const void *items, uint32_t count,
			 uint32_t replaced, uint32_t *id);

/* Both ignore an id that names no set. */
void service_sets_hold(struct service_sets *sets, uint32_t id);
void service_sets_release(struct service_sets *sets, uint32_t id);

/* Deletes sets whose grace period is over, until the deadline. Says whether others still wait. */
bool service_sets_collect(struct service_sets *sets, uint64_t now_ms, uint64_t deadline_ns);

/* ---- Verification, in this order. Sets may come and go between the calls. ---- */

void service_sets_unconfirm(struct service_sets *sets);

/* Takes each entry of the kernel's table. Returns whether it belongs to a set. */
bool service_sets_confirm(struct service_sets *sets, const void *key, const void *value);

/*
 * Rewrites sets that were not found intact, until it has written at least `limit` entries. Returns
 * how many it wrote, or a negative errno.
 */
int service_sets_rewrite(struct service_sets *sets, int limit);
