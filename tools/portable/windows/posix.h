/*
 * As much of POSIX and glibc as kubectl weft uses and MinGW lacks. The headers that would declare
 * it are empty files, which mk/release.mk lists.
 */
#pragma once

#define WIN32_LEAN_AND_MEAN
#define NOGDI
#define NOMINMAX
#define NOUSER
#include <ws2tcpip.h>

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#undef far
#undef near

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define ESHUTDOWN ENOTCONN

int getentropy(void *buffer, size_t size);
#define timegm _mkgmtime

/* ---- text.c ---- */

void *memmem(const void *data, size_t size, const void *part, size_t part_size);
char *stpcpy(char *out, const char *text);
char *strcasestr(const char *text, const char *part);
char *strndup(const char *text, size_t limit);
char *strsep(char **rest, const char *separators);

/* Only the star is special, since filters allow nothing else. */
#define FNM_CASEFOLD 1
#define FNM_NOMATCH 1
int fnmatch(const char *pattern, const char *text, int flags);

/* ---- Files. A new file has the access rules of its folder, whatever mode is given. ---- */

#define O_CLOEXEC _O_NOINHERIT
#define O_NOCTTY 0
#define O_NONBLOCK 0
#define F_SETFL 0

static inline int fcntl(int fd, int command, int flags)
{
	return 0;
}

static inline int fchmod(int fd, mode_t mode)
{
	return 0;
}

#define fsync _commit
#define mkdir(path, mode) _mkdir(path)
int _mkdir(const char *path);

/* Windows' own refuses to replace a file. */
#define rename posix_rename
int posix_rename(const char *from, const char *to);

int mkostemps(char *path, int suffix_length, int flags);
int alphasort(const struct dirent **a, const struct dirent **b);
int scandir(const char *path, struct dirent ***out, int (*keep)(const struct dirent *),
	    int (*compare)(const struct dirent **, const struct dirent **));

/* ---- The console and signals ---- */

/* Windows' own says yes to NUL too. */
#define isatty posix_isatty
int posix_isatty(int fd);

struct winsize {
	unsigned short ws_row, ws_col;
};

#define TIOCGWINSZ 0
int ioctl(int fd, int request, struct winsize *size);

/* A handler runs on a thread of its own, and only once. */
struct sigaction {
	void (*sa_handler)(int number);
	int sa_flags;
};

#define SA_RESETHAND 0

static inline int sigaction(int number, const struct sigaction *action, void *old)
{
	return signal(number, action->sa_handler) == SIG_ERR ? -1 : 0;
}

/* ---- Sockets, which set errno. One is closed by evutil_closesocket(), never by close(). ---- */

int posix_socket_result(intptr_t result);
#define socket(...) posix_socket_result(socket(__VA_ARGS__))
#define bind(...) posix_socket_result(bind(__VA_ARGS__))
#define listen(...) posix_socket_result(listen(__VA_ARGS__))
#define setsockopt(fd, level, name, value, size) \
	posix_socket_result(setsockopt(fd, level, name, (const char *)(value), size))
