/* weft manual and weft completion, both made from the table of commands. */
#include <stdio.h>
#include <string.h>

#include "tools/cli/core/cli.h"

static void print_roff(const char *text)
{
	fputs("\\&", stdout);
	for (; *text; text++) {
		if (*text == '\\')
			fputs("\\e", stdout);
		else if (*text == '-')
			fputs("\\-", stdout);
		else if (*text == '\n')
			fputs("\n\\&", stdout);
		else
			putchar(*text);
	}
	putchar('\n');
}

static void print_roff_options(const struct cli_option *option)
{
	for (; option && option->name; option++) {
		char letter[] = { '-', option->letter, ',', ' ', '\0' }, line[128];

		snprintf(line, sizeof(line), "%s--%s %s", option->letter ? letter : "",
			 option->name, option->value ?: "");
		puts(".TP\n.B");
		print_roff(line);
		print_roff(option->help);
	}
}

static int manual_run(struct cli *cli)
{
	puts(".TH WEFT 1 \"\" \"Weft " WEFT_VERSION "\"\n"
	     ".SH NAME\nweft \\- inspect and manage the Weft network plugin\n"
	     ".SH SYNOPSIS\n.B weft\n.I COMMAND\n.RI [ OPTIONS ]\n.SH OPTIONS");
	print_roff_options(cli_common_options);
	puts(".SH COMMANDS");
	for (size_t i = 0; cli->commands[i]; i++) {
		const struct command *command = cli->commands[i];
		char line[256];

		snprintf(line, sizeof(line), "weft %s %s", command->name, command->usage ?: "");
		puts(".SS");
		print_roff(line);
		print_roff(command->summary);
		print_roff_options(command->options);
		if (command->details) {
			puts(".PP\n.nf");
			print_roff(command->details);
			puts(".fi");
		}
	}
	puts(".SH SEE ALSO\n.BR weftd (8)");
	return CLI_OK;
}

static void print_option_words(const struct cli_option *option)
{
	for (; option && option->name; option++)
		printf(" --%s", option->name);
}

/* Each command is matched against the words before the cursor. Other arguments are files. */
static void print_completion(const struct cli *cli)
{
	const struct command *command;

	puts("_weft() {\n"
	     "\tlocal before=\"${COMP_WORDS[*]:1:$((COMP_CWORD - 1))} \" words=\n"
	     "\tcase $before in");
	for (size_t i = 0; (command = cli->commands[i]); i++) {
		printf("\t'%s '*) words='", command->name);
		print_option_words(command->options);
		print_option_words(cli_common_options);
		puts("'; [[ ${COMP_WORDS[COMP_CWORD]} == -* ]] || words= ;;");
	}
	puts("\tesac\n\tcase $before in ' ')");
	for (size_t i = 0; (command = cli->commands[i]); i++)
		printf("\t\twords+=' %.*s'\n", (int)strcspn(command->name, " "), command->name);
	puts("\tesac");
	for (size_t i = 0; (command = cli->commands[i]); i++) {
		const char *second = strchr(command->name, ' ');

		if (second)
			printf("\t[[ $before == '%.*s ' ]] && words+='%s'\n",
			       (int)(second - command->name), command->name, second);
	}
	puts("\tCOMPREPLY=($(compgen -W \"$words\" -- \"${COMP_WORDS[COMP_CWORD]}\"))\n"
	     "}\ncomplete -o default -F _weft weft");
}

static int completion_run(struct cli *cli)
{
	if (strcmp(cli->args[0], "bash") != 0)
		return cli_usage_error(cli, "no completion for '%s': expected bash", cli->args[0]);
	print_completion(cli);
	return CLI_OK;
}

const struct command manual_command = {
	.name = "manual",
	.summary = "Print the manual page",
	.run = manual_run,
};

const struct command completion_command = {
	.name = "completion",
	.summary = "Print a completion script",
	.usage = "bash",
	.min_args = 1,
	.max_args = 1,
	.run = completion_run,
};
