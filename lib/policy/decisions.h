/* The ids by which the dataplane says what decided a packet, and the names behind them. */
#pragma once

#include "agent/policy/policy.h"

struct decision;

/* All zeroes is an empty one. */
struct decisions {
	struct decision *by_id;
	struct decision *retired; /* oldest first */
	size_t retired_count;
};

/* Takes a reference to the id, never 0, for these names. They must be interned. */
uint32_t decisions_get(struct decisions *decisions, const struct policy_ref *refs, size_t count);

/* Accepts 0. */
void decisions_put(struct decisions *decisions, uint32_t id);

size_t decisions_refs(const struct decisions *decisions, uint32_t id,
		      const struct policy_ref **refs);
void decisions_clear(struct decisions *decisions);
