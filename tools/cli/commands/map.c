/* weft map: who talks to whom, as a page that lays itself out, or as DOT. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/flow/aggregate/graph.h"

/* The files beside this one become strings. mk/flow.mk lists them for make. */
#define EMBED(name, path)                                                                        \
	__asm__(".pushsection .rodata\n" #name ":\n.incbin \"" path "\"\n.byte 0\n.popsection"); \
	extern const char name[] __attribute__((visibility("hidden")))

EMBED(map_page, "tools/cli/commands/map/page.html");
EMBED(map_style, "tools/cli/commands/map/style.css");
EMBED(map_layout, "tools/cli/commands/map/layout.js");
EMBED(map_view, "tools/cli/commands/map/view.js");

static bool is_drawn(const struct edge *edge)
{
	return edge->key.kind != EDGE_DNS_FAILURE && edge_is_live(edge);
}

static const char *kind_of(const struct party *party)
{
	if (party->kind == NAME_POD)
		return *party->name->workload_kind ? party->name->workload_kind : "Pod";
	if (party->kind == NAME_WORLD)
		return "Outside";
	return party->kind == NAME_SERVICE ? "Service" : "Node";
}

static void add_party(cJSON *list, const struct party *party, bool *added)
{
	cJSON *json;

	if (added[party->index])
		return;
	added[party->index] = true;
	json = cJSON_CreateObject();
	cJSON_AddStringToObject(json, "id", party->id);
	cJSON_AddStringToObject(json, "name", party->label);
	cJSON_AddStringToObject(json, "namespace", party->name ? party->name->namespace : "");
	cJSON_AddStringToObject(json, "kind", kind_of(party));
	cJSON_AddItemToArray(list, json);
}

static cJSON *map_to_json(const struct tally *tally, const struct feed *feed)
{
	AUTO(free) bool *added = calloc(tally->party_count + 1, sizeof(*added));
	AUTO(cJSON_Delete) cJSON *map = cJSON_CreateObject();
	char time[FLOW_TIME_SIZE];
	cJSON *nodes, *edges;

	if (tally->begin_ns) {
		cJSON_AddStringToObject(map, "from", flow_time_format(time, tally->begin_ns));
		cJSON_AddStringToObject(map, "to", flow_time_format(time, tally->end_ns));
	}
	cJSON_AddNumberToObject(map, "seconds", tally_seconds(tally));
	cJSON_AddNumberToObject(map, "lostEvents", (double)feed->lost);
	cJSON_AddBoolToObject(map, "incomplete", feed->incomplete);
	nodes = cJSON_AddArrayToObject(map, "nodes");
	edges = cJSON_AddArrayToObject(map, "edges");
	if (!added || !nodes || !edges)
		return NULL;
	for (const struct edge *edge = tally->edges; edge; edge = edge->hh.next) {
		if (!is_drawn(edge))
			continue;
		add_party(nodes, edge->key.source, added);
		add_party(nodes, edge->key.destination, added);
		cJSON_AddItemToArray(edges, edge_to_json(edge, tally_seconds(tally)));
	}
	return take(map);
}

/* ---- HTML ---- */

/* Without "<", no name can end the script element that holds the data. */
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

	/* Subgraphs of one name are one subgraph. */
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

static int on_time(uint64_t time_ns, void *tally)
{
	tally_advance(tally, time_ns);
	return 0;
}

static int map_run(struct cli *cli)
{
	struct tally tally = { .by_workload = true };
	struct feed feed = {
		.fallback = "all", .on_record = tally_add, .on_time = on_time, .context = &tally
	};
	bool html = strcmp(cli->output, "html") == 0;
	AUTO(cJSON_Delete) cJSON *map = NULL;
	int result;

	if (html && isatty(STDOUT_FILENO))
		return cli_usage_error(cli, "the map is a web page: add > map.html");
	result = feed_run(cli, &feed);
	if (!result && !(map = map_to_json(&tally, &feed)))
		result = fail(-ENOMEM, "out of memory");
	tally_destroy(&tally);
	if (!result)
		result = cli->json ? cli_print_json(map) : html ? print_html(map) : print_dot(map);
	return result ?: feed.incomplete ? CLI_FAILED : CLI_OK;
}

static const struct cli_option options[] = { FEED_OPTIONS{} };
static const char *const outputs[] = { "html", "dot", "json", NULL };

COMMAND(map, .name = "map", .summary = "Draw which workloads talk to which, and what is denied",
	.details = "With no range, all the flows that are still held are drawn.\n\n"
		   "  kubectl weft map --for 5m > map.html\n"
		   "  weft map -n shop -o dot | dot -Tsvg > shop.svg",
	.options = options, .outputs = outputs, .whole_cluster = true, .run = map_run);
