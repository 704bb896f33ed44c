/* Which blocks of pod addresses belong to which Node. This is all that the fabric knows of IPAM. */
#pragma once

#include "lib/kube/store/store.h"

/* The kinds of object that the answer depends on. */
#define NODE_BLOCK_KINDS (KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_LEASE))

/* Calls back for each block that a Node holds, by its podCIDRs or by a Lease. */
void node_blocks_each(const struct store *store,
		      void (*callback)(const struct kube_node *node, const struct ip_prefix *block,
				       void *context),
		      void *context);
