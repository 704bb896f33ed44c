/* weft flows: a line for each record. Columns only ever widen, so a stream stays aligned. */
#include <string.h>
#include <sys/stat.h>

#include "lib/flow/record/mask.h"
#include "tools/cli/flow/input.h"
#include "tools/cli/flow/words.h"

#define CELL_SIZE FLOW_WORDS_SIZE
#define COLUMN_WIDTH_MAX 60

/* Up to this many lines are held back, to measure their columns before the first is printed. */
#define HELD_MAX 200

enum column {
	TIME,
	NODE,
	SOURCE,
	ARROW,
	DESTINATION,
	VERDICT,
	DETAIL,
	COLUMNS
};

struct line {
	char cells[COLUMNS][CELL_SIZE];
	enum flow_verdict verdict;
};

struct printer {
	bool json, colour, numeric, nodes, full_time, live;
	const char *fields; /* of --field-mask, or NULL */
	size_t widths[COLUMNS];
	struct line *held;
	size_t held_count;
};

#define append(cell, ...) text_append(cell, CELL_SIZE, __VA_ARGS__)

static void format_time(char *cell, const struct printer *printer, uint64_t time_ns)
{
	time_t seconds = time_ns / NS_PER_S;
	struct tm fields;

	if (printer->full_time) {
		flow_time_format(cell, time_ns);
		return;
	}
	strftime(cell, CELL_SIZE, "%b %e %T", localtime_r(&seconds, &fields));
	append(cell, ".%03u", (unsigned int)(time_ns % NS_PER_S / NS_PER_MS));
}

/* A reply is turned round, so that the client is always on the left. */
static void fill_line(struct line *line, const struct printer *printer,
		      const struct input_record *record)
{
	const struct flow *flow = &record->flow;

	for (size_t i = 0; i < COLUMNS; i++)
		line->cells[i][0] = '\0';
	line->verdict = flow->verdict;
	format_time(line->cells[TIME], printer, flow->time_ns);
	if (printer->nodes)
		text_escape(line->cells[NODE], CELL_SIZE, record->node);
	flow_words_end(line->cells[SOURCE], flow, true, printer->numeric);
	append(line->cells[ARROW], flow->flags & FLOW_REPLY ? "<-" : "->");
	flow_words_end(line->cells[DESTINATION], flow, false, printer->numeric);
	append(line->cells[VERDICT], "%s", flow_word(flow_verdicts, flow->verdict));
	flow_words_detail(line->cells[DETAIL], flow, printer->numeric);
}

static void print_line(const struct printer *printer, const struct line *line)
{
	static const char *const verdict_colours[] = { "32", "1;31", "33" };
	const char *colours[COLUMNS] = {
		"2", "2", "36", "2", "34", verdict_colours[line->verdict]
	};

	for (size_t i = 0; i < DETAIL; i++) {
		int padding = (int)printer->widths[i] - (int)text_width(line->cells[i]);

		if (i == NODE && !printer->nodes)
			continue;
		if (printer->colour)
			printf("\033[%sm%s\033[0m", colours[i], line->cells[i]);
		else
			fputs(line->cells[i], stdout);
		printf("%*s", (padding > 0 ? padding : 0) + (i == SOURCE || i == ARROW ? 1 : 2),
		       "");
	}
	puts(line->cells[DETAIL]);
}

static int flush(struct printer *printer)
{
	for (size_t i = 0; i < printer->held_count; i++)
		print_line(printer, &printer->held[i]);
	printer->held_count = 0;
	return fflush(stdout) ? fail_errno(-errno, "cannot write the output") : 0;
}

/* The first heartbeat follows the history. From then on, each line is printed at once. */
static int on_time(uint64_t time_ns, void *context)
{
	struct printer *printer = context;

	printer->live = true;
	return flush(printer);
}

static int print_json(struct printer *printer, const cJSON *line)
{
	AUTO(cJSON_Delete)
	cJSON *masked = printer->fields ? mask_apply(printer->fields, line) : NULL;
	AUTO(free) char *text = cJSON_PrintUnformatted(printer->fields ? masked : line);

	if (!text)
		return fail(-ENOMEM, "out of memory");
	text_print_json(stdout, text);
	putchar('\n');
	return printer->live ? flush(printer) : 0;
}

static int on_record(const struct input_record *record, void *context)
{
	struct printer *printer = context;
	struct line *line = &printer->held[printer->held_count];

	if (printer->json)
		return print_json(printer, record->line);
	fill_line(line, printer, record);
	for (size_t i = 0; i < DETAIL; i++) {
		size_t width = text_width(line->cells[i]);

		if (width > printer->widths[i] && width <= COLUMN_WIDTH_MAX)
			printer->widths[i] = width;
	}
	return ++printer->held_count == HELD_MAX || printer->live ? flush(printer) : 0;
}

static int read_choice(const struct cli *cli, const char *name, const char *const *words, int *out)
{
	const char *value = cli_value(cli, name);

	*out = value ? flow_word_index(words, value) : 0;
	if (*out >= 0)
		return 0;
	return cli_usage_error(cli, "--%s: expected %s, %s or %s, not \"%s\"", name, words[0],
			       words[1], words[2], value);
}

static bool reads_a_pipe(const struct cli *cli)
{
	const char *path = cli_value(cli, "input-file");
	struct stat input;

	return path && strcmp(path, "-") == 0 && fstat(STDIN_FILENO, &input) == 0 &&
	       !S_ISREG(input.st_mode);
}

static int flows_run(struct cli *cli)
{
	static const char *const colours[] = { "auto", "always", "never", NULL };
	static const char *const times[] = { "StampMilli", "RFC3339Nano", "RFC3339", NULL };
	AUTO(free) struct line *held = calloc(HELD_MAX, sizeof(*held));
	struct printer printer = {
		.json = cli->json || strcmp(cli->output, "jsonpb") == 0,
		.numeric = cli_flag(cli, "numeric"),
		.nodes = cli_flag(cli, "print-node-name") || cli->cluster,
		.fields = cli_value(cli, "field-mask"),
		.live = reads_a_pipe(cli),
		.widths = { [VERDICT] = strlen("FORWARDED") },
		.held = held,
	};
	struct flow_input input = { .default_range = "last=20",
				    .on_record = on_record,
				    .on_time = on_time,
				    .context = &printer };
	int colour = 0, time = 0;
	struct parse_error error;
	int result;

	if (read_choice(cli, "color", colours, &colour) ||
	    read_choice(cli, "time-format", times, &time))
		return CLI_USAGE;
	if (printer.fields && !printer.json)
		return cli_usage_error(cli, "--field-mask needs -o json");
	if (printer.fields && mask_check(printer.fields, &error))
		return cli_usage_error(cli, "--field-mask: %s", error.message);
	if (!held)
		return fail(-ENOMEM, "out of memory");
	printer.colour = colour ? colour == 1 : cli_use_colour();
	printer.full_time = time;
	result = input_read(cli, &input);
	if (flush(&printer))
		return CLI_FAILED;
	return !result && input.incomplete ? CLI_FAILED : result;
}

static const struct cli_option options[] = {
	INPUT_OPTIONS{ "numeric", 0, NULL, "Show addresses in place of names" },
	{ "print-node-name", 0, NULL, "Show the node that saw each flow" },
	{ "print-policy-names", 0, NULL, "Accepted for Hubble's sake: policies are always shown" },
	{ "time-format", 0, "FORMAT", "StampMilli (local time) or RFC3339Nano" },
	{ "field-mask", 0, "FIELDS", "With -o json, only these fields: time,source.pod_name" },
	{ "color", 0, "WHEN", "auto, always or never" },
	{},
};

static const char *const outputs[] = { "text", "json", "compact", "jsonpb", NULL };

const struct command flows_command = {
	.name = "flows",
	.summary = "Show connections, drops, and DNS, HTTP and TLS messages",
	.details = "With no range, the last 20 records are shown. A repeated filter means \"or\";\n"
		   "different filters must all match.\n\n"
		   "  weft flows --follow --verdict DROPPED\n"
		   "  weft flows --since 5m --from-pod shop/cart --not --protocol dns\n"
		   "  weft flows --to-fqdn '*.blob.core.windows.net' -o json",
	.options = options,
	.outputs = outputs,
	.run = flows_run,
	.run_cluster = flows_run,
};
