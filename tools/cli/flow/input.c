#include "tools/cli/flow/input.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/text.h"
#include "tools/cli/cluster/forward.h"

#define LINE_MAX_BYTES (1 << 20)
#define NOTICES_MAX 16
#define BOM "\xef\xbb\xbf"

struct run {
	struct cli *cli;
	struct feed *feed;
	struct query query;
	char *path;
	bool ended;
	int64_t delivered;

	/* A file, or several agents, can give more than `last`: this ring keeps the newest. */
	char **tail;
	size_t tail_capacity;
	uint64_t tail_count;
	bool keeps_tail;

	char *notices[NOTICES_MAX];

	/* By term of the filter: what an agent said of a name that it does not know. */
	char *doubts[FILTER_TERMS_MAX];
	uint64_t remembered; /* terms that some agent's history has */
	uint64_t negated;
	bool matched;
};

static volatile sig_atomic_t interrupted;

char *bytes_format(char out[BYTES_TEXT_SIZE], double bytes)
{
	const char *prefix = "kMGTPE";

	if (bytes < 999.5) {
		snprintf(out, BYTES_TEXT_SIZE, "%.0f B", bytes);
		return out;
	}
	for (bytes /= 1000; bytes >= 999.5 && prefix[1]; prefix++)
		bytes /= 1000;
	snprintf(out, BYTES_TEXT_SIZE, "%.*f %cB", bytes < 99.95, bytes, *prefix);
	return out;
}

/* ---- The command line ---- */

static bool is_among(const struct cli_option *options, const char *name)
{
	for (; options->name; options++)
		if (strcmp(options->name, name) == 0)
			return true;
	return false;
}

static int add_parameter(struct run *run, const char *name, const char *value)
{
	AUTO(free) char *encoded = text_url_encode(value);
	struct parse_error error;
	char *longer;

	if (query_set(&run->query, name, value, &error))
		return cli_usage_error(run->cli, "%s", error.message);
	if (!encoded || asprintf(&longer, "%s%c%s=%s", run->path ? run->path : "/v1/flows",
				 run->path ? '&' : '?', name, encoded) < 0)
		return fail(-ENOMEM, "out of memory");
	free(run->path);
	run->path = longer;
	return 0;
}

static int add_fallback(struct run *run)
{
	AUTO(free) char *copy = strdup(run->feed->fallback);
	int result = copy ? 0 : fail(-ENOMEM, "out of memory");

	for (char *rest = copy; rest && !result;) {
		char *value = strsep(&rest, "&");
		const char *name = strsep(&value, "=");

		result = add_parameter(run, name, value ? value : "");
	}
	return result;
}

static int read_options(struct run *run)
{
	static const struct cli_option ranges[] = { QUERY_RANGES(FEED_OPTION){} };
	static const struct cli_option filters[] = { FEED_FILTER_OPTIONS{} };
	const struct cli *cli = run->cli;
	struct parse_error error;
	bool negated = false;
	int result = 0;

	for (size_t i = 0; i < cli->given_count && !result; i++) {
		const char *name = cli->given[i].option->name;
		bool is_filter = is_among(filters, name) && strcmp(name, "not") != 0;
		char full[64];

		if (negated && !is_filter)
			break;
		snprintf(full, sizeof(full), "%s%s", negated ? "not-" : "", name);
		negated = strcmp(name, "not") == 0;
		if (is_filter || is_among(ranges, name))
			result = add_parameter(run, full, cli->given[i].value);
	}
	if (result)
		return result;
	if (negated)
		return cli_usage_error(cli, "--not must be followed by a filter");
	if (query_check(&run->query, &error))
		return cli_usage_error(cli, "%s", error.message);
	if (cli_flag(cli, "input-file") && filter_needs_node(run->query.filter))
		return cli_usage_error(cli,
				       "--node-label needs an agent: files hold no such labels");
	if (cli_flag(cli, "input-file"))
		return run->query.follow
			       ? cli_usage_error(
					 cli,
					 "a file cannot be followed: pipe tail -f to --input-file -")
			       : 0;
	return query_has_range(&run->query) ? 0 : add_fallback(run);
}

/* ---- Lines ---- */

static void note_loss(struct run *run, const cJSON *line)
{
	bool in_kernel = strcmp(json_string(line, "lost_events.source", ""), "HUBBLE_RING_BUFFER");
	double count = json_number(line, "lost_events.num_events_lost", 0);

	if (count > 0 && count < 0x1p63)
		run->feed->lost += (uint64_t)count;
	if (run->feed->quiet)
		return;
	fflush(stdout);
	log_warn("%.0f events were lost on %s at %s: %s", count,
		 json_string(line, "node_name", "?"), json_string(line, "time", "?"),
		 in_kernel ? "they came faster than the kernel may report them"
			   : "the reader fell behind");
}

static void note_once(struct run *run, const char *notice)
{
	for (size_t i = 0; i < NOTICES_MAX; i++) {
		if (run->notices[i] && strcmp(run->notices[i], notice) == 0)
			return;
		if (!run->notices[i]) {
			run->notices[i] = strdup(notice);
			log_warn("%s", notice);
			return;
		}
	}
}

static void note_doubt(struct run *run, const cJSON *line)
{
	double number = json_number(line, "term", -1);
	size_t term;

	if (!(number >= 0 && number < FILTER_TERMS_MAX))
		return;
	term = (size_t)number;
	run->remembered |= (uint64_t)json_bool(line, "remembered", false) << term;
	run->negated |= (uint64_t)json_bool(line, "negated", false) << term;
	if (!run->doubts[term] && json_get(line, "unknown"))
		run->doubts[term] = strdup(json_string(line, "unknown", ""));
}

/*
 * A name that no agent knows is an error if it may be why the answer is empty. While following it
 * is only a warning, since the pod may be about to start.
 */
static int settle_doubts(struct run *run)
{
	bool empty = !run->matched && !run->query.follow && !run->feed->incomplete;
	int result = 0;

	for (size_t term = 0; term < FILTER_TERMS_MAX; term++) {
		AUTO(free) char *doubt = take(run->doubts[term]);

		if (!doubt || run->remembered >> term & 1)
			continue;
		if (empty && !(run->negated >> term & 1))
			result = fail(CLI_USAGE, "%s", doubt);
		else
			log_warn("%s", doubt);
	}
	return result;
}

static int keep_in_tail(struct run *run, const cJSON *line)
{
	size_t slot;

	if (!run->query.last)
		return 0;
	slot = run->tail_count++ % run->query.last;
	if (slot == run->tail_capacity) {
		size_t capacity = 2 * slot + 64;
		char **tail = reallocarray(run->tail, capacity, sizeof(*tail));

		if (!tail)
			return fail(-ENOMEM, "out of memory");
		memset(tail + slot, 0, (capacity - slot) * sizeof(*tail));
		run->tail = tail;
		run->tail_capacity = capacity;
	}
	free(run->tail[slot]);
	run->tail[slot] = cJSON_PrintUnformatted(line);
	return run->tail[slot] ? 0 : fail(-ENOMEM, "out of memory");
}

/* Returns -EBADMSG, unlogged, for an object that is not a flow. */
static int on_flow(struct run *run, const cJSON *line, bool unfiltered)
{
	const cJSON *json = json_get(line, "flow") ?: line;
	struct feed_record record = { .node = json_string(json, "node_name", ""), .line = line };
	int result = 0;

	if (flow_from_json(&record.flow, json) < 0)
		return -EBADMSG;
	if (!unfiltered || query_matches(&run->query, &record.flow, record.node)) {
		run->matched = true;
		if (run->keeps_tail)
			result = keep_in_tail(run, line);
		else if (run->query.first)
			result = run->feed->on_record(&record, run->feed->context);
		if (!result && run->query.first >= 0 && ++run->delivered >= run->query.first)
			result = FEED_DONE;
	}
	flow_release(&record.flow);
	return result;
}

static int on_time(struct run *run, uint64_t time_ns)
{
	settle_doubts(run);
	return run->feed->on_time ? run->feed->on_time(time_ns, run->feed->context) : 0;
}

static int on_agent_line(const cJSON *line, void *context)
{
	struct run *run = context;
	uint64_t time_ns;

	if (interrupted)
		return -EINTR;
	if (json_get(line, "flow")) {
		int result = on_flow(run, line, false);

		return result == -EBADMSG ? fail(result, "the agent sent an unreadable flow")
					  : result;
	}
	if (json_get(line, "lost_events"))
		note_loss(run, line);
	else if (json_get(line, "notice"))
		note_once(run, json_string(line, "notice", ""));
	else if (json_get(line, "term"))
		note_doubt(run, line);
	else if (json_get(line, "end"))
		run->ended = true;
	else if (flow_time_parse(json_string(line, "time", ""), &time_ns) == 0)
		return on_time(run, time_ns);
	return 0;
}

static int on_file_line(struct run *run, const char *text, const char *path, size_t number)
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
		note_loss(run, line);
		return 0;
	}
	if (json_get(line, "node_status") || json_get(line, "level"))
		return 0;
	result = on_flow(run, line, true);
	return result == -EBADMSG ? fail(-EINVAL, "%s:%zu: not a flow record", path, number)
				  : result;
}

static int read_file(struct run *run, const char *path)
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
			result = on_file_line(run, text, path, number);
	}
	if (!result && !interrupted && ferror(file))
		result = fail_errno(-errno, "cannot read %s", path);
	if (file && file != stdin)
		fclose(file);
	return result;
}

static int deliver_tail(struct run *run)
{
	uint64_t last = run->query.last;
	int result = 0;

	run->keeps_tail = false;
	for (uint64_t i = run->tail_count > last ? run->tail_count - last : 0;
	     i < run->tail_count && !result; i++) {
		AUTO(cJSON_Delete) cJSON *line = cJSON_Parse(run->tail[i % last]);

		result = line ? on_flow(run, line, false) : fail(-ENOMEM, "out of memory");
	}
	return result;
}

static void on_signal(int number)
{
	interrupted = true;
}

static int read_source(struct run *run)
{
	const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESETHAND };
	const char *file = cli_value(run->cli, "input-file");
	int result;

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
	run->keeps_tail = run->query.last >= 0 && !run->query.follow && (file || run->cli->cluster);
	if (file) {
		result = read_file(run, file);
	} else if (run->cli->cluster) {
		result = cluster_flows(run->cli, run->path, run->query.follow, on_agent_line, run,
				       &run->feed->incomplete);
	} else {
		result = cli_stream_json(run->cli, run->path, on_agent_line, run);
		if (!result && !run->ended)
			result =
				fail(-ECONNRESET, "the agent stopped before the end of its answer");
	}
	if (!result || result == FEED_DONE)
		result = settle_doubts(run) ?: result;
	if (result == -EINTR)
		result = 0;
	return !result && run->keeps_tail ? deliver_tail(run) : result;
}

int feed_run(struct cli *cli, struct feed *feed)
{
	struct run run = { .cli = cli, .feed = feed };
	int result = query_init(&run.query) ? fail(-ENOMEM, "out of memory") : read_options(&run);

	if (!result)
		result = read_source(&run);
	for (size_t i = 0; i < run.tail_capacity; i++)
		free(run.tail[i]);
	for (size_t i = 0; i < NOTICES_MAX; i++)
		free(run.notices[i]);
	for (size_t i = 0; i < FILTER_TERMS_MAX; i++)
		free(run.doubts[i]);
	free(run.tail);
	free(run.path);
	query_destroy(&run.query);
	return result == FEED_DONE ? 0 : result;
}
