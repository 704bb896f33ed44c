#include "lib/base/intern.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "lib/base/hash_index.h"

/*
 * A string follows its head directly, at an address that is not a multiple of 8. Most values are
 * strings, and that is how they are told from blocks without a field that says so.
 */
struct head {
	struct hash_node node;
	uint32_t references;
	char text[];
};

struct block {
	struct hash_node node;
	uint32_t references;
	uint32_t hash;
	uint32_t size;
	uint32_t held_count; /* of the references that follow the data */
	char data[];
};

#define TEXT_OFFSET offsetof(struct head, text)

_Static_assert(TEXT_OFFSET % 8 && offsetof(struct block, data) % 8 == 0,
	       "strings and blocks differ in alignment");

static uint32_t hash_text(const char *text)
{
	return hash_bytes(text, strlen(text));
}

static uint32_t hash_string(const struct hash_node *node)
{
	return hash_text(hash_entry(node, struct head, node)->text);
}

static uint32_t hash_block(const struct hash_node *node)
{
	return hash_entry(node, struct block, node)->hash;
}

static struct hash_index strings = { .hash = hash_string };
static struct hash_index blocks = { .hash = hash_block };
static const char empty[] = "";

static bool is_string(const void *data)
{
	return (uintptr_t)data % 8;
}

static struct block *block_of(const void *data)
{
	return hash_entry(data, struct block, data);
}

static uint32_t *references_of(const void *data)
{
	return is_string(data) ? &hash_entry(data, struct head, text)->references
			       : &block_of(data)->references;
}

static size_t aligned(size_t size)
{
	return (size + sizeof(void *) - 1) & ~(sizeof(void *) - 1);
}

static const void **held_by(struct block *block)
{
	return (const void **)(block->data + aligned(block->size));
}

/* A plain block and a block with references are distinct even with equal bytes. */
static struct block *find(const void *data, size_t size, uint32_t hash, uint32_t held_count)
{
	for (struct hash_node *node = hash_index_chain(&blocks, hash); node; node = node->next) {
		struct block *block = hash_entry(node, struct block, node);

		if (block->hash == hash && block->size == size &&
		    !block->held_count == !held_count && memcmp(block->data, data, size) == 0)
			return block;
	}
	return NULL;
}

static struct block *add(const void *data, size_t size, uint32_t hash, uint32_t held_count)
{
	size_t room = aligned(size) + held_count * sizeof(void *);
	struct block *block = size > UINT32_MAX ? NULL : malloc(sizeof(*block) + room);

	if (!block)
		return NULL;

	*block = (struct block){
		.hash = hash, .references = 1, .size = size, .held_count = held_count
	};
	memcpy(block->data, data, size);
	hash_index_add(&blocks, &block->node);
	return block;
}

const char *intern_find(const char *text)
{
	if (!*text)
		return empty;
	for (struct hash_node *node = hash_index_chain(&strings, hash_text(text)); node;
	     node = node->next) {
		const struct head *head = hash_entry(node, struct head, node);

		if (strcmp(head->text, text) == 0)
			return head->text;
	}
	return NULL;
}

const char *intern(const char *text)
{
	const char *known = intern_find(text);
	struct head *head;
	size_t size;

	if (known)
		return intern_ref(known);
	size = strlen(text) + 1;
	head = malloc(MAX(TEXT_OFFSET + size, sizeof(*head)));
	if (!head)
		return NULL;
	head->references = 1;
	memcpy(head->text, text, size);
	hash_index_add(&strings, &head->node);
	return head->text;
}

const void *intern_block(const void *data, size_t size, const void *const *held, size_t held_count)
{
	uint32_t hash = hash_bytes(data, size);
	struct block *known = find(data, size, hash, held_count);
	struct block *added = known ? NULL : add(data, size, hash, held_count);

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
		++*references_of(data);
	return data;
}

void intern_unref(const void *data)
{
	struct block *block;

	if (!data || data == empty || --*references_of(data))
		return;
	if (is_string(data)) {
		struct head *head = hash_entry(data, struct head, text);

		hash_index_remove(&strings, &head->node);
		free(head);
		return;
	}
	block = block_of(data);
	hash_index_remove(&blocks, &block->node);
	for (uint32_t i = 0; i < block->held_count; i++)
		intern_unref(held_by(block)[i]);
	free(block);
}

size_t intern_count(void)
{
	return strings.count + blocks.count;
}
