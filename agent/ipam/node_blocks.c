#include "agent/ipam/node_blocks.h"

#include "agent/ipam/claim.h"

void node_blocks_each(const struct store *store,
		      void (*callback)(const struct kube_node *node, const struct ip_prefix *block,
				       void *context),
		      void *context)
{
	const struct kube_object *object;
	const struct kube_node *node;
	struct claim claim;

	for (object = store_first(store, KUBE_NODE); object; object = store_next(object)) {
		node = kube_as_node(object);
		for (size_t i = 0; i < node->pod_cidr_count; i++)
			callback(node, &node->pod_cidrs[i], context);
	}
	for (object = store_first(store, KUBE_LEASE); object; object = store_next(object)) {
		if (claim_from_lease(kube_as_lease(object), &claim))
			continue;
		node = store_node(store, claim.node);
		if (node)
			callback(node, &claim.block, context);
	}
}
