/*
 * The weft command. Each subcommand is a file that declares itself:
 *
 *	COMMAND(nodes, .name = "nodes", .summary = "List the nodes ...", .run = nodes_run);
 *
 * Every command takes --help, -o/--output and --socket.
 */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>

#include "lib/base/util.h"
#include "tools/cli/core/table.h"

enum cli_exit {
	CLI_OK,
	CLI_FAILED,
	CLI_USAGE,
};

/* A table of these ends with {}. */
struct cli_option {
	const char *name;  /* without the dashes */
	char letter;	   /* 0 for none */
	const char *value; /* what --help calls its value, such as "POD"; NULL for a switch */
	const char *help;
};

/* An option as it was given. */
struct cli_given {
	const struct cli_option *option;
	const char *value; /* "" for a switch */
};

struct cli {
	const struct command *command;
	const char *output; /* "text" unless -o says otherwise */
	bool json;	    /* -o json */
	bool cluster;	    /* run as kubectl weft: agents are reached through the API server */
	const char *socket_path;
	struct cli_given *given; /* in order, repeats included */
	size_t given_count;
	char **args; /* what is not an option */
	size_t arg_count;
};

struct command {
	const char *name; /* one word, or two: "policy suggest" */
	const char *summary;
	const char *usage;   /* of the arguments: "POD" */
	const char *details; /* more lines for --help, such as examples */
	const struct cli_option *options;
	const char *const
		*outputs; /* for -o, the default first, ending with NULL; else text, json */
	size_t min_args, max_args;

	bool whole_cluster; /* run() heeds cli->cluster; otherwise kubectl weft runs it on one node
			     */

	/* Returns the exit status. A negative errno, logged already, stands for CLI_FAILED. */
	int (*run)(struct cli *cli);

	struct command *next;
};

void command_register(struct command *command);

/* In order of name. */
const struct command *command_list(void);

#define COMMAND(id, ...)                                                      \
	static struct command id##_command_ = { __VA_ARGS__ };                \
	__attribute__((constructor)) static void id##_command_register_(void) \
	{                                                                     \
		command_register(&id##_command_);                             \
	}                                                                     \
	_Static_assert(1, "takes the semicolon")

/* Parses a command line, runs its command, and returns the exit status. */
int cli_main(int argc, char **argv);

/* ---- Options, by long name ---- */

/* The last value given, or NULL. */
const char *cli_value(const struct cli *cli, const char *name);
bool cli_flag(const struct cli *cli, const char *name);

/* Leaves *out alone if the option is absent. Returns 0, or explains and returns CLI_USAGE. */
int cli_int(const struct cli *cli, const char *name, int64_t min, int64_t max, int64_t *out);

/* Prints the message and a pointer to --help, and returns CLI_USAGE. */
int cli_usage_error(const struct cli *cli, const char *format, ...) PRINTF(2, 3);

/* ---- Calls to the agent. They log their failures, and the agent's errors. ---- */

/* The path may have a query: see text_url_encode(). The caller frees *reply. */
int cli_get(struct cli *cli, const char *path, cJSON **reply);

/* body may be NULL. */
int cli_call(struct cli *cli, const char *method, const char *path, const cJSON *body,
	     cJSON **reply);

/* Hands over a GET's body as it comes, with no deadline. Stops at a result that is not 0. */
int cli_stream(struct cli *cli, const char *path,
	       int (*receive)(const void *data, size_t size, void *context), void *context);

/* The same for a stream of one JSON object a line. */
int cli_stream_json(struct cli *cli, const char *path,
		    int (*receive)(const cJSON *object, void *context), void *context);

/*
 * All that a listing command needs: GETs the path, and prints the reply as JSON or through print.
 * Returns print's result, or an error.
 */
int cli_show(struct cli *cli, const char *path, int (*print)(struct cli *cli, const cJSON *reply));

/* ---- Output ---- */

/* Indented, with a final newline. */
int cli_print_json(const cJSON *value);

/* Prints and ends a line, with whatever could steer a terminal escaped. */
void cli_print_line(const char *format, ...) PRINTF(1, 2);

/* Whether standard output is a terminal that wants colour (NO_COLOR, TERM). */
bool cli_use_colour(void);
