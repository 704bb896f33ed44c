/* weft fqdn: the addresses that pods have learned from DNS, which rules by name can allow. */
#include <string.h>

#include "tools/cli/cluster/cluster.h"

static int add_pod(const cJSON *pod, void *context)
{
	cJSON *records = context;
	const cJSON *record;

	if (json_get(pod, "error"))
		return fail(-EIO, "cannot read the names of %s: %s", json_string(pod, "pod", ""),
			    json_string(pod, "error", ""));
	cJSON_ArrayForEach(record, json_get(pod, "records")) {
		cJSON *copy = cJSON_Duplicate(record, true);

		if (!cJSON_AddStringToObject(copy, "pod", json_string(pod, "pod", "")) ||
		    !cJSON_AddItemToArray(records, copy)) {
			cJSON_Delete(copy);
			return fail(-ENOMEM, "out of memory");
		}
	}
	return 0;
}

static int print_records(const cJSON *records)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("POD\tNAME\tADDRESS\tEXPIRES\tTRUST");
	const cJSON *record;

	cJSON_ArrayForEach(record, records) {
		char left[DURATION_TEXT_SIZE];

		text_format_duration(left,
				     (uint64_t)json_number(record, "expiresInSeconds", 0) * 1000);
		text_table_field(table, record, "pod");
		text_table_field(table, record, "name");
		text_table_field(table, record, "address");
		text_table_cell(table, "%s", left);
		text_table_field(table, record, "trust");
	}
	return text_table_print(table, stdout);
}

static int fqdn_run(struct cli *cli)
{
	AUTO(free) char *pod = text_url_encode(cli->arg_count ? cli->args[0] : "");
	AUTO(free) char *path = pod ? text_printf("/v1/fqdn%s%s", *pod ? "?pod=" : "", pod) : NULL;
	AUTO(cJSON_Delete) cJSON *reply = cJSON_CreateObject();
	cJSON *records = cJSON_AddArrayToObject(reply, "records");
	int error;

	if (cli->arg_count && !strchr(cli->args[0], '/'))
		return cli_usage_error(cli, "\"%s\": expected a pod's NAMESPACE/NAME",
				       cli->args[0]);
	if (!path || !records)
		return fail(-ENOMEM, "out of memory");
	error = cli_stream_json(cli, path, add_pod, records);
	if (error)
		return error;
	return cli->json ? cli_print_json(reply) : print_records(records);
}

static int fqdn_run_cluster(struct cli *cli)
{
	return cli->arg_count ? cluster_forward_near(cli, cli->args[0]) : cluster_forward(cli);
}

const struct command fqdn_command = {
	.name = "fqdn",
	.summary = "List the addresses that pods have learned from DNS",
	.usage = "[NAMESPACE/POD]",
	.details =
		"A rule by name allows a pod only the addresses that are listed for it here.\n"
		"EXPIRES counts the TTL and policy.names.grace. TRUST is namespace if only a\n"
		"namespace's policy names the resolver: such a record opens no cluster-wide rule.\n",
	.max_args = 1,
	.run = fqdn_run,
	.run_cluster = fqdn_run_cluster,
};
