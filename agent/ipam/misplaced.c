#include "agent/ipam/misplaced.h"

#include "agent/ipam/node_blocks.h"
#include "lib/base/addr.h"

struct held_block {
	struct ip_prefix prefix;
	const char *node; /* interned */
};

ARRAY(held_blocks, struct held_block);

static void add_block(const struct kube_node *node, const struct ip_prefix *prefix, void *context)
{
	struct held_blocks *blocks = context;

	array_push(blocks->items, blocks->count, { *prefix, node->meta.name });
}

static int compare_blocks(const void *a, const void *b)
{
	return addr_compare(&((const struct held_block *)a)->prefix.addr,
			    &((const struct held_block *)b)->prefix.addr);
}

static int place_address(const void *addr, const void *entry)
{
	const struct held_block *block = entry;

	return prefix_contains(&block->prefix, addr) ? 0 : addr_compare(addr, &block->prefix.addr);
}

/* The backend of a Node that has been deleted may linger while its block goes to another. */
static bool is_misplaced(const struct store *store, const struct held_blocks *blocks,
			 const struct kube_endpoint *backend)
{
	const struct held_block *block = bsearch(&backend->addr, blocks->items, blocks->count,
						 sizeof(*block), place_address);

	return block && block->node != backend->node && store_node(store, backend->node);
}

bool misplaced_backend_exists(const struct store *store)
{
	struct held_blocks blocks = {};
	bool found = false;

	node_blocks_each(store, add_block, &blocks);
	if (!blocks.count)
		return false;
	array_sort(blocks.items, blocks.count, compare_blocks);
	for (const struct kube_object *each = store_first(store, KUBE_SLICE); each && !found;
	     each = store_next(each)) {
		const struct kube_slice *slice = kube_as_slice(each);

		for (size_t i = 0; i < slice->endpoint_count && !found; i++)
			found = is_misplaced(store, &blocks, &slice->endpoints[i]);
	}
	free(blocks.items);
	return found;
}
