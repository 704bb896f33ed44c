#include "agent/service/tables.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>

#define BATCH_WRITES 256

/* Sets come first, so that a repaired frontend names whole sets. */
static const enum table verify_order[] = { TABLE_BACKENDS, TABLE_SOURCES, TABLE_FRONTENDS };

/* Each table is scanned, which deletes what does not belong, and then the rest is rewritten. */
struct verification {
	size_t position; /* in verify_order */
	struct table_cursor cursor;
	bool scanned;
	unsigned int *repaired;
};

struct service_tables {
	struct datapath *datapath;
	struct hash_index frontends;
	struct service_sets backends;
	struct service_sets sources;
	struct verification verification;
};

struct frontend *service_tables_find(const struct service_tables *tables,
				     const struct frontend_key *key)
{
	return hash_find(&tables->frontends, key, sizeof(*key));
}

struct frontend *service_tables_add(struct service_tables *tables, const struct frontend_key *key)
{
	struct frontend *frontend = service_tables_find(tables, key);

	if (frontend)
		return frontend;
	frontend = calloc(1, sizeof(*frontend));
	if (frontend) {
		frontend->key = *key;
		hash_add(&tables->frontends, frontend, node, key);
	}
	return frontend;
}

static int adopt_frontend(const void *key, const void *value, void *context)
{
	struct service_tables *tables = context;
	struct frontend *frontend = service_tables_add(tables, key);

	if (!frontend)
		return -ENOMEM;
	frontend->value = *(const struct frontend_value *)value;
	frontend->written = true;
	service_sets_hold(&tables->backends, frontend->value.inside.id);
	service_sets_hold(&tables->backends, frontend->value.outside.id);
	service_sets_hold(&tables->sources, frontend->value.source_set);
	return 0;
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
	hash_clear(&tables->frontends, free);
	free(tables);
}

static void release_sets(struct service_tables *tables, const struct frontend_value *value)
{
	service_sets_release(&tables->backends, value->inside.id);
	service_sets_release(&tables->backends, value->outside.id);
	service_sets_release(&tables->sources, value->source_set);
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

int service_tables_put(struct service_tables *tables, struct frontend *frontend,
		       const struct frontend_content *content, enum table *failed)
{
	struct frontend_value value = {
		.inside.count = content->inside.count,
		.outside.count = content->outside.count,
		.affinity_id = content->affinity_id,
		.affinity_seconds = content->affinity_seconds,
		.flags = content->flags,
		.draining = content->draining,
	};
	struct datapath *datapath = tables->datapath;
	int error;

	*failed = TABLE_FRONTENDS;
	if (!frontend->written &&
	    table_count(datapath, TABLE_FRONTENDS) >= table_capacity(datapath, TABLE_FRONTENDS))
		return -ENOSPC;

	error = acquire_sets(tables, content, &frontend->value, &value, failed);
	if (!error && (!frontend->written || memcmp(&frontend->value, &value, sizeof(value)))) {
		*failed = TABLE_FRONTENDS;
		error = table_put(datapath, TABLE_FRONTENDS, &frontend->key, &value);
	}
	if (error) {
		release_sets(tables, &value);
		return error;
	}
	release_sets(tables, &frontend->value);
	frontend->value = value;
	frontend->written = true;
	return 0;
}

int service_tables_remove(struct service_tables *tables, struct frontend *frontend)
{
	int error = 0;

	if (frontend->written)
		error = table_delete(tables->datapath, TABLE_FRONTENDS, &frontend->key);
	if (error)
		return error;
	release_sets(tables, &frontend->value);
	frontend->value = (struct frontend_value){};
	frontend->written = frontend->unconfirmed = false;
	if (!frontend->claims) {
		hash_remove(&tables->frontends, frontend);
		free(frontend);
	}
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

struct frontend_content service_tables_content(const struct service_tables *tables,
					       const struct frontend *frontend)
{
	const struct frontend_value *value = &frontend->value;
	const struct service_set *sources = service_sets_find(&tables->sources, value->source_set);
	struct frontend_content content = {
		.inside = backends_of(tables, value->inside),
		.outside = backends_of(tables, value->outside),
		.draining = value->draining,
		.affinity_id = value->affinity_id,
		.affinity_seconds = value->affinity_seconds,
		.flags = value->flags,
	};

	if (sources)
		content.sources =
			(struct source_list){ (const void *)sources->items, sources->count };
	return content;
}

int service_tables_prune(struct service_tables *tables)
{
	int removed = 0;

	hash_for_each(struct frontend, frontend, &tables->frontends) {
		int error;

		if (frontend->claims)
			continue;
		error = service_tables_remove(tables, frontend);
		if (error)
			return error;
		if (++removed == BATCH_WRITES)
			return 1;
	}
	return 0;
}

bool service_tables_collect(struct service_tables *tables, uint64_t now_ms, uint64_t deadline_ns)
{
	bool waiting = service_sets_collect(&tables->backends, now_ms, deadline_ns);

	return service_sets_collect(&tables->sources, now_ms, deadline_ns) || waiting;
}

/* ---- Verification ---- */

/* NULL for the table of frontends. */
static struct service_sets *sets_in(struct service_tables *tables, enum table table)
{
	if (table == TABLE_FRONTENDS)
		return NULL;
	return table == TABLE_BACKENDS ? &tables->backends : &tables->sources;
}

static void unconfirm_frontends(struct service_tables *tables)
{
	hash_for_each(struct frontend, frontend, &tables->frontends)
		frontend->unconfirmed = frontend->written;
}

/* Returns whether the entry belongs in the table, whatever its value. */
static bool confirm_frontend(struct service_tables *tables, const void *key, const void *value)
{
	struct frontend *frontend = service_tables_find(tables, key);

	if (!frontend || !frontend->written)
		return false;

	/* One that has no claims is still here because it could not be deleted. */
	frontend->unconfirmed =
		!frontend->claims || memcmp(&frontend->value, value, sizeof(frontend->value));
	return true;
}

/* Returns how many it repaired, or a negative errno. */
static int rewrite_frontends(struct service_tables *tables)
{
	int written = 0;

	hash_for_each(struct frontend, frontend, &tables->frontends) {
		int error;

		if (!frontend->unconfirmed)
			continue;
		frontend->unconfirmed = false;
		if (frontend->claims)
			error = table_put(tables->datapath, TABLE_FRONTENDS, &frontend->key,
					  &frontend->value);
		else
			error = service_tables_remove(tables, frontend);
		if (error)
			return error;
		if (++written == BATCH_WRITES)
			break;
	}
	return written;
}

static int check_entry(const void *key, const void *value, void *context)
{
	struct service_tables *tables = context;
	enum table table = verify_order[tables->verification.position];
	struct service_sets *sets = sets_in(tables, table);

	if (sets ? service_sets_confirm(sets, key, value) : confirm_frontend(tables, key, value))
		return 0;
	*tables->verification.repaired |= 1u << table;
	return table_delete(tables->datapath, table, key);
}

/* Returns 1 until this table is done. */
static int verify_table(struct service_tables *tables, enum table table)
{
	struct verification *pass = &tables->verification;
	struct service_sets *sets = sets_in(tables, table);
	int result;

	if (pass->scanned) {
		result =
			sets ? service_sets_rewrite(sets, BATCH_WRITES) : rewrite_frontends(tables);
		if (result > 0)
			*pass->repaired |= 1u << table;
		return MIN(result, 1);
	}
	if (!pass->cursor.started && sets)
		service_sets_unconfirm(sets);
	else if (!pass->cursor.started)
		unconfirm_frontends(tables);
	result = table_scan(tables->datapath, table, &pass->cursor, check_entry, tables);
	pass->scanned = !result;
	return result < 0 ? result : 1;
}

int service_tables_verify(struct service_tables *tables, bool restart, unsigned int *repaired)
{
	struct verification *pass = &tables->verification;
	int result;

	if (restart)
		*pass = (struct verification){};
	pass->repaired = repaired;
	result = verify_table(tables, verify_order[pass->position]);
	if (result)
		return result;
	pass->scanned = false;
	return ++pass->position < ARRAY_SIZE(verify_order);
}
