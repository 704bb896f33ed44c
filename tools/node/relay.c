/* weft relay: what kubectl weft runs on a node to get the answer of its agent. */
#include "tools/node/relay.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/file.h"
#include "tools/cli/core/cli.h"

bool end_with_input(void)
{
	struct pollfd input = { .fd = STDIN_FILENO, .events = POLLIN };
	struct stat kind;

	if (fstat(STDIN_FILENO, &kind) || !S_ISFIFO(kind.st_mode))
		return true;
	signal(SIGIO, SIG_DFL);
	fcntl(STDIN_FILENO, F_SETOWN, getpid());
	fcntl(STDIN_FILENO, F_SETFL, fcntl(STDIN_FILENO, F_GETFL) | O_ASYNC);
	return poll(&input, 1, 0) <= 0;
}

static int copy_out(const char *data, size_t size, void *context)
{
	int error = file_write_all(STDOUT_FILENO, data, size);

	return error ? fail_errno(error, "cannot write the output") : 0;
}

static int relay_run(struct cli *cli)
{
	const char *path = cli->args[0];

	if (strncmp(path, "/v1/", 4) != 0 || strpbrk(path, " \t\r\n"))
		return cli_usage_error(cli, "expected a path such as /v1/status, not \"%s\"", path);
	if (!end_with_input())
		return fail(CLI_FAILED, "standard input has ended");
	return cli_stream(cli, path, copy_out, NULL);
}

const struct command relay_command = {
	.name = "relay",
	.summary = "Copy the agent's answer to a GET, for kubectl weft",
	.usage = "PATH",
	.details = "It ends when a pipe on standard input does.",
	.min_args = 1,
	.max_args = 1,
	.run = relay_run,
};
