/* Tracks the conditions that the modules declare, and announces when the agent becomes ready. */
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <utlist.h>

#include "agent/core/internal.h"
#include "lib/base/log.h"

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
	return agent->core->has_been_ready && !first_unmet(agent);
}

void readiness_announce(struct agent *agent)
{
	const struct condition *unmet = first_unmet(agent);
	struct agent_core *core = agent->core;

	if (!unmet && !reconcilers_delay_readiness(agent))
		core->has_been_ready = true;
	if (agent_is_ready(agent) == core->announced_ready)
		return;
	core->announced_ready = !unmet;

	if (unmet)
		log_warn("no longer ready: %s: %s", unmet->name, unmet->reason);
	else
		log_info("ready, %llu ms after starting",
			 (unsigned long long)(monotonic_ms() - core->started_ms));
	for (const struct module *const *module = core->modules; *module; module++)
		if ((*module)->readiness_changed)
			(*module)->readiness_changed(agent);
}

void readiness_close(struct agent *agent)
{
	struct condition *condition, *next;

	LL_FOREACH_SAFE(agent->core->conditions, condition, next)
		free(condition);
}
