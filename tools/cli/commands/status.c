/* weft status: one agent in detail. tools/cli/cluster/status.c has the view of every node. */
#include <string.h>

#include "tools/cli/cluster/status.h"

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
	const cJSON *item, *note;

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

	cJSON_ArrayForEach(item, json_get(status, "modules"))
		cJSON_ArrayForEach(note, json_get(item, "notes"))
			print_row("note", json_string(note, "", ""));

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

static const struct cli_option options[] = {
	{ "wait", 0, "DURATION", "Wait this long for the agent to be ready" },
	{},
};

const struct command status_command = {
	.name = "status",
	.summary = "Show whether the agent is ready, and what it holds",
	.details =
		"The exit status is 0 only if the agent is ready; with kubectl weft, every node.",
	.options = options,
	.run = status_run,
	.run_cluster = cluster_status,
};
