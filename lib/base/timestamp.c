/* strptime() is not used: Windows has none, and the others disagree about zones. */
#include "lib/base/timestamp.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <time.h>

static bool skip(const char **text, char expected)
{
	if (**text != expected)
		return false;
	++*text;
	return true;
}

static bool read_number(const char **text, int digits, int min, int max, int *out)
{
	const char *start = *text;

	for (*out = 0; digits-- && isdigit((unsigned char)**text); ++*text)
		*out = *out * 10 + (**text - '0');
	return *text != start && *out >= min && *out <= max;
}

static bool read_date(const char **text, struct tm *out)
{
	return read_number(text, 4, 0, 9999, &out->tm_year) && skip(text, '-') &&
	       read_number(text, 2, 1, 12, &out->tm_mon) && skip(text, '-') &&
	       read_number(text, 2, 1, 31, &out->tm_mday);
}

static bool read_time(const char **text, struct tm *out, uint32_t *fraction_ns)
{
	if (!read_number(text, 2, 0, 23, &out->tm_hour) || !skip(text, ':') ||
	    !read_number(text, 2, 0, 59, &out->tm_min) || !skip(text, ':') ||
	    !read_number(text, 2, 0, 60, &out->tm_sec))
		return false;
	if (skip(text, '.'))
		for (uint32_t scale = 1000000000; isdigit((unsigned char)**text); ++*text)
			*fraction_ns += (scale /= 10) * (**text - '0');
	return true;
}

static bool read_zone(const char **text, int *offset_s)
{
	int sign = **text == '-' ? -1 : 1;
	int hours, minutes = 0;

	if (skip(text, 'Z'))
		return true;
	if (!skip(text, sign < 0 ? '-' : '+') || !read_number(text, 2, 0, 24, &hours))
		return false;
	if ((skip(text, ':') || **text) && !read_number(text, 2, 0, 59, &minutes))
		return false;
	*offset_s = sign * (hours * 60 + minutes) * 60;
	return true;
}

int timestamp_parse(const char *text, int64_t *seconds, uint32_t *fraction_ns)
{
	struct tm fields = {};
	uint32_t fraction = 0;
	int offset_s = 0;

	if (!read_date(&text, &fields))
		return -EINVAL;
	if (skip(&text, 'T') &&
	    !(read_time(&text, &fields, &fraction) && read_zone(&text, &offset_s)))
		return -EINVAL;
	if (*text)
		return -EINVAL;
	fields.tm_year -= 1900;
	fields.tm_mon -= 1;
	*seconds = timegm(&fields) - offset_s;
	if (fraction_ns)
		*fraction_ns = fraction;
	return 0;
}
