/* Starts and stops the agent: its own settings, its lock, its socket, and then the modules. */
#include "agent/core/agent.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <string.h>

#include "agent/core/api.h"
#include "agent/core/internal.h"
#include "agent/core/reconciler.h"
#include "lib/base/log.h"

const struct config_key agent_keys[] = {
	{ "nodeName", CONFIG_STRING,
	  .help = "The name of this node's Node object. Empty means $NODE_NAME, or else the host name." },
	{ "ipam", CONFIG_ENUM, "overlay",
	  "Where pods' addresses come from: blocks of podCIDRs, tunnelled between nodes, or the VNet.",
	  .choices = CONFIG_CHOICES("overlay", "vnet"), .cluster_wide = true },
	{ "encryption", CONFIG_ENUM, "off",
	  "Encrypts pods' and Services' traffic between nodes. A running cluster needs wireguard.transition while this changes.",
	  .choices = CONFIG_CHOICES("off", "wireguard") },
	{ "podCIDRs", CONFIG_PREFIXES, "10.244.0.0/16",
	  .help = "The cluster's pod ranges, which also say whether pods get IPv4, IPv6 or both. For the overlay, one for each family, and on AKS the same as --pod-cidr. With ipam: vnet, the node subnets." },
	{ "runDir", CONFIG_STRING, RUN_DIR_DEFAULT,
	  .help = "Holds the agent's socket and its records. It must be empty after a reboot." },
	{ "repairInterval", CONFIG_DURATION, "30s",
	  "How often links, routes, filters and tables are checked for changes that the kernel did not announce.",
	  .min = 100, .max = 3600 * 1000 },
	{ "log.level", CONFIG_ENUM, "info", "The least severe messages that are logged.",
	  .choices = CONFIG_CHOICES("error", "warn", "info", "debug") },
	{ "log.format", CONFIG_ENUM, "text", "The form of log lines.",
	  .choices = CONFIG_CHOICES("text", "json") },
	{ "metrics.address", CONFIG_STRING, ":9760",
	  .help = "Where /metrics, /livez and /readyz are served: ADDRESS:PORT, or :PORT for every address. Empty turns them off." },
	{},
};

int agent_config_new(struct config **out, const struct module *const *modules)
{
	AUTO(config_free) struct config *config = NULL;
	int err = config_new(&config);

	if (!err)
		err = config_declare(config, agent_keys);
	for (; *modules && !err; modules++)
		err = config_declare(config, (*modules)->keys);
	if (!err)
		*out = take(config);
	return err;
}

static int find_node_name(struct agent *agent)
{
	const char *name = config_string(agent->config, "nodeName");
	char host[HOST_NAME_MAX + 1] = "";

	if (!*name)
		name = getenv("NODE_NAME") ?: "";
	if (!*name && gethostname(host, sizeof(host) - 1) == 0) {
		/* As the kubelet does. */
		for (char *letter = host; *letter; letter++)
			*letter = (char)tolower((unsigned char)*letter);
		name = host;
	}
	if (!*name)
		return fail(-EINVAL, "this node has no name: set nodeName");

	agent->node_name = agent->core->node_name = strdup(name);
	return agent->node_name ? 0 : fail_errno(-ENOMEM, "cannot start");
}

static int open_core(struct agent *agent)
{
	int err = run_dir_open(agent);

	if (err)
		return err;
	log_info("weftd %s starting on node %s", WEFT_VERSION, agent->node_name);
	return report_open(agent);
}

static int open_modules(struct agent *agent)
{
	struct agent_core *core = agent->core;

	while (core->modules[core->modules_opened]) {
		const struct module *module = core->modules[core->modules_opened++];
		uint64_t start = monotonic_ms();
		int err = module->open ? module->open(agent) : 0;

		if (err) {
			if (!*log_last_error())
				log_errno(err, "cannot start the %s module", module->name);
			return err;
		}
		log_debug("%s opened in %llu ms", module->name,
			  (unsigned long long)(monotonic_ms() - start));
	}
	return 0;
}

static void on_repair_interval(void *agent)
{
	reconcilers_verify(agent);
	run_dir_repair_files(agent);
}

int agent_new(struct agent **out, struct config *config, const struct module *const *modules)
{
	AUTO(agent_close) struct agent *agent = calloc(1, sizeof(*agent));
	int err;

	if (!agent || !(agent->core = calloc(1, sizeof(*agent->core))))
		return fail_errno(-ENOMEM, "cannot start");

	agent->core->modules = modules;
	agent->core->lock_fd = -1;
	agent->core->started_ms = monotonic_ms();
	agent->config = config;
	agent->run_dir = config_string(config, "runDir");
	agent->ipam_mode = config_enum(config, "ipam");
	agent->encrypts = config_enum(config, "encryption");

	err = find_node_name(agent);
	if (!err)
		err = loop_open(agent);
	if (!err)
		*out = take(agent);
	return err;
}

int agent_open(struct agent **out, struct config *config, const struct module *const *modules,
	       bool on_trial)
{
	AUTO(agent_close) struct agent *agent = NULL;
	int err = agent_new(&agent, config, modules);

	if (err)
		return err;
	agent->on_trial = on_trial;
	err = open_core(agent);
	if (!err)
		err = open_modules(agent);
	if (err)
		return err;
	if (agent_every(agent, config_duration_ms(config, "repairInterval"), on_repair_interval,
			agent))
		return fail_errno(-ENOMEM, "cannot start");

	agent->core->opened = true;
	for (; *modules; modules++)
		if ((*modules)->start)
			(*modules)->start(agent);
	*out = take(agent);
	return 0;
}

void agent_close(struct agent *agent)
{
	struct agent_core *core = agent ? agent->core : NULL;

	if (core) {
		report_close(agent);
		api_close(take(agent->api));
		while (core->modules_opened) {
			const struct module *module = core->modules[--core->modules_opened];

			if (module->close && (module->check || !core->checking))
				module->close(agent);
		}
		reconcilers_free(agent);
		loop_close(agent);
		auto_close(&core->lock_fd);
		cJSON_Delete(core->running_config);
		free(core->node_name);
		free(core);
	}
	free(agent);
}
