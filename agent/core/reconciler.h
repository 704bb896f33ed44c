/*
 * The contract of every module that keeps kernel state equal to a desired state.
 *
 *	mark	An event handler records what has changed in the module's own data, and calls
 *		reconciler_mark(). It writes nothing to the kernel.
 *	step	The loop calls it to apply the changes, a few milliseconds at a time.
 *	verify	Every repairInterval, the loop has the module compare the kernel with what it
 *		wrote, again a few milliseconds at a time.
 *
 * Each turn of the loop serves all waiting I/O and then one reconciler, in rotation, so none can
 * hold up a CNI ADD or another reconciler. Any number of marks before a step cause one step.
 */
#pragma once

#include "agent/core/agent.h"

/* For a caller that must finish now, such as a module's open. */
#define NO_DEADLINE UINT64_MAX

/* What step and verify return, unless it is a negative errno. */
enum {
	RECONCILE_DONE,
	RECONCILE_MORE, /* the deadline came first: call again on a later turn */
};

struct reconciler_ops {
	const char *name;

	/* How long a step waits after the first mark. Further marks do not extend the wait. */
	unsigned int delay_ms;

	/*
	 * Does at least one unit of work, and goes on until deadline_passed(). Marks arrive between
	 * calls, so it must queue them behind the work that it has begun and never start over.
	 * After an error, which it must log, it is called again at the next mark or after a pause.
	 */
	int (*step)(void *context, uint64_t deadline_ns);

	/*
	 * Optional. Checks the kernel from the module's cursor on, which it rewinds if `restart` is
	 * set. It repairs a difference, or marks it for step. Steps may run between two calls, but
	 * it is called only while the last step is complete and nothing has been marked since.
	 * An error, which the loop logs, ends the pass.
	 */
	int (*verify)(void *context, bool restart, uint64_t deadline_ns);

	/*
	 * A starting agent does not become ready, and so does not replace the running programs,
	 * while this reconciler is marked. Set it if other modules' steps supply its input.
	 */
	bool delays_readiness;
};

struct reconciler;

/* The ops must last. The agent frees the reconciler once every module has closed. */
int reconciler_new(struct reconciler **out, struct agent *agent, const struct reconciler_ops *ops,
		   void *context);

/* Asks for a step. It may be called from anywhere on the loop's thread, even from step. */
void reconciler_mark(struct reconciler *reconciler);

/* Has every reconciler verify now, because announcements from the kernel may have been lost. */
void reconcilers_verify(struct agent *agent);

static inline bool deadline_passed(uint64_t deadline_ns)
{
	return clock_ns(CLOCK_MONOTONIC) >= deadline_ns;
}
