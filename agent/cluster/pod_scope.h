/* Whose pods the agent watches: every node's while the store has a need for them, else its own. */
#pragma once

#include "agent/cluster/own_pods.h"

enum scope_state {
	POD_SCOPE_NODE,
	POD_SCOPE_WAITING, /* for this agent's turn to list, and still watching the node's pods */
	POD_SCOPE_LISTING,
	POD_SCOPE_CLUSTER,
};

struct pod_scope {
	struct watch *watch;
	const char *node;
	uint64_t linger_ms;

	enum scope_state state;
	uint64_t needed_ms; /* when a need or the state last changed; 0 if none has */
	uint64_t turn_ms;   /* when POD_SCOPE_WAITING ends, or ended */
	struct event *timer;
	struct own_pods *own_pods; /* only in POD_SCOPE_LISTING */
};

/* `scope` starts as zeroes, and the watch of Pods has made no request yet. */
int scope_start(struct pod_scope *scope, struct watch *watch, const char *node, uint64_t linger_ms);
void scope_stop(struct pod_scope *scope);
