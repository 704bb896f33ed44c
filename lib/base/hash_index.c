#include "lib/base/hash_index.h"

#include <stdlib.h>

#define ENTRIES_PER_BUCKET 2

static struct hash_node **bucket_at(struct hash_index *index, size_t hash)
{
	return index->buckets ? &index->buckets[hash & index->mask] : &index->only_bucket;
}

struct hash_node *hash_index_chain(const struct hash_index *index, uint32_t hash)
{
	return index->buckets ? index->buckets[hash & index->mask] : index->only_bucket;
}

static void push(struct hash_node **bucket, struct hash_node *node)
{
	node->next = *bucket;
	*bucket = node;
}

static void grow(struct hash_index *index)
{
	size_t mask = 2 * index->mask + 1;
	struct hash_node **larger = calloc(mask + 1, sizeof(*larger));

	if (!larger)
		return;
	for (size_t i = 0; i <= index->mask; i++) {
		for (struct hash_node *node = hash_index_chain(index, i), *next; node;
		     node = next) {
			next = node->next;
			push(&larger[index->hash(node) & mask], node);
		}
	}
	free(index->buckets);
	index->buckets = larger;
	index->mask = mask;
}

void hash_index_add(struct hash_index *index, struct hash_node *node)
{
	if (++index->count > ENTRIES_PER_BUCKET * (index->mask + 1))
		grow(index);
	push(bucket_at(index, index->hash(node)), node);
}

void hash_index_remove(struct hash_index *index, struct hash_node *node)
{
	struct hash_node **link = bucket_at(index, index->hash(node));

	while (*link != node)
		link = &(*link)->next;
	*link = node->next;
	index->count--;
}

struct hash_node *hash_index_next(const struct hash_index *index, const struct hash_node *node)
{
	struct hash_node *next = node ? node->next : NULL;
	size_t bucket = node && !next ? (index->hash(node) & index->mask) + 1 : 0;

	while (!next && bucket <= index->mask)
		next = hash_index_chain(index, bucket++);
	return next;
}

void hash_index_clear(struct hash_index *index, void (*release)(struct hash_node *node))
{
	for (size_t i = 0; release && i <= index->mask; i++) {
		for (struct hash_node *node = hash_index_chain(index, i), *next; node;
		     node = next) {
			next = node->next;
			release(node);
		}
	}
	free(index->buckets);
	*index = (struct hash_index){ .hash = index->hash };
}
