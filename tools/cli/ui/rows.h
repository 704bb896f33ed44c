/*
 * The live page's table: the newest records of each line of the map, in bounded memory. A busy
 * line makes room from its own rows, so a rare one keeps what it has.
 */
#pragma once

#include <event2/keyvalq_struct.h>

#include "lib/flow/aggregate/graph.h"

/* All zeroes is an empty one. */
struct rows {
	struct hash_index index;
	struct row_group *groups; /* the least recently used first */
	size_t size;
};

/* The graph names the ends. A record that is not `live` may be one that is there already. */
void rows_add(struct rows *rows, const struct flow_graph *graph, const struct flow *flow,
	      const char *node, bool live);

/*
 * The newest rows that meet the query's source, destination, either (an id at either end),
 * search, verdict and dns=0. An id that ends in a slash stands for its namespace.
 */
cJSON *rows_to_json(const struct rows *rows, const struct evkeyvalq *query);

void rows_destroy(struct rows *rows);
