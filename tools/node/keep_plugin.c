/*
 * weft keep-plugin: installs this release's CNI plugin once its agent is ready, and repairs it.
 * The node runs the programs in that folder as root. So this has a container of its own, which
 * reads nothing from the network, and the agent cannot write there.
 */
#include <signal.h>

#include "tools/cli/core/cli.h"
#include "tools/node/files.h"
#include "tools/node/plugin.h"
#include "tools/node/supervise/pod_lock.h"

static int keep_plugin_run(struct cli *cli)
{
	const char *pod_dir = cli->args[0], *folder = cli->args[1];
	const struct timespec period = { .tv_sec = 1 };
	uint64_t stamp = 0;
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGINT);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	log_set_format(LOG_FORMAT_TEXT);
	do {
		if (folder_is_removed(folder))
			return fail(CLI_FAILED, "%s was removed on the host", folder);
		if (pod_lock_is_held(pod_dir, SERVING_LOCK))
			(void)plugin_keep_installed(folder, &stamp);
	} while (sigtimedwait(&signals, NULL, &period) < 0);
	return CLI_OK;
}

const struct command keep_plugin_command = {
	.name = "keep-plugin",
	.summary = "Keep this release's CNI plugin installed while its agent serves",
	.usage = "POD-DIR PLUGIN-DIR",
	.min_args = 2,
	.max_args = 2,
	.run = keep_plugin_run,
};
