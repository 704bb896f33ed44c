/* weft map: who talks to whom, as a page that lays itself out, or as DOT. */
#include <math.h>
#include <string.h>

#include "tools/cli/map/page.h"

#define TOTALS_BUDGET (256 << 20)

static int print_html(const cJSON *map)
{
	AUTO(free) char *page = map_page(map, NULL);

	if (!page)
		return fail(-ENOMEM, "out of memory");
	fputs(page, stdout);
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

struct drawing {
	struct flow_graph graph;
	struct totals totals;
};

static int on_record(const struct input_record *record, void *context)
{
	struct drawing *drawing = context;

	return record->in_totals ? 0 : graph_add(&drawing->graph, &record->flow, record->node);
}

static int on_time(uint64_t time_ns, void *context)
{
	graph_advance(&((struct drawing *)context)->graph, time_ns);
	return 0;
}

static int on_span(const struct totals_span *span, const char *node, void *context)
{
	totals_merge_span(&((struct drawing *)context)->totals, span);
	return 0;
}

static int on_total(const struct total *total, const char *node, void *context)
{
	totals_merge(&((struct drawing *)context)->totals, total);
	return 0;
}

static int map_run(struct cli *cli)
{
	struct drawing drawing = { .graph.by_workload = true, .totals.budget = TOTALS_BUDGET };
	struct flow_input input = { .default_range = "all=totals",
				    .on_record = on_record,
				    .on_time = on_time,
				    .on_span = on_span,
				    .on_total = on_total,
				    .context = &drawing };
	bool html = strcmp(cli->output, "html") == 0;
	AUTO(cJSON_Delete) cJSON *map = NULL;
	int result;

	if (html && isatty(STDOUT_FILENO))
		return cli_usage_error(cli, "the map is a web page: add > map.html");
	result = input_read(cli, &input);
	if (!result && !(map = map_to_json(&drawing.graph, &drawing.totals, &input)))
		result = -ENOMEM;
	graph_destroy(&drawing.graph);
	totals_destroy(&drawing.totals);
	if (!result)
		result = cli->json ? cli_print_json(map) : html ? print_html(map) : print_dot(map);
	return !result && input.incomplete ? CLI_FAILED : result;
}

static const struct cli_option options[] = { INPUT_OPTIONS{} };
static const char *const outputs[] = { "html", "dot", "json", NULL };

const struct command map_command = {
	.name = "map",
	.summary = "Draw which workloads talk to which, and what is denied",
	.details = "With no range, the agents' totals of the last day are drawn.\n\n"
		   "  kubectl weft map --for 5m > map.html\n"
		   "  weft map -n shop -o dot | dot -Tsvg > shop.svg",
	.options = options,
	.outputs = outputs,
	.run = map_run,
	.run_cluster = map_run,
};
