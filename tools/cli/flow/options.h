/* The options that choose flows, which weft flows, top, map and policy suggest share. */
#pragma once

#include "lib/flow/filter/query.h"
#include "tools/cli/core/cli.h"

#define INPUT_OPTION(name, letter, value, help) { name, letter, value, help },
#define INPUT_END_OPTION(name, letter, value, help)            \
	{ name, letter, value, "At either end: " help },       \
		{ "from-" name, 0, value, "  at the source" }, \
		{ "to-" name, 0, value, "  at the destination" },
#define INPUT_FLOW_OPTION(name, letter, value, help) { name, letter, value, "Only " help },

/* For a command's table of options. */
#define INPUT_FILTER_OPTIONS                \
	FILTERS_OF_ENDS(INPUT_END_OPTION)   \
	FILTERS_OF_FLOWS(INPUT_FLOW_OPTION) \
	INPUT_OPTION("not", 0, NULL, "Leave out what the next filter matches")
#define INPUT_OPTIONS                                                          \
	QUERY_RANGES(INPUT_OPTION)                                             \
	INPUT_OPTION("input-file", 0, "FILE",                                  \
		     "Read exported flows, not an agent; - is standard input") \
	INPUT_FILTER_OPTIONS

/*
 * Reads the options into a zeroed selection, which must be destroyed whatever the result. Returns
 * 0, CLI_USAGE or a negative errno, and logs its failures.
 */
int selection_read(struct selection *selection, const struct cli *cli, const char *default_range);
void selection_destroy(struct selection *selection);
