/*
 * The generation. A connection caches its verdict and next hop together with the generation at
 * which it looked them up, so moving it makes every connection consult the tables again.
 */
#include <string.h>

#include "agent/datapath/internal.h"

void datapath_advance(struct datapath *datapath)
{
	__atomic_add_fetch(&datapath->node->generation, 1, __ATOMIC_SEQ_CST);
	datapath->committed_node = *datapath->node;
	datapath->uncommitted = false;
}

/* The first call always advances: an earlier agent may have died between a write and its commit. */
void datapath_commit(struct datapath *datapath)
{
	if (datapath->uncommitted ||
	    memcmp(datapath->node, &datapath->committed_node, sizeof(*datapath->node)) != 0)
		datapath_advance(datapath);
}

void datapath_invalidate(struct datapath *datapath)
{
	datapath->uncommitted = true;
}
