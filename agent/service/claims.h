/* The proxy's frontends: who asks for each, who gets it, and writing the winner's. */
#pragma once

#include "agent/service/proxy.h"

/* The first fault that one update of an owner met. */
struct outcome {
	char problem[512];
	bool retry;
};

void outcome_note(struct outcome *outcome, const char *format, ...) PRINTF(2, 3);
void outcome_note_no_memory(struct outcome *outcome);

/* Queues the owner for proxy_run(). */
void owner_mark(struct proxy *proxy, struct owner *owner);

void claims_init(struct proxy *proxy);

/* Frees the frontends. Each claim is its owner's to free. */
void claims_clear(struct proxy *proxy);

/* Makes the plan the owner's claims, writes those that win, and marks the rivals that it affects.
 */
void claims_apply(struct proxy *proxy, struct owner *owner, const struct service_plan *plan,
		  struct outcome *outcome);

/* Removes from the kernel every frontend that has no claim. */
int claims_prune(struct proxy *proxy);
