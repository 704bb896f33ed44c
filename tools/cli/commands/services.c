/* weft services: the frontends and backends in this node's Service tables. */
#include <string.h>

#include "lib/base/addr.h"
#include "tools/cli/cluster/cluster.h"

/* How many the list of all Services shows. Naming one Service shows all of its backends. */
#define BACKENDS_SHOWN 3

static void frontend_cell(struct text_table *table, const cJSON *frontend)
{
	const char *address = json_string(frontend, "address", "");
	bool v6 = strchr(address, ':');

	text_table_cell(table, "%s%s%s:%.0f/%s", v6 ? "[" : "", address, v6 ? "]" : "",
			json_number(frontend, "port", 0), json_string(frontend, "protocol", ""));
}

static void backends_cell(struct text_table *table, const cJSON *frontend, bool all)
{
	const cJSON *backends = json_get(frontend, "backends");
	char text[BACKENDS_SHOWN * (ADDR_PORT_TEXT_SIZE + 1)] = "";
	int count = cJSON_GetArraySize(backends);

	if (all || count <= BACKENDS_SHOWN) {
		text_table_field(table, frontend, "backends");
		return;
	}
	for (int i = 0; i < BACKENDS_SHOWN; i++)
		text_append(text, sizeof(text), "%s%s", i ? "," : "",
			    cJSON_GetStringValue(cJSON_GetArrayItem(backends, i)) ?: "");
	text_table_cell(table, "%s and %d more", text, count - BACKENDS_SHOWN);
}

static void options_cell(struct text_table *table, const cJSON *frontend)
{
	double affinity = json_number(frontend, "affinitySeconds", 0);
	int ranges = cJSON_GetArraySize(json_get(frontend, "sourceRanges"));
	char all[100] = "";

	if (json_bool(frontend, "keepsSource", false))
		text_append(all, sizeof(all), ",local=%d",
			    cJSON_GetArraySize(json_get(frontend, "externalBackends")));
	if (affinity > 0)
		text_append(all, sizeof(all), ",affinity=%.0fs", affinity);
	if (ranges)
		text_append(all, sizeof(all), ",sourceRanges=%d", ranges);

	if (json_bool(frontend, "programmed", false))
		text_table_cell(table, "%s", all + (all[0] == ','));
	else
		text_table_cell(table, "not programmed");
}

static int print_services(struct cli *cli, const cJSON *reply)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("NAME\tTYPE\tFRONTEND\tOPTIONS\tBACKENDS");
	const cJSON *services = json_get(reply, "services"), *service, *frontend;

	if (cli->arg_count && !cJSON_GetArraySize(services))
		return fail(-ENOENT, "this node translates no Service or hostPort named %s",
			    cli->args[0]);

	cJSON_ArrayForEach(service, services) {
		cJSON_ArrayForEach(frontend, json_get(service, "frontends")) {
			text_table_cell(table, "%s/%s", json_string(service, "namespace", ""),
					json_string(service, "name", ""));
			text_table_field(table, frontend, "type");
			frontend_cell(table, frontend);
			options_cell(table, frontend);
			backends_cell(table, frontend, cli->arg_count);
		}
	}
	if (text_table_print(table, stdout))
		return fail_errno(-ENOMEM, "cannot print the Services");

	cJSON_ArrayForEach(service, services) {
		if (json_get(service, "problem"))
			cli_print_line("%s/%s: %s", json_string(service, "namespace", ""),
				       json_string(service, "name", ""),
				       json_string(service, "problem", ""));
	}
	return CLI_OK;
}

static int services_run(struct cli *cli)
{
	AUTO(free) char *given = NULL;
	AUTO(free) char *namespace = NULL;
	AUTO(free) char *name = NULL;
	AUTO(free) char *path = NULL;
	const char *slash;

	if (!cli->arg_count)
		return cli_show(cli, "/v1/services", print_services);

	slash = strchr(cli->args[0], '/');
	if (!slash || slash == cli->args[0] || !slash[1])
		return cli_usage_error(cli, "\"%s\" is not NAMESPACE/NAME", cli->args[0]);

	given = strndup(cli->args[0], slash - cli->args[0]);
	namespace = given ? text_url_encode(given) : NULL;
	name = text_url_encode(slash + 1);
	if (namespace && name)
		path = text_printf("/v1/services?namespace=%s&name=%s", namespace, name);
	if (!path)
		return fail_errno(-ENOMEM, "cannot ask for the Service");
	return cli_show(cli, path, print_services);
}

const struct command services_command = {
	.name = "services",
	.usage = "[NAMESPACE/NAME]",
	.max_args = 1,
	.summary = "List the Services and hostPorts that this node translates",
	.details = "BACKENDS are those of this node's pods and host. With local=N, outside clients "
		   "go only to\nthe N backends on this node, and keep their address.",
	.run = services_run,
	.run_cluster = cluster_forward,
};
