#include "lib/base/hash_index.h"

#include <stdlib.h>
#include <string.h>

#define ENTRIES_PER_BUCKET 2

/* A multiplication carries bits only upward, so the high half is folded back into the low. */
static uint64_t mix(uint64_t value)
{
	value *= 0x9e3779b97f4a7c15;
	return value ^ value >> 32;
}

uint32_t hash_bytes(const void *data, size_t size)
{
	const unsigned char *bytes = data;
	uint64_t hash = mix(size), word;

	for (; size >= sizeof(word); size -= sizeof(word), bytes += sizeof(word)) {
		memcpy(&word, bytes, sizeof(word));
		hash = mix(hash ^ word);
	}
	for (word = 0; size; size--)
		word = word << 8 | *bytes++;
	return (uint32_t)mix(mix(hash ^ word));
}

static void *entry_of(const struct hash_index *index, const struct hash_node *node)
{
	return node ? (char *)node - index->layout.node_offset : NULL;
}

static struct hash_node *node_of(const struct hash_index *index, const void *entry)
{
	return entry ? (struct hash_node *)((char *)entry + index->layout.node_offset) : NULL;
}

static struct hash_key key_of(const struct hash_index *index, const struct hash_node *node)
{
	const struct hash_layout *layout = &index->layout;
	const char *entry = entry_of(index, node), *key = entry + layout->key_offset;

	if (layout->key_of)
		return layout->key_of(entry);
	if (layout->key_is_pointer)
		key = *(const char *const *)key;
	return (struct hash_key){ key, layout->key_size ?: strlen(key) };
}

static uint32_t hash_of(const struct hash_index *index, const struct hash_node *node)
{
	struct hash_key key;

	if (index->hash)
		return index->hash(node);
	key = key_of(index, node);
	return hash_bytes(key.data, key.size);
}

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
			push(&larger[hash_of(index, node) & mask], node);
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
	push(bucket_at(index, hash_of(index, node)), node);
}

void hash_index_remove(struct hash_index *index, struct hash_node *node)
{
	struct hash_node **link = bucket_at(index, hash_of(index, node));

	while (*link != node)
		link = &(*link)->next;
	*link = node->next;
	if (--index->count == 0)
		hash_index_clear(index, NULL);
}

struct hash_node *hash_index_next(const struct hash_index *index, const struct hash_node *node)
{
	struct hash_node *next = node ? node->next : NULL;
	size_t bucket = node && !next ? (hash_of(index, node) & index->mask) + 1 : 0;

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

void hash_add_entry(struct hash_index *index, void *entry, struct hash_layout layout)
{
	index->layout = layout;
	hash_index_add(index, node_of(index, entry));
}

void *hash_find(const struct hash_index *index, const void *key, size_t size)
{
	for (struct hash_node *node = hash_index_chain(index, hash_bytes(key, size)); node;
	     node = node->next) {
		struct hash_key other = key_of(index, node);

		if (other.size == size && (!size || memcmp(other.data, key, size) == 0))
			return entry_of(index, node);
	}
	return NULL;
}

void *hash_find_string(const struct hash_index *index, const char *key)
{
	return hash_find(index, key, strlen(key));
}

void hash_remove(struct hash_index *index, void *entry)
{
	hash_index_remove(index, node_of(index, entry));
}

void *hash_next(const struct hash_index *index, const void *entry)
{
	return entry_of(index, hash_index_next(index, node_of(index, entry)));
}

void hash_clear(struct hash_index *index, void (*release)(void *entry))
{
	if (release) {
		hash_for_each(void, entry, index)
			release(entry);
	}
	hash_index_clear(index, NULL);
}
