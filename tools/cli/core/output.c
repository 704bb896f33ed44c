/* Printing for people and for scripts. */
#include <stdarg.h>
#include <string.h>

#include "lib/base/system.h"
#include "tools/cli/core/cli.h"

#define LINE_MAX_BYTES 4096

int cli_print_json(const cJSON *value)
{
	AUTO(free) char *text = cJSON_Print(value);

	if (!text)
		return fail(-ENOMEM, "out of memory");
	text_print_json(stdout, text);
	putchar('\n');
	return 0;
}

void cli_print_line(const char *format, ...)
{
	char line[LINE_MAX_BYTES], escaped[LINE_MAX_BYTES];
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	puts(text_escape(escaped, sizeof(escaped), line));
}

bool cli_use_colour(void)
{
	const char *no_colour = getenv("NO_COLOR");

	return system_terminal_has_colour() && !(no_colour && *no_colour);
}

char *bytes_format(char out[BYTES_TEXT_SIZE], double bytes)
{
	const char *prefix = "kMGTPE";

	if (bytes < 999.5) {
		snprintf(out, BYTES_TEXT_SIZE, "%.0f B", bytes);
		return out;
	}
	for (bytes /= 1000; bytes >= 999.5 && prefix[1]; prefix++)
		bytes /= 1000;
	snprintf(out, BYTES_TEXT_SIZE, "%.*f %cB", bytes < 99.95, bytes, *prefix);
	return out;
}
