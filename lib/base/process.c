#include "lib/base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

#include "lib/base/util.h"

/* The exit statuses of a program that could not start, as in a shell. */
#define CANNOT_RUN 126
#define NOT_FOUND 127

static void become_program(const struct process *process, int output)
{
	int input = process->interactive ? STDIN_FILENO : open("/dev/null", O_RDONLY | O_CLOEXEC);

	if (input < 0 || dup2(input, STDIN_FILENO) < 0 || dup2(output, STDOUT_FILENO) < 0)
		_exit(CANNOT_RUN);
	for (char *const *variable = process->variables; *variable; variable++)
		putenv(*variable);
	signal(SIGPIPE, SIG_DFL);
	execvp(process->arguments[0], process->arguments);
	_exit(errno == ENOENT ? NOT_FOUND : CANNOT_RUN);
}

static int read_output(int fd, struct process *process)
{
	uint64_t deadline = monotonic_ms() + process->timeout_ms;

	for (uint64_t now; (now = monotonic_ms()) < deadline;) {
		size_t room = process->output_max - process->output_size;
		ssize_t count;

		if (!room)
			return -EMSGSIZE;
		if (poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, deadline - now) < 0)
			return -errno;
		count = read(fd, process->output + process->output_size, room);
		if (count == 0)
			return 0;
		if (count < 0 && errno != EAGAIN)
			return -errno;
		process->output_size += count > 0 ? count : 0;
	}
	return -ETIMEDOUT;
}

int process_run(struct process *process)
{
	int status = 0;
	int ends[2];
	pid_t child;
	int err;

	if (pipe(ends))
		return -errno;
	fcntl(ends[0], F_SETFD, FD_CLOEXEC);
	fcntl(ends[1], F_SETFD, FD_CLOEXEC);
	fcntl(ends[0], F_SETFL, O_NONBLOCK);
	child = fork();
	if (child == 0)
		become_program(process, ends[1]);
	err = child < 0 ? -errno : 0;
	close(ends[1]);
	if (!err)
		err = read_output(ends[0], process);
	close(ends[0]);
	if (child > 0 && err)
		kill(child, SIGKILL);
	if (child > 0)
		waitpid(child, &status, 0);
	if (err)
		return err;
	process->exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
	process->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
	return process->exit_status == NOT_FOUND ? -ENOENT : 0;
}
