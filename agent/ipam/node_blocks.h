/* Which blocks of pod addresses belong to which Node. This is all that the fabric knows of IPAM. */
#pragma once

#include "lib/base/array.h"
#include "lib/kube/store/store.h"

/* The kinds of object that the answer depends on. */
#define NODE_BLOCK_KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE))

ARRAY(pod_cidrs, struct ip_prefix);

/*
 * All Nodes' podCIDRs, in order, without those that lie in another. Without memory, only some. The
 * caller frees the items.
 */
struct pod_cidrs pod_cidrs_list(const struct store *store);

/* One that overlaps the block, or NULL. */
const struct ip_prefix *pod_cidrs_overlapping(const struct pod_cidrs *list,
					      const struct ip_prefix *block);

/*
 * Calls back for each block that a Node holds, by its podCIDRs or by a Lease. A Lease within any
 * Node's podCIDRs holds nothing, and nor do those of a node that could fill the routing table.
 */
void node_blocks_each(const struct store *store,
		      void (*callback)(const struct kube_node *node, const struct ip_prefix *block,
				       void *context),
		      void *context);
