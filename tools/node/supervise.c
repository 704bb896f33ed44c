/*
 * weft supervise: lets an agent's pod start while the pod that it replaces still runs.
 *
 * The supervisors on a node share one lock file. Each locks the byte whose offset is its own start
 * time, and so can see whether a newer one exists. Only the newest runs its agent, and it holds
 * byte 0 meanwhile. So the old agent works until the new image has been pulled, and works again if
 * the new one exits or never gets ready. The kernel releases a process's locks when it dies.
 *
 * A supervisor whose agent could not read the node's maps exits before it locks anything. If it
 * waited instead, its pod would turn Ready by probing the running agent's port.
 */
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

#include "lib/base/file.h"
#include "lib/linux/node_record.h"
#include "tools/cli/core/cli.h"
#include "tools/node/files.h"

#define RUNNING_BYTE 0
#define POLL_RUNNING_MS 500
#define POLL_WAITING_MS 50
#define STOP_GRACE_MS 5000
#define READY_DEFAULT_S 180
#define READY_MAX_S 86400

struct supervisor {
	struct cli *cli;
	uint64_t ready_by_ms; /* 0 once it has been checked */
	bool gave_up;
	int fd;
	off_t start_byte;
	sigset_t signals;
	pid_t child;	     /* 0 for none */
	uint64_t kill_at_ms; /* 0 unless the child has been told to stop */
	bool ending;
};

static int lock_byte(int fd, off_t offset, short type)
{
	struct flock lock = { .l_type = type, .l_start = offset, .l_len = 1 };

	return fcntl(fd, F_OFD_SETLK, &lock) ? -errno : 0;
}

static bool has_successor(const struct supervisor *self)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = self->start_byte + 1 };

	return !fcntl(self->fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static bool has_predecessor(const struct supervisor *self)
{
	struct flock lock = { .l_type = F_WRLCK,
			      .l_start = RUNNING_BYTE + 1,
			      .l_len = self->start_byte - RUNNING_BYTE - 1 };

	return !fcntl(self->fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static void check_readiness(struct supervisor *self)
{
	AUTO(cJSON_Delete) cJSON *status = NULL;

	if (!self->ready_by_ms || monotonic_ms() < self->ready_by_ms)
		return;
	self->ready_by_ms = 0;
	if (!has_predecessor(self) ||
	    (!cli_get(self->cli, "/v1/status", &status) && json_bool(status, "ready", false)))
		return;
	log_error("the agent is not ready in time; handing the node back to the older one");
	self->ending = self->gave_up = true;
}

static int start_child(struct supervisor *self)
{
	char **argv = self->cli->args;
	posix_spawnattr_t attributes;
	sigset_t none;
	int err;

	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	err = posix_spawnp(&self->child, argv[0], NULL, &attributes, argv, environ);
	posix_spawnattr_destroy(&attributes);
	return err ? fail_errno(-err, "cannot run %s", argv[0]) : 0;
}

static void stop_child(struct supervisor *self)
{
	if (!self->kill_at_ms) {
		kill(self->child, SIGTERM);
		self->kill_at_ms = monotonic_ms() + STOP_GRACE_MS;
	} else if (monotonic_ms() >= self->kill_at_ms) {
		kill(self->child, SIGKILL);
	}
}

static void await_signal(struct supervisor *self)
{
	long wait_ms = self->child ? POLL_RUNNING_MS : POLL_WAITING_MS;
	struct timespec timeout = { .tv_nsec = wait_ms * 1000000 };
	int number = sigtimedwait(&self->signals, NULL, &timeout);

	self->ending |= number == SIGTERM || number == SIGINT;
}

static int supervise(struct supervisor *self)
{
	for (;; await_signal(self)) {
		int status;

		if (self->child && waitpid(self->child, &status, WNOHANG) == self->child) {
			if (self->ending || !self->kill_at_ms)
				return WIFEXITED(status) ? WEXITSTATUS(status)
							 : 128 + WTERMSIG(status);
			log_info("a newer agent has taken over this node; standing by");
			self->child = 0;
			self->kill_at_ms = 0;
			lock_byte(self->fd, RUNNING_BYTE, F_UNLCK);
		}
		if (self->child) {
			check_readiness(self);
			if (self->ending || self->kill_at_ms || has_successor(self))
				stop_child(self);
		} else if (self->ending) {
			return CLI_OK;
		} else if (!has_successor(self) && !lock_byte(self->fd, RUNNING_BYTE, F_WRLCK) &&
			   start_child(self)) {
			return CLI_FAILED;
		}
	}
}

/* A damaged record says nothing about the maps, and is no reason to go without an agent. */
static bool maps_are_too_new(const char *run_dir)
{
	AUTO(cJSON_Delete) cJSON *record = NULL;

	return node_record_load(run_dir, &record) == -EPROTO;
}

/*
 * Returns a descriptor. Until the maps migrate, the file also has the name that releases of maps
 * format 1 lock. After that a folder has that name, which makes those releases fail.
 */
static int open_lock(const char *run_dir)
{
	const char *first_path = path_join(run_dir, SUPERVISORS_LOCK_FORMAT_1);
	const char *path = path_join(run_dir, SUPERVISORS_LOCK);
	AUTO(close) int first = open(first_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	int fd;

	if (first < 0 && errno != EISDIR)
		return -errno;
	if (first >= 0 && linkat(AT_FDCWD, first_path, AT_FDCWD, path, AT_SYMLINK_FOLLOW) &&
	    errno != EEXIST)
		return -errno;
	fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	return fd < 0 ? -errno : fd;
}

static int supervise_run(struct cli *cli)
{
	const char *run_dir = cli_value(cli, "run-dir") ?: RUN_DIR_DEFAULT;
	AUTO(close) int fd = -1;
	struct supervisor self = { .cli = cli, .start_byte = (off_t)clock_ns(CLOCK_BOOTTIME) };
	int64_t ready_s = READY_DEFAULT_S;
	int err;

	if (cli_int(cli, "ready-within", 1, READY_MAX_S, &ready_s))
		return CLI_USAGE;
	if (maps_are_too_new(run_dir))
		return CLI_FAILED;
	self.ready_by_ms = monotonic_ms() + (uint64_t)ready_s * 1000;
	err = file_make_dirs(run_dir, 0700);
	if (!err) {
		self.fd = fd = open_lock(run_dir);
		err = fd < 0 ? fd : lock_byte(fd, self.start_byte, F_WRLCK);
	}
	if (err)
		return fail_errno(err, "cannot lock %s/" SUPERVISORS_LOCK, run_dir);

	sigemptyset(&self.signals);
	sigaddset(&self.signals, SIGTERM);
	sigaddset(&self.signals, SIGINT);
	sigaddset(&self.signals, SIGCHLD);
	sigprocmask(SIG_BLOCK, &self.signals, NULL);
	log_set_format(LOG_FORMAT_TEXT);
	err = supervise(&self);
	return self.gave_up ? CLI_FAILED : err;
}

static const struct cli_option options[] = {
	{ "run-dir", 0, "DIR", "The agent's runDir (default " RUN_DIR_DEFAULT ")" },
	{ "ready-within", 0, "SECONDS",
	  "Then give way to an older agent if unready (default 180)" },
	{},
};

const struct command supervise_command = {
	.name = "supervise",
	.summary = "Run the agent for as long as no newer one wants this node",
	.usage = "-- PROGRAM [ARGUMENT...]",
	.options = options,
	.min_args = 1,
	.max_args = SIZE_MAX,
	.run = supervise_run,
};
