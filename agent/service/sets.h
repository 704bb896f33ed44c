/* The immutable, shared sets in weft_backends or weft_sources. Only service_tables.c uses them. */
#pragma once

#include "agent/datapath/datapath.h"
#include "lib/base/hash_index.h"

struct service_set {
	struct hash_node by_id;
	struct hash_node by_content;
	struct service_set *prev, *next; /* in the idle list, while it has no users */
	uint64_t idle_since_ms;
	uint32_t id; /* never 0 */
	uint32_t content_hash;
	uint32_t users;
	uint32_t count;
	uint32_t items[]; /* struct backend_value or struct ip_prefix */
};

struct service_sets {
	struct datapath *datapath;
	enum table table;
	struct hash_index by_id;
	struct hash_index by_content;
	struct service_set *idle; /* oldest first */
	uint32_t last_id;
	uint32_t digest; /* the sum of entry_digest() over what the table should hold */
};

/* Sizes are multiples of four. */
uint32_t entry_digest(const void *key, size_t key_size, const void *value, size_t value_size);

/* 1 if someone else has changed the table, 0 if not, or a negative errno. */
int service_sets_drifted(const struct service_sets *sets);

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

/* Deletes the sets whose grace period is over. Says whether others still wait. */
bool service_sets_collect(struct service_sets *sets, uint64_t now_ms);
