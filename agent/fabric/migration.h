/*
 * A move from another plugin, node by node. A node that has switched gives its pods addresses from
 * the block that the old plugin routes to it, so the other nodes need no change. Weft reaches those
 * nodes' pods by the old plugin's routes. docs/guides/migrate.md has the steps.
 */
#pragma once

#include <string.h>

#include "lib/kube/objects/objects.h"

#define NETWORK_LABEL "weft.io/network"
#define NETWORK_WEFT "weft"

static inline bool node_has_switched(const struct kube_node *node)
{
	const char *network = labels_get(&node->meta.labels, NETWORK_LABEL);

	return network && strcmp(network, NETWORK_WEFT) == 0;
}
