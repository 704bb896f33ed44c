/*
 * The command line. Options may come before or after arguments, as --name VALUE, --name=VALUE,
 * -n VALUE or -nVALUE. They are never abbreviated, so adding one cannot break a script.
 */
#include "tools/cli/core/cli.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <utlist.h>

#include "lib/http/unix_client.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "tools/cli/cluster/forward.h"
#include "tools/cli/core/help.h"

static struct command *commands;

static int command_compare(const struct command *a, const struct command *b)
{
	return strcmp(a->name, b->name);
}

void command_register(struct command *command)
{
	LL_INSERT_INORDER(commands, command, command_compare);
}

const struct command *command_list(void)
{
	return commands;
}

const char *cli_value(const struct cli *cli, const char *name)
{
	for (size_t i = cli->given_count; i--;)
		if (strcmp(cli->given[i].option->name, name) == 0)
			return cli->given[i].value;
	return NULL;
}

bool cli_flag(const struct cli *cli, const char *name)
{
	return cli_value(cli, name);
}

int cli_int(const struct cli *cli, const char *name, int64_t min, int64_t max, int64_t *out)
{
	const char *text = cli_value(cli, name);

	if (!text || text_parse_int(text, min, max, out) == 0)
		return 0;
	return cli_usage_error(
		cli, "--%s: expected a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"",
		name, min, max, text);
}

int cli_usage_error(const struct cli *cli, const char *format, ...)
{
	char message[LOG_MESSAGE_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	log_error("%s", message);
	fprintf(stderr, "Try %s %s%s--help.\n", help_program(cli),
		cli->command ? cli->command->name : "", cli->command ? " " : "");
	return CLI_USAGE;
}

/* By name, or by letter if the name is NULL. Offers every name that it passes to nearest. */
static const struct cli_option *find_option(const struct cli *cli, char letter,
					    struct nearest *name)
{
	const struct cli_option *tables[] = { cli->command->options, cli_common_options,
					      cli->cluster ? cluster_options : NULL };

	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		for (const struct cli_option *option = tables[i]; option && option->name;
		     option++) {
			if (name ? strcmp(option->name, name->word) == 0 : option->letter == letter)
				return option;
			if (name)
				nearest_offer(name, option->name);
		}
	}
	return NULL;
}

/* Takes the value from the next word if the option needs one and none was attached. */
static int give(struct cli *cli, const struct cli_option *option, const char *value, char ***words)
{
	struct cli_given *given;

	if (option->value && !value)
		value = **words ? *(*words)++ : NULL;
	if (option->value && !value)
		return cli_usage_error(cli, "--%s needs a value: %s", option->name, option->value);
	if (!option->value && value)
		return cli_usage_error(cli, "--%s takes no value", option->name);

	given = reallocarray(cli->given, cli->given_count + 1, sizeof(*given));
	if (!given)
		return fail(CLI_FAILED, "out of memory");
	cli->given = given;
	given[cli->given_count++] = (struct cli_given){ option, value ?: "" };
	return 0;
}

static int parse_long(struct cli *cli, const char *word, char ***words)
{
	const char *equals = strchrnul(word, '=');
	char name[64];
	struct nearest nearest = { .word = name };
	const struct cli_option *option;

	snprintf(name, sizeof(name), "%.*s", (int)(equals - word), word);
	option = find_option(cli, 0, &nearest);
	if (option)
		return give(cli, option, *equals ? equals + 1 : NULL, words);
	if (nearest.best)
		return cli_usage_error(cli, "unknown option --%s; did you mean --%s?", name,
				       nearest.best);
	return cli_usage_error(cli, "unknown option --%s", name);
}

static int parse_letters(struct cli *cli, const char *letters, char ***words)
{
	int status = 0;

	for (; *letters && !status; letters++) {
		const struct cli_option *option = find_option(cli, *letters, NULL);
		const char *rest = letters + 1;

		if (!option)
			return cli_usage_error(cli, "unknown option -%c", *letters);
		if (option->value)
			return give(cli, option, *rest ? rest + (*rest == '=') : NULL, words);
		status = give(cli, option, NULL, words);
	}
	return status;
}

static int parse_words(struct cli *cli, char **words)
{
	bool options_ended = false;
	int status = 0;

	while (*words && !status) {
		char *word = *words++;

		if (options_ended || word[0] != '-' || !word[1])
			cli->args[cli->arg_count++] = word;
		else if (word[1] != '-')
			status = parse_letters(cli, word + 1, &words);
		else if (word[2])
			status = parse_long(cli, word + 2, &words);
		else
			options_ended = true;
	}
	return status;
}

static int check_usage(struct cli *cli)
{
	const struct command *command = cli->command;
	const char *const *output = command_outputs(command);
	const char *from_environment = getenv("WEFT_SOCKET");
	char choices[128];

	cli->socket_path = cli_value(cli, "socket");
	if (!cli->socket_path)
		cli->socket_path = from_environment && *from_environment ? from_environment
									 : AGENT_SOCKET_DEFAULT;

	cli->output = cli_value(cli, "output") ?: *output;
	cli->json = strcmp(cli->output, "json") == 0;
	while (*output && strcmp(*output, cli->output) != 0)
		output++;
	if (!*output)
		return cli_usage_error(cli, "--output: expected %s, not \"%s\"",
				       help_list_outputs(choices, sizeof(choices), command),
				       cli->output);

	if (cli->arg_count < command->min_args)
		return cli_usage_error(cli, "%s needs %s", command->name, command->usage);
	if (cli->arg_count > command->max_args)
		return cli_usage_error(cli, "unexpected argument \"%s\"",
				       cli->args[command->max_args]);
	return 0;
}

/* Consumes the command's words. A name of two words wins over one that is its first. */
static int find_command(struct cli *cli, char ***words)
{
	const char *first = (*words)[0], *second = (*words)[1];
	struct nearest nearest = { .word = first };
	const struct command *command, *group = NULL;
	size_t length = strlen(first);

	LL_FOREACH(commands, command) {
		nearest_offer(&nearest, command->name);
		if (strcmp(command->name, first) == 0)
			cli->command = command;
		if (strncmp(command->name, first, length) != 0 || command->name[length] != ' ')
			continue;
		group = command;
		if (second && strcmp(command->name + length + 1, second) == 0) {
			cli->command = command;
			*words += 2;
			return 0;
		}
	}

	if (cli->command) {
		++*words;
		return 0;
	}
	if (group || nearest.best)
		return cli_usage_error(cli, "unknown command \"%s\"; did you mean \"%s\"?", first,
				       group ? group->name : nearest.best);
	return cli_usage_error(cli, "unknown command \"%s\"", first);
}

static bool asks_for_help(const char *word)
{
	return strcmp(word, "help") == 0 || strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static int run(struct cli *cli, char **words)
{
	bool help = *words && asks_for_help(*words);
	int status;

	words += help;
	if (!*words) {
		help_print_commands(cli, help ? stdout : stderr);
		return help ? CLI_OK : CLI_USAGE;
	}
	if (strcmp(*words, "--version") == 0 || strcmp(*words, "version") == 0) {
		puts("weft " WEFT_VERSION);
		return CLI_OK;
	}
	if (**words == '-')
		return cli_usage_error(cli, "the command comes first, then options such as %s",
				       *words);

	status = find_command(cli, &words);
	if (!cli->command)
		return status;
	status = parse_words(cli, words);
	if (status)
		return status;
	if (help || cli_flag(cli, "help")) {
		help_print_command(cli);
		return CLI_OK;
	}
	status = check_usage(cli);
	if (status)
		return status;
	return cli->cluster && !cli->command->whole_cluster ? cluster_run(cli)
							    : cli->command->run(cli);
}

int cli_main(int argc, char **argv)
{
	struct cli cli = {
		.cluster = argc > 0 && strcmp(basename(argv[0]), "kubectl-weft") == 0,
		.args = calloc((size_t)argc + 1, sizeof(*cli.args)),
	};
	int status = cli.args ? run(&cli, argv + (argc > 0)) : fail(CLI_FAILED, "out of memory");

	free(cli.args);
	free(cli.given);
	if ((fflush(stdout) || ferror(stdout)) && !status)
		status = fail_errno(-(errno ?: EIO), "cannot write the output");
	return status < 0 ? CLI_FAILED : status;
}
