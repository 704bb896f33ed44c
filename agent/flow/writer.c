/*
 * The queue is a socket pair that carries a line in each message. The thread shares nothing else
 * with the agent but two atomics, and never logs.
 */
#include "agent/flow/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "lib/base/file.h"
#include "lib/linux/thread.h"

#define RETRY_MS 1000
#define CLOSE_MS 500

struct sink {
	int queue[2]; /* the thread's end, and the agent's */
	pthread_t thread;
	_Atomic uint64_t written;
	atomic_int error;

	/* The rest is the thread's. */
	char path[PATH_MAX]; /* empty for standard output */
	int64_t max_size;
	int backups;
	int fd;
	struct stat file; /* st_size follows what is written */
	uint64_t checked_ms;
	char line[SINK_LINE_MAX];
};

static void close_file(struct sink *sink)
{
	auto_close(&sink->fd);
	sink->fd = -1;
}

/* Without O_NONBLOCK, a pipe that has no reader would hang instead of being reported. */
static int open_file(struct sink *sink)
{
	char directory[PATH_MAX];

	if (*sink->path) {
		memcpy(directory, sink->path, sizeof(directory));
		file_make_dirs(dirname(directory), 0755);
		sink->fd = open(sink->path, O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC,
				0640);
	} else {
		sink->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
	}
	return sink->fd < 0 || fstat(sink->fd, &sink->file) ? -errno : 0;
}

static bool is_rotated(const struct sink *sink)
{
	return *sink->path && S_ISREG(sink->file.st_mode);
}

/* Opens the file, and once a second follows one that was moved or truncated. */
static int check_file(struct sink *sink)
{
	struct stat now;

	if (sink->fd >= 0 && is_rotated(sink) && monotonic_ms() - sink->checked_ms >= RETRY_MS) {
		sink->checked_ms = monotonic_ms();
		if (stat(sink->path, &now) == 0 && now.st_ino == sink->file.st_ino)
			sink->file = now;
		else
			close_file(sink);
	}
	return sink->fd < 0 ? open_file(sink) : 0;
}

static int rotate(struct sink *sink)
{
	char older[PATH_MAX + 16], newer[PATH_MAX + 16];

	for (int i = sink->backups; i > 0; i--) {
		snprintf(older, sizeof(older), "%s.%d", sink->path, i);
		snprintf(newer, sizeof(newer), "%s.%d", sink->path, i - 1);
		if (rename(i > 1 ? newer : sink->path, older) && errno != ENOENT)
			return -errno;
	}
	if (!sink->backups && unlink(sink->path) && errno != ENOENT)
		return -errno;
	close_file(sink);
	return open_file(sink);
}

/* A file is never left with half a line. */
static int write_line(struct sink *sink, size_t size)
{
	int error = check_file(sink);
	size_t sent = 0;

	if (!error && is_rotated(sink) && sink->file.st_size &&
	    sink->file.st_size + (int64_t)size > sink->max_size)
		error = rotate(sink);
	while (!error && sent < size) {
		ssize_t done = write(sink->fd, sink->line + sent, size - sent);

		if (done >= 0)
			sent += done;
		else if (errno == EAGAIN)
			poll(&(struct pollfd){ .fd = sink->fd, .events = POLLOUT }, 1, -1);
		else if (errno != EINTR)
			error = -errno;
	}
	if (!error) {
		sink->file.st_size += size;
		sink->written++;
		return 0;
	}
	if (sent && is_rotated(sink) && ftruncate(sink->fd, sink->file.st_size))
		error = -errno;
	close_file(sink);
	return error;
}

/* Returns poll()'s answer within a second. The agent's close is heard whatever the events. */
static int await_queue(const struct sink *sink, short events)
{
	return poll(&(struct pollfd){ .fd = sink->queue[0], .events = events }, 1, RETRY_MS);
}

static void *run(void *context)
{
	struct sink *sink = context;
	ssize_t size;

	sink->error = check_file(sink);
	for (;;) {
		if (await_queue(sink, POLLIN) <= 0) {
			sink->error = check_file(sink);
			continue;
		}
		size = recv(sink->queue[0], sink->line, sizeof(sink->line), 0);
		if (size <= 0)
			break;
		while ((sink->error = write_line(sink, size)))
			if (await_queue(sink, 0) > 0)
				return NULL;
	}
	return NULL;
}

static void sink_free(struct sink *sink)
{
	close_file(sink);
	auto_close(&sink->queue[0]);
	auto_close(&sink->queue[1]);
	free(sink);
}

int sink_open(struct sink **out, const struct sink_options *options)
{
	const char *path = options->path ?: "";
	struct sink *sink;
	int error;

	if (strlen(path) >= sizeof(sink->path))
		return -ENAMETOOLONG;
	sink = calloc(1, sizeof(*sink));
	if (!sink)
		return -ENOMEM;
	memcpy(sink->path, path, strlen(path));
	sink->max_size = options->max_size;
	sink->backups = options->backups;
	sink->fd = sink->queue[0] = sink->queue[1] = -1;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sink->queue))
		error = -errno;
	else
		error = thread_start(&sink->thread, run, sink);
	if (error) {
		sink_free(sink);
		return error;
	}
	*out = sink;
	return 0;
}

void sink_close(struct sink *sink)
{
	uint64_t end_ns = clock_ns(CLOCK_REALTIME) + CLOSE_MS * 1000000ULL;
	const struct timespec deadline = { end_ns / 1000000000, end_ns % 1000000000 };

	if (!sink)
		return;
	shutdown(sink->queue[1], SHUT_RDWR);
	if (pthread_timedjoin_np(sink->thread, NULL, &deadline) == 0)
		sink_free(sink);
	else
		pthread_detach(sink->thread);
}

int sink_send(struct sink *sink, const char *line, size_t size)
{
	if (size > SINK_LINE_MAX)
		return -EMSGSIZE;
	return send(sink->queue[1], line, size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int sink_fd(const struct sink *sink)
{
	return sink->queue[1];
}

uint64_t sink_written(const struct sink *sink)
{
	return sink->written;
}

int sink_error(const struct sink *sink)
{
	return sink->error;
}
