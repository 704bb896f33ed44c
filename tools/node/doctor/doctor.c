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
	check_firewall(findings, config);
	check_peers(findings, status, nodes);
}

static bool is_failure(const cJSON *finding)
{
	return strcmp(json_string(finding, "result", ""), "failed") == 0;
}

static void print_findings(const cJSON *findings, size_t failures)
{
	const cJSON *finding;

	cJSON_ArrayForEach(finding, findings) {
		cli_print_line("%-8s %-11s %s",
			       is_failure(finding) ? "FAILED" : json_string(finding, "result", ""),
			       json_string(finding, "name", ""),
			       json_string(finding, "message", ""));
		if (*json_string(finding, "remedy", ""))
			cli_print_line("%-20s %s", "", json_string(finding, "remedy", ""));
	}
	if (failures)
		printf("\n%zu of %d checks failed.\n", failures, cJSON_GetArraySize(findings));
	else
		puts("\nNo check failed.");
}

static const char *bundle_path(const struct cli *cli, char *out, size_t size)
{
	time_t now = time(NULL);

	if (cli->arg_count)
		return cli->args[0];
	strftime(out, size, "weft-bundle-%Y%m%dT%H%M%SZ.tar.gz", gmtime_r(&now, &(struct tm){}));
	return out;
}

int doctor_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *report = cJSON_CreateObject();
	cJSON *findings = cJSON_AddArrayToObject(report, "checks");
	const cJSON *finding;
	size_t failures = 0;
	char name[64];

	if (cli->arg_count && !cli_flag(cli, "bundle"))
		return cli_usage_error(cli, "unexpected argument \"%s\"", cli->args[0]);
	if (!findings)
		return fail(-ENOMEM, "out of memory");

	check_kernel(findings);
	if (cli_flag(cli, "preflight"))
		check_programs_load(findings);
	else
		check_node(cli, findings);

	cJSON_ArrayForEach(finding, findings)
		failures += is_failure(finding);
	cJSON_AddBoolToObject(report, "healthy", !failures);

	if (cli_flag(cli, "bundle"))
		return bundle_write(cli, bundle_path(cli, name, sizeof(name)), report);
	if (!cli->json)
		print_findings(findings, failures);
	else if (cli_print_json(report))
		return CLI_FAILED;
	return failures ? CLI_FAILED : CLI_OK;
}
