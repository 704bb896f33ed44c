/* What one Service address and port should do: the compiler's output, and the tables' input. */
#pragma once

#include <netinet/in.h>

#include "lib/base/addr.h"
#include "weft/services.h"

/* In the order of backend_compare(), without duplicates. */
struct backend_list {
	const struct backend_value *items;
	uint32_t count;
};

/* In the order of source_compare(), without duplicates. An empty list admits every client. */
struct source_list {
	const struct ip_prefix *items;
	uint32_t count;
};

/* A struct frontend_value with content in place of set ids. */
struct frontend_content {
	struct backend_list inside;
	struct backend_list outside;
	uint32_t draining; /* this many more items follow each list, in the same order */
	struct source_list sources;
	uint32_t affinity_id;
	uint32_t affinity_seconds;
	uint32_t flags;
};

/* By hash, then address and port, as for qsort(). */
static inline int backend_compare(const void *left, const void *right)
{
	const struct backend_value *a = left, *b = right;

	if (a->hash != b->hash)
		return a->hash < b->hash ? -1 : 1;
	return addr_compare(&a->addr, &b->addr) ?: ntohs(a->port) - ntohs(b->port);
}

static inline int source_compare(const void *a, const void *b)
{
	return prefix_compare(a, b);
}
