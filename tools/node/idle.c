/* weft idle: the first process of a container that only has to exist. */
#include <signal.h>

#include "tools/cli/core/cli.h"

static int idle_run(struct cli *cli)
{
	sigset_t signals;
	int number;

	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGINT);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	return sigwait(&signals, &number) ? CLI_FAILED : CLI_OK;
}

const struct command idle_command = {
	.name = "idle",
	.summary = "Do nothing until told to stop",
	.run = idle_run,
};
