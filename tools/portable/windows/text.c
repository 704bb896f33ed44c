/* The string functions of posix.h. */
#include <ctype.h>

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

/* Only the latest star is ever tried again, so no pattern takes exponential time. */
int fnmatch(const char *pattern, const char *text, int flags)
{
	const char *after_star = NULL, *resume = NULL;

	while (*text) {
		if (*pattern == '*') {
			after_star = ++pattern;
			resume = text;
		} else if (fold(*pattern, flags) == fold(*text, flags)) {
			pattern++;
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
