/* The ids by which the dataplane says what decided a packet, and the policy names behind them. */
#pragma once

#include "lib/base/hash_index.h"

#define POLICY_NO_RULE (-1)

struct policy_ref {
	const char *kind;      /* such as "NetworkPolicy" */
	const char *namespace; /* "" for a cluster-wide kind */
	const char *name;
	int rule; /* index in its list of rules; POLICY_NO_RULE if it only isolates */
};

/* All zeroes is an empty one. */
struct decisions {
	struct hash_index by_id;
	struct decision *retired; /* those that no rule set uses any more, oldest first */
	size_t retired_refs;
};

/* Takes a reference to the id, never 0, for these names. They must be interned. */
uint32_t decisions_get(struct decisions *decisions, const struct policy_ref *refs, size_t count);

/* Accepts 0. */
void decisions_put(struct decisions *decisions, uint32_t id);

size_t decisions_refs(const struct decisions *decisions, uint32_t id,
		      const struct policy_ref **refs);
void decisions_clear(struct decisions *decisions);
