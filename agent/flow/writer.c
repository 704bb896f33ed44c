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

struct writer {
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
	char line[WRITER_LINE_MAX];
};

static void close_file(struct writer *writer)
{
	auto_close(&writer->fd);
	writer->fd = -1;
}

/* Without O_NONBLOCK, a pipe that has no reader would hang instead of being reported. */
static int open_file(struct writer *writer)
{
	char directory[PATH_MAX];

	if (*writer->path) {
		memcpy(directory, writer->path, sizeof(directory));
		file_make_dirs(dirname(directory), 0755);
		writer->fd = open(writer->path,
				  O_WRONLY | O_CREAT | O_APPEND | O_NONBLOCK | O_CLOEXEC, 0640);
	} else {
		writer->fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
	}
	return writer->fd < 0 || fstat(writer->fd, &writer->file) ? -errno : 0;
}

static bool is_rotated(const struct writer *writer)
{
	return *writer->path && S_ISREG(writer->file.st_mode);
}

/* Opens the file, and once a second follows one that was moved or truncated. */
static int check_file(struct writer *writer)
{
	struct stat now;

	if (writer->fd >= 0 && is_rotated(writer) &&
	    monotonic_ms() - writer->checked_ms >= RETRY_MS) {
		writer->checked_ms = monotonic_ms();
		if (stat(writer->path, &now) == 0 && now.st_ino == writer->file.st_ino)
			writer->file = now;
		else
			close_file(writer);
	}
	return writer->fd < 0 ? open_file(writer) : 0;
}

static int rotate(struct writer *writer)
{
	char older[PATH_MAX + 16], newer[PATH_MAX + 16];

	for (int i = writer->backups; i > 0; i--) {
		snprintf(older, sizeof(older), "%s.%d", writer->path, i);
		snprintf(newer, sizeof(newer), "%s.%d", writer->path, i - 1);
		if (rename(i > 1 ? newer : writer->path, older) && errno != ENOENT)
			return -errno;
	}
	if (!writer->backups && unlink(writer->path) && errno != ENOENT)
		return -errno;
	close_file(writer);
	return open_file(writer);
}

/* A file is never left with half a line. */
static int write_line(struct writer *writer, size_t size)
{
	int error = check_file(writer);
	size_t sent = 0;

	if (!error && is_rotated(writer) && writer->file.st_size &&
	    writer->file.st_size + (int64_t)size > writer->max_size)
		error = rotate(writer);
	while (!error && sent < size) {
		ssize_t done = write(writer->fd, writer->line + sent, size - sent);

		if (done >= 0)
			sent += done;
		else if (errno == EAGAIN)
			poll(&(struct pollfd){ .fd = writer->fd, .events = POLLOUT }, 1, -1);
		else if (errno != EINTR)
			error = -errno;
	}
	if (!error) {
		writer->file.st_size += size;
		writer->written++;
		return 0;
	}
	if (sent && is_rotated(writer) && ftruncate(writer->fd, writer->file.st_size))
		error = -errno;
	close_file(writer);
	return error;
}

/* Waits for a second at most. The agent's closing of the queue ends the wait too. */
static int await_queue(const struct writer *writer, short events)
{
	return poll(&(struct pollfd){ .fd = writer->queue[0], .events = events }, 1, RETRY_MS);
}

static void *run(void *context)
{
	struct writer *writer = context;
	ssize_t size;

	writer->error = check_file(writer);
	for (;;) {
		if (await_queue(writer, POLLIN) <= 0) {
			writer->error = check_file(writer);
			continue;
		}
		size = recv(writer->queue[0], writer->line, sizeof(writer->line), 0);
		if (size <= 0)
			break;
		while ((writer->error = write_line(writer, size)))
			if (await_queue(writer, 0) > 0)
				return NULL;
	}
	return NULL;
}

static void writer_free(struct writer *writer)
{
	close_file(writer);
	auto_close(&writer->queue[0]);
	auto_close(&writer->queue[1]);
	free(writer);
}

int writer_open(struct writer **out, const struct writer_options *options)
{
	const char *path = options->path ?: "";
	struct writer *writer;
	int error;

	if (strlen(path) >= sizeof(writer->path))
		return -ENAMETOOLONG;
	writer = calloc(1, sizeof(*writer));
	if (!writer)
		return -ENOMEM;
	memcpy(writer->path, path, strlen(path));
	writer->max_size = options->max_size;
	writer->backups = options->backups;
	writer->fd = writer->queue[0] = writer->queue[1] = -1;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, writer->queue))
		error = -errno;
	else
		error = thread_start(&writer->thread, run, writer);
	if (error) {
		writer_free(writer);
		return error;
	}
	*out = writer;
	return 0;
}

void writer_close(struct writer *writer)
{
	uint64_t end_ns = clock_ns(CLOCK_REALTIME) + CLOSE_MS * 1000000ULL;
	const struct timespec deadline = { end_ns / 1000000000, end_ns % 1000000000 };

	if (!writer)
		return;
	shutdown(writer->queue[1], SHUT_RDWR);
	if (pthread_timedjoin_np(writer->thread, NULL, &deadline) == 0)
		writer_free(writer);
	else
		pthread_detach(writer->thread);
}

int writer_send(struct writer *writer, const char *line, size_t size)
{
	if (size > WRITER_LINE_MAX)
		return -EMSGSIZE;
	return send(writer->queue[1], line, size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

int writer_fd(const struct writer *writer)
{
	return writer->queue[1];
}

uint64_t writer_written(const struct writer *writer)
{
	return writer->written;
}

int writer_error(const struct writer *writer)
{
	return writer->error;
}
