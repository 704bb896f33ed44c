/*
 * The hash table. An entry embeds one `struct hash_node` for each table that lists it, and holds
 * its own key, which must not change while it is listed. All zeroes is an empty table, and an empty
 * table holds no memory. Entries are in no particular order.
 *
 * This is not uthash, whose 56-byte handle would be the larger part of the several entries that
 * the agent keeps for every pod and Service of the cluster.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct hash_node {
	struct hash_node *next;
};

struct hash_key {
	const void *data;
	size_t size;
};

/* Where an entry keeps its node and its key. The hash_add macros fill this in. */
struct hash_layout {
	struct hash_key (*key_of)(const void *entry);
	uint32_t node_offset, key_offset;
	uint32_t key_size; /* 0 for a string */
	bool key_is_pointer;
};

struct hash_index {
	uint32_t (*hash)(const struct hash_node *node); /* only for computed keys; see below */
	struct hash_layout layout;
	struct hash_node **buckets;
	struct hash_node *only_bucket; /* used until `buckets` is allocated */
	size_t mask;
	size_t count;
};

/*
 * Each lists an entry whose key is not yet in the table. `node` and `key` name its members. They
 * cannot fail: a table that cannot grow has longer chains.
 */
#define hash_add(index, entry, node, key) \
	hash_add_sized(index, entry, node, key, sizeof((entry)->key))

/* The key is the first `size` bytes at the member. The size is the same for all entries. */
#define hash_add_sized(index, entry, node, key, size)                                        \
	HASH_ADD_WITH(index, entry, node, .key_offset = offsetof(__typeof__(*(entry)), key), \
		      .key_size = (size))

/* The key is a string: a member that is a char array or a char pointer. */
#define hash_add_string(index, entry, node, key)                                             \
	HASH_ADD_WITH(index, entry, node, .key_offset = offsetof(__typeof__(*(entry)), key), \
		      .key_is_pointer = __builtin_types_compatible_p(                        \
			      __typeof__((entry)->key), __typeof__(&(entry)->key[0])))

/* The key is whatever bytes the function returns for an entry. */
#define hash_add_by(index, entry, node, function) \
	HASH_ADD_WITH(index, entry, node, .key_of = (function))

#define HASH_ADD_WITH(index, entry, node, ...)                                                    \
	hash_add_entry(index, entry,                                                              \
		       (struct hash_layout){ .node_offset = offsetof(__typeof__(*(entry)), node), \
					     __VA_ARGS__ })

void hash_add_entry(struct hash_index *index, void *entry, struct hash_layout layout);

/* Both return the entry, or NULL. A key's padding must be zero. */
void *hash_find(const struct hash_index *index, const void *key, size_t size);
void *hash_find_string(const struct hash_index *index, const char *key);

void hash_remove(struct hash_index *index, void *entry);

/* Empties the table, handing each entry to `release` (such as free) unless that is NULL. */
void hash_clear(struct hash_index *index, void (*release)(void *entry));

/* Pass NULL to start; NULL comes after the last entry. */
void *hash_next(const struct hash_index *index, const void *entry);

/* Declares `type *entry`. The body may remove and free that entry, but no other, and add none. */
#define hash_for_each(type, entry, index)                                 \
	for (type *entry = hash_next(index, NULL), *entry##_next_ = NULL; \
	     entry && (entry##_next_ = hash_next(index, entry), true); entry = entry##_next_)

/* For tables in memory only: it is not keyed, and may differ between releases and machines. */
uint32_t hash_bytes(const void *data, size_t size);

/*
 * For keys that are computed rather than stored, or that several entries share: set `hash` in the
 * table, use the functions below, and compare keys while walking a chain:
 *
 *	for (node = hash_index_chain(&index, hash); node; node = node->next)
 */
#define hash_entry(node, type, member) ((type *)((char *)(node)-offsetof(type, member)))

struct hash_node *hash_index_chain(const struct hash_index *index, uint32_t hash);
void hash_index_add(struct hash_index *index, struct hash_node *node);
void hash_index_remove(struct hash_index *index, struct hash_node *node);
struct hash_node *hash_index_next(const struct hash_index *index, const struct hash_node *node);
void hash_index_clear(struct hash_index *index, void (*release)(struct hash_node *node));
