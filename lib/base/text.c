#include "lib/base/text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define NEAREST_WORD_MAX 64
#define DURATION_MAX_MS 1e15

/* The length of the valid UTF-8 sequence at text, or 0. */
static size_t utf8_decode(const unsigned char *text, uint32_t *code)
{
	static const uint32_t smallest[] = { 0, 0, 0x80, 0x800, 0x10000 };
	size_t length = (size_t)__builtin_clz(~((uint32_t)text[0] << 24));

	*code = text[0] & (0x7fU >> length);
	if (length == 0)
		return 1;
	if (length == 1 || length > 4)
		return 0;

	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (text[i] & 0x3f);
	}
	if (*code < smallest[length] || *code > 0x10ffff || (*code >= 0xd800 && *code <= 0xdfff))
		return 0;
	return length;
}

static bool is_safe_to_print(uint32_t code)
{
	bool control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
	bool reorders = code == 0x61c || code == 0x200e || code == 0x200f ||
			(code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);

	return !control && !reorders;
}

char *text_escape(char *out, size_t size, const char *text)
{
	const unsigned char *in = (const unsigned char *)text;
	size_t used = 0;

	while (*in) {
		uint32_t code;
		size_t length = utf8_decode(in, &code);
		bool copy = length && is_safe_to_print(code);

		if (used + (copy ? length : 4) >= size)
			break;
		if (copy) {
			memcpy(out + used, in, length);
			used += length;
			in += length;
		} else {
			used += (size_t)snprintf(out + used, size - used, "\\x%02x", *in++);
		}
	}
	out[used] = '\0';
	return out;
}

void text_print_json(FILE *file, const char *json)
{
	const unsigned char *in = (const unsigned char *)json, *plain = in;

	while (*in) {
		uint32_t code;
		size_t length = utf8_decode(in, &code);

		if (length && (is_safe_to_print(code) || code == '\n')) {
			in += length;
			continue;
		}
		fwrite(plain, 1, (size_t)(in - plain), file);
		if (*in == '\t')
			fputs(in > plain && in[-1] == ':' ? " " : "  ", file);
		else
			fprintf(file, "\\u%04x", length ? (unsigned int)code : 0xfffdU);
		plain = in += length ?: 1;
	}
	fputs((const char *)plain, file);
}

size_t text_width(const char *text)
{
	size_t width = 0;

	for (; *text; text++)
		width += (*text & 0xc0) != 0x80;
	return width;
}

int text_parse_int(const char *text, int64_t min, int64_t max, int64_t *out)
{
	long long value;
	char *end;

	if (!isdigit((unsigned char)text[text[0] == '-']))
		return -EINVAL;

	errno = 0;
	value = strtoll(text, &end, 10);
	if (*end)
		return -EINVAL;
	if (errno || value < min || value > max)
		return -ERANGE;
	*out = value;
	return 0;
}

static const struct {
	const char *name;
	uint64_t ms;
} units[] = { { "ms", 1 }, { "s", 1000 }, { "m", 60000 }, { "h", 3600000 }, { "d", 86400000 } };

/* Reads one number and its unit, and returns what follows, or NULL. */
static const char *duration_term(const char *text, double *ms)
{
	double value = 0;
	double scale = 1;

	if (!isdigit((unsigned char)*text))
		return NULL;
	while (isdigit((unsigned char)*text))
		value = value * 10 + (*text++ - '0');
	if (*text == '.') {
		for (text++; isdigit((unsigned char)*text); text++) {
			scale /= 10;
			value += scale * (*text - '0');
		}
	}

	for (size_t i = 0; i < ARRAY_SIZE(units); i++) {
		size_t length = strlen(units[i].name);

		if (strncmp(text, units[i].name, length) == 0) {
			*ms += value * (double)units[i].ms;
			return text + length;
		}
	}
	return NULL;
}

int text_parse_duration(const char *text, uint64_t *out_ms)
{
	double ms = 0.5; /* so that the conversion below rounds */

	if (strcmp(text, "0") != 0) {
		do
			text = duration_term(text, &ms);
		while (text && *text);
		if (!text)
			return -EINVAL;
	}
	if (ms > DURATION_MAX_MS)
		return -ERANGE;
	*out_ms = (uint64_t)ms;
	return 0;
}

char *text_format_duration(char out[DURATION_TEXT_SIZE], uint64_t ms)
{
	size_t unit = ARRAY_SIZE(units) - 1;
	uint64_t rest = 0;
	int length;

	while (unit > 0 && ms < units[unit].ms)
		unit--;
	if (unit > 1)
		rest = ms % units[unit].ms / units[unit - 1].ms;

	length = snprintf(out, DURATION_TEXT_SIZE, "%" PRIu64 "%s", ms / units[unit].ms,
			  ms ? units[unit].name : "s");
	if (rest)
		snprintf(out + length, DURATION_TEXT_SIZE - (size_t)length, "%" PRIu64 "%s", rest,
			 units[unit - 1].name);
	return out;
}

/* The Levenshtein distance, ignoring case. b is at most NEAREST_WORD_MAX long. */
static size_t edit_distance(const char *a, const char *b)
{
	size_t row[NEAREST_WORD_MAX + 1] = { 0 };
	size_t length = strlen(b);

	for (size_t j = 0; j <= length; j++)
		row[j] = j;

	for (; *a; a++) {
		size_t diagonal = row[0]++;

		for (size_t j = 1; j <= length; j++) {
			size_t best = diagonal + (tolower((unsigned char)*a) !=
						  tolower((unsigned char)b[j - 1]));

			diagonal = row[j];
			row[j] = MIN(best, MIN(row[j], row[j - 1]) + 1);
		}
	}
	return row[length];
}

void nearest_offer(struct nearest *nearest, const char *candidate)
{
	size_t length = strlen(nearest->word);
	size_t limit = length / 3 + 1 + (length == 2);
	size_t distance;

	if (length > NEAREST_WORD_MAX)
		return;

	distance = edit_distance(candidate, nearest->word);
	/* A word with its beginning or end left off is close, though any misspelling is closer. */
	if (distance > limit && length >= 3 && strcasestr(candidate, nearest->word))
		distance += NEAREST_WORD_MAX;
	else if (distance > limit)
		return;

	if (!nearest->best || distance < nearest->distance) {
		nearest->best = candidate;
		nearest->distance = distance;
	}
}

char *text_url_encode(const char *text)
{
	char *out = malloc(3 * strlen(text) + 1);
	char *end = out;

	if (!out)
		return NULL;

	for (; *text; text++) {
		if (isalnum((unsigned char)*text) || strchr("-._~", *text))
			*end++ = *text;
		else
			end += snprintf(end, 4, "%%%02X", (unsigned char)*text);
	}
	*end = '\0';
	return out;
}

char *text_printf(const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	if (vasprintf(&text, format, args) < 0)
		text = NULL;
	va_end(args);
	return text;
}

void text_append(char *out, size_t size, const char *format, ...)
{
	size_t used = strlen(out);
	va_list args;

	va_start(args, format);
	vsnprintf(out + used, size - used, format, args);
	va_end(args);
}
