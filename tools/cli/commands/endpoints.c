/* weft endpoints: this node's pods. */

#include "tools/cli/cluster/cluster.h"
#include "weft/cni.h"

static void add_pod(struct text_table *table, const cJSON *item)
{
	const char *name = json_string(item, "name", "");

	if (name[0])
		text_table_cell(table, "%s/%s", json_string(item, "namespace", ""), name);
	else
		text_table_cell(table, "%.12s", json_string(item, "containerID", ""));
	text_table_field(table, item, "addresses");
	text_table_cell(table, "%s", json_string(item, "state", "unmanaged"));
}

static void add_details(struct text_table *table, const cJSON *item)
{
	bool ingress = json_bool(item, "ingressPolicy", false);
	bool egress = json_bool(item, "egressPolicy", false);
	double created = json_number(item, "created", 0);
	double age_s = (double)time(NULL) - created;
	char age[DURATION_TEXT_SIZE] = "";

	if (created > 0)
		text_format_duration(age, age_s > 0 ? (uint64_t)age_s * 1000 : 0);
	text_table_cell(table, "%s%s%s", ingress ? "ingress" : "", ingress && egress ? "," : "",
			egress ? "egress" : "");
	text_table_field(table, item, "hostInterface");
	text_table_cell(table, "%s", age);
}

static int print_endpoints(struct cli *cli, const cJSON *reply)
{
	static const char *const lists[] = { "endpoints", "unmanaged" };
	AUTO(text_table_free)
	struct text_table *table = text_table_new("POD\tADDRESSES\tSTATE\tPOLICY\tLINK\tAGE");
	const cJSON *item;

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		cJSON_ArrayForEach(item, json_get(reply, lists[i])) {
			add_pod(table, item);
			add_details(table, item);
		}
	}
	return text_table_print(table, stdout);
}

static int endpoints_run(struct cli *cli)
{
	return cli_show(cli, CNI_PATH_ENDPOINTS, print_endpoints);
}

const struct command endpoints_command = {
	.name = "endpoints",
	.summary = "List this node's pods and their links",
	.details =
		"POLICY names the directions in which a policy applies to the pod.\n"
		"A pod is unmanaged if an earlier CNI wired it, and disconnected if its address\n"
		"now belongs to another node. Delete such pods.\n",
	.run = endpoints_run,
	.run_cluster = cluster_forward,
};
