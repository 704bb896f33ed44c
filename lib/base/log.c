#include "lib/base/log.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/text.h"

#define LINE_MAX_BYTES (2 * LOG_MESSAGE_MAX + 128)
#define RECENT_BYTES (128 << 10)

static const char *const level_names[] = { "error", "warn", "info", "debug" };

static enum log_level threshold = LOG_LEVEL_INFO;
static enum log_format line_format = LOG_FORMAT_PLAIN;
static char last_error[LOG_MESSAGE_MAX];

/* A ring of bytes; recent_total counts all that were ever written to it. */
static char recent[RECENT_BYTES];
static size_t recent_total;

/* Several threads log during start-up. Readers run only after that, so they take no lock. */
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;

void log_set_level(enum log_level level)
{
	threshold = level;
}

void log_set_format(enum log_format format)
{
	line_format = format;
}

static void format_time(char *out, size_t size)
{
	struct timespec now;
	struct tm utc;
	size_t length;

	clock_gettime(CLOCK_REALTIME, &now);
	length = strftime(out, size, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
	snprintf(out + length, size - length, ".%03ldZ", now.tv_nsec / 1000000);
}

/* The message has been escaped already, so it holds no control characters. */
static size_t format_json(char *line, const char *time, enum log_level level, const char *message)
{
	char *end = line + sprintf(line, "{\"time\":\"%s\",\"level\":\"%s\",\"msg\":\"", time,
				   level_names[level]);

	for (; *message; message++) {
		if (*message == '"' || *message == '\\')
			*end++ = '\\';
		*end++ = *message;
	}
	return (size_t)(stpcpy(end, "\"}\n") - line);
}

static size_t format_line(char *line, enum log_level level, const char *message)
{
	char time[48];

	if (line_format == LOG_FORMAT_PLAIN)
		return (size_t)sprintf(line, "%.32s: %s%s\n", program_invocation_short_name,
				       level == LOG_LEVEL_WARN ? "warning: " : "", message);

	format_time(time, sizeof(time));
	if (line_format == LOG_FORMAT_JSON)
		return format_json(line, time, level, message);
	return (size_t)sprintf(line, "%s %-5s %s\n", time, level_names[level], message);
}

static void emit(enum log_level level, const char *text)
{
	char message[LOG_MESSAGE_MAX];
	char line[LINE_MAX_BYTES];
	size_t length;

	text_escape(message, sizeof(message), text);
	pthread_mutex_lock(&writing);
	if (level == LOG_LEVEL_ERROR)
		memcpy(last_error, message, strlen(message) + 1);

	length = format_line(line, level, message);
	for (size_t i = 0; i < length; i++)
		recent[recent_total++ % RECENT_BYTES] = line[i];
	(void)file_write_all(STDERR_FILENO, line, length);
	pthread_mutex_unlock(&writing);
}

void log_write(enum log_level level, const char *format, ...)
{
	char text[LOG_MESSAGE_MAX];
	int saved_errno = errno;
	va_list args;

	if (level > threshold)
		return;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	emit(level, text);
	errno = saved_errno;
}

void log_errno(int error, const char *format, ...)
{
	char text[LOG_MESSAGE_MAX - 128];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	log_error("%s: %s", text, strerror(-error));
}

const char *log_last_error(void)
{
	return last_error;
}

char *log_recent(void)
{
	size_t start = recent_total > RECENT_BYTES ? recent_total - RECENT_BYTES : 0;
	char *text = malloc(recent_total - start + 1);
	size_t length = 0;

	if (!text)
		return NULL;

	/* Once the ring has wrapped, its oldest line has lost its beginning. */
	if (start)
		while (recent[start++ % RECENT_BYTES] != '\n')
			;
	while (start < recent_total)
		text[length++] = recent[start++ % RECENT_BYTES];
	text[length] = '\0';
	return text;
}
