/*
 * Where a node's blocks come from. Each choice of the ipam key has a source, which tells the module
 * what it has found through a callback.
 */
#pragma once

#include "agent/core/agent.h"
#include "agent/ipam/pool.h"
#include "agent/ipam/supply.h"

typedef void supply_publish_fn(struct ipam *ipam, const struct supply *supply);

struct ipam_source {
	/* Optional. Logs what is wrong with the settings. */
	int (*check)(const struct config *config);

	/* Logs a failure. The source publishes from the loop, never from here. */
	int (*open)(void **out, struct agent *agent, const struct pool *pool,
		    supply_publish_fn *publish);
	void (*close)(void *source);

	/* Says whether the pool wants more addresses of a family. A new block ends the request. */
	void (*want)(void *source, enum family family, bool more);

	/* For messages: what the node lacks, what it is doing about that, and the remedy. */
	const char *unit;
	const char *awaited;
	const char *remedy_when_full;
};

extern const struct ipam_source overlay_source;
extern const struct ipam_source vnet_source;
