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
	cJSON *record; /* as it was then, should the file be lost */
} guard;

static void record_format(struct agent *agent)
{
	if (guard.recorded || !datapath_is_live(agent->datapath))
		return;
	guard.error = node_record_require_format(agent->run_dir, MAPS_VERSION);
	guard.recorded = !guard.error;
	if (guard.recorded && !guard.record)
		(void)node_record_load(agent->run_dir, &guard.record);
}

static void rollback_repair_files(struct agent *agent)
{
	if (guard.record)
		guard.error = node_record_restore(agent->run_dir, guard.record);
}

static void rollback_close(struct agent *agent)
{
	cJSON_Delete(take(guard.record));
}

static int rollback_open(struct agent *agent)
{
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
	/* The datapath module comes first, so it has gone live by the time that this runs. */
	.readiness_changed = record_format,
	.repair_files = rollback_repair_files,
	.close = rollback_close,
	.status = rollback_status,
};
