/*
 * Regular expressions in the common part of Go's syntax, which Hubble's filters take. Any reader of
 * flows can have the agent run one, so time is linear in the text. That rules out regcomp(), which
 * Windows also lacks.
 */
#pragma once

#include <stdbool.h>

/* Characters, classes and anchors in an expression, once repetitions have been written out. */
#define REGEX_POSITIONS_MAX 128

struct regex;

/* Returns 0, -EINVAL or -ENOMEM. The result is released with free(). */
int regex_parse(struct regex **out, const char *pattern);

/* Whether any part of the text matches. */
bool regex_matches(const struct regex *regex, const char *text);
