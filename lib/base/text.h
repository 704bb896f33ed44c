/* Text from users, packets and objects: strict parsing, and quoting that makes it safe to print. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "lib/base/util.h"

/*
 * Copies text for a terminal or a log: control characters, bidirectional overrides and invalid
 * UTF-8 become \xNN. The copy is cut between characters to fit. Returns out.
 */
char *text_escape(char *out, size_t size, const char *text);

/*
 * Prints JSON text with those characters as \uNNNN, which a parser reads as before. Invalid UTF-8
 * becomes U+FFFD. Tabs, with which cJSON indents, become spaces.
 */
void text_print_json(FILE *file, const char *json);

/* Columns that valid UTF-8 takes, counting one for each character. */
size_t text_width(const char *text);

/* Decimal digits with an optional minus sign and nothing else. -EINVAL, or -ERANGE. */
int text_parse_int(const char *text, int64_t min, int64_t max, int64_t *out);

/* "0", or numbers with the units ms, s, m, h and d: "250ms", "1.5s", "1h30m". -EINVAL, -ERANGE. */
int text_parse_duration(const char *text, uint64_t *out_ms);

#define DURATION_TEXT_SIZE 32

/* For people, to two units: "850ms", "42s", "3m7s", "2d5h". Returns out. */
char *text_format_duration(char out[DURATION_TEXT_SIZE], uint64_t ms);

/* Finds what a mistyped word meant: zero it, set word, then offer every candidate. */
struct nearest {
	const char *word;
	const char *best; /* NULL while no candidate is close */
	size_t distance;
};

void nearest_offer(struct nearest *nearest, const char *candidate);

/* Percent-encodes all but unreserved characters. The caller frees the result. */
char *text_url_encode(const char *text);

/* As asprintf(), but returns the text, which the caller frees, or NULL without memory. */
char *text_printf(const char *format, ...) PRINTF(1, 2);

/* Appends to the string in a buffer of `size` bytes, and cuts what does not fit. */
void text_append(char *out, size_t size, const char *format, ...) PRINTF(3, 4);
