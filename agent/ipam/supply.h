/* The address blocks that a node has, as its source found them. A single address is a block too. */
#pragma once

#include "lib/base/addr.h"
#include "lib/base/util.h"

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
	size_t withdrawn_count;	   /* the last so many blocks only keep addresses that are in use */
	struct prefix_list lost;   /* other nodes' blocks that hold addresses in use here */
	struct {
		bool served;
		bool can_grow;
		struct supply_problem problem; /* why it has no block, or can get no more */
	} family[FAMILY_COUNT];
};

/* Does nothing if the list is full. */
void prefix_list_add(struct prefix_list *list, const struct ip_prefix *prefix);
bool prefix_list_contains(const struct prefix_list *list, const struct ip_addr *addr);

/* Sets the family's problem, unless it has one already. */
void supply_report(struct supply *supply, enum family family, const char *reason,
		   const char *remedy, const char *format, ...) PRINTF(5, 6);
