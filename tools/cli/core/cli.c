/* Reads the options that a command was given. */
#include "tools/cli/core/cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

const struct cli_option cli_common_options[] = {
	{ "output", 'o', "FORMAT", "The form of the output" },
	{ "socket", 0, "PATH", "The agent's socket ($WEFT_SOCKET, else /run/weft/weftd.sock)" },
	{ "help", 'h', NULL, "Print this help" },
	{},
};

const struct cli_option cli_cluster_options[] = {
	{ "kubeconfig", 0, "FILE", "In place of $KUBECONFIG or ~/.kube/config" },
	{ "context", 0, "NAME", "The kubeconfig's context to use" },
	{ "agent-namespace", 0, "NS", "Where Weft's pods are (weft-readers, else kube-system)" },
	{ "node", 0, "NAME", "Ask only this node; may be repeated" },
	{},
};

const char *cli_program(const struct cli *cli)
{
	return cli->cluster ? "kubectl weft" : "weft";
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

bool cli_has_value(const struct cli *cli, const char *name, const char *value)
{
	for (size_t i = 0; i < cli->given_count; i++)
		if (strcmp(cli->given[i].option->name, name) == 0 &&
		    strcmp(cli->given[i].value, value) == 0)
			return true;
	return false;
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
	fprintf(stderr, "Try %s %s%s--help.\n", cli_program(cli),
		cli->command ? cli->command->name : "", cli->command ? " " : "");
	return CLI_USAGE;
}
