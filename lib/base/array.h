/*
 * Growable arrays. An array is a pointer and a count; NULL and 0 are an empty one, and free()
 * releases it. No capacity is stored, because the allocation doubles whenever the count passes a
 * power of two. So the memory must come from these functions, and callers may only lower the count.
 */
#pragma once

#include <stddef.h>

/* Declares a struct that is only an array. The name may be left empty. */
#define ARRAY(name, type)     \
	struct name {         \
		type *items;  \
		size_t count; \
	}

/*
 * Appends a value or an initializer in braces. Returns the new item, or NULL when memory runs out,
 * which leaves the array as it was.
 */
#define array_push(items, count, ...)                                                        \
	({                                                                                   \
		__typeof__(*(items)) value_ = __VA_ARGS__;                                   \
		__typeof__(items) item_ = array_reserve(&(items), count, 1, sizeof(value_)); \
		if (item_) {                                                                 \
			*item_ = value_;                                                     \
			(count)++;                                                           \
		}                                                                            \
		item_;                                                                       \
	})

/*
 * Makes room for `more` items after the first `count`, and returns where they go, or NULL.
 * `items` is the address of the array's pointer. The caller raises the count.
 */
void *array_reserve(void *items, size_t count, size_t more, size_t item_size);

/* As qsort(), but an empty array may be NULL. */
#define array_sort(items, count, compare) array_sort_items(items, count, sizeof(*(items)), compare)

/* Sorts, and keeps one item of each run that compares equal. */
#define array_sort_unique(items, count, compare) \
	((count) = array_sort_unique_items(items, count, sizeof(*(items)), compare))

/* -1, 0 or 1, for comparison functions. */
#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

void array_sort_items(void *items, size_t count, size_t item_size,
		      int (*compare)(const void *, const void *));
size_t array_sort_unique_items(void *items, size_t count, size_t item_size,
			       int (*compare)(const void *, const void *));
