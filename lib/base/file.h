/* Whole files. Functions return 0 or a negative errno, and do not log. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

/*
 * The caller frees *out, which ends with a NUL that *size does not count. size may be NULL.
 * -EFBIG past limit bytes. A FIFO with no writer reads as empty instead of blocking.
 */
int file_read(const char *path, size_t limit, char **out, size_t *size);

/* A file that holds one decimal number, as under /proc/sys. */
int file_read_int(const char *path, long *out);

/*
 * Replaces a file by rename, so that a reader or a crash sees the old content or the new. The
 * temporary name is hidden and ends in ".tmp".
 */
int file_write_atomic(const char *path, const void *data, size_t size, mode_t mode);

/* Writes over a file that must exist and cannot be renamed, as under /proc/sys. */
int file_write_in_place(const char *path, const char *text);

/* Retries short and interrupted writes. */
int file_write_all(int fd, const void *data, size_t size);

/* Creates a directory and its parents. Those that exist keep their mode. */
int file_make_dirs(const char *path, mode_t mode);
