/*
 * weftd --check: what a new agent can prove while the old one goes on running. It takes no lock,
 * opens no port, and changes nothing on the node.
 */
#include <errno.h>
#include <event2/event.h>
#include <string.h>

#include "agent/core/internal.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define ASK_TIMEOUT_MS 5000
#define ASK_PATIENCE_MS 10000
#define ASK_PAUSE_US 200000
#define CONDITIONS_WAIT_MS 120000

#define CLUSTER_WIDE_ADVICE                                                                  \
	"nodes that disagree on it cannot reach each other's pods. Undo the change, or see " \
	"\"Settings that every node must share\" in docs/guides/upgrade.md"

/* The agent may be restarting. One that stays silent has no say, because it needs replacing. */
static void ask_running_agent(struct agent *agent)
{
	AUTO(free) char *path = text_printf("%s/" SOCKET_NAME, agent->run_dir);
	const struct http_request request = { .socket_path = path,
					      .target = "/v1/config",
					      .timeout_ms = ASK_TIMEOUT_MS };
	uint64_t deadline_ms = monotonic_ms() + ASK_PATIENCE_MS;

	for (; path && monotonic_ms() < deadline_ms; usleep(ASK_PAUSE_US)) {
		AUTO(free) struct http_reply *reply = NULL;

		if (!http_call(&request, &reply) && reply->status == 200 &&
		    !json_parse(&agent->core->running_config, reply->body, reply->size, NULL))
			return;
	}
	log_warn("no agent answers in %s, so there are no settings to compare", agent->run_dir);
}

static bool list_has(const cJSON *list, const cJSON *wanted)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, list)
		if (cJSON_Compare(item, wanted, true))
			return true;
	return false;
}

/* A list may gain items. */
static bool is_kept(const cJSON *old, const cJSON *new)
{
	const cJSON *item;

	if (!cJSON_IsArray(old))
		return cJSON_Compare(old, new, true);
	cJSON_ArrayForEach(item, old)
		if (!list_has(new, item))
			return false;
	return true;
}

static int refuse_change(const char *key, const cJSON *old, const cJSON *new, const char *advice)
{
	AUTO(free) char *before = cJSON_PrintUnformatted(old);
	AUTO(free) char *after = cJSON_PrintUnformatted(new);

	return fail(-EDOM, "%s cannot change from %s to %s in this rollout: %s", key, before ?: "?",
		    after ?: "?", advice);
}

int agent_require_unchanged(const struct agent *agent, const char *key, const char *advice)
{
	AUTO(cJSON_Delete) cJSON *settings = config_to_json(agent->config);
	const cJSON *old = cJSON_GetObjectItemCaseSensitive(agent->core->running_config, key);
	const cJSON *new = cJSON_GetObjectItemCaseSensitive(settings, key);

	if (!new)
		return fail_errno(-ENOMEM, "cannot compare %s", key);
	return !old || is_kept(old, new) ? 0 : refuse_change(key, old, new, advice);
}

const cJSON *agent_running_settings(const struct agent *agent)
{
	return agent->core->running_config;
}

static int compare_keys(const struct agent *agent, const struct config_key *key)
{
	int err = 0;

	for (; !err && key && key->name; key++)
		if (key->cluster_wide)
			err = agent_require_unchanged(agent, key->name, CLUSTER_WIDE_ADVICE);
	return err;
}

static int compare_settings(struct agent *agent)
{
	const struct module *const *module = agent->core->modules;
	int err = compare_keys(agent, agent_keys);

	if (!err)
		err = agent_require_unchanged(agent, "nodeName",
					      "the node's pods would lose their addresses");
	/* The VNet routes its subnets whatever podCIDRs says, so with it they may come and go. */
	if (!err && agent->ipam_mode == IPAM_OVERLAY)
		err = agent_require_unchanged(agent, "podCIDRs", CLUSTER_WIDE_ADVICE);
	for (; !err && *module; module++)
		err = compare_keys(agent, (*module)->keys);
	return err;
}

static int check_modules(struct agent *agent)
{
	struct agent_core *core = agent->core;

	while (core->modules[core->modules_opened]) {
		const struct module *module = core->modules[core->modules_opened++];
		int err = module->check ? module->check(agent) : 0;

		if (err && !*log_last_error())
			log_errno(err, "cannot check the %s module", module->name);
		if (err)
			return err;
	}
	return 0;
}

static void give_up(void *agent)
{
	agent_stop(agent, -ETIMEDOUT);
}

static int await_conditions(struct agent *agent)
{
	const struct condition *unmet;

	if (agent_every(agent, CONDITIONS_WAIT_MS, give_up, agent))
		return fail_errno(-ENOMEM, "cannot wait for the cluster");
	while ((unmet = first_unmet(agent))) {
		if (agent->core->stopped || event_base_loop(agent->base, EVLOOP_ONCE) < 0)
			return fail(-ETIMEDOUT, "%s", unmet->reason);
	}
	return 0;
}

int agent_check(struct config *config, const struct module *const *modules)
{
	AUTO(agent_close) struct agent *agent = NULL;
	int err = agent_new(&agent, config, modules);

	if (err)
		return err;
	agent->core->checking = true;
	ask_running_agent(agent);
	err = compare_settings(agent);
	if (!err)
		err = report_check(agent);
	if (!err)
		err = check_modules(agent);
	if (!err)
		err = await_conditions(agent);
	if (!err)
		log_info("weftd %s has passed its check", WEFT_VERSION);
	return err;
}
