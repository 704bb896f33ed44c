/* weft doctor: runs the checks, adds the agent's own problems, and prints the findings. */
#include "tools/node/doctor/doctor.h"

#include <string.h>

static void check_readiness(cJSON *findings, const cJSON *status)
{
	const cJSON *condition;

	if (json_bool(status, "ready", false))
		finding_ok(findings, "agent", "weftd %s is ready",
			   json_string(status, "version", "?"));

	cJSON_ArrayForEach(condition, json_get(status, "conditions"))
		if (!json_bool(condition, "ready", false))
			finding_failed(findings, "agent",
				       "If this lasts, see the other failures and the agent's log.",
				       "not ready: waiting for %s: %s",
				       json_string(condition, "name", "?"),
				       json_string(condition, "reason", ""));
}

/* Adds the problems that one module reports, and returns how many there are. */
static size_t add_problems(cJSON *findings, const cJSON *status, const char *module)
{
	const cJSON *problem;
	size_t count = 0;

	cJSON_ArrayForEach(problem, json_get(status, "problems")) {
		if (strcmp(json_string(problem, "module", ""), module) != 0)
			continue;
		finding_failed(findings, module, json_string(problem, "remedy", ""), "%s",
			       json_string(problem, "message", ""));
		count++;
	}
	return count;
}

/* Each of the agent's modules watches its own attachments, watches or tables. */
static void check_modules(cJSON *findings, const cJSON *status)
{
	const cJSON *module;

	add_problems(findings, status, "agent");
	cJSON_ArrayForEach(module, json_get(status, "modules"))
		if (module->string && !add_problems(findings, status, module->string))
			finding_ok(findings, module->string, "%s",
				   json_string(module, "summary", "no problem"));
}

/* Below this size, the replicas cost more than the load that they would take off the server. */
#define RELAY_PAYS_FROM_NODES 100

static void check_api_load(cJSON *findings, const cJSON *status)
{
	const cJSON *cluster = json_get(status, "modules.cluster");
	double nodes = json_number(cluster, "objects.nodes", 0);

	if (nodes >= RELAY_PAYS_FROM_NODES && json_get(cluster, "apiServer") &&
	    !json_get(cluster, "relay"))
		finding_add(findings, "advice", "api-load",
			    "Set the Helm value apiRelay.enabled, and the server sends each change "
			    "to the relay's replicas only.",
			    "the API server sends every change to each of %.0f agents", nodes);
}

static void check_node(struct cli *cli, cJSON *findings)
{
	AUTO(cJSON_Delete) cJSON *status = NULL;
	AUTO(cJSON_Delete) cJSON *config = NULL;
	AUTO(cJSON_Delete) cJSON *nodes = NULL;
	int err = cli_get(cli, "/v1/status", &status);

	if (!err)
		err = cli_get(cli, "/v1/config", &config);
	if (!err)
		err = cli_get(cli, "/v1/nodes", &nodes);
	check_host(findings, config);
	if (err) {
		const char *remedy = "No pod can start and no change takes effect. Read the log of "
				     "the node's weft pod.";

		finding_failed(findings, "agent", err == -EACCES ? "Run this as root." : remedy,
			       "%s", log_last_error());
		check_attachments(findings);
		return;
	}
	check_readiness(findings, status);
	check_modules(findings, status);
	check_api_load(findings, status);
	check_firewall(findings, config);
	check_peers(findings, status, nodes);
}

int doctor_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *report = cJSON_CreateObject();
	cJSON *findings = cJSON_AddArrayToObject(report, "checks");
	size_t failures;

	if (cli->arg_count && !cli_flag(cli, "bundle"))
		return cli_usage_error(cli, "unexpected argument \"%s\"", cli->args[0]);
	if (!findings)
		return fail(-ENOMEM, "out of memory");

	check_kernel(findings);
	if (cli_flag(cli, "preflight"))
		check_programs_load(findings);
	else
		check_node(cli, findings);

	failures = findings_count_failures(findings);
	cJSON_AddBoolToObject(report, "healthy", !failures);

	if (cli_flag(cli, "bundle"))
		return bundle_write(cli, report);
	if (!cli->json)
		findings_print_report(findings);
	else if (cli_print_json(report))
		return CLI_FAILED;
	return failures ? CLI_FAILED : CLI_OK;
}
