/*
 * Chooses parts of a JSON object by a list of fields, such as "name,spec(ports,selector)".
 *
 * A name alone stands for its whole value. Brackets choose among the members of an object, or of
 * each object in a list. A name may have a `*` at either end, and the first name that matches
 * counts.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether a member is chosen. If so, `members` is the choice within it, or NULL for all of it. */
bool json_fields_find(const char *fields, const char *key, size_t length, const char **members);

/* Whether `fields` keeps all that `wanted` does. `wanted` may be any text. */
bool json_fields_cover(const char *fields, const char *wanted);

/*
 * Cuts the text of a value down in place, and updates its size. What is cut out is not checked.
 * Returns 0 or -EINVAL.
 */
int json_fields_filter(const char *fields, char *text, size_t *size);
