/*
 * Where a node's blocks come from. Each choice of the ipam key has a source, which tells the module
 * what it has found with ipam_publish(). A single address is a block too.
 */
#pragma once

#include "agent/core/agent.h"
#include "agent/ipam/ipam.h"

#define SUPPLY_BLOCKS_MAX 512
#define SUPPLY_TEXT_SIZE 320

struct prefix_list {
	size_t count;
	struct ip_prefix items[SUPPLY_BLOCKS_MAX];
};

/* Something that an operator should know. All zeroes stands for nothing. */
struct supply_problem {
	const char *reason; /* for a Kubernetes Event */
	const char *remedy;
	char text[SUPPLY_TEXT_SIZE];
};

struct supply {
	const char *origin;	   /* "podCIDRs", "leases" or "imds"; NULL until it has looked */
	struct prefix_list blocks; /* to allocate from */
	size_t closed_count;	   /* the last so many blocks only keep addresses that are in use */
	struct prefix_list lost;   /* other nodes' blocks that hold addresses in use here */
	struct {
		bool served;
		bool can_grow;
		struct supply_problem problem; /* why it has no block, or can get no more */
	} family[FAMILY_COUNT];
};

struct ipam_source {
	/* Logs a failure. The source publishes from the loop, never from here. */
	int (*open)(void **out, struct agent *agent, const struct pool *pool);
	void (*close)(void *source);

	/* Says whether the pool wants more addresses of a family. A new block meets the wish. */
	void (*want)(void *source, enum family family, bool more);

	/* For messages: what the node has none of, what it is doing about that, and how to get
	 * more. */
	const char *unit;
	const char *awaited;
	const char *remedy_when_full;
};

extern const struct ipam_source overlay_source;
extern const struct ipam_source vnet_source;

void ipam_publish(struct ipam *ipam, const struct supply *supply);
