/* weft top: a screen that follows the traffic on a terminal, and one report anywhere else. */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/ioctl.h>
#include <utlist.h>

#include "lib/base/array.h"
#include "lib/flow/record/dns.h"
#include "lib/flow/aggregate/graph.h"
#include "tools/cli/flow/input.h"

#define REFRESH_MS 1000
#define ROWS_DEFAULT 20
#define ROWS_MAX 100000

/* Lines of the screen that are not rows of a table. */
#define SCREEN_OVERHEAD 13

/* These switch to and from the alternate screen, with no cursor and no wrapping of lines. */
#define SCREEN_ENTER "\033[?1049h\033[?25l\033[?7l"
#define SCREEN_LEAVE "\033[?7h\033[?25h\033[?1049l"

enum section {
	TALKERS,
	HEALTH,
	DROPS,
	DNS_FAILURES,
	SECTIONS
};

static const struct {
	const char *title;
	const char *key;
	const char *headings;
} sections[SECTIONS] = {
	{ "Heaviest talkers", "talkers", "SOURCE\tDESTINATION\tPORT\tSENT\tRECEIVED\tCONNECTIONS" },
	{ "TCP health, client/server", "health",
	  "SOURCE\tDESTINATION\tPORT\tRETRANSMITS\tZERO WINDOWS\tRESETS\tFAILED CONNECTS\tHANDSHAKE" },
	{ "Drops", "drops", "SOURCE\tDESTINATION\tPORT\tREASON\tPACKETS" },
	{ "DNS failures", "dnsFailures", "SOURCE\tQUERY\tERROR\tCOUNT" },
};

struct top {
	struct flow_graph graph;
	struct flow_input input;
	int64_t rows;
	bool colour;
	uint64_t drawn_ms;
};

static enum section section_of(const struct edge *edge)
{
	if (edge->key.kind == EDGE_DNS_FAILURE)
		return DNS_FAILURES;
	return edge->key.kind == EDGE_DROPPED ? DROPS : TALKERS;
}

static double weight_of(const struct edge *edge)
{
	return edge->total.bytes[0] + edge->total.bytes[1] + edge->total.count;
}

static int heavier_first(const struct edge *a, const struct edge *b)
{
	return ORDER(weight_of(b), weight_of(a));
}

static double trouble_of(const struct edge *edge)
{
	double sum = 0;

	for (enum health_count i = 0; i < HEALTH_HANDSHAKES; i++)
		sum += edge->total.health[i];
	return round(sum);
}

/* The mean, or 0 for an edge without a handshake. */
static double handshake_ms_of(const struct edge *edge)
{
	const double *health = edge->total.health;

	if (health[HEALTH_HANDSHAKES] < 0.5)
		return 0;
	return health[HEALTH_HANDSHAKE_US] / health[HEALTH_HANDSHAKES] / 1000;
}

static int worse_first(const struct edge *a, const struct edge *b)
{
	if (trouble_of(a) != trouble_of(b))
		return ORDER(trouble_of(b), trouble_of(a));
	return ORDER(handshake_ms_of(b), handshake_ms_of(a));
}

static bool is_in_section(const struct edge *edge, enum section section)
{
	if (section == HEALTH)
		return trouble_of(edge) > 0 || handshake_ms_of(edge) > 0;
	return section_of(edge) == section && edge_has_traffic(edge);
}

static void sort_for(struct top *top, enum section section)
{
	DL_SORT(top->graph.edges, (section == HEALTH ? worse_first : heavier_first));
}

static void add_health_row(struct text_table *table, const struct edge *edge)
{
	double health[HEALTH_COUNTS];

	for (size_t i = 0; i < HEALTH_COUNTS; i++)
		health[i] = fmax(0, edge->total.health[i]);
	text_table_cell(table, "%s", edge->key.source->id);
	text_table_cell(table, "%s", edge->key.destination->id);
	text_table_cell(table, "%s", edge_port_text(edge));
	text_table_cell(table, "%.0f/%.0f", health[HEALTH_RETRANSMITS],
			health[HEALTH_REPLY_RETRANSMITS]);
	text_table_cell(table, "%.0f/%.0f", health[HEALTH_ZERO_WINDOWS],
			health[HEALTH_REPLY_ZERO_WINDOWS]);
	text_table_cell(table, "%.0f", health[HEALTH_RESETS]);
	text_table_cell(table, "%.0f", health[HEALTH_FAILED_CONNECTS]);
	if (handshake_ms_of(edge) > 0)
		text_table_cell(table, "%.2f ms", handshake_ms_of(edge));
	else
		text_table_cell(table, "-");
}

static void add_row(struct text_table *table, const struct edge *edge, double seconds)
{
	const struct amounts *total = &edge->total;

	text_table_cell(table, "%s", edge->key.source->id);
	text_table_cell(table, "%s", edge->key.destination->id);
	if (section_of(edge) == DNS_FAILURES)
		text_table_cell(table, "%s", dns_rcode_name(edge->key.reason));
	else
		text_table_cell(table, "%s", edge_port_text(edge));
	if (section_of(edge) == DROPS)
		text_table_cell(table, "%s", flow_word(flow_drops, edge->key.reason));
	if (section_of(edge) != TALKERS) {
		text_table_cell(table, "%.0f", total->count);
		return;
	}
	for (size_t i = 0; i < 2; i++)
		text_table_cell(table, "%s/s", bytes_text(fmax(0, total->bytes[i]) / seconds));
	text_table_cell(table, "%.0f", fmax(0, total->connections));
}

static int print_section(struct top *top, enum section section, int64_t rows)
{
	AUTO(text_table_free) struct text_table *table = text_table_new(sections[section].headings);
	int64_t count = 0;

	sort_for(top, section);
	for (const struct edge *edge = top->graph.edges; edge; edge = edge->next) {
		if (!is_in_section(edge, section) || count++ >= rows)
			continue;
		if (section == HEALTH)
			add_health_row(table, edge);
		else
			add_row(table, edge, graph_seconds(&top->graph));
	}
	printf(top->colour ? "\n\033[1m%s\033[0m" : "\n%s", sections[section].title);
	if (count > rows)
		printf(" (%" PRId64 " of %" PRId64 ")", rows, count);
	puts(count ? "" : ": none");
	return count ? text_table_print(table, stdout) : 0;
}

static int print_report(struct top *top, int64_t talkers, int64_t others)
{
	double seconds = graph_seconds(&top->graph);
	char span[DURATION_TEXT_SIZE];
	struct amounts sum = {};
	int error = 0;

	for (const struct edge *edge = top->graph.edges; edge; edge = edge->next) {
		sum.bytes[0] += edge->total.bytes[0] + edge->total.bytes[1];
		sum.connections += edge->total.connections;
		sum.count += section_of(edge) == DROPS ? edge->total.count : 0;
	}
	printf("Over %s: %s/s, %.1f connections/s, %.1f drops/s",
	       text_format_duration(span, llround(seconds) * 1000),
	       bytes_text(fmax(0, sum.bytes[0]) / seconds), fmax(0, sum.connections) / seconds,
	       sum.count / seconds);
	if (top->input.lost)
		printf(", %" PRIu64 " events lost", top->input.lost);
	if (top->input.gap_count)
		printf(", gaps in nodes' records: %zu", top->input.gap_count);
	puts(top->input.incomplete ? ", some nodes are missing" : "");
	for (enum section section = 0; section < SECTIONS && !error; section++)
		error = print_section(top, section, section == TALKERS ? talkers : others);
	return error;
}

static int print_json(struct top *top)
{
	AUTO(cJSON_Delete) cJSON *report = cJSON_CreateObject();
	double seconds = graph_seconds(&top->graph);

	cJSON_AddNumberToObject(report, "seconds", seconds);
	cJSON_AddNumberToObject(report, "lostEvents", (double)top->input.lost);
	cJSON_AddNumberToObject(report, "gaps", (double)top->input.gap_count);
	for (enum section section = 0; section < SECTIONS; section++) {
		cJSON *list = cJSON_AddArrayToObject(report, sections[section].key);
		int64_t count = 0;

		sort_for(top, section);
		for (const struct edge *edge = top->graph.edges; list && edge; edge = edge->next)
			if (is_in_section(edge, section) && count++ < top->rows)
				cJSON_AddItemToArray(list, edge_to_json(edge, seconds));
	}
	return cli_print_json(report);
}

static int on_time(uint64_t time_ns, void *context)
{
	struct top *top = context;
	struct winsize size = {};
	int lines, error;

	graph_advance(&top->graph, time_ns);
	if (!top->graph.sliding || monotonic_ms() - top->drawn_ms < REFRESH_MS)
		return 0;
	top->drawn_ms = monotonic_ms();
	ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
	lines = (size.ws_row > SCREEN_OVERHEAD + 4 ? size.ws_row : 24) - SCREEN_OVERHEAD;
	printf("%s\033[H\033[J", top->input.on_screen ? "" : SCREEN_ENTER);
	top->input.on_screen = true;
	error = print_report(top, lines - 3 * (lines / 5), lines / 5);
	return fflush(stdout) ? fail_errno(-errno, "cannot write the output") : error;
}

static int on_record(const struct input_record *record, void *context)
{
	return graph_add(&((struct top *)context)->graph, &record->flow, record->node);
}

static bool is_live(const struct cli *cli)
{
	static const char *const bounds[] = { "last",  "first", "all",	     "since",
					      "until", "for",	"input-file" };

	for (size_t i = 0; i < ARRAY_SIZE(bounds); i++)
		if (cli_flag(cli, bounds[i]) && !cli_flag(cli, "follow"))
			return false;
	return !cli->json && isatty(STDOUT_FILENO);
}

static int top_run(struct cli *cli)
{
	struct top top = {
		.graph = { .by_workload = cli_flag(cli, "workloads"), .sliding = is_live(cli) },
		.input = { .default_range = is_live(cli) ? "since=30s&follow" : "since=1m",
			   .on_record = on_record,
			   .on_time = on_time,
			   .context = &top,
			   .quiet = true },
		.rows = ROWS_DEFAULT,
		.colour = cli_use_colour(),
	};
	int result = cli_int(cli, "rows", 1, ROWS_MAX, &top.rows);

	if (result)
		return result;
	setvbuf(stdout, NULL, _IOFBF, 1 << 16);
	result = input_read(cli, &top.input);
	if (top.input.on_screen)
		fputs(SCREEN_LEAVE, stdout);
	fflush(stdout);

	/* An error that was printed on the alternate screen has vanished with it. */
	if (result < 0 && top.input.on_screen)
		fprintf(stderr, "weft: %s\n", log_last_error());
	for (size_t i = 0; top.input.on_screen && i < top.input.gap_count && i < INPUT_GAPS_MAX;
	     i++)
		log_warn("%s", top.input.gaps[i]);
	if (!result)
		result = cli->json ? print_json(&top) : print_report(&top, top.rows, top.rows);
	graph_destroy(&top.graph);
	return !result && top.input.incomplete ? CLI_FAILED : result;
}

static const struct cli_option options[] = {
	{ "workloads", 0, NULL, "Add up each workload's pods" },
	{ "rows", 0, "N", "The most rows in each table of a report (20)" },
	INPUT_OPTIONS{},
};

const struct command top_command = {
	.name = "top",
	.summary = "Show the heaviest talkers, TCP's health, drops and DNS failures",
	.details = "On a terminal it shows the last 30 seconds, until interrupted. In a pipe, or\n"
		   "with a range, it prints one report: of the last minute, if no range is given.",
	.options = options,
	.run = top_run,
	.run_cluster = top_run,
};
