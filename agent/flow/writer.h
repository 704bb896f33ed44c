/*
 * Writes lines to a rotating file, a pipe or standard output. A thread of its own makes every call
 * on the file, so a disk that hangs holds up nothing else.
 */
#pragma once

#include "lib/base/util.h"

#define SINK_LINE_MAX (128 << 10)

struct sink_options {
	const char *path; /* NULL for standard output */
	int64_t max_size;
	int backups;
};

struct sink;

/* Returns 0 or a negative errno. A file that cannot be opened is only sink_error()'s concern. */
int sink_open(struct sink **out, const struct sink_options *options);

/* Waits a moment for the lines in the queue, and abandons a thread that is stuck. */
void sink_close(struct sink *sink);

/* Queues a line, with its newline. Returns 0, -EAGAIN if the queue is full, or another errno. */
int sink_send(struct sink *sink, const char *line, size_t size);

/* Polls as writable when the queue has room again. */
int sink_fd(const struct sink *sink);

uint64_t sink_written(const struct sink *sink);

/* The negative errno of the last attempt on the file, or 0. It is tried again each second. */
int sink_error(const struct sink *sink);
