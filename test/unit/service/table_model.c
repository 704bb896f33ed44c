#include "test/unit/service/table_model.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

static const struct {
	size_t key, value;
} sizes[TABLE_COUNT] = {
	[TABLE_FRONTENDS] = { sizeof(struct frontend_key), sizeof(struct frontend_value) },
	[TABLE_BACKENDS] = { sizeof(struct backend_key), sizeof(struct backend_value) },
	[TABLE_SOURCES] = { sizeof(struct source_key), 1 },
};

static struct entry *entry_find(struct datapath *datapath, enum table table, const void *key)
{
	for (uint32_t i = 0; i < datapath->count[table]; i++) {
		if (!memcmp(datapath->entries[table][i].key, key, sizes[table].key))
			return &datapath->entries[table][i];
	}
	return NULL;
}

static void check_set(struct datapath *datapath, struct backend_set set, uint32_t draining)
{
	for (uint32_t slot = 0; slot < set.count + draining; slot++)
		assert_non_null(entry_find(datapath, TABLE_BACKENDS,
					   &(struct backend_key){ set.id, slot }));
}

static int check_frontend(const void *key, const void *stored, void *context)
{
	const struct frontend_value *value = stored;
	struct datapath *datapath = context;
	bool has_source = !value->source_set;

	if (datapath->damaged)
		return 0;
	check_set(datapath, value->inside, value->draining);
	check_set(datapath, value->outside, value->draining);
	for (uint32_t i = 0; i < datapath->count[TABLE_SOURCES]; i++)
		has_source |= ((struct source_key *)datapath->entries[TABLE_SOURCES][i].key)->set ==
			      value->source_set;
	assert_true(has_source);
	return 0;
}

static bool is_dead(struct datapath *datapath)
{
	return ++datapath->writes >= datapath->dies_at && datapath->dies_at;
}

const char *table_name(enum table table)
{
	return table == TABLE_BACKENDS ? "backends" : "other";
}

uint32_t table_capacity(const struct datapath *datapath, enum table table)
{
	return datapath->capacity[table] ?: ENTRIES_MAX;
}

uint32_t table_count(const struct datapath *datapath, enum table table)
{
	return datapath->count[table];
}

int table_put(struct datapath *datapath, enum table table, const void *key, const void *value)
{
	struct entry *entry = entry_find(datapath, table, key);

	if (is_dead(datapath))
		return -EIO;
	if (!entry && datapath->count[table] == table_capacity(datapath, table))
		return -ENOSPC;
	assert_true(!entry || table == TABLE_FRONTENDS || datapath->damaged);
	datapath->uncommitted |= table == TABLE_FRONTENDS;
	entry = entry ?: &datapath->entries[table][datapath->count[table]++];
	memcpy(entry->key, key, sizes[table].key);
	memcpy(entry->value, value, sizes[table].value);
	return table_each(datapath, TABLE_FRONTENDS, check_frontend, datapath);
}

int table_get(struct datapath *datapath, enum table table, const void *key, void *value)
{
	const struct entry *entry = entry_find(datapath, table, key);

	if (!entry)
		return -ENOENT;
	memcpy(value, entry->value, sizes[table].value);
	return 0;
}

int table_delete(struct datapath *datapath, enum table table, const void *key)
{
	struct entry *entry = entry_find(datapath, table, key);

	if (is_dead(datapath))
		return -EIO;
	datapath->uncommitted |= entry && table == TABLE_FRONTENDS;
	if (entry)
		memmove(entry, &datapath->entries[table][--datapath->count[table]], sizeof(*entry));
	return table_each(datapath, TABLE_FRONTENDS, check_frontend, datapath);
}

int table_each(struct datapath *datapath, enum table table,
	       int (*visit)(const void *key, const void *value, void *context), void *context)
{
	int result = 0;

	for (uint32_t i = datapath->count[table]; i-- && !result;) {
		struct entry entry = datapath->entries[table][i];

		result = visit(entry.key, entry.value, context);
	}
	return result;
}

/* One entry at a time, from the last down, since a deletion moves the last entry. */
int table_scan(struct datapath *datapath, enum table table, struct table_cursor *cursor,
	       table_visit_fn *visit, void *context)
{
	int error = 0;

	if (!cursor->started || cursor->bucket > datapath->count[table])
		cursor->bucket = datapath->count[table];
	if (cursor->bucket) {
		struct entry entry = datapath->entries[table][--cursor->bucket];

		error = visit(entry.key, entry.value, context);
	}
	cursor->started = cursor->bucket && !error;
	return error ? error : cursor->started;
}

void datapath_commit(struct datapath *datapath)
{
	datapath->generation += datapath->uncommitted;
	datapath->uncommitted = false;
}
