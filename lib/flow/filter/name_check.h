/*
 * Finds the names in a filter that are probably mistyped: those that no object in the cluster has.
 * A deleted pod is still a fair thing to ask for, so the history is searched for them too.
 */
#pragma once

#include "lib/flow/filter/filter.h"
#include "agent/flow/collector.h"

/* All zeroes is a search that has not begun. */
struct doubt_search {
	size_t term;
	bool in_history;
	uint64_t cursor;
};

/*
 * Does one slice of the work, and returns whether there is more. A finding is put in *out, which
 * is otherwise NULL: {"term": N, "unknown": MESSAGE}, with "negated" if it is; or {"term": N,
 * "remembered": true}, which outweighs other nodes' doubts.
 */
bool doubt_step(struct doubt_search *search, const struct flows *flows, const struct filter *filter,
		cJSON **out);

/* This node's labels, for filter_set_node(). NULL if they are unknown. */
struct flow_name *flows_node_labels(const struct flows *flows);
