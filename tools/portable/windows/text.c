/* The string functions of posix.h. */
#include <ctype.h>
#include <stdbool.h>

void *memmem(const void *data, size_t size, const void *part, size_t part_size)
{
	for (size_t at = 0; at + part_size <= size; at++)
		if (memcmp((const char *)data + at, part, part_size) == 0)
			return (char *)data + at;
	return NULL;
}

char *stpcpy(char *out, const char *text)
{
	size_t length = strlen(text);

	return (char *)memcpy(out, text, length + 1) + length;
}

char *strcasestr(const char *text, const char *part)
{
	size_t length = strlen(part);

	while (strncasecmp(text, part, length) != 0)
		if (!*text++)
			return NULL;
	return (char *)text;
}

char *strndup(const char *text, size_t limit)
{
	size_t length = strnlen(text, limit);
	char *copy = calloc(1, length + 1);

	return copy ? memcpy(copy, text, length) : NULL;
}

char *strsep(char **rest, const char *separators)
{
	char *word = *rest;

	*rest = word ? strpbrk(word, separators) : NULL;
	if (*rest)
		*(*rest)++ = '\0';
	return word;
}

static int fold(char c, int flags)
{
	return flags & FNM_CASEFOLD ? tolower((unsigned char)c) : (unsigned char)c;
}

/* Consumes one character of a pattern, and the backslash that may come before it. */
static int read_literal(const char **pattern, int flags)
{
	if (**pattern == '\\' && (*pattern)[1])
		++*pattern;
	return fold(*(*pattern)++, flags);
}

/* Consumes one element that is not a star. A bracket that is never closed stands for itself. */
static bool element_matches(const char **pattern, int c, int flags)
{
	const char *at = *pattern + 1;
	bool negated, found = false;

	if (**pattern == '?') {
		*pattern = at;
		return true;
	}
	if (**pattern != '[')
		return read_literal(pattern, flags) == c;

	negated = *at == '!' || *at == '^';
	at += negated;
	for (const char *first = at; *at && (*at != ']' || at == first);) {
		int low = read_literal(&at, flags), high = low;

		if (at[0] == '-' && at[1] && at[1] != ']') {
			at++;
			high = read_literal(&at, flags);
		}
		found |= low <= c && c <= high;
	}
	if (!*at)
		return read_literal(pattern, flags) == c;
	*pattern = at + 1;
	return found != negated;
}

/* Only the latest star is ever tried again, so no pattern takes exponential time. */
int fnmatch(const char *pattern, const char *text, int flags)
{
	const char *after_star = NULL, *resume = NULL;

	while (*text) {
		if (*pattern == '*') {
			after_star = ++pattern;
			resume = text;
		} else if (*pattern && element_matches(&pattern, fold(*text, flags), flags)) {
			text++;
		} else if (after_star) {
			pattern = after_star;
			text = ++resume;
		} else {
			return FNM_NOMATCH;
		}
	}
	return pattern[strspn(pattern, "*")] ? FNM_NOMATCH : 0;
}
