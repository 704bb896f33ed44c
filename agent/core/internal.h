/* What agent.c and report.c share. */
#pragma once

#include "agent/core/agent.h"

struct condition {
	const char *name;
	bool met;
	char reason[256];
	struct condition *next;
};

struct agent_private {
	struct module *last_opened; /* or the one whose open failed */
	bool opened;
	bool stopped;
	int result;
	int lock_fd;
	uint64_t started_ms;
	char *node_name;

	struct condition *conditions;
	struct hook *timers;
	struct hook *readiness_hooks;
	struct event *readiness_check;
	bool announced_ready;
	struct event *signals[2];

	struct listener *listener;
	int listener_error;
};

/* In the order that they open. */
struct module *module_first(void);

/* Serves status, settings, logs and metrics, on the socket and on metrics.address. */
int report_open(struct agent *agent);
void report_close(struct agent *agent);
