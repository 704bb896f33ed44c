/*
 * The agent is a set of modules on one thread and one event loop. The table in agent/main.c gives
 * the order in which they open, and each finds the ones that opened before it in struct agent.
 * A module that writes to the kernel does so from a reconciler: see reconciler.h.
 */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>

#include "lib/config/config.h"
#include "lib/base/util.h"
#include "lib/http/unix_client.h"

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
	bool encrypts; /* the encryption key is not off */

	/* Each is set by its module's open. */
	struct datapath *datapath;
	struct store *store;
	struct cluster *cluster;
	struct host *host;
	struct routes *routes;
	struct tunnel *tunnel;
	struct encryption *encryption;
	struct uplinks *uplinks;
	struct jumbo *jumbo;
	struct links *links;
	struct vnet *vnet;
	struct ipam *ipam;
	struct policies *policies;
	struct endpoints *endpoints;
	struct gateways *gateways;
	struct bandwidth *bandwidth;
	struct egress_view *egress;
	struct services *services;
	struct flows *flows;
	struct http_module *http;

	/* Set by a module whose events may run before the others open: agent_run_in_thread(). */
	bool has_early_work;

	/* The agent stops when it is ready, instead of moving the maps to a new format. */
	bool on_trial;

	struct agent_core *core;
};

/* Every function is optional. */
struct module {
	const char *name;
	const struct config_key *keys;

	/*
	 * For `weftd --check`, in place of open: finds what would make open fail, and logs it. It
	 * changes nothing, since another agent is running. Only close is called afterwards.
	 */
	int (*check)(struct agent *agent);

	/* Runs before the agent serves anyone. A failure, which it must log, stops the agent. */
	int (*open)(struct agent *agent);

	/* Runs once every module has opened. */
	void (*start)(struct agent *agent);

	/* Runs at the end of a turn in which agent_is_ready() has changed. */
	void (*readiness_changed)(struct agent *agent);

	/*
	 * Writes again whichever of its files runDir lacks. It runs every repairInterval, and at
	 * once if the folder has been emptied.
	 */
	void (*repair_files)(struct agent *agent);

	/* Also called after its own open failed. Leaves the kernel's state alone. */
	void (*close)(struct agent *agent);

	/* Fills the module's section of `weft status`. */
	void (*status)(struct agent *agent, struct status *status);

	/* Writes the module's metrics for one scrape: see lib/http/metrics.h. */
	void (*metrics)(struct agent *agent, struct metrics *metrics);

	/* Runs at the end of every turn of the loop, so it must be quick. */
	void (*end_turn)(struct agent *agent);
};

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

/* False until every module has opened. See also delays_readiness in reconciler.h. */
bool agent_is_ready(const struct agent *agent);

/* ---- For a module's check function ---- */

/* Fails, and logs the advice, if the running agent has another value for the key. */
int agent_require_unchanged(const struct agent *agent, const char *key, const char *advice);

/* In a check, the running agent's settings by their full names. NULL if no agent answered. */
const cJSON *agent_running_settings(const struct agent *agent);

/* ---- The loop ---- */

/* The agent owns the timer. */
int agent_every(struct agent *agent, uint64_t period_ms, void (*run)(void *context), void *context);

/*
 * For a slow open: returns what `work` returns. If has_early_work is set, `work` runs in a thread,
 * where it may log but use nothing else that is shared, while the loop serves the earlier modules.
 */
int agent_run_in_thread(struct agent *agent, int (*work)(void *context), void *context);

/* Ends the loop. The process exits with 1 unless error is 0. */
void agent_stop(struct agent *agent, int error);

/* ---- For main() and tests ---- */

/* A config with the agent's own keys and those of the modules, whose list ends with NULL. */
int agent_config_new(struct config **out, const struct module *const *modules);

/* Opens the modules in order. They close in reverse. The config must outlive the agent. */
int agent_open(struct agent **out, struct config *config, const struct module *const *modules,
	       bool on_trial);

/*
 * Runs the modules' checks, and waits for the conditions that they declare. -EDOM means that the
 * settings must not be rolled out while other agents run.
 */
int agent_check(struct config *config, const struct module *const *modules);

/* Returns what agent_stop() was given. */
int agent_run(struct agent *agent);
void agent_close(struct agent *agent);
DEFINE_AUTO(struct agent *, agent_close)
