/* What the files behind agent.h and reconciler.h share. */
#pragma once

#include "agent/core/agent.h"
#include "lib/http/metrics.h"

#define CONDITIONS_MAX 32

/* Something that must hold for the agent to be ready. */
struct condition {
	const char *name;
	bool met;
	char reason[256];
};

struct agent_core {
	/* agent.c */
	const struct module *const *modules; /* ends with NULL */
	size_t modules_opened;		     /* counts one whose open failed */
	bool opened;
	uint64_t started_ms;
	char *node_name;

	/* check.c */
	bool checking;
	cJSON *running_config; /* NULL if no agent answered */

	/* run_dir.c */
	int lock_fd;

	/* loop.c */
	struct timer *timers;
	struct event *signals[2];
	struct histogram turn_seconds;
	double longest_turn_seconds;
	bool stopped;
	int result;

	/* readiness.c */
	struct condition conditions[CONDITIONS_MAX + 1]; /* ends with one that has no name */
	bool announced_ready;
	bool has_been_ready;

	/* reconciler.c; the one that ran last is at the end */
	struct reconciler *reconcilers;

	/* report.c */
	struct http_listener *listener;
	int listener_error;
};

extern const struct config_key agent_keys[];

/* An agent with a name and a loop, which has touched nothing on the node. */
int agent_new(struct agent **out, struct config *config, const struct module *const *modules);

/* Takes the folder's lock, listens on its socket, and from then on puts both back if they go. */
int run_dir_open(struct agent *agent);
void run_dir_repair_files(struct agent *agent);

int loop_open(struct agent *agent);
void loop_close(struct agent *agent);

/* NULL if every condition is met. */
const struct condition *first_unmet(const struct agent *agent);

/* Tells the log and the modules if the agent's readiness has changed. */
void readiness_announce(struct agent *agent);

bool reconcilers_have_work(const struct agent *agent);
bool reconcilers_delay_readiness(const struct agent *agent);

/* Gives one time slice to the reconciler that has waited longest. Returns its name, or NULL. */
const char *reconcilers_run_one(struct agent *agent);
void reconcilers_free(struct agent *agent);

/* Serves status, settings, logs and metrics, on the socket and on metrics.address. */
int report_open(struct agent *agent);
int report_check(const struct agent *agent);
void report_close(struct agent *agent);
