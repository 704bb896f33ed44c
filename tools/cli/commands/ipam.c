/* weft ipam: this node's address blocks. */

#include "tools/cli/cluster/cluster.h"

static int print_ipam(struct cli *cli, const cJSON *reply)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("BLOCK\tSOURCE\tUSED\tCAPACITY");
	const cJSON *item;
	int err;

	cJSON_ArrayForEach(item, json_get(reply, "blocks")) {
		text_table_field(table, item, "cidr");
		text_table_field(table, reply, "source");
		text_table_field(table, item, "used");
		text_table_field(table, item, "capacity");
	}
	err = text_table_print(table, stdout);
	cJSON_ArrayForEach(item, json_get(reply, "problems"))
		cli_print_line("Problem: %s", json_string(item, "", ""));
	return err;
}

static int ipam_run(struct cli *cli)
{
	return cli_show(cli, "/v1/ipam", print_ipam);
}

const struct command ipam_command = {
	.name = "ipam",
	.summary = "Show this node's address blocks and how full they are",
	.run = ipam_run,
	.run_cluster = cluster_forward,
};
