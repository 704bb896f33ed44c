/*
 * The records that a command's ranges and filters select: from this node's agent, from every agent
 * in the cluster, or from a file. Losses and notices are reported here, on standard error.
 */
#pragma once

#include "lib/flow/filter/query.h"
#include "tools/cli/core/cli.h"

#define FEED_OPTION(name, letter, value, help) { name, letter, value, help },
#define FEED_END_OPTION(name, letter, value, help)             \
	{ name, letter, value, "At either end: " help },       \
		{ "from-" name, 0, value, "  at the source" }, \
		{ "to-" name, 0, value, "  at the destination" },
#define FEED_FLOW_OPTION(name, letter, value, help) { name, letter, value, "Only " help },

/* For a command's table of options. */
#define FEED_FILTER_OPTIONS                \
	FILTERS_OF_ENDS(FEED_END_OPTION)   \
	FILTERS_OF_FLOWS(FEED_FLOW_OPTION) \
	FEED_OPTION("not", 0, NULL, "Leave out what the next filter matches")
#define FEED_OPTIONS                                                          \
	QUERY_RANGES(FEED_OPTION)                                             \
	FEED_OPTION("input-file", 0, "FILE",                                  \
		    "Read exported flows, not an agent; - is standard input") \
	FEED_FILTER_OPTIONS

/* Valid during the callback. */
struct feed_record {
	struct flow flow;
	const char *node;
	const cJSON *line;
};

struct feed {
	/* Query parameters for when the command line gives no range, such as "last=20". */
	const char *fallback;

	/* Any result but 0 ends the feed, and is returned unless it is FEED_DONE. */
	int (*on_record)(const struct feed_record *record, void *context);

	/* Optional. While following, it is called a few times a second with the agents' time. */
	int (*on_time)(uint64_t time_ns, void *context);
	void *context;

	bool quiet; /* the command shows losses itself */

	/* Set by feed_run(). */
	bool incomplete; /* some node did not answer */
	uint64_t lost;
};

#define FEED_DONE 1000

/* Returns 0, also when interrupted; CLI_USAGE; or a negative errno that has been logged. */
int feed_run(struct cli *cli, struct feed *feed);

/* "1.2 MB". Returns out. */
#define BYTES_TEXT_SIZE 16
char *bytes_format(char out[BYTES_TEXT_SIZE], double bytes);
#define bytes_text(bytes) bytes_format((char[BYTES_TEXT_SIZE]){ 0 }, bytes)
