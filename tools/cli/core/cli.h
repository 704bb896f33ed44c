/*
 * What a command of weft has to work with: its command line, the agent's socket and the output.
 *
 * To add a command, write a file that defines a `const struct command`, and list it in
 * tools/cli/commands/commands.h, or in tools/node/main.c if it needs Linux. Every command takes
 * --help, -o/--output and --socket.
 */
#pragma once

#include <errno.h>

#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/http/unix_client.h"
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

/* An option as it stood on the command line. */
struct cli_given {
	const struct cli_option *option;
	const char *value; /* "" for a switch */
};

struct cli {
	const struct command *const *commands; /* all of them, by name; ends with NULL */
	const struct command *command;
	const char *output; /* "text" unless -o says otherwise */
	bool json;	    /* -o json */
	bool cluster;	    /* run as kubectl weft: agents are reached through the API server */
	const char *socket_path;
	struct cli_given *given; /* in order, repeats included */
	size_t given_count;
	char **args; /* the words that are not options; ends with NULL */
	size_t arg_count;
};

struct command {
	const char *name; /* one word, or two: "policy suggest" */
	const char *summary;
	const char *usage;   /* of the arguments: "POD" */
	const char *details; /* more lines for --help, such as examples */
	const struct cli_option *options;
	const char *const *outputs; /* for -o, the default first; NULL for text and json */
	size_t min_args, max_args;

	/*
	 * `weft` calls the first and `kubectl weft` the second. Either is NULL if the command does
	 * not work there. They return the exit status, or a logged negative errno for CLI_FAILED.
	 */
	int (*run)(struct cli *cli);
	int (*run_cluster)(struct cli *cli);
};

/* Runs the command that the arguments name, and returns the exit status. Sorts the table. */
int cli_main(int argc, char **argv, const struct command **commands);

/* ---- cli.c: options, by their long names ---- */

/* The options of every command, and those that kubectl weft adds. */
extern const struct cli_option cli_common_options[], cli_cluster_options[];

/* "weft" or "kubectl weft" */
const char *cli_program(const struct cli *cli);

/* The last value given, or NULL. */
const char *cli_value(const struct cli *cli, const char *name);
bool cli_flag(const struct cli *cli, const char *name);

/* Whether a repeatable option was given this value. */
bool cli_has_value(const struct cli *cli, const char *name, const char *value);

/* Leaves *out alone if the option is absent. Returns 0, or explains and returns CLI_USAGE. */
int cli_int(const struct cli *cli, const char *name, int64_t min, int64_t max, int64_t *out);

#define CLI_ONLY_ON_A_NODE "run this on the node, or in the agent's pod with kubectl exec"

/* Prints the message and a pointer to --help, and returns CLI_USAGE. */
int cli_usage_error(const struct cli *cli, const char *format, ...) PRINTF(2, 3);

/* ---- client.c: calls to this node's agent, which log their failures ---- */

/* The path may have a query: see text_url_encode(). The caller frees *reply. */
int cli_get(struct cli *cli, const char *path, cJSON **reply);

/* The same, but a POST if there is a body. */
int cli_call(struct cli *cli, const char *path, const cJSON *body, cJSON **reply);

/* As cli_call(), but it logs nothing, and gives the reply whatever its status and content. */
int cli_try(const struct cli *cli, const char *path, const cJSON *body, int timeout_ms,
	    struct http_reply **reply);

/* Passes the body of a GET to `receive` as it arrives, until that returns something but 0. */
int cli_stream(struct cli *cli, const char *path,
	       int (*receive)(const char *data, size_t size, void *context), void *context);

/* The same for a stream of one JSON object a line. */
int cli_stream_json(struct cli *cli, const char *path,
		    int (*receive)(const cJSON *object, void *context), void *context);

/* GETs the path and prints the reply: as JSON if -o says so, and otherwise through `print`. */
int cli_show(struct cli *cli, const char *path, int (*print)(struct cli *cli, const cJSON *reply));

/* ---- output.c ---- */

/* Prints it indented, with a final newline. */
int cli_print_json(const cJSON *value);

/* Prints a line, with the terminal's control characters escaped. */
void cli_print_line(const char *format, ...) PRINTF(1, 2);

/* Whether standard output is a terminal that wants colour (NO_COLOR, TERM). */
bool cli_use_colour(void);

/* "1.2 MB". Returns out. */
#define BYTES_TEXT_SIZE 16
char *bytes_format(char out[BYTES_TEXT_SIZE], double bytes);
#define bytes_text(bytes) bytes_format((char[BYTES_TEXT_SIZE]){ 0 }, bytes)
