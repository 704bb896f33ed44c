/* Schedules the reconcilers: their turns, their retries and their periodic verification. */
#include "agent/core/reconciler.h"

#include <errno.h>
#include <utlist.h>

#include "agent/core/internal.h"
#include "lib/base/backoff.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

#define BUDGET_NS 3000000
#define RETRY_MIN_MS 250
#define RETRY_MAX_MS 2000

struct reconciler {
	const struct reconciler_ops *ops;
	void *context;
	struct event *timer;   /* ends the delay after a mark, or the pause after an error */
	unsigned int retry_ms; /* 0 unless the last step failed */
	bool marked;
	bool step_due;
	bool verify_due; /* a new pass starts once the current one has ended */
	bool verifying;
	struct reconciler *prev, *next;
};

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct reconciler *reconciler = context;

	reconciler->marked = reconciler->step_due = true;
}

int reconciler_new(struct reconciler **out, struct agent *agent, const struct reconciler_ops *ops,
		   void *context)
{
	AUTO(free) struct reconciler *reconciler = calloc(1, sizeof(*reconciler));

	if (!reconciler)
		return -ENOMEM;
	reconciler->ops = ops;
	reconciler->context = context;
	reconciler->timer = evtimer_new(agent->base, on_timer, reconciler);
	if (!reconciler->timer)
		return -ENOMEM;
	DL_APPEND(agent->core->reconcilers, reconciler);
	*out = take(reconciler);
	return 0;
}

static void step_after(struct reconciler *reconciler, unsigned int delay_ms)
{
	if (delay_ms)
		timer_arm(reconciler->timer, delay_ms);
	else
		reconciler->marked = reconciler->step_due = true;
}

void reconciler_mark(struct reconciler *reconciler)
{
	if (reconciler->marked)
		return;
	reconciler->marked = true;
	step_after(reconciler, reconciler->ops->delay_ms);
}

void reconcilers_verify(struct agent *agent)
{
	struct reconciler *reconciler;

	DL_FOREACH(agent->core->reconcilers, reconciler)
		reconciler->verify_due = reconciler->ops->verify;
}

static uint64_t new_deadline(void)
{
	return clock_ns(CLOCK_MONOTONIC) + BUDGET_NS;
}

static void step(struct reconciler *reconciler)
{
	int result;

	evtimer_del(reconciler->timer);
	reconciler->marked = reconciler->step_due = false;
	result = reconciler->ops->step(reconciler->context, new_deadline());

	if (result > 0) {
		step_after(reconciler, 0);
	} else if (result < 0) {
		backoff_double(&reconciler->retry_ms, RETRY_MIN_MS, RETRY_MAX_MS);
		if (!reconciler->marked)
			step_after(reconciler, reconciler->retry_ms);
	} else {
		reconciler->retry_ms = 0;
	}
}

static bool can_verify(const struct reconciler *reconciler)
{
	return (reconciler->verify_due || reconciler->verifying) && !reconciler->marked;
}

static void verify(struct reconciler *reconciler)
{
	bool restart = !reconciler->verifying;
	int result;

	if (restart)
		reconciler->verify_due = false;
	result = reconciler->ops->verify(reconciler->context, restart, new_deadline());
	reconciler->verifying = result > 0;
	if (result < 0)
		log_errno(result, "cannot verify %s", reconciler->ops->name);
}

static struct reconciler *first_due(const struct agent *agent)
{
	struct reconciler *reconciler = agent->core->reconcilers;

	while (reconciler && !reconciler->step_due && !can_verify(reconciler))
		reconciler = reconciler->next;
	return reconciler;
}

bool reconcilers_have_work(const struct agent *agent)
{
	return first_due(agent);
}

bool reconcilers_delay_readiness(const struct agent *agent)
{
	const struct reconciler *reconciler = agent->core->reconcilers;

	while (reconciler && !(reconciler->marked && reconciler->ops->delays_readiness))
		reconciler = reconciler->next;
	return reconciler;
}

const char *reconcilers_run_one(struct agent *agent)
{
	struct reconciler *reconciler = first_due(agent);

	if (!reconciler)
		return NULL;
	DL_DELETE(agent->core->reconcilers, reconciler);
	DL_APPEND(agent->core->reconcilers, reconciler);

	/* Both run in one turn. Otherwise a mark on every turn would keep verify from running. */
	if (reconciler->step_due)
		step(reconciler);
	if (can_verify(reconciler))
		verify(reconciler);
	return reconciler->ops->name;
}

void reconcilers_free(struct agent *agent)
{
	struct reconciler *reconciler, *next;

	DL_FOREACH_SAFE(agent->core->reconcilers, reconciler, next) {
		event_free(reconciler->timer);
		free(reconciler);
	}
}
