#include "tools/cli/core/help.h"

#include <string.h>

#define OPTION_WIDTH 28

const char *const *command_outputs(const struct command *command)
{
	static const char *const usual[] = { "text", "json", NULL };

	return command->outputs ?: usual;
}

char *help_list_outputs(char *out, size_t size, const struct command *command)
{
	const char *const *outputs = command_outputs(command);

	out[0] = '\0';
	for (size_t i = 0; outputs[i]; i++)
		text_append(out, size, "%s%s",
			    !i		     ? ""
			    : outputs[i + 1] ? ", "
					     : " or ",
			    outputs[i]);
	return out;
}

void help_print_commands(const struct cli *cli, FILE *out)
{
	const char *program = cli_program(cli);

	fprintf(out,
		"Usage: %s COMMAND [OPTIONS]\n\n"
		"Shows what Weft's agent and dataplane are doing.\n\n"
		"Commands:\n",
		program);
	for (size_t i = 0; cli->commands[i]; i++)
		fprintf(out, "  %-16s%s\n", cli->commands[i]->name, cli->commands[i]->summary);
	fprintf(out,
		"\n%s COMMAND --help lists a command's options. %s --version prints the version.\n",
		program, program);
}

static void print_option(const struct cli_option *option, const char *extra)
{
	char letter[] = { '-', option->letter, ',', '\0' };
	int width = printf("  %-3s --%s%s%s", option->letter ? letter : "", option->name,
			   option->value ? " " : "", option->value ?: "");

	if (width > OPTION_WIDTH) {
		putchar('\n');
		width = 0;
	}
	printf("%*s%s%s%s\n", OPTION_WIDTH + 2 - width, "", option->help, extra ? ": " : "",
	       extra ?: "");
}

void help_print_command(const struct cli *cli)
{
	const struct command *command = cli->command;
	const char *details = command->details;
	const struct cli_option *option;
	char outputs[128];

	printf("Usage: %s %s [OPTIONS]%s%s\n\n%s\n\nOptions:\n", cli_program(cli), command->name,
	       command->usage ? " " : "", command->usage ?: "", command->summary);
	for (option = command->options; option && option->name; option++)
		print_option(option, NULL);
	for (option = cli_cluster_options; cli->cluster && option->name; option++)
		print_option(option, NULL);

	help_list_outputs(outputs, sizeof(outputs), command);
	for (option = cli_common_options; option->name; option++)
		print_option(option, option->letter == 'o' ? outputs : NULL);

	if (details && *details)
		printf("\n%s%s", details, details[strlen(details) - 1] == '\n' ? "" : "\n");
}
