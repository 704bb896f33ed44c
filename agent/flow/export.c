/*
 * The exporter is one more reader of the history. While its output is stuck it stays where it is,
 * and the next line that it writes says how many records it missed.
 */
#include "agent/flow/export.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "agent/flow/filter.h"
#include "lib/file.h"
#include "lib/log.h"

#define RETRY_MS 1000
#define CLOSE_MS 500

struct exporter {
	struct flows *flows;
	struct filter *filter;
	struct event *turn;
	const char *path; /* NULL for standard output */
	int64_t max_size;
	int backups;

	int fd;
	struct stat file; /* st_size follows what is written */
	uint64_t checked_ms;
	int error;
	char problem[PATH_MAX + 128];

	uint64_t cursor;
	uint64_t unreported; /* records missed since the last line */
	uint64_t written;
	char *line; /* ends with its newline, and no NUL */
	size_t line_size;
	size_t line_sent;
};

static void set_error(struct exporter *exporter, int error)
{
	const char *target = exporter->path ? exporter->path : "standard output";

	if (error == exporter->error)
		return;
	exporter->error = error;
	if (!error) {
		log_info("exporting flows to %s again", target);
		return;
	}
	snprintf(exporter->problem, sizeof(exporter->problem), "cannot export flows to %s: %s",
		 target, strerror(-error));
	log_warn("%s", exporter->problem);
}

static void close_file(struct exporter *exporter)
{
	auto_close(&exporter->fd);
	exporter->fd = -1;
	exporter->line_sent = 0;
}

static int open_file(struct exporter *exporter)
{
	char directory[PATH_MAX];

	if (exporter->path) {
		snprintf(directory, sizeof(directory), "%s", exporter->path);
		file_make_dirs(dirname(directory), 0755);
		exporter->fd = open(exporter->path,
				    O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC, 0640);
	} else {
		exporter->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
	}
	return exporter->fd < 0 || fstat(exporter->fd, &exporter->file) ? -errno : 0;
}

static bool is_rotated(const struct exporter *exporter)
{
	return exporter->path && S_ISREG(exporter->file.st_mode);
}

/* Once a second: tries again after a failure, and follows a file that was moved or truncated. */
static bool check_file(struct exporter *exporter)
{
	struct stat now;
	int error;

	if (exporter->checked_ms && monotonic_ms() - exporter->checked_ms < RETRY_MS)
		return exporter->fd >= 0;
	exporter->checked_ms = monotonic_ms();
	if (exporter->fd >= 0 && is_rotated(exporter)) {
		if (stat(exporter->path, &now) == 0 && now.st_ino == exporter->file.st_ino)
			exporter->file = now;
		else
			close_file(exporter);
	}
	if (exporter->fd < 0 && (error = open_file(exporter)))
		set_error(exporter, error);
	return exporter->fd >= 0;
}

static int rotate(struct exporter *exporter)
{
	char older[PATH_MAX + 16], newer[PATH_MAX + 16];

	for (int i = exporter->backups; i > 0; i--) {
		snprintf(older, sizeof(older), "%s.%d", exporter->path, i);
		snprintf(newer, sizeof(newer), "%s.%d", exporter->path, i - 1);
		if (rename(i > 1 ? newer : exporter->path, older) && errno != ENOENT)
			return -errno;
	}
	if (!exporter->backups && unlink(exporter->path) && errno != ENOENT)
		return -errno;
	close_file(exporter);
	return open_file(exporter);
}

/*
 * Standard output's blocking mode is shared with other processes, so it is left as it is. A pipe
 * that polls as writable takes PIPE_BUF bytes without blocking.
 */
static int write_some(struct exporter *exporter)
{
	struct pollfd writable = { .fd = exporter->fd, .events = POLLOUT };
	size_t size = exporter->line_size - exporter->line_sent;
	ssize_t done;

	if (!S_ISREG(exporter->file.st_mode)) {
		if (poll(&writable, 1, 0) <= 0)
			return -EAGAIN;
		size = size < PIPE_BUF ? size : PIPE_BUF;
	}
	done = write(exporter->fd, exporter->line + exporter->line_sent, size);
	if (done < 0)
		return errno == EINTR ? -EAGAIN : -errno;
	exporter->line_sent += done;
	return 0;
}

/* Returns whether the line is out. A file is never left with half of one. */
static bool write_line(struct exporter *exporter)
{
	int error = 0;

	if (is_rotated(exporter) && exporter->file.st_size &&
	    exporter->file.st_size + (int64_t)exporter->line_size > exporter->max_size)
		error = rotate(exporter);
	while (!error && exporter->line_sent < exporter->line_size)
		error = write_some(exporter);
	if (error == -EAGAIN)
		return false;
	if (error && exporter->line_sent && is_rotated(exporter) &&
	    ftruncate(exporter->fd, exporter->file.st_size))
		error = -errno;
	set_error(exporter, error);
	if (error) {
		close_file(exporter);
		return false;
	}
	exporter->file.st_size += exporter->line_size;
	exporter->written++;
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
	exporter->line_sent = 0;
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
	if (!check_file(exporter))
		return false;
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
	else if (exporter->line && exporter->fd >= 0)
		evtimer_add(exporter->turn, &(struct timeval){ .tv_usec = 5000 });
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
	return 0;
}

int exporter_open(struct exporter **out, struct flows *flows)
{
	const struct config *config = flows->agent->config;
	const char *path = config_string(config, "flows.export.path");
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
		.path = strcmp(path, "-") == 0 ? NULL : path,
		.max_size = config_int(config, "flows.export.maxSizeMiB") << 20,
		.backups = config_int(config, "flows.export.maxBackups"),
		.fd = -1,
	};
	if (!exporter->filter || !exporter->turn)
		return fail_errno(-ENOMEM, "cannot export flows");
	error = add_filters(exporter, config);
	if (error)
		return error;

	/* A file that cannot be opened is no reason to keep a node off the network. */
	check_file(exporter);
	*out = take(exporter);
	return 0;
}

void exporter_close(struct exporter *exporter)
{
	uint64_t deadline_ms = monotonic_ms() + CLOSE_MS;

	if (!exporter)
		return;
	while (exporter->fd >= 0 && monotonic_ms() < deadline_ms && export_slice(exporter))
		;
	close_file(exporter);
	if (exporter->turn)
		event_free(exporter->turn);
	filter_free(exporter->filter);
	free(exporter->line);
	free(exporter);
}

uint64_t exporter_written(const struct exporter *exporter)
{
	return exporter->written;
}

const char *exporter_problem(const struct exporter *exporter)
{
	return exporter->error ? exporter->problem : NULL;
}
