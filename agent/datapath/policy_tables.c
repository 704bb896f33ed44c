#include "agent/datapath/policy_tables.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>

#define QUIESCE_FALLBACK_US 20000

/*
 * Before Linux 6.13 a full trie refuses even to replace a value. Moving a prefix to another class
 * must always work, so the last slot is never given to a new one.
 */
static int find_prefix(const void *key, const void *value, void *wanted)
{
	const struct ip_prefix *a = key, *b = wanted;

	return a->bits == b->bits && addr_equal(&a->addr, &b->addr);
}

static int tables_put(void *self, enum table table, const void *key, uint32_t value)
{
	if (table == TABLE_PREFIXES &&
	    table_count(self, table) + 1 >= table_capacity(self, table) &&
	    table_each(self, table, find_prefix, (void *)key) != 1)
		return -ENOSPC;
	return table_put(self, table, key, &value);
}

static int tables_remove(void *self, enum table table, const void *key)
{
	return table_delete(self, table, key);
}

static int tables_each(void *self, enum table table, table_visit_fn *visit, void *context)
{
	return table_each(self, table, visit, context);
}

static uint32_t tables_count(void *self, enum table table)
{
	return table_count(self, table);
}

static uint32_t tables_capacity(void *self, enum table table)
{
	return table_capacity(self, table);
}

static void tables_advance(void *self)
{
	datapath_commit(self);
}

/* Programs run inside an RCU read section, and this barrier waits for a grace period. */
static void tables_quiesce(void *self)
{
	if (syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0) < 0)
		usleep(QUIESCE_FALLBACK_US);
}

struct policy_tables policy_tables_of(struct datapath *datapath)
{
	return (struct policy_tables){
		.put = tables_put,
		.remove = tables_remove,
		.each = tables_each,
		.count = tables_count,
		.capacity = tables_capacity,
		.advance = tables_advance,
		.quiesce = tables_quiesce,
		.self = datapath,
	};
}
