#include "lib/base/intern.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/hash_index.h"

#define STRING UINT32_MAX

struct value {
	struct hash_node node;
	uint32_t hash;
	uint32_t references;
	uint32_t size;
	uint32_t held_count; /* of the references that follow the data, or STRING */
	char data[];
};

static uint32_t stored_hash(const struct hash_node *node)
{
	return hash_entry(node, struct value, node)->hash;
}

static struct hash_index values = { .hash = stored_hash };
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

/* A string, a plain block and a block with references are distinct even with equal bytes. */
static bool same_kind(uint32_t a, uint32_t b)
{
	return (a == STRING) == (b == STRING) && !a == !b;
}

static struct value *find(const void *data, size_t size, uint32_t hash, uint32_t held_count)
{
	for (struct hash_node *node = hash_index_chain(&values, hash); node; node = node->next) {
		struct value *value = hash_entry(node, struct value, node);

		if (value->hash == hash && value->size == size &&
		    same_kind(value->held_count, held_count) &&
		    memcmp(value->data, data, size) == 0)
			return value;
	}
	return NULL;
}

static struct value *add(const void *data, size_t size, uint32_t hash, uint32_t held_count)
{
	size_t room = held_count == STRING ? size : aligned(size) + held_count * sizeof(void *);
	struct value *value = size > UINT32_MAX ? NULL : malloc(sizeof(*value) + room);

	if (!value)
		return NULL;

	*value = (struct value){
		.hash = hash, .references = 1, .size = size, .held_count = held_count
	};
	memcpy(value->data, data, size);
	hash_index_add(&values, &value->node);
	return value;
}

const char *intern(const char *text)
{
	size_t size = strlen(text) + 1;
	struct value *value;
	uint32_t hash;

	if (!*text)
		return empty;
	hash = hash_bytes(text, size);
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
	value = find(text, size, hash_bytes(text, size), STRING);
	return value ? value->data : NULL;
}

const void *intern_block(const void *data, size_t size, const void *const *held, size_t held_count)
{
	uint32_t hash = hash_bytes(data, size);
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
	struct value *value;

	if (!data || data == empty)
		return;
	value = value_of(data);
	if (--value->references)
		return;

	hash_index_remove(&values, &value->node);
	for (uint32_t i = 0; value->held_count != STRING && i < value->held_count; i++)
		intern_unref(held_by(value)[i]);
	free(value);
}

size_t intern_count(void)
{
	return values.count;
}
