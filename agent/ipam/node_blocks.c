#include "agent/ipam/node_blocks.h"

#include "agent/ipam/claim.h"
#include "agent/ipam/supply.h"
#include "lib/base/addr.h"

static int compare_prefixes(const void *a, const void *b)
{
	return prefix_compare(a, b);
}

static int compare_unless_overlapping(const void *a, const void *b)
{
	return prefix_overlaps(a, b) ? 0 : prefix_compare(a, b);
}

struct pod_cidrs pod_cidrs_list(const struct store *store)
{
	struct pod_cidrs list = {};
	size_t kept = 0;

	for (const struct kube_object *o = store_first(store, KUBE_NODE); o; o = store_next(o))
		for (size_t i = 0; i < kube_as_node(o)->pod_cidr_count; i++)
			array_push(list.items, list.count, kube_as_node(o)->pod_cidrs[i]);
	array_sort(list.items, list.count, compare_prefixes);
	for (size_t i = 0; i < list.count; i++)
		if (!kept || !prefix_covers(&list.items[kept - 1], &list.items[i]))
			list.items[kept++] = list.items[i];
	list.count = kept;
	return list;
}

const struct ip_prefix *pod_cidrs_overlapping(const struct pod_cidrs *list,
					      const struct ip_prefix *block)
{
	if (!list->count)
		return NULL;
	return bsearch(block, list->items, list->count, sizeof(*block), compare_unless_overlapping);
}

static int compare_holders(const void *left, const void *right)
{
	return ORDER(*(const uintptr_t *)left, *(const uintptr_t *)right);
}

ARRAY(holders, const char *);

/* The nodes that have more Leases than any agent would make. Their names are interned. */
static struct holders list_hoarders(const struct store *store)
{
	const size_t limit = 2 * SUPPLY_BLOCKS_MAX;
	struct holders all = {};
	size_t kept = 0;

	for (const struct kube_object *o = store_first(store, KUBE_LEASE); o; o = store_next(o))
		array_push(all.items, all.count, kube_as_lease(o)->holder);
	array_sort(all.items, all.count, compare_holders);
	for (size_t i = 0; i + limit < all.count; i++)
		if (all.items[i] == all.items[i + limit])
			all.items[kept++] = all.items[i];
	all.count = kept;
	return all;
}

void node_blocks_each(const struct store *store,
		      void (*callback)(const struct kube_node *node, const struct ip_prefix *block,
				       void *context),
		      void *context)
{
	struct pod_cidrs pod_cidrs = pod_cidrs_list(store);
	struct holders hoarders = list_hoarders(store);
	const struct kube_object *object;
	const struct ip_prefix *cidr;
	const struct kube_node *node;
	struct claim claim;

	for (object = store_first(store, KUBE_NODE); object; object = store_next(object)) {
		node = kube_as_node(object);
		for (size_t i = 0; i < node->pod_cidr_count; i++)
			callback(node, &node->pod_cidrs[i], context);
	}
	for (object = store_first(store, KUBE_LEASE); object; object = store_next(object)) {
		if (claim_from_lease(kube_as_lease(object), &claim) ||
		    (hoarders.count && bsearch(&claim.node, hoarders.items, hoarders.count,
					       sizeof(*hoarders.items), compare_holders)))
			continue;
		node = store_node(store, claim.node);
		cidr = pod_cidrs_overlapping(&pod_cidrs, &claim.block);
		if (node && !(cidr && prefix_covers(cidr, &claim.block)))
			callback(node, &claim.block, context);
	}
	free(hoarders.items);
	free(pod_cidrs.items);
}
