/* Reports a newer agent that has failed to replace this one, for as long as its pod exists. */
#include <string.h>

#include "agent/core/agent.h"
#include "lib/kube/store/store.h"
#include "lib/linux/failure_record.h"

static void successor_status(struct agent *agent, struct status *status)
{
	const struct kube_object *pod;
	struct failure_record failure;
	char *name = failure.pod;
	const char *namespace;

	if (failure_record_load(agent->run_dir, &failure))
		return;
	namespace = strsep(&name, "/");
	pod = name ? store_get(agent->store, KUBE_POD, namespace, name) : NULL;
	if (!pod || pod->deleting)
		return;
	cJSON_AddStringToObject(status_fields(status), "failedPod", name);
	status_problem(status,
		       "Roll back, or upgrade again with the cause mended. To try the same again, "
		       "delete that pod.",
		       "the upgrade is stuck at %s/%s: %s", namespace, name, failure.cause);
}

const struct module successor_module = {
	.name = "upgrade",
	.status = successor_status,
};
