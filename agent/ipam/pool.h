/*
 * Which addresses are in use, and in what order the others were freed. That knowledge is kept apart
 * from the blocks, which may come later or go away. Nothing here has effects or logs.
 */
#pragma once

#include "lib/base/addr.h"
#include "lib/base/util.h"

/* Only so many addresses of a larger block, such as an IPv6 /64, are used. */
#define POOL_BLOCK_ADDRESSES_MAX 4096

struct pool;

/* What the rest of the node knows about an address that the pool does not count as in use. */
enum addr_standing {
	ADDR_CLEAR,
	ADDR_STALE,	/* still published for a sandbox that is being replaced */
	ADDR_PUBLISHED, /* a Pod's status names it: usable only if this pool saw it freed */
	ADDR_FORBIDDEN,
};

struct addr_judge {
	enum addr_standing (*standing)(const struct ip_addr *addr, void *context);
	void *context;
};

int pool_new(struct pool **out);
void pool_free(struct pool *pool);
DEFINE_AUTO(struct pool *, pool_free)

/* Copies the blocks that pool_choose() may draw from. */
int pool_set_blocks(struct pool *pool, const struct ip_prefix *blocks, size_t count);

/* How many addresses a block offers: all but its first and last, if it has more than two. */
size_t pool_block_capacity(const struct ip_prefix *block);

/* Prefers an address that was never used, then the one freed longest ago. -ENOSPC if none. */
int pool_choose(const struct pool *pool, enum family family, const struct addr_judge *judge,
		struct ip_addr *out);

/* -EEXIST if it is in use. */
int pool_take(struct pool *pool, const struct ip_addr *addr);
void pool_release(struct pool *pool, const struct ip_addr *addr);

/* Whether the address was taken and then released. */
bool pool_was_freed(const struct pool *pool, const struct ip_addr *addr);
size_t pool_count_used(const struct pool *pool, const struct ip_prefix *block);

/* Walks. Pass NULL to start; NULL comes after the last. Freed addresses come oldest first. */
const struct ip_addr *pool_next_used(const struct pool *pool, const struct ip_addr *previous);
const struct ip_addr *pool_next_freed(const struct pool *pool, const struct ip_addr *previous);
