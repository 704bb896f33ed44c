/* Tracks the conditions that the modules declare, and announces when the agent becomes ready. */
#include <assert.h>
#include <stdarg.h>
#include <string.h>

#include "agent/core/internal.h"
#include "lib/base/log.h"

static struct condition *set_condition(struct agent *agent, const char *name, bool met)
{
	struct condition *condition = agent->core->conditions;

	while (condition->name && strcmp(condition->name, name) != 0)
		condition++;
	assert(condition < agent->core->conditions + CONDITIONS_MAX);
	condition->name = name;
	condition->met = met;
	return condition;
}

void agent_not_ready(struct agent *agent, const char *condition, const char *format, ...)
{
	struct condition *entry = set_condition(agent, condition, false);
	va_list args;

	va_start(args, format);
	vsnprintf(entry->reason, sizeof(entry->reason), format, args);
	va_end(args);
}

void agent_ready(struct agent *agent, const char *condition)
{
	set_condition(agent, condition, true);
}

const struct condition *first_unmet(const struct agent *agent)
{
	const struct condition *condition = agent->core->conditions;

	while (condition->met)
		condition++;
	return condition->name ? condition : NULL;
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
