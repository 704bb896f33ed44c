#include "tools/cli/flow/input.h"

#include <signal.h>
#include <string.h>

#include "lib/base/array.h"
#include "tools/cli/cluster/stream.h"

#define LINE_MAX_BYTES (1 << 20)
#define NOTICES_MAX 16
#define INPUT_DONE 1000 /* stops the reading, and is no error */
#define RECONNECT_MS 200
#define PROBE_TIMEOUT_MS 2000
#define BOM "\xef\xbb\xbf"

struct reader {
	struct cli *cli;
	struct flow_input *input;
	struct selection selection;
	const struct query *query; /* the selection's */
	bool ended;		   /* the agent sent the line that ends a complete answer */
	int64_t delivered;

	/* With kubectl weft, this follows the agents. */
	struct flow_stream stream;

	/* And otherwise these follow the one agent. */
	struct flow_clock clock;
	struct flow_cursor cursor;
	int stop; /* why the reading of lines was stopped, as opposed to a broken connection */
	bool answered, broken;

	/* A file or several agents may give more than --last wants. This ring has the newest. */
	char **tail;
	size_t tail_size;
	uint64_t tail_count; /* of all the lines that were ever put in it */
	bool keeps_tail;

	char *notices[NOTICES_MAX];

	/* The agents' verdicts on the names in the filter. The masks have a bit for each term. */
	char *unknown[FILTER_TERMS_MAX]; /* the message of an agent that does not know it */
	uint64_t known;			 /* some other agent does know it */
	uint64_t negated;
	bool matched; /* any record has passed the filter */
};

static volatile sig_atomic_t interrupted;

static void note_loss(struct reader *reader, const cJSON *line)
{
	bool in_kernel = strcmp(json_string(line, "lost_events.source", ""), "HUBBLE_RING_BUFFER");
	double count = json_number(line, "lost_events.num_events_lost", 0);

	if (count > 0 && count < 0x1p63)
		reader->input->lost += (uint64_t)count;
	if (reader->input->quiet)
		return;
	fflush(stdout);
	log_warn("%.0f events were lost on %s at %s: %s", count,
		 json_string(line, "node_name", "?"), json_string(line, "time", "?"),
		 in_kernel ? "they came faster than the kernel may report them"
			   : "the reader fell behind");
}

static void note_once(struct reader *reader, const char *notice)
{
	for (size_t i = 0; i < NOTICES_MAX; i++) {
		if (reader->notices[i] && strcmp(reader->notices[i], notice) == 0)
			return;
		if (!reader->notices[i]) {
			reader->notices[i] = strdup(notice);
			log_warn("%s", notice);
			return;
		}
	}
}

static void note_name_check(struct reader *reader, const cJSON *line)
{
	double number = json_number(line, "term", -1);
	size_t term;

	if (!(number >= 0 && number < FILTER_TERMS_MAX))
		return;
	term = (size_t)number;
	reader->known |= (uint64_t)json_bool(line, "remembered", false) << term;
	reader->negated |= (uint64_t)json_bool(line, "negated", false) << term;
	if (!reader->unknown[term] && json_get(line, "unknown"))
		reader->unknown[term] = strdup(json_string(line, "unknown", ""));
}

/*
 * A name that no agent knows is probably mistyped, which is an error if the answer is empty. With
 * --follow it is only a warning, since the pod may be about to start.
 */
static int report_unknown_names(struct reader *reader)
{
	bool empty = !reader->matched && !reader->query->follow && !reader->input->incomplete;
	int result = 0;

	for (size_t term = 0; term < FILTER_TERMS_MAX; term++) {
		AUTO(free) char *message = take(reader->unknown[term]);

		if (!message || reader->known >> term & 1)
			continue;
		if (empty && !(reader->negated >> term & 1))
			result = fail(CLI_USAGE, "%s", message);
		else
			log_warn("%s", message);
	}
	return result;
}

static int keep_in_tail(struct reader *reader, const cJSON *line)
{
	size_t slot;

	if (!reader->query->last)
		return 0;
	slot = reader->tail_count++ % reader->query->last;
	if (slot == reader->tail_size && !array_push(reader->tail, reader->tail_size, NULL))
		return fail(-ENOMEM, "out of memory");
	free(reader->tail[slot]);
	reader->tail[slot] = cJSON_PrintUnformatted(line);
	return reader->tail[slot] ? 0 : fail(-ENOMEM, "out of memory");
}

/* Returns -EBADMSG, unlogged, for an object that is not a flow. */
static int on_flow(struct reader *reader, const cJSON *line, bool unfiltered)
{
	const cJSON *json = json_get(line, "flow") ?: line;
	struct input_record record = { .node = json_string(json, "node_name", ""),
				       .line = line,
				       .in_totals =
					       !unfiltered && json_bool(line, "in_totals", false) };
	int result = 0;

	if (flow_from_json(&record.flow, json) < 0)
		return -EBADMSG;
	if (!unfiltered || query_matches(reader->query, &record.flow, record.node)) {
		reader->matched = true;
		if (reader->keeps_tail)
			result = keep_in_tail(reader, line);
		else if (reader->query->first)
			result = reader->input->on_record(&record, reader->input->context);
		if (!result && reader->query->first >= 0 &&
		    ++reader->delivered >= reader->query->first)
			result = INPUT_DONE;
	}
	flow_release(&record.flow);
	return result;
}

static int on_time(struct reader *reader, uint64_t time_ns)
{
	report_unknown_names(reader);
	return reader->input->on_time ? reader->input->on_time(time_ns, reader->input->context) : 0;
}

static int on_totals_line(struct reader *reader, const cJSON *line)
{
	struct flow_input *input = reader->input;
	const char *node = json_string(line, "node_name", "");
	struct totals_span span;
	struct total total;
	int result;

	if (totals_span_from_json(&span, line) == 0) {
		input->lost += span.lost;
		return input->on_span(&span, node, input->context);
	}
	if (total_from_json(&total, line))
		return fail(-EBADMSG, "the agent sent an unreadable total");
	reader->matched = true;
	result = input->on_total(&total, node, input->context);
	flow_release(&total.flow);
	return result;
}

static int on_agent_line(const cJSON *line, void *context)
{
	struct reader *reader = context;
	uint64_t time_ns;

	if (interrupted)
		return -EINTR;
	if (reader->input->on_total && (json_get(line, "total") || json_get(line, "totals")))
		return on_totals_line(reader, line);
	if (json_get(line, "flow")) {
		int result = on_flow(reader, line, false);

		return result == -EBADMSG ? fail(result, "the agent sent an unreadable flow")
					  : result;
	}
	if (json_get(line, "lost_events"))
		note_loss(reader, line);
	else if (json_get(line, "notice"))
		note_once(reader, json_string(line, "notice", ""));
	else if (json_get(line, "term"))
		note_name_check(reader, line);
	else if (json_get(line, "end"))
		reader->ended = true;
	else if (flow_time_parse(json_string(line, "time", ""), &time_ns) == 0)
		return on_time(reader, time_ns);
	return 0;
}

static int on_file_line(struct reader *reader, const char *text, const char *path, size_t number)
{
	AUTO(cJSON_Delete) cJSON *line = NULL;
	struct parse_error error;
	int result;

	if (strncmp(text, BOM, strlen(BOM)) == 0)
		text += strlen(BOM);
	text += strspn(text, " \t\r\n");
	if (!*text || *text == '#')
		return 0;
	if (json_parse(&line, text, strlen(text), &error))
		return fail(-EINVAL, "%s:%zu: %s", path, number, error.message);
	if (json_get(line, "lost_events")) {
		note_loss(reader, line);
		return 0;
	}
	if (json_get(line, "node_status") || json_get(line, "level"))
		return 0;
	result = on_flow(reader, line, true);
	return result == -EBADMSG ? fail(-EINVAL, "%s:%zu: not a flow record", path, number)
				  : result;
}

static int read_file(struct reader *reader, const char *path)
{
	AUTO(free) char *text = malloc(LINE_MAX_BYTES);
	FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
	int result = file ? 0 : fail_errno(-errno, "cannot read %s", path);

	if (!text && !result)
		result = fail(-ENOMEM, "out of memory");
	for (size_t number = 1; !result && !interrupted && fgets(text, LINE_MAX_BYTES, file);
	     number++) {
		if (strlen(text) == LINE_MAX_BYTES - 1)
			result =
				fail(-E2BIG, "%s:%zu: the line is longer than 1 MiB", path, number);
		else
			result = on_file_line(reader, text, path, number);
	}
	if (!result && !interrupted && ferror(file))
		result = fail_errno(-errno, "cannot read %s", path);
	if (file && file != stdin)
		fclose(file);
	return result;
}

static int deliver_tail(struct reader *reader)
{
	uint64_t last = reader->query->last;
	int result = 0;

	reader->keeps_tail = false;
	for (uint64_t i = reader->tail_count > last ? reader->tail_count - last : 0;
	     i < reader->tail_count && !result; i++) {
		AUTO(cJSON_Delete) cJSON *line = cJSON_Parse(reader->tail[i % last]);

		result = line ? on_flow(reader, line, false) : fail(-ENOMEM, "out of memory");
	}
	return result;
}

static void note_gap(struct reader *reader, const char *node, const struct flow_gap *gap)
{
	char from[FLOW_TIME_SIZE], to[FLOW_TIME_SIZE], length[DURATION_TEXT_SIZE];
	struct flow_input *input = reader->input;
	char text[INPUT_GAP_TEXT_SIZE];

	if (!gap->cause)
		return;
	snprintf(text, sizeof(text), "flows of %.80s may be missing from %.19sZ to %.19sZ (%s): %s",
		 node, flow_time_format(from, gap->from_ns), flow_time_format(to, gap->to_ns),
		 text_format_duration(length, (gap->to_ns - gap->from_ns) / NS_PER_MS), gap->cause);
	if (input->gap_count < INPUT_GAPS_MAX)
		memcpy(input->gaps[input->gap_count], text, sizeof(text));
	input->gap_count++;
	fflush(stdout);
	if (!input->on_screen)
		log_warn("%s", text);
}

static void on_stream_event(const struct stream_event *event, void *context)
{
	struct reader *reader = context;

	reader->input->incomplete = reader->stream.missing;
	reader->input->unheard = reader->stream.unheard;
	note_gap(reader, event->node, &event->gap);
	if (reader->input->on_screen)
		return;
	fflush(stdout);
	if (event->change == STREAM_NO_ANSWER)
		log_warn("%s did not answer: %s", event->node, event->reason);
	else if (event->change == STREAM_BROKE)
		log_warn("%s stopped answering%s: %s", event->node,
			 reader->query->follow ? ", and will be asked again" : "", event->reason);
	else if (event->change == STREAM_RESUMED)
		log_info("%s is answering again", event->node);
	else if (event->change == STREAM_JOINED)
		log_info("%s has joined", event->node);
	else if (event->change == STREAM_LEFT)
		log_info("%s has left", event->node);
}

static int read_cluster(struct reader *reader)
{
	AUTO(remote_close) struct remote *remote = NULL;
	struct remote *given = reader->input->remote;
	int result = given ? 0 : remote_open(&remote, reader->cli, true);

	reader->stream = (struct flow_stream){ .selection = &reader->selection,
					       .on_line = on_agent_line,
					       .on_event = on_stream_event,
					       .context = reader };
	return result ? result : flow_stream_run(&reader->stream, given ? given : remote);
}

static int on_local_line(const cJSON *line, void *context)
{
	struct reader *reader = context;
	struct flow_gap gap;
	bool is_news = flow_cursor_advance(&reader->cursor, &reader->clock, line, &gap);

	if (reader->broken && !reader->input->on_screen)
		log_info("the agent is answering again");
	reader->answered = true;
	reader->input->incomplete = reader->broken = false;
	note_gap(reader, "this node", &gap);
	reader->stop = is_news ? on_agent_line(line, reader) : 0;
	return reader->stop;
}

/* Unlike a request for flows, this logs no failure. */
static bool agent_answers(const struct cli *cli)
{
	AUTO(free) struct http_reply *reply = NULL;

	return cli_try(cli, "/v1/status", NULL, PROBE_TIMEOUT_MS, &reply) == 0;
}

/* Returns false once the agent need not be waited for any longer. */
static bool await_agent(struct reader *reader)
{
	uint64_t now_ns = flow_clock_now(&reader->clock), end_ns = flow_clock_end(&reader->clock);

	if (!reader->broken && !reader->input->on_screen)
		log_warn("the agent stopped answering, and will be asked again");
	reader->input->incomplete = reader->broken = true;
	if (now_ns < end_ns)
		reader->stop = on_time(reader, now_ns);
	usleep(RECONNECT_MS * 1000);
	return !reader->stop && !interrupted && flow_clock_still_waits(&reader->clock);
}

static int read_agent(struct reader *reader)
{
	struct flow_gap gap;
	int result;

	flow_clock_init(&reader->clock, &reader->selection);
	result = cli_stream_json(reader->cli, reader->selection.path, on_local_line, reader);
	if (!reader->query->follow || !reader->answered)
		return result || reader->ended
			       ? result
			       : fail(-ECONNRESET,
				      "the agent stopped before the end of its answer");

	while (!reader->ended && !reader->stop && !interrupted && await_agent(reader)) {
		AUTO(free) char *path = flow_cursor_resume(&reader->cursor, &reader->clock);

		if (!path)
			return fail(-ENOMEM, "out of memory");
		if (agent_answers(reader->cli))
			cli_stream_json(reader->cli, path, on_local_line, reader);
	}
	gap = flow_cursor_last_gap(&reader->cursor, &reader->clock, "its agent did not answer");
	if (reader->broken)
		note_gap(reader, "this node", &gap);
	return interrupted && !reader->stop ? -EINTR : reader->stop;
}

static void on_signal(int number)
{
	interrupted = true;
}

static int read_source(struct reader *reader)
{
	const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESETHAND };
	const char *file = cli_value(reader->cli, "input-file");
	int result;

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	reader->keeps_tail = reader->query->last >= 0 && !reader->query->follow &&
			     (file || reader->cli->cluster);
	if (file)
		result = read_file(reader, file);
	else
		result = reader->cli->cluster ? read_cluster(reader) : read_agent(reader);
	if ((!result || result == INPUT_DONE) && report_unknown_names(reader))
		return CLI_USAGE;
	if (result == -EINTR)
		result = 0;
	return !result && reader->keeps_tail ? deliver_tail(reader) : result;
}

int input_read(struct cli *cli, struct flow_input *input)
{
	struct reader reader = { .cli = cli, .input = input, .query = &reader.selection.query };
	int result = selection_read(&reader.selection, cli, input->default_range);

	if (!result)
		result = read_source(&reader);
	for (size_t i = 0; i < reader.tail_size; i++)
		free(reader.tail[i]);
	for (size_t i = 0; i < NOTICES_MAX; i++)
		free(reader.notices[i]);
	for (size_t i = 0; i < FILTER_TERMS_MAX; i++)
		free(reader.unknown[i]);
	free(reader.tail);
	selection_destroy(&reader.selection);
	return result == INPUT_DONE ? 0 : result;
}
