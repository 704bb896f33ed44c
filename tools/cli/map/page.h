/* The service map's data and its web page, for both weft map and weft ui. */
#pragma once

#include "lib/flow/aggregate/graph.h"
#include "tools/cli/flow/input.h"

/* Adds the totals to the graph, and describes the result. NULL, and logged, without memory. */
cJSON *map_to_json(struct flow_graph *graph, const struct totals *totals,
		   const struct flow_input *input);

/*
 * One file that holds the map; or, with a nonce for its scripts and no map, the live page. The
 * caller frees it. NULL without memory.
 */
char *map_page(const cJSON *map, const char *nonce);
