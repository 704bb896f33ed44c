#include "agent/policy/leftovers.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/datapath/datapath.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/kube/store/store.h"

/* The choices of policy.cilium. */
enum cilium_mode {
	CILIUM_AUTO,
	CILIUM_ENFORCE,
	CILIUM_AUDIT,
};

/* An empty file, which tells the next agent of the upgrade. */
static const char *marker_path(char out[PATH_MAX], const struct agent *agent)
{
	snprintf(out, PATH_MAX, "%s/cilium-leftovers", agent->run_dir);
	return out;
}

bool leftovers_need_audit(const struct agent *agent)
{
	enum cilium_mode mode = config_enum(agent->config, "policy.cilium");
	char path[PATH_MAX];
	int err;

	marker_path(path, agent);
	if (mode == CILIUM_ENFORCE)
		unlink(path);
	if (mode != CILIUM_AUTO)
		return mode == CILIUM_AUDIT;
	if (datapath_migration(agent->datapath).format != 1)
		return access(path, F_OK) == 0;
	err = file_write_atomic(path, "", 0, 0600);
	if (err)
		log_warn("cannot write %s: %s; the next agent will enforce Cilium's policies", path,
			 strerror(-err));
	return true;
}

bool leftovers_end_audit(const struct agent *agent)
{
	char path[PATH_MAX];

	if (config_enum(agent->config, "policy.cilium") != CILIUM_AUTO ||
	    store_count(agent->store, KUBE_CILIUM_POLICY) ||
	    store_count(agent->store, KUBE_CILIUM_CLUSTER_POLICY))
		return false;
	unlink(marker_path(path, agent));
	return true;
}
