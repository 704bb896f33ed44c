/* Decides which owner gets a frontend that several ask for, and writes that owner's content. */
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

/*
 * Makes the plan the owner's claims, and writes those that win. Other owners whose claims are
 * affected are marked.
 */
void claims_apply(struct proxy *proxy, struct owner *owner, const struct service_plan *plan,
		  struct outcome *outcome);
