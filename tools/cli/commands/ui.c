/*
 * weft ui: the live service map. It starts from the agents' totals and adds their records as they
 * come. The page asks for the sums once a second, so its work does not grow with the rate of flows.
 */
#include <netinet/in.h>
#include <string.h>

#include "lib/base/addr.h"
#include "tools/cli/cluster/exec.h"
#include "tools/cli/map/page.h"
#include "tools/cli/ui/rows.h"
#include "tools/cli/ui/server.h"
#include "tools/cli/ui/verdict.h"

#define TOTALS_BUDGET (32 << 20)
#define SERVE_PERIOD_MS 20

struct ui {
	struct cli *cli;
	struct flow_input input;
	struct ui_server server;
	struct event_base *own_base; /* with one agent, whose stream has no event loop */
	uint64_t served_ms;
	bool announced;
	char node[256]; /* that agent's */

	struct totals totals;
	struct flow_graph graph; /* as the page last got it */
	struct rows rows;
};

/* ---- What the page asks for ---- */

static void add_node(cJSON *list, const char *name, bool heard, const char *problem)
{
	cJSON *json = cJSON_CreateObject();

	cJSON_AddStringToObject(json, "name", name);
	if (!heard)
		cJSON_AddStringToObject(json, "problem", *problem ? problem : "no answer yet");
	cJSON_AddItemToArray(list, json);
}

static void add_sources(const struct ui *ui, cJSON *map)
{
	const struct flow_input *input = &ui->input;
	cJSON *nodes = cJSON_AddArrayToObject(map, "agents");
	cJSON *gaps = cJSON_AddArrayToObject(map, "gaps");

	if (!input->remote)
		add_node(nodes, ui->node, !input->incomplete, "its agent does not answer");
	for (size_t i = 0; input->remote && i < input->remote->count; i++) {
		struct remote_node *node = input->remote->nodes[i];
		bool heard = node->has_output && !node->done;

		if (heard || node->listed)
			add_node(nodes, node->name, heard, node->done ? remote_failure(node) : "");
	}
	for (size_t i = 0; i < input->gap_count && i < INPUT_GAPS_MAX; i++)
		cJSON_AddItemToArray(gaps, cJSON_CreateString(input->gaps[i]));
	cJSON_AddNumberToObject(map, "gapCount", (double)input->gap_count);
}

static cJSON *answer_map(struct ui *ui)
{
	cJSON *map;

	graph_destroy(&ui->graph);
	ui->graph = (struct flow_graph){ .by_workload = true };
	map = map_to_json(&ui->graph, &ui->totals, &ui->input);
	add_sources(ui, map);
	return map;
}

static bool is_given(const struct evkeyvalq *query, const char *key, const char *value)
{
	return strcmp(evhttp_find_header(query, key) ?: "", value) == 0;
}

static bool is_on_edge(const struct ui *ui, const struct total *total,
		       const struct evkeyvalq *query)
{
	const struct flow *flow = &total->flow;
	struct edge edge = { .key = { .port = flow_has_ports(flow) ? ntohs(flow->tuple.dport) : 0,
				      .proto = flow->proto } };
	char source[VERTEX_ID_SIZE], destination[VERTEX_ID_SIZE];

	if (flow->flags & FLOW_REPLY || total->unnamed_pod ||
	    !is_given(query, "verdict", flow_word(flow_verdicts, flow->verdict)) ||
	    !is_given(query, "port", edge_port_text(&edge)))
		return false;
	graph_vertex_id(source, &ui->graph, flow, true);
	graph_vertex_id(destination, &ui->graph, flow, false);
	return is_given(query, "source", source) && is_given(query, "destination", destination);
}

/* The page only picks an edge. The question is made from the edge's newest record. */
static cJSON *answer_verdict(struct ui *ui, const struct evkeyvalq *query)
{
	AUTO(totals_list_clear) struct totals_list list = {};
	const struct flow *newest = NULL;

	if (totals_list(&ui->totals, &list))
		return NULL;
	for (const struct total *total = list.items; total < list.items + list.count; total++)
		if ((!newest || total->flow.time_ns > newest->time_ns) &&
		    is_on_edge(ui, total, query))
			newest = &total->flow;
	if (!newest)
		return cJSON_Parse("{\"error\": \"no record names the client of this traffic\"}");
	return verdict_to_json(ui->cli, newest, &list);
}

static cJSON *answer(const char *name, const struct evkeyvalq *query, void *context)
{
	struct ui *ui = context;

	if (strcmp(name, "map") == 0)
		return answer_map(ui);
	if (strcmp(name, "flows") == 0)
		return rows_to_json(&ui->rows, query);
	return strcmp(name, "explain") == 0 ? answer_verdict(ui, query) : NULL;
}

/* ---- What the agents send ---- */

static void announce(struct ui *ui)
{
	ui->announced = true;
	log_info("the live map is at this address until you press Ctrl+C:");
	ui_server_print_address(&ui->server);
	if (isatty(STDOUT_FILENO) && !cli_flag(ui->cli, "no-browser"))
		ui_server_open_browser(&ui->server);
}

/* There is no page to open until an agent has answered. */
static int on_news(struct ui *ui, uint64_t time_ns, const char *node)
{
	if (!ui->totals.begin_ns && time_ns > TOTALS_REPORT_LAG_NS)
		ui->totals.begin_ns = time_ns - TOTALS_REPORT_LAG_NS;
	totals_advance(&ui->totals, time_ns);
	if (!ui->announced)
		announce(ui);
	if (!ui->own_base || monotonic_ms() - ui->served_ms < SERVE_PERIOD_MS)
		return 0;
	if (node)
		text_escape(ui->node, sizeof(ui->node), node);
	event_base_loop(ui->own_base, EVLOOP_NONBLOCK);
	ui->served_ms = monotonic_ms();
	return 0;
}

static int on_time(uint64_t time_ns, void *ui)
{
	return on_news(ui, time_ns, NULL);
}

static int on_span(const struct totals_span *span, const char *node, void *context)
{
	struct ui *ui = context;

	on_news(ui, span->to_ns, node);
	totals_merge_span(&ui->totals, span);
	return 0;
}

static int on_total(const struct total *total, const char *node, void *context)
{
	struct ui *ui = context;

	totals_merge(&ui->totals, total);
	graph_learn_api_server(&ui->graph, &total->flow);
	rows_add(&ui->rows, &ui->graph, &total->flow, node, false);
	return 0;
}

static int on_record(const struct input_record *record, void *context)
{
	struct ui *ui = context;

	on_news(ui, record->flow.time_ns, record->node);
	if (!record->in_totals)
		totals_add(&ui->totals, &record->flow, record->node);
	graph_learn_api_server(&ui->graph, &record->flow);
	rows_add(&ui->rows, &ui->graph, &record->flow, record->node, !record->in_totals);
	return 0;
}

static int serve(struct ui *ui, unsigned int port)
{
	struct flow_input *input = &ui->input;
	int result = 0;

	if (ui->cli->cluster)
		result = remote_open(&input->remote, ui->cli, true);
	else if (!(ui->own_base = event_base_new()))
		result = fail(-ENOMEM, "out of memory");
	if (!result)
		result = ui_server_open(&ui->server,
					ui->own_base ? ui->own_base : input->remote->base, port);
	return result ? result : input_read(ui->cli, input);
}

static int ui_run(struct cli *cli)
{
	struct ui ui = {
		.cli = cli,
		.input = { .default_range = "follow=totals&last=500",
			   .on_record = on_record,
			   .on_time = on_time,
			   .on_span = on_span,
			   .on_total = on_total,
			   .context = &ui,
			   .quiet = true,
			   .on_screen = true },
		.server = { .answer = answer, .context = &ui },
		.node = "this node",
		.totals.budget = TOTALS_BUDGET,
		.graph.by_workload = true,
	};
	int64_t port = 0;
	int result = cli_int(cli, "listen-port", 1, UINT16_MAX, &port);

	if (!result)
		result = serve(&ui, (unsigned int)port);
	ui_server_close(&ui.server);
	remote_close(ui.input.remote);
	if (ui.own_base)
		event_base_free(ui.own_base);
	rows_destroy(&ui.rows);
	graph_destroy(&ui.graph);
	totals_destroy(&ui.totals);
	return result;
}

static const struct cli_option options[] = {
	{ "namespace", 'n', "NS", "Fetch only this namespace's flows; may be repeated" },
	{ "listen-port", 0, "N", "Serve on this port of 127.0.0.1, not on a random one" },
	{ "no-browser", 0, NULL, "Only print the page's address" },
	{},
};

static const char *const outputs[] = { "text", NULL };

const struct command ui_command = {
	.name = "ui",
	.summary = "Open a live service map in the browser",
	.details =
		"The page is served to this machine only, with your own rights in the cluster, and\n"
		"changes nothing there. Whoever is on this machine and has its address can see it.",
	.options = options,
	.outputs = outputs,
	.run = ui_run,
	.run_cluster = ui_run,
};
