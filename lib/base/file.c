#include "lib/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "lib/base/system.h"
#include "lib/base/array.h"
#include "lib/base/text.h"

#define READ_SIZE 16384
#define NOMINAL_SIZE_MAX (1u << 20)

static int read_all(int fd, size_t limit, char **out, size_t *size)
{
	AUTO(free) char *data = NULL;
	size_t used = 0;

	for (;;) {
		/* Asking for one byte past the limit shows whether the file is too long. */
		size_t wanted = MIN(READ_SIZE - 1, limit - used) + 1;
		char *end = array_reserve(&data, used, wanted, 1);
		ssize_t got;

		if (!end)
			return -ENOMEM;
		got = TEMP_FAILURE_RETRY(read(fd, end, wanted));
		if (got < 0)
			return -errno;
		if (got == 0)
			break;
		used += (size_t)got;
		if (used > limit)
			return -EFBIG;
	}

	data[used] = '\0';
	if (size)
		*size = used;
	*out = take(data);
	return 0;
}

int file_read(const char *path, size_t limit, char **out, size_t *size)
{
	AUTO(close) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	struct stat status;

	/* Only the open must not wait: a pipe that has a writer is read to its end. */
	if (fd < 0 || fcntl(fd, F_SETFL, 0) || fstat(fd, &status))
		return -errno;
	/* A file of /sys claims the size of a page, however short it is. */
	if (S_ISREG(status.st_mode) && (size_t)status.st_size > MAX(limit, NOMINAL_SIZE_MAX))
		return -EFBIG;
	return read_all(fd, limit, out, size);
}

int file_read_int(const char *path, long *out)
{
	AUTO(free) char *text = NULL;
	int64_t value;
	int err = file_read(path, 64, &text, NULL);

	if (err || !text)
		return err;

	text[strcspn(text, "\r\n")] = '\0';
	err = text_parse_int(text, LONG_MIN, LONG_MAX, &value);
	if (!err)
		*out = value;
	return err;
}

int file_write_all(int fd, const void *data, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t wrote =
			TEMP_FAILURE_RETRY(write(fd, (const char *)data + done, size - done));

		if (wrote < 0)
			return -errno;
		done += (size_t)wrote;
	}
	return 0;
}

int file_write_atomic(const char *path, const void *data, size_t size, mode_t mode)
{
	int dir_length = (int)path_folder_length(path);
	AUTO(close) int fd = -1;
	char temporary[PATH_MAX];
	int err;

	if (snprintf(temporary, sizeof(temporary), "%.*s.weft-XXXXXX.tmp", dir_length, path) >=
	    (int)sizeof(temporary))
		return -ENAMETOOLONG;

	fd = mkostemps(temporary, (int)strlen(".tmp"), O_CLOEXEC);
	if (fd < 0)
		return -errno;

	err = file_write_all(fd, data, size);
	if (!err && (fchmod(fd, mode) || fsync(fd)))
		err = -errno;
	/* Closed first, because a program that is open for writing cannot be run. */
	if (!err && (close(take_fd(&fd)) || rename(temporary, path)))
		err = -errno;
	if (err)
		unlink(temporary);
	return err;
}

int file_write_in_place(const char *path, const char *text)
{
	AUTO(close) int fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOCTTY);

	return fd < 0 ? -errno : file_write_all(fd, text, strlen(text));
}

int file_make_dirs(const char *path, mode_t mode)
{
	AUTO(free) char *copy = strdup(path);
	struct stat status;

	if (!copy)
		return -ENOMEM;

	for (char *end = copy; *end;) {
		char separator;

		end = strchrnul(end + 1, '/');
		separator = *end;
		*end = '\0';
		if (mkdir(copy, mode) && errno != EEXIST)
			return -errno;
		*end = separator;
	}

	if (stat(path, &status))
		return -errno;
	return S_ISDIR(status.st_mode) ? 0 : -ENOTDIR;
}
