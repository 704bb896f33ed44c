/*
 * A chained hash table whose entries carry one pointer, for the tables that grow with the cluster:
 * uthash's 56-byte handle would be the larger part of those. Callers compare keys themselves:
 *
 *	for (node = hash_index_chain(&index, hash); node; node = node->next)
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct hash_node {
	struct hash_node *next;
};

/* Zero it, then set `hash`, which gives an entry's hash. It must not change while it is listed. */
struct hash_index {
	uint32_t (*hash)(const struct hash_node *node);
	struct hash_node **buckets;
	struct hash_node *only_bucket; /* until there are others */
	size_t mask;
	size_t count;
};

/* The entry that holds a node as this member. */
#define hash_entry(node, type, member) ((type *)((char *)(node)-offsetof(type, member)))

/* The entries that may have this hash. */
struct hash_node *hash_index_chain(const struct hash_index *index, uint32_t hash);

/* Cannot fail: a table that cannot grow has longer chains. */
void hash_index_add(struct hash_index *index, struct hash_node *node);
void hash_index_remove(struct hash_index *index, struct hash_node *node);

/* Pass NULL to start; NULL comes after the last. Nothing may be added during a walk. */
struct hash_node *hash_index_next(const struct hash_index *index, const struct hash_node *node);

/* Empties it, handing each entry to `release` unless that is NULL. */
void hash_index_clear(struct hash_index *index, void (*release)(struct hash_node *node));
