/*
 * A node's claim on a block of the pod range: a Lease in the agent's namespace, named
 * weft-v4-INDEX or weft-v6-INDEX, held and owned by the Node. These functions have no effects.
 */
#pragma once

#include <stdint.h>

#include "weft/addr.h"

#define CLAIM_VERSION "1"
#define CLAIM_LABEL "weft.io/block" /* "v4" or "v6" */
#define CLAIM_VERSION_KEY "weft.io/version"
#define CLAIM_RANGE_KEY "weft.io/range"
#define CLAIM_BLOCK_SIZE_KEY "weft.io/block-size"

struct lease;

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
int claim_from_lease(const struct lease *lease, struct claim *out);
