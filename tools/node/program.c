#include "tools/node/program.h"

#include <errno.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "lib/base/log.h"

int program_folder(char out[PATH_MAX])
{
	if (!realpath(SELF, out))
		return fail_errno(-errno, "cannot find this program");
	*strrchr(out, '/') = '\0';
	return 0;
}

/* The output goes to a file in memory, which unlike a pipe cannot fill up and block the child. */
int program_run(char *const argv[], char *const environment[], char *output, size_t size)
{
	AUTO(close) int fd = memfd_create("output", MFD_CLOEXEC);
	posix_spawn_file_actions_t actions;
	int err, status;
	pid_t child;

	if (fd < 0)
		return fail_errno(-errno, "cannot run %s", argv[0]);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, fd, STDOUT_FILENO);
	err = posix_spawn(&child, argv[0], &actions, NULL, argv, environment);
	posix_spawn_file_actions_destroy(&actions);
	memset(output, 0, size);
	if (err || waitpid(child, &status, 0) < 0 || pread(fd, output, size - 1, 0) < 0)
		return fail_errno(-(err ?: errno), "cannot run %s", argv[0]);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
