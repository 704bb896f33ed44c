#include "lib/base/array.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The least power of two that holds this many items. */
static size_t capacity_for(size_t count)
{
	return count <= 1 ? 1 : (size_t)1 << (64 - __builtin_clzll(count - 1));
}

void *array_reserve(void *items, size_t count, size_t more, size_t item_size)
{
	size_t limit = SIZE_MAX / 2 / item_size;
	char *data;

	if (more > limit || count > limit - more)
		return NULL;
	memcpy(&data, items, sizeof(data));
	if (!data || count + more > capacity_for(count)) {
		char *grown = realloc(data, capacity_for(count + more) * item_size);

		if (!grown)
			return NULL;
		data = grown;
		memcpy(items, &data, sizeof(data));
	}
	return data + count * item_size;
}

void array_sort_items(void *items, size_t count, size_t item_size,
		      int (*compare)(const void *, const void *))
{
	if (count > 1)
		qsort(items, count, item_size, compare);
}

size_t array_sort_unique_items(void *items, size_t count, size_t item_size,
			       int (*compare)(const void *, const void *))
{
	char *data = items;
	size_t kept = 0;

	array_sort_items(items, count, item_size, compare);
	for (size_t i = 0; i < count; i++) {
		if (!kept || compare(data + (kept - 1) * item_size, data + i * item_size) != 0)
			memmove(data + kept++ * item_size, data + i * item_size, item_size);
	}
	return kept;
}
