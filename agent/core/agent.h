/*
 * The agent is a set of modules on one thread and one event loop. Each declares itself with
 * MODULE(), and finds the ones that opened before it in struct agent.
 *
 *	MODULE(ipam, .stage = STAGE_IPAM, .keys = keys, .open = ipam_module_open, ...);
 *
 * Keys that belong to no module: nodeName, ipam, podCIDRs, runDir, log.level, log.format and
 * metrics.address.
 */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>

#include "lib/config/config.h"
#include "lib/base/util.h"

#define RUN_DIR_DEFAULT "/run/weft"
#define SOCKET_NAME "weftd.sock"

struct metrics;
struct status;

/* The choices of the ipam key. */
enum ipam_mode {
	IPAM_OVERLAY,
	IPAM_VNET,
};

struct agent {
	struct event_base *base;
	struct config *config;
	struct api *api;
	const char *node_name;
	const char *run_dir; /* exists, and only root can enter it */
	enum ipam_mode ipam_mode;

	/* Each is set by its module's open. */
	struct datapath *datapath;
	struct store *store;
	struct cluster *cluster;
	struct host *host;
	struct routes *routes;
	struct tunnel *tunnel;
	struct uplinks *uplinks;
	struct links *links;
	struct vnet *vnet;
	struct ipam *ipam;
	struct policies *policies;
	struct endpoints *endpoints;
	struct gateways *gateways;
	struct services *services;
	struct flows *flows;

	/* Set by a module of the first stage, if its events may run in agent_run_beside(). */
	bool has_early_work;

	struct agent_private *private;
};

/* Modules open in this order, by name within a stage, and close in reverse. */
enum stage {
	STAGE_CLUSTER,
	STAGE_DATAPATH,
	STAGE_NODE,
	STAGE_IPAM,
	STAGE_POLICY,
	STAGE_ENDPOINT,
	STAGE_SERVICE,
	STAGE_FLOW,
	STAGE_LAST,
};

/* Every function is optional. */
struct module {
	const char *name;
	enum stage stage;
	const struct config_key *keys;

	/* Runs before the agent serves anyone. A failure, which it must log, stops the agent. */
	int (*open)(struct agent *agent);

	/* Runs once every module has opened. */
	void (*start)(struct agent *agent);

	/* Also called after its own open failed. Leaves the kernel's state alone. */
	void (*close)(struct agent *agent);

	/* Fills the module's section of `weft status`. */
	void (*status)(struct agent *agent, struct status *status);

	/* Writes the module's metrics for one scrape: see lib/http/metrics.h. */
	void (*metrics)(struct agent *agent, struct metrics *metrics);

	struct module *next;
};

void module_register(struct module *module);

#define MODULE(id, ...)                                                      \
	static struct module id##_module_ = { .name = #id, __VA_ARGS__ };    \
	__attribute__((constructor)) static void id##_module_register_(void) \
	{                                                                    \
		module_register(&id##_module_);                              \
	}                                                                    \
	_Static_assert(1, "takes the semicolon")

/* ---- Status, for a module's status function ---- */

/* The section's line of text: "12 of 254 addresses in use". */
void status_summary(struct status *status, const char *format, ...) PRINTF(2, 3);

/* The section's JSON object, to add camelCase fields to. */
cJSON *status_fields(struct status *status);

/* Something that is wrong now, and what an operator should do, which `weft doctor` prints. */
void status_problem(struct status *status, const char *remedy, const char *format, ...)
	PRINTF(3, 4);

/* ---- Readiness: the agent is ready while no condition is unmet ---- */

/*
 * Declares or updates a condition, named by a string that lasts. The reason says what it waits
 * for: agent_not_ready(agent, "ipam", "no address block yet"). Call it first in open.
 */
void agent_not_ready(struct agent *agent, const char *condition, const char *format, ...)
	PRINTF(3, 4);
void agent_ready(struct agent *agent, const char *condition);

/* False until every module has opened. */
bool agent_is_ready(const struct agent *agent);

/* Calls back from the loop after agent_is_ready() has changed. */
int agent_on_readiness(struct agent *agent, void (*changed)(bool ready, void *context),
		       void *context);

/* ---- Timers, which the agent owns and frees before the modules close ---- */

int agent_every(struct agent *agent, uint64_t period_ms, void (*run)(void *context), void *context);

/*
 * For the datapath's open: returns what `work` does. If there is early work, the loop runs that in
 * the meantime, and `work` has a thread of its own, where it may log but use nothing else shared.
 */
int agent_run_beside(struct agent *agent, int (*work)(void *context), void *context);

/* Ends the loop. The process exits with 1 unless error is 0. */
void agent_stop(struct agent *agent, int error);

/* ---- For main() and tests ---- */

/* A config with the agent's own keys and those of every module that is linked in. */
int agent_config_new(struct config **out);

/* Opens every module. The config must outlive the agent. */
int agent_open(struct agent **out, struct config *config);

/* Returns what agent_stop() was given. */
int agent_run(struct agent *agent);
void agent_close(struct agent *agent);
DEFINE_AUTO(struct agent *, agent_close)
