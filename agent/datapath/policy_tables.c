#include "agent/datapath/policy_tables.h"

#include <string.h>

static struct datapath *datapath_of(void *self)
{
	return ((struct policy_datapath *)self)->datapath;
}

static int tables_put(void *self, enum table table, const void *key, uint32_t value)
{
	return table_put(datapath_of(self), table, key, &value);
}

static int tables_put_chunk(void *self, const struct chunk_key *key, const uint32_t *cells)
{
	return table_put(datapath_of(self), TABLE_PATTERNS, key, cells);
}

static bool tables_has_chunk(void *self, const struct chunk_key *key, const uint32_t *cells)
{
	struct pattern_chunk chunk;

	return !table_get(datapath_of(self), TABLE_PATTERNS, key, &chunk) &&
	       memcmp(&chunk, cells, sizeof(chunk)) == 0;
}

static int tables_remove(void *self, enum table table, const void *key)
{
	return table_delete(datapath_of(self), table, key);
}

static int tables_scan(void *self, enum table table, struct table_cursor *cursor,
		       table_visit_fn *visit, void *context)
{
	return table_scan(datapath_of(self), table, cursor, visit, context);
}

static uint32_t tables_count(void *self, enum table table)
{
	return table_count(datapath_of(self), table);
}

static uint32_t tables_capacity(void *self, enum table table)
{
	return table_capacity(datapath_of(self), table);
}

static uint64_t tables_grace_begin(void *self)
{
	return grace_begin(((struct policy_datapath *)self)->grace);
}

static bool tables_grace_has_passed(void *self, uint64_t period)
{
	return grace_has_passed(((struct policy_datapath *)self)->grace, period);
}

struct policy_tables policy_tables_of(struct policy_datapath *kernel)
{
	return (struct policy_tables){
		.put = tables_put,
		.remove = tables_remove,
		.scan = tables_scan,
		.put_chunk = tables_put_chunk,
		.has_chunk = tables_has_chunk,
		.count = tables_count,
		.capacity = tables_capacity,
		.grace_begin = tables_grace_begin,
		.grace_has_passed = tables_grace_has_passed,
		.self = kernel,
	};
}
