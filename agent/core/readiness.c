/* Tracks the conditions that the modules declare, and announces when the agent becomes ready. */
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <utlist.h>

#include "agent/core/internal.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

struct readiness_observer {
	void (*changed)(bool ready, void *context);
	void *context;
	struct readiness_observer *next;
};

static struct condition *set_condition(struct agent *agent, const char *name, bool met)
{
	struct agent_core *core = agent->core;
	struct condition *condition;

	LL_FOREACH(core->conditions, condition)
		if (strcmp(condition->name, name) == 0)
			break;
	if (!condition) {
		condition = calloc(1, sizeof(*condition));
		if (!condition) {
			agent_stop(agent,
				   fail_errno(-ENOMEM, "cannot track the state of %s", name));
			return NULL;
		}
		condition->name = name;
		LL_APPEND(core->conditions, condition);
	}

	if (condition->met != met || !met)
		event_active(core->readiness_check, EV_TIMEOUT, 0);
	condition->met = met;
	return condition;
}

void agent_not_ready(struct agent *agent, const char *condition, const char *format, ...)
{
	struct condition *entry = set_condition(agent, condition, false);
	va_list args;

	if (!entry)
		return;
	va_start(args, format);
	vsnprintf(entry->reason, sizeof(entry->reason), format, args);
	va_end(args);
}

void agent_ready(struct agent *agent, const char *condition)
{
	set_condition(agent, condition, true);
}

static const struct condition *first_unmet(const struct agent *agent)
{
	const struct condition *condition = agent->core->conditions;

	while (condition && condition->met)
		condition = condition->next;
	return condition;
}

bool agent_is_ready(const struct agent *agent)
{
	return agent->core->opened && !first_unmet(agent);
}

static void on_readiness_check(evutil_socket_t fd, short what, void *context)
{
	struct agent *agent = context;
	const struct condition *unmet = first_unmet(agent);
	bool ready = !unmet;
	const struct readiness_observer *observer;

	if (ready == agent->core->announced_ready)
		return;
	agent->core->announced_ready = ready;
	agent->core->has_been_ready |= ready;

	if (unmet)
		log_warn("no longer ready: %s: %s", unmet->name, unmet->reason);
	else
		log_info("ready, %llu ms after starting",
			 (unsigned long long)(monotonic_ms() - agent->core->started_ms));
	LL_FOREACH(agent->core->readiness_observers, observer)
		observer->changed(ready, observer->context);
}

int agent_on_readiness(struct agent *agent, void (*changed)(bool ready, void *context),
		       void *context)
{
	struct readiness_observer *observer = calloc(1, sizeof(*observer));

	if (!observer)
		return -ENOMEM;
	*observer = (struct readiness_observer){ .changed = changed, .context = context };
	LL_APPEND(agent->core->readiness_observers, observer);
	return 0;
}

int readiness_open(struct agent *agent)
{
	agent->core->readiness_check = evtimer_new(agent->base, on_readiness_check, agent);
	return agent->core->readiness_check ? 0 : fail_errno(-ENOMEM, "cannot start");
}

void readiness_close(struct agent *agent)
{
	struct readiness_observer *observer, *next_observer;
	struct condition *condition, *next_condition;

	LL_FOREACH_SAFE(agent->core->readiness_observers, observer, next_observer)
		free(observer);
	LL_FOREACH_SAFE(agent->core->conditions, condition, next_condition)
		free(condition);
	timer_free(agent->core->readiness_check);
}
