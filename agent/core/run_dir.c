/*
 * The run folder: the lock that keeps a second agent out, and the socket. If something removes
 * them, they are made again, and the modules then write their own files from memory.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "agent/core/api.h"
#include "agent/core/internal.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/linux/node_record.h"

#define CONDITION "runDir"
#define LOCK_NAME "weftd.lock"
#define LOCK_WAIT_MS 3000
#define CHECK_PERIOD_MS 1000

static const char *path_of(const struct agent *agent, const char *name, char out[PATH_MAX])
{
	snprintf(out, PATH_MAX, "%s/%s", agent->run_dir, name);
	return out;
}

/* -EWOULDBLOCK if another agent has it. */
static int take_lock(struct agent *agent)
{
	int err = file_make_dirs(agent->run_dir, 0700);
	AUTO(close) int fd = -1;
	char path[PATH_MAX];

	if (err)
		return err;
	if (chmod(agent->run_dir, 0700))
		return -errno;
	fd = open(path_of(agent, LOCK_NAME, path), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB))
		return -errno;
	auto_close(&agent->core->lock_fd);
	agent->core->lock_fd = take_fd(&fd);
	return 0;
}

static int explain_lock(const struct agent *agent, int err)
{
	if (err == -EWOULDBLOCK)
		return fail(-EBUSY, "another weftd is running: it holds %s/" LOCK_NAME,
			    agent->run_dir);
	return fail_errno(err, "cannot use %s as runDir", agent->run_dir);
}

void run_dir_repair_files(struct agent *agent)
{
	for (const struct module *const *module = agent->core->modules; *module; module++)
		if ((*module)->repair_files)
			(*module)->repair_files(agent);
}

static void keep_in_place(void *context)
{
	struct agent *agent = context;
	char path[PATH_MAX];
	bool lock_lost;
	int result;

	if (!agent->core->opened)
		return;
	lock_lost = !file_is_at(agent->core->lock_fd, path_of(agent, LOCK_NAME, path));
	result = lock_lost ? take_lock(agent) : 0;

	/* A container keeps a folder that was removed on the host. Only a restart mounts anew. */
	if (result == -EWOULDBLOCK || result == -ENOENT) {
		agent_stop(agent, explain_lock(agent, result));
		return;
	}
	if (!result)
		result = api_repair(agent->api);
	if (result < 0) {
		agent_not_ready(agent, CONDITION, "cannot put the socket back in %s: %s",
				agent->run_dir, strerror(-result));
	} else if (result || lock_lost) {
		log_warn("repaired %s, from which something else had removed files",
			 agent->run_dir);
		agent_ready(agent, CONDITION);
		run_dir_repair_files(agent);
	}
}

/* Two agents would fight over the tables. One that was just killed takes a moment to let go. */
int run_dir_open(struct agent *agent)
{
	uint64_t deadline_ms = monotonic_ms() + LOCK_WAIT_MS;
	char path[PATH_MAX];
	int err;

	while ((err = take_lock(agent)) == -EWOULDBLOCK && monotonic_ms() < deadline_ms)
		usleep(20000);
	if (err)
		return explain_lock(agent, err);
	if (agent_every(agent, CHECK_PERIOD_MS, keep_in_place, agent))
		return fail_errno(-ENOMEM, "cannot start");
	return api_open(&agent->api, agent->base, path_of(agent, SOCKET_NAME, path));
}
