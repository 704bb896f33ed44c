/*
 * Writes lines to a rotating file, a pipe or standard output. A thread of its own makes every call
 * on the file, so a disk that hangs holds up nothing else.
 */
#pragma once

#include "lib/base/util.h"

#define WRITER_LINE_MAX (128 << 10)

struct writer_options {
	const char *path; /* NULL for standard output */
	int64_t max_size;
	int backups;
};

struct writer;

/* Returns 0 or a negative errno. If the file cannot be opened, only writer_error() says so. */
int writer_open(struct writer **out, const struct writer_options *options);

/* Waits a moment for the lines in the queue, and abandons a thread that is stuck. */
void writer_close(struct writer *writer);

/* Queues a line, with its newline. Returns 0, -EAGAIN if the queue is full, or another errno. */
int writer_send(struct writer *writer, const char *line, size_t size);

/* Polls as writable when the queue has room again. */
int writer_fd(const struct writer *writer);

uint64_t writer_written(const struct writer *writer);

/* The negative errno of the last attempt on the file, or 0. It is tried again each second. */
int writer_error(const struct writer *writer);
