/* weft status: one agent in detail, or through kubectl a line for every node. */
#include <string.h>

#include "tools/cli/cluster/exec.h"

#define POLL_MS 100
#define POLL_TIMEOUT_MS 5000

/* Logs nothing: during --wait, an agent that has not started is no error. */
static bool agent_reports_ready(const struct cli *cli)
{
	AUTO(free) struct http_reply *reply = NULL;
	AUTO(cJSON_Delete) cJSON *status = NULL;

	return cli_try(cli, "/v1/status", NULL, POLL_TIMEOUT_MS, &reply) == 0 &&
	       json_parse(&status, reply->body, reply->size, NULL) == 0 &&
	       json_bool(status, "ready", false);
}

static void print_row(const char *name, const char *text)
{
	char label[64];

	snprintf(label, sizeof(label), "%.60s:", name);
	cli_print_line("%-12s %s", label, text);
}

static void print_status(const cJSON *status)
{
	char uptime[DURATION_TEXT_SIZE];
	const cJSON *item;

	text_format_duration(uptime, (uint64_t)json_number(status, "uptimeSeconds", 0) * 1000);
	cli_print_line("%s is %s (weftd %s, up %s)", json_string(status, "node", "?"),
		       json_bool(status, "ready", false) ? "ready" : "NOT READY",
		       json_string(status, "version", "?"), uptime);
	cJSON_ArrayForEach(item, json_get(status, "conditions"))
		if (!json_bool(item, "ready", false))
			cli_print_line("  waiting for %s: %s", json_string(item, "name", "?"),
				       json_string(item, "reason", ""));

	putchar('\n');
	cJSON_ArrayForEach(item, json_get(status, "modules"))
		if (item->string && json_string(item, "summary", NULL))
			print_row(item->string, json_string(item, "summary", ""));

	if (cJSON_GetArraySize(json_get(status, "problems")))
		puts("\nProblems (weft doctor says what to do):");
	cJSON_ArrayForEach(item, json_get(status, "problems"))
		cli_print_line("  %s: %s", json_string(item, "module", "?"),
			       json_string(item, "message", ""));
}

static int status_run(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *status = NULL;
	const char *wait = cli_value(cli, "wait");
	uint64_t start = monotonic_ms(), wait_ms = 0;
	int err;

	if (wait && text_parse_duration(wait, &wait_ms))
		return cli_usage_error(cli, "--wait: expected a duration such as 60s, not \"%s\"",
				       wait);
	while (monotonic_ms() - start < wait_ms && !agent_reports_ready(cli))
		usleep(POLL_MS * 1000);

	err = cli_get(cli, "/v1/status", &status);
	if (err)
		return err;

	if (cli->json)
		err = cli_print_json(status);
	else
		print_status(status);
	return !err && json_bool(status, "ready", false) ? CLI_OK : CLI_FAILED;
}

/* ---- kubectl weft status ---- */

static cJSON *status_of(struct remote_node *node)
{
	size_t size = evbuffer_get_length(node->out);
	cJSON *status = NULL;

	if (size && !json_parse(&status, (char *)evbuffer_pullup(node->out, -1), size, NULL))
		return status;
	status = cJSON_CreateObject();
	cJSON_AddStringToObject(status, "node", node->name);
	cJSON_AddFalseToObject(status, "ready");
	cJSON_AddStringToObject(status, "error", remote_failure(node));
	return status;
}

static void add_status_row(struct text_table *table, const cJSON *status)
{
	const cJSON *problems = json_get(status, "problems"), *condition;
	const char *error = json_string(status, "error", NULL);
	const char *note = json_string(cJSON_GetArrayItem(problems, 0), "message", "");
	char uptime[DURATION_TEXT_SIZE];

	cJSON_ArrayForEach(condition, json_get(status, "conditions"))
		if (!json_bool(condition, "ready", false))
			note = json_string(condition, "reason", "");
	text_format_duration(uptime, (uint64_t)json_number(status, "uptimeSeconds", 0) * 1000);
	text_table_field(table, status, "node");
	text_table_cell(table, "%s",
			error				    ? "NO ANSWER"
			: json_bool(status, "ready", false) ? "ready"
							    : "NOT READY");
	text_table_field(table, status, "version");
	text_table_cell(table, "%s", error ? "" : uptime);
	text_table_cell(table, "%d", cJSON_GetArraySize(problems));
	text_table_cell(table, "%s", error ?: note);
}

static int status_run_cluster(struct cli *cli)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("NODE\tSTATE\tVERSION\tUP\tPROBLEMS\tNOTE");
	AUTO(cJSON_Delete) cJSON *all = cJSON_CreateObject();
	AUTO(remote_close) struct remote *remote = NULL;
	cJSON *nodes = cJSON_AddArrayToObject(all, "nodes");
	size_t ready = 0;
	int error;

	if (cli_flag(cli, "wait"))
		return cli_usage_error(cli, "--wait is for one node; use kubectl rollout status");
	error = remote_open(&remote, cli, true);
	if (!error)
		error = remote_get(remote, "/v1/status");
	if (error)
		return error;
	for (size_t i = 0; i < remote->count; i++) {
		cJSON *status = status_of(&remote->nodes[i]);

		ready += json_bool(status, "ready", false);
		add_status_row(table, status);
		if (!cJSON_AddItemToArray(nodes, status))
			cJSON_Delete(status);
	}
	cJSON_AddBoolToObject(all, "ready", ready == remote->count);
	error = cli->json ? cli_print_json(all) : text_table_print(table, stdout);
	if (!cli->json)
		printf("\n%zu of %zu nodes are ready\n", ready, remote->count);
	return !error && ready == remote->count ? CLI_OK : CLI_FAILED;
}

static const struct cli_option options[] = {
	{ "wait", 0, "DURATION", "Wait this long for the agent to be ready" },
	{},
};

const struct command status_command = {
	.name = "status",
	.summary = "Show whether the agent is ready, and what it holds",
	.details = "The exit status is 0 only if the agent is ready.",
	.options = options,
	.run = status_run,
	.run_cluster = status_run_cluster,
};
