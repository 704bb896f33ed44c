/*
 * A node's claim on a block of the pod range: a Lease in the agent's namespace, named
 * weft-v4-INDEX or weft-v6-INDEX, held and owned by the Node. These functions have no effects.
 */
#pragma once

#include "lib/base/json.h"
#include "lib/kube/objects/objects.h"

#define CLAIM_VERSION "1"
#define CLAIM_VERSION_KEY "weft.io/version"
#define CLAIM_RANGE_KEY "weft.io/range"
#define CLAIM_BLOCK_SIZE_KEY "weft.io/block-size"

struct claim {
	const char *node; /* borrowed from the Lease */
	struct ip_prefix range;
	struct ip_prefix block;
	uint32_t index;
};

/*
 * Reads the block and its node from the Lease alone. -ENOMSG if the Lease is not a claim,
 * -EPROTONOSUPPORT if its format is newer, -EINVAL if it is malformed.
 */
int claim_from_lease(const struct kube_lease *lease, struct claim *out);

/*
 * The Lease by which a Node claims block number `index`. `replaced` is the Lease of that name that
 * it takes over, or NULL. The caller frees the result, which is NULL without memory.
 */
cJSON *claim_to_lease(const struct kube_node *node, const struct ip_prefix *range,
		      unsigned int block_length, uint32_t index, const struct kube_lease *replaced);

/* Any Lease that a Node holds and owns, as above. The caller fills in the annotations. */
cJSON *node_lease_new(const struct kube_node *node, const char *name,
		      const struct kube_lease *replaced, cJSON **annotations);

/* The options of a DELETE that removes this very Lease, and no later one of its name. */
cJSON *claim_delete_options(const struct kube_lease *lease);

#define CLAIM_NAME_SIZE sizeof("weft-v4-4294967295")

/* Returns out. */
char *claim_name(char out[CLAIM_NAME_SIZE], enum family family, uint32_t index);

/* The reverse. -ENOMSG for any other name. */
int claim_parse_name(const char *name, enum family *family, uint32_t *index);
