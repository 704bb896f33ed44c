/* weft map: who talks to whom, as a page that lays itself out, or as DOT. */
#include <math.h>
#include <string.h>

#include "lib/base/embed.h"
#include "lib/flow/aggregate/graph.h"
#include "tools/cli/flow/input.h"

EMBED(map_page, "tools/cli/commands/map/page.html");
EMBED(map_style, "tools/cli/commands/map/style.css");
EMBED(map_layout, "tools/cli/commands/map/layout.js");
EMBED(map_view, "tools/cli/commands/map/view.js");

static cJSON *map_to_json(struct flow_graph *graph, const struct flow_input *input)
{
	AUTO(cJSON_Delete) cJSON *map = cJSON_CreateObject();
	char time[FLOW_TIME_SIZE];

	if (graph->begin_ns) {
		cJSON_AddStringToObject(map, "from", flow_time_format(time, graph->begin_ns));
		cJSON_AddStringToObject(map, "to", flow_time_format(time, graph->end_ns));
	}
	cJSON_AddNumberToObject(map, "seconds", graph_seconds(graph));
	cJSON_AddNumberToObject(map, "lostEvents", (double)input->lost);
	cJSON_AddBoolToObject(map, "incomplete", input->incomplete || input->gap_count);
	return graph_to_json(graph, map) ? take(map) : NULL;
}

/* ---- HTML ---- */

/* With "<" escaped, no name can close the script element that holds the data. */
static void print_data(const char *json)
{
	for (; *json; json++) {
		if (*json == '<')
			fputs("\\u003c", stdout);
		else
			putchar(*json);
	}
}

static int print_html(const cJSON *map)
{
	AUTO(free) char *json = cJSON_PrintUnformatted(map);

	if (!json)
		return fail(-ENOMEM, "out of memory");
	printf("%s<style>\n%s</style>\n<script type=\"application/json\" id=\"data\">", map_page,
	       map_style);
	print_data(json);
	printf("</script>\n<script>\n%s\n%s</script>\n", map_layout, map_view);
	return 0;
}

/* ---- DOT ---- */

/* Graphviz reads escapes and character entities inside quotes. */
static void print_quoted(const char *text)
{
	for (; *text; text++) {
		if (*text == '"' || *text == '\\')
			putchar('\\');
		if (*text == '&')
			fputs("&amp;", stdout);
		else
			putchar(*text);
	}
}

static void print_attribute(const char *before, const char *text, const char *after)
{
	printf("%s\"", before);
	print_quoted(text);
	printf("\"%s", after);
}

static void print_dot_node(const cJSON *node)
{
	const char *namespace = json_string(node, "namespace", "");

	/* Graphviz merges subgraphs that have the same name. */
	if (*namespace) {
		fputs("  subgraph \"cluster_", stdout);
		print_quoted(namespace);
		print_attribute("\" { label=", namespace, ";");
	}
	print_attribute(*namespace ? " " : "  ", json_string(node, "id", ""), " ");
	print_attribute("[label=", json_string(node, "name", ""),
			*namespace ? "] }\n" : " shape=ellipse fillcolor=\"#f1f5f9\"]\n");
}

static void print_dot_edge(const cJSON *edge)
{
	const char *verdict = json_string(edge, "verdict", "");
	double rate = json_number(edge, "bytesPerSecond", 0);

	print_attribute("  ", json_string(edge, "source", ""), " -> ");
	print_attribute("", json_string(edge, "destination", ""), " [label=\"");
	print_quoted(json_string(edge, "port", ""));
	if (strcmp(verdict, "DROPPED") == 0) {
		printf("\\n%s\" color=\"#dc2626\" fontcolor=\"#dc2626\" style=dashed arrowhead=tee]\n",
		       json_string(edge, "reason", ""));
		return;
	}
	printf("\\n%s/s\" penwidth=%.1f%s]\n", bytes_text(rate), 1 + log10(1 + rate / 1000) / 2,
	       strcmp(verdict, "AUDIT") == 0 ? " color=\"#d97706\" style=dashed" : "");
}

static int print_dot(const cJSON *map)
{
	const cJSON *item;

	puts("digraph weft {\n"
	     "  graph [rankdir=LR fontname=Helvetica style=rounded color=\"#cbd5e1\"]\n"
	     "  node [shape=box style=\"rounded,filled\" fillcolor=\"#e0f2fe\" color=\"#64748b\" fontname=Helvetica]\n"
	     "  edge [color=\"#64748b\" fontname=Helvetica fontsize=9]");
	cJSON_ArrayForEach(item, json_get(map, "nodes"))
		print_dot_node(item);
	cJSON_ArrayForEach(item, json_get(map, "edges"))
		print_dot_edge(item);
	puts("}");
	return 0;
}

static int on_record(const struct input_record *record, void *graph)
{
	return graph_add(graph, &record->flow, record->node);
}

static int on_time(uint64_t time_ns, void *graph)
{
	graph_advance(graph, time_ns);
	return 0;
}

static int map_run(struct cli *cli)
{
	struct flow_graph graph = { .by_workload = true };
	struct flow_input input = { .default_range = "all",
				    .on_record = on_record,
				    .on_time = on_time,
				    .context = &graph };
	bool html = strcmp(cli->output, "html") == 0;
	AUTO(cJSON_Delete) cJSON *map = NULL;
	int result;

	if (html && isatty(STDOUT_FILENO))
		return cli_usage_error(cli, "the map is a web page: add > map.html");
	result = input_read(cli, &input);
	if (!result && !(map = map_to_json(&graph, &input)))
		result = fail(-ENOMEM, "out of memory");
	graph_destroy(&graph);
	if (!result)
		result = cli->json ? cli_print_json(map) : html ? print_html(map) : print_dot(map);
	return !result && input.incomplete ? CLI_FAILED : result;
}

static const struct cli_option options[] = { INPUT_OPTIONS{} };
static const char *const outputs[] = { "html", "dot", "json", NULL };

const struct command map_command = {
	.name = "map",
	.summary = "Draw which workloads talk to which, and what is denied",
	.details = "With no range, all the flows that are still held are drawn.\n\n"
		   "  kubectl weft map --for 5m > map.html\n"
		   "  weft map -n shop -o dot | dot -Tsvg > shop.svg",
	.options = options,
	.outputs = outputs,
	.run = map_run,
	.run_cluster = map_run,
};
