/*
 * Shared, immutable, reference-counted strings and blocks. Equal values have equal addresses, so
 * two interned pointers are compared with ==. The table is process-wide and single-threaded.
 */
#pragma once

#include <stddef.h>

/* Returns a new reference, or NULL when memory runs out. The empty string lasts without one. */
const char *intern(const char *text);

/* The interned copy of `text` if there is one, else NULL. Takes no reference. */
const char *intern_find(const char *text);

/*
 * Interns `size` bytes, whose padding must be zero. The block takes over the references in
 * `held`, which keep alive whatever it points to. They are released on failure too.
 */
const void *intern_block(const void *data, size_t size, const void *const *held, size_t held_count);

/* Both take an interned string or block, or NULL. */
const void *intern_ref(const void *data);
void intern_unref(const void *data);

/* Distinct values now alive. */
size_t intern_count(void);
