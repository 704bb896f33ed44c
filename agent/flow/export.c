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

#include "agent/core/reconciler.h"
#include "agent/flow/writer.h"
#include "lib/base/log.h"
#include "lib/flow/filter/filter.h"

#define CLOSE_MS 500
#define STALL_MS 2000

struct exporter {
	const struct collector *collector;
	struct filter *filter;
	struct writer *writer;
	struct reconciler *reconciler;
	struct event *room; /* in the writer's queue */
	const char *target;
	const char *cause; /* of the problem; NULL if there is none */
	char problem[PATH_MAX + 128];
	uint64_t stalled_ms; /* since when the queue has been full; 0 if it is not */

	uint64_t cursor;
	uint64_t lost;
	uint64_t unreported; /* records lost since the last line */
	char *line;	     /* ends with its newline, and no NUL */
	size_t line_size;
};

static void update_problem(struct exporter *exporter)
{
	int error = writer_error(exporter->writer);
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

/* Returns false if the queue is full, so that the line must wait. */
static bool write_line(struct exporter *exporter)
{
	int error = writer_send(exporter->writer, exporter->line, exporter->line_size);

	if (error == -EAGAIN) {
		exporter->stalled_ms = exporter->stalled_ms ?: monotonic_ms();
		return false;
	}
	exporter->stalled_ms = 0;
	exporter->lost += error != 0;
	free(take(exporter->line));
	return true;
}

static void set_line(struct exporter *exporter, cJSON *json)
{
	exporter->line = json ? cJSON_PrintUnformatted(json) : NULL;
	cJSON_Delete(json);
	if (!exporter->line) {
		exporter->lost++;
		return;
	}
	exporter->line_size = strlen(exporter->line) + 1;
	exporter->line[exporter->line_size - 1] = '\n';
}

/* Deals with one record. Returns false if it must wait for the writer or for new records. */
static bool export_next(struct exporter *exporter)
{
	const struct flow_origin *origin = &exporter->collector->origin;
	const struct flow *flow = history_get(&exporter->collector->history, exporter->cursor);

	if ((exporter->line && !write_line(exporter)) || !flow)
		return false;
	if (exporter->unreported) {
		set_line(exporter, flow_loss_to_json("HUBBLE_RING_BUFFER", exporter->unreported,
						     origin->node, flow->time_ns));
		exporter->unreported = 0;
		return true;
	}
	if (filter_matches(exporter->filter, flow, origin->node))
		set_line(exporter, flow_to_json(flow, origin, exporter->cursor));
	exporter->cursor++;
	return true;
}

static int export_step(void *context, uint64_t deadline_ns)
{
	struct exporter *exporter = context;
	uint64_t oldest = exporter->collector->history.first;
	bool more;

	if (exporter->cursor < oldest) {
		exporter->lost += oldest - exporter->cursor;
		exporter->unreported += oldest - exporter->cursor;
		exporter->cursor = oldest;
	}
	do
		more = export_next(exporter);
	while (more && !deadline_passed(deadline_ns));
	if (!more && exporter->line)
		event_add(exporter->room, NULL);
	update_problem(exporter);
	return more ? RECONCILE_MORE : RECONCILE_DONE;
}

void exporter_wake(struct exporter *exporter)
{
	reconciler_mark(exporter->reconciler);
}

static void on_room(evutil_socket_t fd, short what, void *exporter)
{
	exporter_wake(exporter);
}

static int add_filters(struct filter *filter, const struct config *config)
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
		if (filter_add(filter, name, value ? value : "", &error))
			return fail(-EINVAL, "flows.export.filters: %s", error.message);
	}
	if (filter_needs_node(filter))
		return fail(-EINVAL, "flows.export.filters: node-label is only for weft flows");
	return 0;
}

int exporter_check(struct agent *agent)
{
	AUTO(filter_free) struct filter *filter = filter_new();

	if (!*config_string(agent->config, "flows.export.path"))
		return 0;
	return filter ? add_filters(filter, agent->config) : -ENOMEM;
}

int exporter_open(struct exporter **out, const struct collector *collector)
{
	static const struct reconciler_ops ops = { .name = "flow export", .step = export_step };
	const struct config *config = collector->agent->config;
	const char *path = config_string(config, "flows.export.path");
	const struct writer_options options = {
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
		.collector = collector,
		.filter = filter_new(),
		.target = options.path ?: "standard output",
	};
	if (!exporter->filter ||
	    reconciler_new(&exporter->reconciler, collector->agent, &ops, exporter))
		return fail_errno(-ENOMEM, "cannot export flows");
	error = add_filters(exporter->filter, config);
	if (error)
		return error;

	error = writer_open(&exporter->writer, &options);
	if (error)
		return fail_errno(error, "cannot export flows");
	exporter->room = event_new(collector->agent->base, writer_fd(exporter->writer), EV_WRITE,
				   on_room, exporter);
	if (!exporter->room)
		return fail_errno(-ENOMEM, "cannot export flows");
	*out = take(exporter);
	return 0;
}

static void finish(struct exporter *exporter)
{
	struct pollfd room = { .fd = writer_fd(exporter->writer), .events = POLLOUT };
	uint64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + CLOSE_MS * NS_PER_MS;

	while (export_step(exporter, deadline_ns) == RECONCILE_DONE && exporter->line &&
	       !deadline_passed(deadline_ns))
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
	writer_close(exporter->writer);
	filter_free(exporter->filter);
	free(exporter->line);
	free(exporter);
}

uint64_t exporter_written(const struct exporter *exporter)
{
	return exporter ? writer_written(exporter->writer) : 0;
}

uint64_t exporter_lost(const struct exporter *exporter)
{
	return exporter ? exporter->lost : 0;
}

const char *exporter_problem(const struct exporter *exporter)
{
	return exporter->cause ? exporter->problem : NULL;
}
