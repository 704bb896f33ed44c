/*
 * A chained hash table of values. It is not uthash, whose 56-byte handle would be the larger part
 * of most entries, and there are several entries for every pod in the cluster.
 */
#include "lib/base/intern.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <uthash.h>

#define MIN_BUCKETS 1024
#define STRING UINT32_MAX

struct value {
	struct value *next;
	uint32_t hash;
	uint32_t references;
	uint32_t size;
	uint32_t held_count; /* or STRING. The references follow the data, aligned. */
	char data[];
};

static struct value **buckets;
static size_t bucket_count;
static size_t value_count;

static const char empty[] = "";

static struct value *value_of(const void *data)
{
	return (struct value *)((char *)data - offsetof(struct value, data));
}

static size_t aligned(size_t size)
{
	return (size + sizeof(void *) - 1) & ~(sizeof(void *) - 1);
}

static const void **held_by(struct value *value)
{
	return (const void **)(value->data + aligned(value->size));
}

static uint32_t hash_of(const void *data, size_t size)
{
	unsigned int hash;

	HASH_VALUE(data, size, hash);
	return hash;
}

/* Strings, plain blocks and blocks of pointers never stand in for one another. */
static bool same_sort(uint32_t a, uint32_t b)
{
	return (a == STRING) == (b == STRING) && !a == !b;
}

static struct value *find(const void *data, size_t size, uint32_t hash, uint32_t held_count)
{
	struct value *value = bucket_count ? buckets[hash & (bucket_count - 1)] : NULL;

	for (; value; value = value->next) {
		if (value->hash == hash && value->size == size &&
		    same_sort(value->held_count, held_count) &&
		    memcmp(value->data, data, size) == 0)
			return value;
	}
	return NULL;
}

/* A table that cannot grow still works, with longer chains. */
static void grow(void)
{
	size_t count = bucket_count ? bucket_count * 2 : MIN_BUCKETS;
	struct value **larger = calloc(count, sizeof(struct value *));

	if (!larger)
		return;
	for (size_t i = 0; i < bucket_count; i++) {
		while (buckets[i]) {
			struct value *value = buckets[i];

			buckets[i] = value->next;
			value->next = larger[value->hash & (count - 1)];
			larger[value->hash & (count - 1)] = value;
		}
	}
	free(buckets);
	buckets = larger;
	bucket_count = count;
}

static struct value *add(const void *data, size_t size, uint32_t hash, uint32_t held_count)
{
	size_t room = held_count == STRING ? size : aligned(size) + held_count * sizeof(void *);
	struct value *value;

	if (value_count >= bucket_count)
		grow();
	if (!bucket_count || size > UINT32_MAX)
		return NULL;
	value = malloc(sizeof(*value) + room);
	if (!value)
		return NULL;

	*value = (struct value){ .next = buckets[hash & (bucket_count - 1)],
				 .hash = hash,
				 .references = 1,
				 .size = size,
				 .held_count = held_count };
	memcpy(value->data, data, size);
	buckets[hash & (bucket_count - 1)] = value;
	value_count++;
	return value;
}

const char *intern(const char *text)
{
	size_t size = strlen(text) + 1;
	struct value *value;
	uint32_t hash;

	if (!*text)
		return empty;
	hash = hash_of(text, size);
	value = find(text, size, hash, STRING);
	if (value)
		return intern_ref(value->data);
	value = add(text, size, hash, STRING);
	return value ? value->data : NULL;
}

const char *intern_find(const char *text)
{
	size_t size = strlen(text) + 1;
	struct value *value;

	if (!*text)
		return empty;
	value = find(text, size, hash_of(text, size), STRING);
	return value ? value->data : NULL;
}

const void *intern_block(const void *data, size_t size, const void *const *held, size_t held_count)
{
	uint32_t hash = hash_of(data, size);
	struct value *known = find(data, size, hash, held_count);
	struct value *added = known ? NULL : add(data, size, hash, held_count);

	for (size_t i = 0; i < held_count; i++) {
		if (added)
			held_by(added)[i] = held[i];
		else
			intern_unref(held[i]);
	}
	if (known)
		return intern_ref(known->data);
	return added ? added->data : NULL;
}

const void *intern_ref(const void *data)
{
	if (data && data != empty)
		value_of(data)->references++;
	return data;
}

void intern_unref(const void *data)
{
	struct value **link;
	struct value *value;

	if (!data || data == empty)
		return;
	value = value_of(data);
	if (--value->references)
		return;

	link = &buckets[value->hash & (bucket_count - 1)];
	while (*link != value)
		link = &(*link)->next;
	*link = value->next;
	value_count--;

	for (uint32_t i = 0; value->held_count != STRING && i < value->held_count; i++)
		intern_unref(held_by(value)[i]);
	free(value);
}

size_t intern_count(void)
{
	return value_count;
}
