#include "agent/service/tables.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/param.h>

#include "agent/service/sets.h"
#include "lib/base/addr.h"

/* Frontends are not copied here: reading one back costs a system call, and no memory. */
struct service_tables {
	struct datapath *datapath;
	struct service_sets backends;
	struct service_sets sources;
	uint32_t digest; /* of weft_frontends */
};

struct pruning {
	struct service_tables *tables;
	bool (*wanted)(const struct frontend_key *key, void *context);
	void *context;
};

static uint32_t frontend_digest(const void *key, const void *value)
{
	return entry_digest(key, sizeof(struct frontend_key), value, sizeof(struct frontend_value));
}

static int adopt_frontend(const void *key, const void *stored, void *context)
{
	const struct frontend_value *value = stored;
	struct service_tables *tables = context;

	tables->digest += frontend_digest(key, value);
	service_sets_hold(&tables->backends, value->inside.id);
	service_sets_hold(&tables->backends, value->outside.id);
	service_sets_hold(&tables->sources, value->source_set);
	return 0;
}

static void release_sets(struct service_tables *tables, const struct frontend_value *value)
{
	service_sets_release(&tables->backends, value->inside.id);
	service_sets_release(&tables->backends, value->outside.id);
	service_sets_release(&tables->sources, value->source_set);
}

int service_tables_open(struct service_tables **out, struct datapath *datapath)
{
	AUTO(service_tables_close) struct service_tables *tables = calloc(1, sizeof(*tables));
	int error;

	if (!tables)
		return -ENOMEM;
	tables->datapath = datapath;

	error = service_sets_adopt(&tables->backends, datapath, TABLE_BACKENDS);
	if (!error)
		error = service_sets_adopt(&tables->sources, datapath, TABLE_SOURCES);
	if (!error)
		error = table_each(datapath, TABLE_FRONTENDS, adopt_frontend, tables);
	if (error)
		return error;

	*out = take(tables);
	return 0;
}

void service_tables_close(struct service_tables *tables)
{
	if (!tables)
		return;
	service_sets_clear(&tables->backends);
	service_sets_clear(&tables->sources);
	free(tables);
}

static int sum_frontend(const void *key, const void *value, void *digest)
{
	*(uint32_t *)digest += frontend_digest(key, value);
	return 0;
}

/* 1 with the table that someone else has changed, 0 if none, or a negative errno. */
static int find_drift(const struct service_tables *tables, enum table *table)
{
	uint32_t digest = 0;
	int result = table_each(tables->datapath, TABLE_FRONTENDS, sum_frontend, &digest);

	*table = TABLE_FRONTENDS;
	if (result || digest != tables->digest)
		return result ?: 1;
	*table = TABLE_BACKENDS;
	result = service_sets_drifted(&tables->backends);
	if (result)
		return result;
	*table = TABLE_SOURCES;
	return service_sets_drifted(&tables->sources);
}

int service_tables_check(struct service_tables *tables, enum table *drifted)
{
	AUTO(service_tables_close) struct service_tables *fresh = NULL;
	struct service_tables stale = *tables;
	int result = find_drift(tables, drifted);

	if (result <= 0)
		return result;
	result = service_tables_open(&fresh, tables->datapath);
	if (result)
		return result;
	*tables = *fresh;
	*fresh = stale;
	return 1;
}

/* Either value may be NULL. */
static void note_change(struct service_tables *tables, const struct frontend_key *key,
			const struct frontend_value *old, const struct frontend_value *new)
{
	tables->digest +=
		(new ? frontend_digest(key, new) : 0) - (old ? frontend_digest(key, old) : 0);
}

/* Whatever it returns, the caller releases the sets in *value. */
static int acquire_sets(struct service_tables *tables, const struct frontend_content *content,
			const struct frontend_value *old, struct frontend_value *value,
			enum table *failed)
{
	int error;

	*failed = TABLE_BACKENDS;
	error = service_sets_acquire(&tables->backends, content->inside.items,
				     content->inside.count + content->draining, old->inside.id,
				     &value->inside.id);
	if (error)
		return error;
	error = service_sets_acquire(&tables->backends, content->outside.items,
				     content->outside.count + content->draining, old->outside.id,
				     &value->outside.id);
	if (error)
		return error;

	*failed = TABLE_SOURCES;
	return service_sets_acquire(&tables->sources, content->sources.items,
				    content->sources.count, old->source_set, &value->source_set);
}

int service_tables_put(struct service_tables *tables, const struct frontend_key *key,
		       const struct frontend_content *content, enum table *failed)
{
	struct frontend_value old = {};
	struct frontend_value value = {
		.inside.count = content->inside.count,
		.outside.count = content->outside.count,
		.affinity_id = content->affinity_id,
		.affinity_seconds = content->affinity_seconds,
		.flags = content->flags,
		.draining = content->draining,
	};
	struct datapath *datapath = tables->datapath;
	int error = table_get(datapath, TABLE_FRONTENDS, key, &old);
	bool exists = !error;

	*failed = TABLE_FRONTENDS;
	if (error && error != -ENOENT)
		return error;
	if (!exists &&
	    table_count(datapath, TABLE_FRONTENDS) >= table_capacity(datapath, TABLE_FRONTENDS))
		return -ENOSPC;

	error = acquire_sets(tables, content, &old, &value, failed);
	if (!error && (!exists || memcmp(&old, &value, sizeof(value)))) {
		*failed = TABLE_FRONTENDS;
		error = table_put(datapath, TABLE_FRONTENDS, key, &value);
		if (!error)
			note_change(tables, key, exists ? &old : NULL, &value);
	}
	release_sets(tables, error ? &value : &old);
	return error;
}

int service_tables_remove(struct service_tables *tables, const struct frontend_key *key)
{
	struct frontend_value old;
	int error = table_get(tables->datapath, TABLE_FRONTENDS, key, &old);

	if (error)
		return error == -ENOENT ? 0 : error;
	error = table_delete(tables->datapath, TABLE_FRONTENDS, key);
	if (error)
		return error;

	release_sets(tables, &old);
	note_change(tables, key, &old, NULL);
	return 0;
}

static struct backend_list backends_of(const struct service_tables *tables,
				       struct backend_set named)
{
	const struct service_set *set = service_sets_find(&tables->backends, named.id);

	if (!set)
		return (struct backend_list){};
	return (struct backend_list){ (const struct backend_value *)set->items,
				      MIN(set->count, named.count) };
}

int service_tables_get(const struct service_tables *tables, const struct frontend_key *key,
		       struct frontend_content *out)
{
	const struct service_set *sources;
	struct frontend_value value;
	int error = table_get(tables->datapath, TABLE_FRONTENDS, key, &value);

	if (error)
		return error;

	*out = (struct frontend_content){
		.inside = backends_of(tables, value.inside),
		.outside = backends_of(tables, value.outside),
		.draining = value.draining,
		.affinity_id = value.affinity_id,
		.affinity_seconds = value.affinity_seconds,
		.flags = value.flags,
	};
	sources = service_sets_find(&tables->sources, value.source_set);
	if (sources)
		out->sources = (struct source_list){ (const void *)sources->items, sources->count };
	return 0;
}

static int prune_frontend(const void *key, const void *value, void *context)
{
	struct pruning *pruning = context;

	if (pruning->wanted(key, pruning->context))
		return 0;
	return service_tables_remove(pruning->tables, key);
}

int service_tables_prune(struct service_tables *tables,
			 bool (*wanted)(const struct frontend_key *key, void *context),
			 void *context)
{
	return table_each(tables->datapath, TABLE_FRONTENDS, prune_frontend,
			  &(struct pruning){ tables, wanted, context });
}

bool service_tables_collect(struct service_tables *tables, uint64_t now_ms)
{
	bool waiting = service_sets_collect(&tables->backends, now_ms);

	return service_sets_collect(&tables->sources, now_ms) || waiting;
}
