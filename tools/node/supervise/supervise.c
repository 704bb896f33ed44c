/*
 * weft supervise: lets an agent's pod start while the pod that it replaces still runs.
 *
 * If another supervisor is on the node, this one first runs `weftd --check`, which disturbs nobody.
 * Then it joins the queue, in which only the newest runs its agent. The older one stands by, and
 * resumes if the new agent exits or never gets ready. A pod that has failed so does not try again
 * while the older one is there.
 *
 * A change of the maps' format cannot be undone, so it must not happen while Kubernetes could still
 * fall back on the old pod. The new agent stops just short of it, the old one resumes, and the new
 * one runs for good once the old pod has gone.
 *
 * A supervisor whose agent could not read the node's maps exits before it locks anything.
 */
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/wait.h>

#include "lib/base/file.h"
#include "lib/linux/failure_record.h"
#include "lib/linux/node_record.h"
#include "tools/cli/core/cli.h"
#include "tools/node/files.h"
#include "tools/node/supervise/pod_lock.h"
#include "tools/node/supervise/queue.h"
#include "weft/supervision.h"

#define CAUSE_NAME "cause"
#define POLL_RUNNING_MS 500
#define POLL_WAITING_MS 50
#define STATUS_TIMEOUT_MS 500
#define STOP_GRACE_MS 5000
#define READY_DEFAULT_S 180
#define READY_MAX_S 86400

struct supervisor {
	struct cli *cli;
	const char *pod_dir; /* NULL for none */
	uint64_t ready_within_ms;
	struct queue queue;
	sigset_t signals;
	bool ending;
	int started_fd, serving_fd; /* -1 without a pod_dir */

	pid_t child;	     /* 0 for none */
	uint64_t kill_at_ms; /* 0 unless the child has been told to stop */
	uint64_t ready_by_ms;
	bool was_ready;
	bool taking_over; /* from an older supervisor, which is still there */
	char waits_for[FAILURE_TEXT_SIZE];
};

/* ---- The child ---- */

static int start_child(struct supervisor *self, char *option)
{
	size_t count = self->cli->arg_count;
	AUTO(free) char **argv = calloc(count + 2, sizeof(*argv));
	posix_spawnattr_t attributes;
	sigset_t none;
	int err;

	if (!argv)
		return fail(-ENOMEM, "out of memory");
	memcpy(argv, self->cli->args, count * sizeof(*argv));
	argv[count] = option;
	if (self->pod_dir)
		unlink(path_join(self->pod_dir, CAUSE_NAME));
	self->kill_at_ms = 0;
	self->was_ready = false;
	self->ready_by_ms = monotonic_ms() + self->ready_within_ms;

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

/* Waits a moment. Returns the child's exit status if it has ended, and otherwise -1. */
static int pause_briefly(struct supervisor *self)
{
	long wait_ms = self->child ? POLL_RUNNING_MS : POLL_WAITING_MS;
	struct timespec timeout = { .tv_nsec = wait_ms * 1000000 };
	int status, number = sigtimedwait(&self->signals, NULL, &timeout);

	self->ending |= number == SIGTERM || number == SIGINT;
	queue_repair(&self->queue);
	if (!self->child || waitpid(self->child, &status, WNOHANG) != self->child)
		return -1;
	self->child = 0;
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static bool agent_is_ready(struct supervisor *self)
{
	const struct http_request request = {
		.socket_path = path_join(self->queue.run_dir, SOCKET_NAME),
		.target = "/v1/status",
		.timeout_ms = STATUS_TIMEOUT_MS,
	};
	AUTO(free) struct http_reply *reply = NULL;
	AUTO(cJSON_Delete) cJSON *status = NULL;
	const cJSON *condition;

	if (http_call(&request, &reply) || json_parse(&status, reply->body, reply->size, NULL))
		return false;
	cJSON_ArrayForEach(condition, json_get(status, "conditions")) {
		if (!json_bool(condition, "ready", true)) {
			snprintf(self->waits_for, sizeof(self->waits_for), "%s",
				 json_string(condition, "reason", ""));
			break;
		}
	}
	return json_bool(status, "ready", false);
}

/* ---- Failures ---- */

static struct failure_record record_of(const struct supervisor *self, enum failure_retry retry,
				       const char *what, const char *cause)
{
	struct failure_record record = { .retry = retry };

	snprintf(record.pod, sizeof(record.pod), "%s", cli_value(self->cli, "pod") ?: "");
	snprintf(record.cause, sizeof(record.cause), "the new agent %s: %.900s", what, cause);
	return record;
}

/* The kubelet shows the last line of the log as the container's reason. */
static int give_up(const struct supervisor *self, const struct failure_record *record)
{
	if (self->pod_dir)
		(void)failure_record_save(self->pod_dir, record);
	(void)failure_record_save(self->queue.run_dir, record);
	return fail(CLI_FAILED, "%s", record->cause);
}

static int child_failed(const struct supervisor *self, enum failure_retry retry, const char *what,
			int status)
{
	AUTO(free) char *cause = NULL;
	struct failure_record record;
	char fallback[32];

	if (self->pod_dir)
		(void)file_read(path_join(self->pod_dir, CAUSE_NAME), LOG_MESSAGE_MAX, &cause,
				NULL);
	snprintf(fallback, sizeof(fallback), "exit status %d", status);
	record = record_of(self, retry, what, cause && *cause ? cause : fallback);
	return give_up(self, &record);
}

static void forget_failure(struct supervisor *self)
{
	self->taking_over = false;
	if (self->pod_dir)
		failure_record_remove(self->pod_dir);
}

/* The running agent may be this pod's by now, and must not report that it has failed. */
static void withdraw_report(const struct supervisor *self)
{
	struct failure_record record;

	if (!failure_record_load(self->queue.run_dir, &record) &&
	    strcmp(record.pod, cli_value(self->cli, "pod") ?: "") == 0)
		failure_record_remove(self->queue.run_dir);
}

/* ---- The steps. Each returns the exit status, or CARRY_ON. ---- */

#define CARRY_ON (-1)

static int recall_failure(struct supervisor *self)
{
	struct failure_record record;

	if (!self->pod_dir || failure_record_load(self->pod_dir, &record))
		return CARRY_ON;
	if (record.retry == RETRY_NEVER ||
	    (record.retry == RETRY_WHEN_ALONE && queue_has_older(&self->queue)))
		return give_up(self, &record);
	forget_failure(self);
	return CARRY_ON;
}

static int check(struct supervisor *self)
{
	int status;

	if (start_child(self, "--check"))
		return CLI_FAILED;
	while ((status = pause_briefly(self)) < 0)
		if (self->ending || monotonic_ms() >= self->ready_by_ms)
			stop_child(self);
	if (self->ending)
		return CLI_OK;
	if (!status && !self->kill_at_ms)
		return CARRY_ON;
	return child_failed(self, status == EXIT_CHANGE_REFUSED ? RETRY_NEVER : RETRY_ALWAYS,
			    "failed its check, so the running one stays", status);
}

/* The failure is written down beforehand, since the kernel may kill the whole container. */
static int join(struct supervisor *self)
{
	struct failure_record record = record_of(self, RETRY_WHEN_ALONE, "gave the node back",
						 "its container was stopped");
	int err;

	self->taking_over = queue_has_older(&self->queue);
	if (self->taking_over && self->pod_dir)
		(void)failure_record_save(self->pod_dir, &record);
	withdraw_report(self);
	err = queue_join(&self->queue);
	if (err)
		return fail(CLI_FAILED, "cannot lock %s/" SUPERVISORS_LOCK ": %s",
			    self->queue.run_dir, strerror(-err));
	return CARRY_ON;
}

static int must_end(const struct supervisor *self)
{
	if (folder_is_removed(self->queue.run_dir))
		return fail(CLI_FAILED,
			    "%s was removed on the host, so this container must restart",
			    self->queue.run_dir);
	return self->ending ? CLI_OK : CARRY_ON;
}

static int await_turn(struct supervisor *self)
{
	int result;

	while ((result = must_end(self)) == CARRY_ON && !queue_take_turn(&self->queue))
		pause_briefly(self);
	if (result == CARRY_ON && self->started_fd >= 0)
		flock(self->started_fd, LOCK_EX);
	return result;
}

static int outlast_older(struct supervisor *self)
{
	int result;

	log_info("the older agent resumes, and the maps move to their new format when it has gone");
	forget_failure(self);
	queue_leave(&self->queue);
	while ((result = must_end(self)) == CARRY_ON && queue_has_older(&self->queue))
		pause_briefly(self);
	return result == CARRY_ON ? join(self) : result;
}

/* The plugin is replaced only now, so that a failed upgrade leaves the old agent its own. */
static void look_after_node(struct supervisor *self)
{
	if (self->taking_over && !queue_has_older(&self->queue))
		forget_failure(self);
	if (self->serving_fd >= 0)
		flock(self->serving_fd, LOCK_EX);
}

static int run_agent(struct supervisor *self)
{
	bool on_trial = queue_has_older(&self->queue), late = false;
	int status;

	if (start_child(self, on_trial ? "--trial" : NULL))
		return CLI_FAILED;
	while ((status = pause_briefly(self)) < 0) {
		self->was_ready = self->was_ready || agent_is_ready(self);
		if (self->was_ready)
			look_after_node(self);
		else if (monotonic_ms() >= self->ready_by_ms && queue_has_older(&self->queue))
			late = true;
		if (late || self->ending || self->kill_at_ms || queue_has_newer(&self->queue))
			stop_child(self);
	}
	if (self->serving_fd >= 0)
		flock(self->serving_fd, LOCK_UN);
	queue_end_turn(&self->queue);
	if (self->ending)
		return status;
	if (late) {
		struct failure_record record =
			record_of(self, RETRY_WHEN_ALONE,
				  "was not ready in time, and gave the node back", self->waits_for);

		return give_up(self, &record);
	}
	if (on_trial && status == EXIT_TRIAL_PASSED)
		return outlast_older(self);
	if (self->kill_at_ms) {
		log_info("a newer agent has taken over this node; standing by");
		return CARRY_ON;
	}
	if (self->taking_over && queue_has_older(&self->queue))
		child_failed(self, RETRY_WHEN_ALONE, "stopped, and gave the node back", status);
	return status;
}

static int supervise(struct supervisor *self)
{
	int result = recall_failure(self);

	if (result == CARRY_ON && queue_has_older(&self->queue))
		result = check(self);
	if (result == CARRY_ON)
		result = join(self);
	while (result == CARRY_ON) {
		result = await_turn(self);
		if (result == CARRY_ON)
			result = run_agent(self);
	}
	return result;
}

/* ---- The commands ---- */

/* A damaged record says nothing about the maps, and is no reason to go without an agent. */
static bool maps_are_too_new(const char *run_dir)
{
	AUTO(cJSON_Delete) cJSON *record = NULL;

	return node_record_load(run_dir, &record) == -EPROTO;
}

static int open_pod_dir(struct supervisor *self)
{
	self->started_fd = pod_lock_open(self->pod_dir, STARTED_LOCK);
	if (self->started_fd < 0)
		return self->started_fd;
	self->serving_fd = pod_lock_open(self->pod_dir, SERVING_LOCK);
	if (self->serving_fd < 0)
		return self->serving_fd;
	if (setenv(CAUSE_FILE_VARIABLE, path_join(self->pod_dir, CAUSE_NAME), 1))
		return fail(-ENOMEM, "out of memory");
	return 0;
}

static int supervise_run(struct cli *cli)
{
	const char *run_dir = cli_value(cli, "run-dir") ?: RUN_DIR_DEFAULT;
	struct supervisor self = { .cli = cli,
				   .pod_dir = cli_value(cli, "pod-dir"),
				   .started_fd = -1,
				   .serving_fd = -1,
				   .waits_for = "it does not answer" };
	int64_t ready_s = READY_DEFAULT_S;
	int err;

	if (cli_int(cli, "ready-within", 1, READY_MAX_S, &ready_s))
		return CLI_USAGE;
	if (maps_are_too_new(run_dir) || (self.pod_dir && open_pod_dir(&self)))
		return CLI_FAILED;
	self.ready_within_ms = (uint64_t)ready_s * 1000;
	err = queue_open(&self.queue, run_dir);
	if (err)
		return fail_errno(err, "cannot lock %s/" SUPERVISORS_LOCK, run_dir);

	sigemptyset(&self.signals);
	sigaddset(&self.signals, SIGTERM);
	sigaddset(&self.signals, SIGINT);
	sigaddset(&self.signals, SIGCHLD);
	sigprocmask(SIG_BLOCK, &self.signals, NULL);
	log_set_format(LOG_FORMAT_TEXT);
	return supervise(&self);
}

/* Both pods on a node probe the same port, so a new one must not begin before its agent does. */
static int started_run(struct cli *cli)
{
	if (pod_lock_is_held(cli->args[0], STARTED_LOCK))
		return CLI_OK;
	return fail(CLI_FAILED, "this pod's agent has not had its turn yet");
}

static const struct cli_option options[] = {
	{ "run-dir", 0, "DIR", "The agent's runDir (default " RUN_DIR_DEFAULT ")" },
	{ "ready-within", 0, "SECONDS",
	  "Then give way to an older agent if unready (default 180)" },
	{ "pod", 0, "NAMESPACE/NAME", "This pod, for the older agent to name if it fails" },
	{ "pod-dir", 0, "DIR", "A folder that lasts as long as the pod, to remember a failure" },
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

const struct command started_command = {
	.name = "probe started",
	.summary = "Check that a pod's supervisor has started its own agent",
	.usage = "POD-DIR",
	.min_args = 1,
	.max_args = 1,
	.run = started_run,
};
