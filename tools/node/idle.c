/* weft idle: the first process of a container that only has to exist. */
#include <signal.h>

#include "tools/cli/core/cli.h"
#include "tools/node/files.h"

static int idle_run(struct cli *cli)
{
	const char *folder = cli_value(cli, "while-exists");
	const struct timespec period = { .tv_sec = 2 };
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGINT);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	while (sigtimedwait(&signals, NULL, folder ? &period : NULL) < 0) {
		if (folder && folder_is_removed(folder))
			return fail(CLI_FAILED, "%s was removed on the host", folder);
	}
	return CLI_OK;
}

static const struct cli_option options[] = {
	{ "while-exists", 0, "DIR", "Exit if the host removes this mounted folder" },
	{},
};

const struct command idle_command = {
	.name = "idle",
	.summary = "Do nothing until told to stop",
	.options = options,
	.run = idle_run,
};
