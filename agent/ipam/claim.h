/*
 * A node's claim on a block of the pod range: a Lease in the agent's namespace, named
 * weft-v4-INDEX or weft-v6-INDEX, held and owned by the Node. These functions have no effects.
 */
#pragma once

#include <stdint.h>

#include "weft/addr.h"

#define CLAIM_VERSION "1"
#define CLAIM_VERSION_KEY "weft.io/version"
#define CLAIM_RANGE_KEY "weft.io/range"
#define CLAIM_BLOCK_SIZE_KEY "weft.io/block-size"

struct kube_lease;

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

#define CLAIM_NAME_SIZE sizeof("weft-v4-4294967295")

/* Returns out. */
char *claim_name(char out[CLAIM_NAME_SIZE], enum family family, uint32_t index);

/* The reverse. -ENOMSG for any other name. */
int claim_parse_name(const char *name, enum family *family, uint32_t *index);
