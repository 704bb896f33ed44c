/* weft nodes: the other nodes, as this one routes to them. */
#include "tools/cli/cluster/cluster.h"

static int print_nodes(struct cli *cli, const cJSON *reply)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("NAME\tADDRESSES\tBLOCKS\tZONE\tSTATE");
	const cJSON *node;

	cJSON_ArrayForEach(node, json_get(reply, "nodes")) {
		const char *state = json_bool(node, "local", false) ? "this node" : "routed";

		text_table_field(table, node, "name");
		text_table_field(table, node, "addresses");
		text_table_field(table, node, "blocks");
		text_table_field(table, node, "zone");
		text_table_cell(table, "%s", json_string(node, "problem", state));
	}
	return text_table_print(table, stdout);
}

static int nodes_run(struct cli *cli)
{
	return cli_show(cli, "/v1/nodes", print_nodes);
}

const struct command nodes_command = {
	.name = "nodes",
	.summary = "List the nodes, with their addresses and pod blocks",
	.run = nodes_run,
	.run_cluster = cluster_forward,
};
