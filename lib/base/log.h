/* Log lines on standard error. A message is always one line, whatever text it quotes. */
#pragma once

#include <stdbool.h>

#include "lib/base/util.h"

enum log_level {
	LOG_LEVEL_ERROR,
	LOG_LEVEL_WARN,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG,
};

enum log_format {
	LOG_FORMAT_PLAIN, /* "program: message", for commands; the default */
	LOG_FORMAT_TEXT,  /* time, level and message */
	LOG_FORMAT_JSON,
};

#define LOG_MESSAGE_MAX 2048

void log_set_level(enum log_level level);
void log_set_format(enum log_format format);

/* Keeps errno, and cuts a message at LOG_MESSAGE_MAX. */
void log_write(enum log_level level, const char *format, ...) PRINTF(2, 3);

#define log_error(...) log_write(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warn(...) log_write(LOG_LEVEL_WARN, __VA_ARGS__)
#define log_info(...) log_write(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_write(LOG_LEVEL_DEBUG, __VA_ARGS__)

/* Logs an error and yields its first argument: return fail(-ERANGE, "size %u: ...", size). */
#define fail(result, ...)                                \
	({                                               \
		__auto_type failure_ = (result);         \
		log_write(LOG_LEVEL_ERROR, __VA_ARGS__); \
		failure_;                                \
	})

/* The same for a negative errno, with ": " and its description appended. */
#define fail_errno(error, ...)                    \
	({                                        \
		int failure_ = (error);           \
		log_errno(failure_, __VA_ARGS__); \
		failure_;                         \
	})

void log_errno(int error, const char *format, ...) PRINTF(2, 3);

/* The newest error message, or "". */
const char *log_last_error(void);

/* The newest lines as they were written, oldest first. The caller frees them. */
char *log_recent(void);
