/* What a watch asks for next. */
#pragma once

#include "lib/kube/watch/watch.h"

/*
 * These kinds are not listed from a cache that may be older than the agent's knowledge. Stale
 * Leases could give two nodes the same addresses, and stale policies or Namespaces would undo what
 * the previous agent enforced.
 */
#define NEVER_STALE                                                             \
	(KUBE_BIT(KUBE_LEASE) | KUBE_POLICY_KINDS | KUBE_BIT(KUBE_CIDR_GROUP) | \
	 KUBE_BIT(KUBE_NAMESPACE))

/* False for a list of the latest state, which only the API server can vouch for. */
bool query_suits_relay(const struct watch *watch);

bool query_is_paged(const struct watch *watch);

/* The path with its query, which the caller frees. NULL without memory. */
char *query_make(const struct watch *watch);

/* After a failed list, chooses how to ask next. Returns the page to go on from, or NULL for none.
 */
char *query_adapt_list(struct watch *watch, const struct fetch_result *result);
