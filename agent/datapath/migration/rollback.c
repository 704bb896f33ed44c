/*
 * Records the format of the pinned maps where an earlier release's pod will see it. This follows
 * the handover, since until then the earlier release can still run the node. An agent that is
 * killed between the two records the format at its next start.
 */
#include "agent/core/agent.h"
#include "agent/datapath/datapath.h"
#include "lib/base/log.h"
#include "lib/linux/node_record.h"

static struct {
	bool recorded;
	int error;
} guard;

static void record_format(struct agent *agent)
{
	if (guard.recorded || !datapath_is_live(agent->datapath))
		return;
	guard.error = node_record_require_format(agent->run_dir, MAPS_VERSION);
	guard.recorded = !guard.error;
}

/* The datapath module opened first, so it has heard of the change and gone live by now. */
static void on_readiness(bool ready, void *agent)
{
	record_format(agent);
}

static int rollback_open(struct agent *agent)
{
	int err = agent_on_readiness(agent, on_readiness, agent);

	if (err)
		return fail_errno(err, "cannot follow the format of the maps");
	guard.recorded = false;
	record_format(agent);
	return 0;
}

static void rollback_status(struct agent *agent, struct status *status)
{
	cJSON_AddBoolToObject(status_fields(status), "formatRecorded", guard.recorded);
	if (guard.error)
		status_problem(status, "See the agent's log, mend the run folder and restart it.",
			       "the format of the maps is not recorded, so a rollback could stop "
			       "this agent");
}

const struct module rollback_module = {
	.name = "rollback",
	.open = rollback_open,
	.start = record_format,
	.status = rollback_status,
};
