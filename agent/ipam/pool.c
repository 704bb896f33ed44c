#include "agent/ipam/pool.h"

#include <errno.h>
#include <utlist.h>

#include "lib/base/hash_index.h"

/* An address that has been in use. It is in the index, and in one of the two lists. */
struct slot {
	struct ip_addr addr; /* first, so that a walk can resume from it */
	bool used;
	struct slot *prev, *next;
	struct hash_node node;
};

struct pool {
	struct hash_index index;
	struct slot *used;
	struct slot *freed;
	struct ip_prefix *blocks;
	size_t block_count;
};

int pool_new(struct pool **out)
{
	struct pool *pool = calloc(1, sizeof(*pool));

	if (!pool)
		return -ENOMEM;
	*out = pool;
	return 0;
}

void pool_free(struct pool *pool)
{
	if (!pool)
		return;
	hash_clear(&pool->index, free);
	free(pool->blocks);
	free(pool);
}

int pool_set_blocks(struct pool *pool, const struct ip_prefix *blocks, size_t count)
{
	struct ip_prefix *copy = calloc(count + 1, sizeof(*copy));

	if (!copy)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		copy[i] = blocks[i];
	free(pool->blocks);
	pool->blocks = copy;
	pool->block_count = count;
	return 0;
}

/* Some programs refuse what looks like a network or broadcast address, so those are skipped. */
static uint64_t first_offset(const struct ip_prefix *block)
{
	return prefix_size(block) > 2 ? 1 : 0;
}

size_t pool_block_capacity(const struct ip_prefix *block)
{
	uint64_t count = prefix_size(block) - 2 * first_offset(block);

	return count < POOL_BLOCK_ADDRESSES_MAX ? count : POOL_BLOCK_ADDRESSES_MAX;
}

static struct slot *find_slot(const struct pool *pool, const struct ip_addr *addr)
{
	return hash_find(&pool->index, addr, sizeof(*addr));
}

static bool offers(const struct pool *pool, const struct ip_addr *addr)
{
	for (size_t i = 0; i < pool->block_count; i++) {
		const struct ip_prefix *block = &pool->blocks[i];
		uint64_t offset;

		if (!prefix_offset_of(block, addr, &offset) && offset >= first_offset(block) &&
		    offset - first_offset(block) < pool_block_capacity(block))
			return true;
	}
	return false;
}

static bool choose_unused(const struct pool *pool, enum family family,
			  const struct addr_judge *judge, enum addr_standing worst,
			  struct ip_addr *out)
{
	for (size_t i = 0; i < pool->block_count; i++) {
		const struct ip_prefix *block = &pool->blocks[i];
		size_t count = prefix_family(block) == family ? pool_block_capacity(block) : 0;
		struct ip_addr addr;

		for (size_t n = 0; n < count; n++) {
			if (prefix_addr_at(block, first_offset(block) + n, &addr) ||
			    find_slot(pool, &addr) ||
			    judge->standing(&addr, judge->context) > worst)
				continue;
			*out = addr;
			return true;
		}
	}
	return false;
}

static bool choose_freed(const struct pool *pool, enum family family,
			 const struct addr_judge *judge, enum addr_standing worst,
			 struct ip_addr *out)
{
	const struct slot *slot;

	DL_FOREACH(pool->freed, slot) {
		if (addr_family(&slot->addr) != family || !offers(pool, &slot->addr) ||
		    judge->standing(&slot->addr, judge->context) > worst)
			continue;
		*out = slot->addr;
		return true;
	}
	return false;
}

int pool_choose(const struct pool *pool, enum family family, const struct addr_judge *judge,
		struct ip_addr *out)
{
	if (choose_unused(pool, family, judge, ADDR_STALE, out) ||
	    choose_freed(pool, family, judge, ADDR_STALE, out) ||
	    choose_freed(pool, family, judge, ADDR_PUBLISHED, out))
		return 0;
	return -ENOSPC;
}

int pool_take(struct pool *pool, const struct ip_addr *addr)
{
	struct slot *slot = find_slot(pool, addr);

	if (slot && slot->used)
		return -EEXIST;
	if (slot) {
		DL_DELETE(pool->freed, slot);
	} else {
		slot = calloc(1, sizeof(*slot));
		if (!slot)
			return -ENOMEM;
		slot->addr = *addr;
		hash_add(&pool->index, slot, node, addr);
	}
	slot->used = true;
	DL_APPEND(pool->used, slot);
	return 0;
}

void pool_release(struct pool *pool, const struct ip_addr *addr)
{
	struct slot *slot = find_slot(pool, addr);

	if (!slot || !slot->used)
		return;
	slot->used = false;
	DL_DELETE(pool->used, slot);
	DL_APPEND(pool->freed, slot);
}

bool pool_was_freed(const struct pool *pool, const struct ip_addr *addr)
{
	const struct slot *slot = find_slot(pool, addr);

	return slot && !slot->used;
}

size_t pool_count_used(const struct pool *pool, const struct ip_prefix *block)
{
	const struct slot *slot;
	size_t count = 0;

	DL_FOREACH(pool->used, slot)
		count += prefix_contains(block, &slot->addr);
	return count;
}

static const struct ip_addr *step(const struct slot *head, const struct ip_addr *previous)
{
	const struct slot *slot = previous ? ((const struct slot *)previous)->next : head;

	return slot ? &slot->addr : NULL;
}

const struct ip_addr *pool_next_used(const struct pool *pool, const struct ip_addr *previous)
{
	return step(pool->used, previous);
}

const struct ip_addr *pool_next_freed(const struct pool *pool, const struct ip_addr *previous)
{
	return step(pool->freed, previous);
}
