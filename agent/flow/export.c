/*
 * The exporter is one more reader of the history. While its output is stuck it stays where it is,
 * and the next line that it writes says how many records it missed.
 */
#include "agent/flow/export.h"

#include <errno.h>
#include <event2/event.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "lib/flow/filter/filter.h"
#include "agent/flow/writer.h"
#include "lib/base/log.h"

#define CLOSE_MS 500
#define STALL_MS 2000

struct exporter {
	struct flows *flows;
	struct filter *filter;
	struct sink *sink;
	struct event *turn;
	struct event *room; /* in the sink's queue */
	const char *target;
	const char *cause; /* of the problem; NULL if there is none */
	char problem[PATH_MAX + 128];
	uint64_t stalled_ms; /* since when the queue has been full; 0 if it is not */

	uint64_t cursor;
	uint64_t unreported; /* records missed since the last line */
	char *line;	     /* ends with its newline, and no NUL */
	size_t line_size;
};

static void update_problem(struct exporter *exporter)
{
	int error = sink_error(exporter->sink);
	const char *cause = error ? strerror(-error) : NULL;

	if (!cause && exporter->stalled_ms && monotonic_ms() - exporter->stalled_ms > STALL_MS)
		cause = "a write does not finish";
	if (cause == exporter->cause)
		return;
	exporter->cause = cause;
	if (!cause) {
		log_info("exporting flows to %s again", exporter->target);
		return;
	}
	snprintf(exporter->problem, sizeof(exporter->problem), "cannot export flows to %s: %s",
		 exporter->target, cause);
	log_warn("%s", exporter->problem);
}

/* Returns whether the line is dealt with. */
static bool write_line(struct exporter *exporter)
{
	int error = sink_send(exporter->sink, exporter->line, exporter->line_size);

	if (error == -EAGAIN) {
		exporter->stalled_ms = exporter->stalled_ms ?: monotonic_ms();
		return false;
	}
	exporter->stalled_ms = 0;
	exporter->flows->lost_by_export += error != 0;
	free(take(exporter->line));
	return true;
}

static void set_line(struct exporter *exporter, cJSON *json)
{
	exporter->line = json ? cJSON_PrintUnformatted(json) : NULL;
	cJSON_Delete(json);
	if (!exporter->line) {
		exporter->flows->lost_by_export++;
		return;
	}
	exporter->line_size = strlen(exporter->line) + 1;
	exporter->line[exporter->line_size - 1] = '\n';
}

static void count_forgotten(struct exporter *exporter)
{
	struct flows *flows = exporter->flows;

	if (exporter->cursor >= flows->history.first)
		return;
	flows->lost_by_export += flows->history.first - exporter->cursor;
	exporter->unreported += flows->history.first - exporter->cursor;
	exporter->cursor = flows->history.first;
}

/* Returns whether there is more to do at once. */
static bool export_slice(struct exporter *exporter)
{
	const struct flows *flows = exporter->flows;

	count_forgotten(exporter);
	for (size_t scanned = 0, written = 0; scanned < SLICE_SCANNED && written < SLICE_WRITTEN;
	     scanned++) {
		const struct flow *flow = history_get(&flows->history, exporter->cursor);

		written += exporter->line != NULL;
		if ((exporter->line && !write_line(exporter)) || !flow)
			return false;
		if (exporter->unreported) {
			set_line(exporter,
				 flow_loss_to_json("HUBBLE_RING_BUFFER", exporter->unreported,
						   flows->origin.node, flow->time_ns));
			exporter->unreported = 0;
			continue;
		}
		if (filter_matches(exporter->filter, flow, flows->origin.node))
			set_line(exporter, flow_to_json(flow, &flows->origin, exporter->cursor));
		exporter->cursor++;
	}
	return true;
}

static void on_turn(evutil_socket_t fd, short what, void *context)
{
	struct exporter *exporter = context;

	if (export_slice(exporter))
		exporter_wake(exporter);
	else if (exporter->line)
		event_add(exporter->room, NULL);
	update_problem(exporter);
}

void exporter_wake(struct exporter *exporter)
{
	evtimer_add(exporter->turn, &(struct timeval){});
}

static int add_filters(struct exporter *exporter, const struct config *config)
{
	const char *const *terms;
	size_t count = config_strings(config, "flows.export.filters", &terms);

	for (size_t i = 0; i < count; i++) {
		AUTO(free) char *name = strdup(terms[i] + strspn(terms[i], "-"));
		struct parse_error error;
		char *value = name;

		if (!name)
			return fail_errno(-ENOMEM, "cannot export flows");
		strsep(&value, "=");
		if (filter_add(exporter->filter, name, value ? value : "", &error))
			return fail(-EINVAL, "flows.export.filters: %s", error.message);
	}
	if (filter_needs_node(exporter->filter))
		return fail(-EINVAL, "flows.export.filters: node-label is only for weft flows");
	return 0;
}

int exporter_open(struct exporter **out, struct flows *flows)
{
	const struct config *config = flows->agent->config;
	const char *path = config_string(config, "flows.export.path");
	const struct sink_options options = {
		.path = strcmp(path, "-") == 0 ? NULL : path,
		.max_size = config_int(config, "flows.export.maxSizeMiB") << 20,
		.backups = config_int(config, "flows.export.maxBackups"),
	};
	AUTO(exporter_close) struct exporter *exporter = NULL;
	int error;

	if (!*path)
		return 0;
	exporter = calloc(1, sizeof(*exporter));
	if (!exporter)
		return fail_errno(-ENOMEM, "cannot export flows");
	*exporter = (struct exporter){
		.flows = flows,
		.filter = filter_new(),
		.turn = evtimer_new(flows->agent->base, on_turn, exporter),
		.target = options.path ?: "standard output",
	};
	if (!exporter->filter || !exporter->turn)
		return fail_errno(-ENOMEM, "cannot export flows");
	error = add_filters(exporter, config);
	if (error)
		return error;

	error = sink_open(&exporter->sink, &options);
	if (error)
		return fail_errno(error, "cannot export flows");
	exporter->room =
		event_new(flows->agent->base, sink_fd(exporter->sink), EV_WRITE, on_turn, exporter);
	if (!exporter->room)
		return fail_errno(-ENOMEM, "cannot export flows");
	*out = take(exporter);
	return 0;
}

static void finish(struct exporter *exporter)
{
	struct pollfd room = { .fd = sink_fd(exporter->sink), .events = POLLOUT };
	uint64_t deadline_ms = monotonic_ms() + CLOSE_MS;

	while (monotonic_ms() < deadline_ms && (export_slice(exporter) || exporter->line))
		poll(&room, 1, CLOSE_MS / 10);
}

void exporter_close(struct exporter *exporter)
{
	if (!exporter)
		return;
	if (exporter->room) {
		finish(exporter);
		event_free(exporter->room);
	}
	sink_close(exporter->sink);
	if (exporter->turn)
		event_free(exporter->turn);
	filter_free(exporter->filter);
	free(exporter->line);
	free(exporter);
}

uint64_t exporter_written(const struct exporter *exporter)
{
	return sink_written(exporter->sink);
}

const char *exporter_problem(const struct exporter *exporter)
{
	return exporter->cause ? exporter->problem : NULL;
}
