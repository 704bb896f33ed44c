/*
 * Reads the flow records that a command's ranges and filters select: from this node's agent, from
 * every agent in the cluster, or from a file. Losses and notices are reported on standard error.
 * A follower reconnects for as long as it runs.
 */
#pragma once

#include "lib/flow/aggregate/totals.h"
#include "tools/cli/flow/options.h"

struct remote;

/* Valid during the callback. */
struct input_record {
	struct flow flow;
	const char *node;
	const cJSON *line; /* the JSON that it was read from */
	bool in_totals;	   /* its node's totals have counted it */
};

#define INPUT_GAPS_MAX 20
#define INPUT_GAP_TEXT_SIZE 256

struct flow_input {
	/* Query parameters for when the command line gives no range, such as "last=20". */
	const char *default_range;

	/* Any result but 0 stops the reading, and is returned. */
	int (*on_record)(const struct input_record *record, void *context);

	/* Optional. While following, it is called a few times a second with the agents' time. */
	int (*on_time)(uint64_t time_ns, void *context);

	/* For a range that asks for totals. A node that has any sends their span first. */
	int (*on_span)(const struct totals_span *span, const char *node, void *context);
	int (*on_total)(const struct total *total, const char *node, void *context);
	void *context;

	/* With kubectl weft, the caller may open the nodes itself, to share their event loop. */
	struct remote *remote;

	bool quiet;	/* do not warn of lost events: the command shows them itself */
	bool on_screen; /* nor of nodes that come and go */

	/* Set by input_read(). */
	bool incomplete; /* some node is not answering */
	bool unheard;	 /* and is one of those from the start, and never has */
	uint64_t lost;	 /* events */
	size_t gap_count;
	char gaps[INPUT_GAPS_MAX][INPUT_GAP_TEXT_SIZE]; /* a sentence for each of the first */
};

/* Returns 0, also when interrupted; CLI_USAGE; or a negative errno that has been logged. */
int input_read(struct cli *cli, struct flow_input *input);
