/*
 * Growable arrays for the policy code, and its one answer to a failed allocation: the process
 * ends. A change that could not be recorded would leave the tables wrong for good, whereas they
 * stay in force across a restart, and the next agent reconciles them.
 */
#pragma once

#include <stdlib.h>

#include "lib/base/log.h"

#define uthash_fatal(message) must(NULL)

static inline void *must(const void *allocated)
{
	if (!allocated) {
		log_error("out of memory while compiling network policy");
		abort();
	}
	return (void *)allocated;
}

/* All zeroes is an empty one. Release it with free(vector.items). */
#define VECTOR(name, type)          \
	struct name {               \
		type *items;        \
		size_t count, room; \
	}

#define vector_push(vector, ...)                                                                \
	do {                                                                                    \
		if ((vector)->count == (vector)->room) {                                        \
			(vector)->room = (vector)->room * 2 + 2;                                \
			(vector)->items = must(reallocarray((vector)->items, (vector)->room,    \
							    sizeof(*(vector)->items)));         \
		}                                                                               \
		(vector)->items[(vector)->count++] = (__typeof__(*(vector)->items))__VA_ARGS__; \
	} while (0)

#define vector_sort(vector, compare)                                                      \
	do {                                                                              \
		if ((vector)->count > 1)                                                  \
			qsort((vector)->items, (vector)->count, sizeof(*(vector)->items), \
			      compare);                                                   \
	} while (0)

/* Sorts, and keeps one of each value. */
#define vector_sort_unique(vector, compare)                                                  \
	do {                                                                                 \
		size_t kept_ = 0;                                                            \
                                                                                             \
		vector_sort(vector, compare);                                                \
		for (size_t i_ = 0; i_ < (vector)->count; i_++) {                            \
			if (!kept_ ||                                                        \
			    compare(&(vector)->items[kept_ - 1], &(vector)->items[i_]) != 0) \
				(vector)->items[kept_++] = (vector)->items[i_];              \
		}                                                                            \
		(vector)->count = kept_;                                                     \
	} while (0)

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))
