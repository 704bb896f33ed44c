/* weft connections: the node's conntrack table. */
#include <string.h>

#include "tools/cli/cluster/cluster.h"

static void add_address(struct text_table *table, const cJSON *end)
{
	const char *address = json_string(end, "address", "");
	unsigned int port = json_number(end, "port", 0);

	if (!port)
		text_table_cell(table, "%s", address);
	else if (strchr(address, ':'))
		text_table_cell(table, "[%s]:%u", address, port);
	else
		text_table_cell(table, "%s:%u", address, port);
}

static void add_translation(struct text_table *table, const cJSON *before, const cJSON *after)
{
	add_address(table, cJSON_Compare(before, after, true) ? NULL : after);
}

static int add_row(const cJSON *connection, void *context)
{
	const cJSON *destination = json_get(connection, "destination");
	const cJSON *source = json_get(connection, "source");
	struct text_table *table = context;

	text_table_field(table, connection, "protocol");
	add_address(table, source);
	add_address(table, destination);
	add_translation(table, destination, json_get(connection, "translatedDestination"));
	add_translation(table, source, json_get(connection, "translatedSource"));
	text_table_cell(table, "%s>%s", json_string(connection, "from", ""),
			json_string(connection, "to", ""));
	text_table_field(table, connection, "state");
	text_table_cell(table, "%.0fs", json_number(connection, "ageSeconds", 0));
	text_table_cell(table, "%.0f/%.0f", json_number(connection, "bytes", 0),
			json_number(connection, "replyBytes", 0));
	return 0;
}

/* Prints each as it arrives, since a full table would not fit in memory as one JSON tree. */
static int print_item(const cJSON *connection, void *context)
{
	AUTO(free) char *text = cJSON_PrintUnformatted(connection);
	size_t *count = context;

	if (!text)
		return -ENOMEM;
	puts((*count)++ ? "," : "{\"connections\": [");
	text_print_json(stdout, text);
	return 0;
}

static int connections_run(struct cli *cli)
{
	AUTO(text_table_free) struct text_table *table = NULL;
	size_t count = 0;
	int error;

	if (cli->json) {
		error = cli_stream_json(cli, "/v1/connections", print_item, &count);
		if (!error)
			puts(count ? "\n]}" : "{\"connections\": []}");
		return error;
	}
	table = text_table_new(
		"PROTO\tSOURCE\tDESTINATION\tBACKEND\tSEEN AS\tPATH\tSTATE\tAGE\tBYTES");
	error = cli_stream_json(cli, "/v1/connections", add_row, table);
	return error ? error : text_table_print(table, stdout);
}

const struct command connections_command = {
	.name = "connections",
	.summary = "List the connections that the node tracks, with their translations",
	.run = connections_run,
	.run_cluster = cluster_forward,
};
