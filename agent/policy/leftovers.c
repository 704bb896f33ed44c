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

#define CILIUM_MARKER "cilium-leftovers"

/* This is the agent's one folder that outlasts a reboot. Runtimes go by files' extensions. */
static const char *marker_path(char out[PATH_MAX], const struct agent *agent, const char *marker)
{
	const char *folder = config_string(agent->config, "cni.confDir");

	snprintf(out, PATH_MAX, "%s/weft-%s", *folder ? folder : agent->run_dir, marker);
	return out;
}

bool leftovers_hold(const struct agent *agent, const char *marker)
{
	char path[PATH_MAX];
	int err;

	marker_path(path, agent, marker);
	if (datapath_migration(agent->datapath).format != 1)
		return access(path, F_OK) == 0;
	err = file_write_atomic(path, "", 0, 0600);
	if (err)
		log_warn("cannot write %s: %s; the next agent will enforce Cilium's policies", path,
			 strerror(-err));
	return true;
}

void leftovers_release(const struct agent *agent, const char *marker)
{
	char path[PATH_MAX];

	unlink(marker_path(path, agent, marker));
}

bool leftovers_need_audit(const struct agent *agent)
{
	enum cilium_mode mode = config_enum(agent->config, "policy.cilium");

	if (mode == CILIUM_ENFORCE)
		leftovers_release(agent, CILIUM_MARKER);
	return mode == CILIUM_AUTO ? leftovers_hold(agent, CILIUM_MARKER) : mode == CILIUM_AUDIT;
}

bool leftovers_end_audit(const struct agent *agent)
{
	if (config_enum(agent->config, "policy.cilium") != CILIUM_AUTO ||
	    store_count(agent->store, KUBE_CILIUM_POLICY) ||
	    store_count(agent->store, KUBE_CILIUM_CLUSTER_POLICY))
		return false;
	leftovers_release(agent, CILIUM_MARKER);
	return true;
}
