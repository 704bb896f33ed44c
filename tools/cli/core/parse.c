/*
 * Parses the command line and runs its command. Options may come before or after arguments, as
 * --name VALUE, --name=VALUE, -n VALUE or -nVALUE. They are never abbreviated, so adding one cannot
 * break a script.
 */
#include <string.h>
#include <strings.h>

#include "lib/base/system.h"
#include "lib/base/array.h"
#include "tools/cli/core/help.h"

/* Searches by letter if `name` is NULL. Otherwise `name` also learns the closest spelling. */
static const struct cli_option *find_option(const struct cli *cli, char letter,
					    struct nearest *name)
{
	const struct cli_option *tables[] = { cli->command->options, cli_common_options,
					      cli->cluster ? cli_cluster_options : NULL };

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
static int add_option(struct cli *cli, const struct cli_option *option, const char *value,
		      char ***words)
{
	if (option->value && !value)
		value = **words ? *(*words)++ : NULL;
	if (option->value && !value)
		return cli_usage_error(cli, "--%s needs a value: %s", option->name, option->value);
	if (!option->value && value)
		return cli_usage_error(cli, "--%s takes no value", option->name);

	if (!array_push(cli->given, cli->given_count, { option, value ?: "" }))
		return fail(CLI_FAILED, "out of memory");
	return 0;
}

static int parse_long(struct cli *cli, const char *word, char ***words)
{
	const char *equals = word + strcspn(word, "=");
	char name[64];
	struct nearest nearest = { .word = name };
	const struct cli_option *option;

	snprintf(name, sizeof(name), "%.*s", (int)(equals - word), word);
	option = find_option(cli, 0, &nearest);
	if (option)
		return add_option(cli, option, *equals ? equals + 1 : NULL, words);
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
			return add_option(cli, option, *rest ? rest + (*rest == '=') : NULL, words);
		status = add_option(cli, option, NULL, words);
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

/* Consumes the name of the command. "policy suggest" would win over a command "policy". */
static int find_command(struct cli *cli, char ***words)
{
	const char *first = (*words)[0], *second = (*words)[1];
	struct nearest nearest = { .word = first };
	const struct command *group = NULL;
	size_t length = strlen(first);

	for (size_t i = 0; cli->commands[i]; i++) {
		const struct command *command = cli->commands[i];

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

static int dispatch(struct cli *cli)
{
	const struct command *command = cli->command;

	if (cli->cluster && !command->run_cluster)
		return cli_usage_error(cli, CLI_ONLY_ON_A_NODE);
	if (!cli->cluster && !command->run)
		return cli_usage_error(cli, "run this on a Linux node, or through kubectl weft");
	return cli->cluster ? command->run_cluster(cli) : command->run(cli);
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
	return status ? status : dispatch(cli);
}

static int compare_commands(const void *a, const void *b)
{
	return strcmp((*(const struct command *const *)a)->name,
		      (*(const struct command *const *)b)->name);
}

/* On Windows the name ends in .exe, and may be in either case. */
static bool is_kubectl_plugin(const char *path)
{
	return strncasecmp(path + path_folder_length(path), "kubectl-weft",
			   strlen("kubectl-weft")) == 0;
}

int cli_main(int argc, char **argv, const struct command **commands)
{
	struct cli cli = {
		.commands = commands,
		.cluster = argc > 0 && is_kubectl_plugin(argv[0]),
		.args = calloc((size_t)argc + 1, sizeof(*cli.args)),
	};
	size_t count = 0;
	int status;

	system_prepare_command();
	while (commands[count])
		count++;
	array_sort(commands, count, compare_commands);
	status = cli.args ? run(&cli, argv + (argc > 0)) : fail(CLI_FAILED, "out of memory");
	free(cli.args);
	free(cli.given);
	if ((fflush(stdout) || ferror(stdout)) && !status)
		status = fail_errno(-(errno ?: EIO), "cannot write the output");
	return status < 0 ? CLI_FAILED : status;
}
