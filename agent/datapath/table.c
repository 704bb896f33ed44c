/* Reading and writing the tables, and counting their entries. */
#include <assert.h>
#include <errno.h>
#include <string.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"

#define HASH_BATCH_ENTRIES 512
#define TRIE_BATCH_ENTRIES 128 /* each costs two system calls */
#define TRIE_VALUE_MAX 512

struct trie_key {
	struct hash_node node;
	uint8_t bytes[];
};

static const struct {
	const char *map;
	bool by_dataplane;
} tables[TABLE_COUNT] = {
	[TABLE_ENDPOINTS] = { "weft_endpoints", false },
	[TABLE_ROUTES] = { "weft_routes", false },
	[TABLE_GATEWAYS] = { "weft_gateways", false },
	[TABLE_EGRESS] = { "weft_egress", false },
	[TABLE_EXITS] = { "weft_exits", false },
	[TABLE_SHAPERS] = { "weft_shapers", false },
	[TABLE_ENCRYPTED] = { "weft_encrypted", false },
	[TABLE_MACHINES] = { "weft_machines", true },
	[TABLE_JUMBO] = { "weft_jumbo", false },
	[TABLE_FRONTENDS] = { "weft_frontends", false },
	[TABLE_BACKENDS] = { "weft_backends", false },
	[TABLE_SOURCES] = { "weft_sources", false },
	[TABLE_LINKS] = { "weft_links", false },
	[TABLE_AFFINITY] = { "weft_affinity", true },
	[TABLE_SOCKETS] = { "weft_sockets", true },
	[TABLE_PEERS] = { "weft_peers", false },
	[TABLE_PREFIXES] = { "weft_prefixes", false },
	[TABLE_RULES] = { "weft_rules", false },
	[TABLE_PATTERNS] = { "weft_patterns", false },
	[TABLE_RESOLVERS] = { "weft_resolvers", false },
	[TABLE_GRANTS] = { "weft_grants", true },
	[TABLE_NAMES] = { "weft_names", true },
	[TABLE_STREAMS] = { "weft_streams", true },
	[TABLE_QUERIES] = { "weft_queries", true },
	[TABLE_CONNS] = { "weft_conns", true },
};

const char *table_map_name(enum table table)
{
	return tables[table].map;
}

bool table_is_written_by_agent(const char *map_name)
{
	for (enum table table = 0; table < TABLE_COUNT; table++)
		if (strcmp(tables[table].map, map_name) == 0)
			return !tables[table].by_dataplane;
	return false;
}

const char *table_name(enum table table)
{
	return table == TABLE_CONNS ? "connections" : tables[table].map + strlen(MAP_PREFIX);
}

uint32_t table_capacity(const struct datapath *datapath, enum table table)
{
	return datapath->tables[table].capacity;
}

uint32_t table_count(const struct datapath *datapath, enum table table)
{
	return datapath->tables[table].count;
}

/* By the hash's high bits, since the low ones choose the bucket. */
static size_t trie_shard(const struct table_state *trie, const void *key)
{
	return (hash_bytes(key, trie->key_size) >> 24) % TRIE_KEY_SHARDS;
}

static struct trie_key *trie_find(const struct table_state *trie, const void *key)
{
	return hash_find(&trie->trie_keys[trie_shard(trie, key)], key, trie->key_size);
}

static int note_entry(const void *key, const void *value, void *context)
{
	struct table_state *map = context;
	struct trie_key *known;

	if (map->is_trie) {
		if (trie_find(map, key))
			return 0;
		known = malloc(sizeof(*known) + map->key_size);
		if (!known)
			return -ENOMEM;
		memcpy(known->bytes, key, map->key_size);
		hash_add_sized(&map->trie_keys[trie_shard(map, key)], known, node, bytes,
			       map->key_size);
	}
	map->count++;
	return 0;
}

/* Sets of backends and sources take effect only through a frontend, whose own write counts. */
static void note_write(struct datapath *datapath, enum table table)
{
	datapath->tables[table].writes++;
	if (!tables[table].by_dataplane && table != TABLE_BACKENDS && table != TABLE_SOURCES)
		datapath->uncommitted = true;
}

int table_put(struct datapath *datapath, enum table table, const void *key, const void *value)
{
	struct table_state *map = &datapath->tables[table];
	int error = bpf_map_update_elem(map->fd, key, value, map->is_trie ? BPF_ANY : BPF_NOEXIST);

	if (!error || error == -EEXIST)
		note_write(datapath, table);
	if (error == -EEXIST)
		return bpf_map_update_elem(map->fd, key, value, BPF_ANY);
	if (error)
		return error == -E2BIG ? -ENOSPC : error;
	return tables[table].by_dataplane ? 0 : note_entry(key, value, map);
}

int table_get(struct datapath *datapath, enum table table, const void *key, void *value)
{
	return bpf_map_lookup_elem(datapath->tables[table].fd, key, value);
}

int table_delete(struct datapath *datapath, enum table table, const void *key)
{
	struct table_state *map = &datapath->tables[table];
	int error = bpf_map_delete_elem(map->fd, key);
	struct trie_key *known = map->is_trie ? trie_find(map, key) : NULL;

	if (error && error != -ENOENT)
		return error;
	if (!error)
		note_write(datapath, table);
	if (known) {
		hash_remove(&map->trie_keys[trie_shard(map, key)], known);
		free(known);
	}
	if ((map->is_trie ? known != NULL : !error) && map->count && !tables[table].by_dataplane)
		map->count--;
	return 0;
}

/* The kernel finds a key's successor only while the key exists, so that comes before the visit. */
static int trie_batch(const struct table_state *trie, struct table_cursor *cursor,
		      table_visit_fn *visit, void *context)
{
	uint32_t key[ARRAY_SIZE(cursor->trie_key)];
	uint64_t value[TRIE_VALUE_MAX / sizeof(uint64_t)];
	uint32_t *next = cursor->trie_key;
	int end = 0;

	if (!cursor->started || (cursor->trie_key_was_held && !trie_find(trie, next)))
		end = bpf_map_get_next_key(trie->fd, NULL, next);
	for (int i = 0; !end && i < TRIE_BATCH_ENTRIES; i++) {
		int result;

		memcpy(key, next, sizeof(key));
		end = bpf_map_get_next_key(trie->fd, key, next);
		if (bpf_map_lookup_elem(trie->fd, key, value))
			continue;
		cursor->visited++;
		result = visit(key, value, context);
		if (result)
			return result;
	}
	cursor->started = !end;
	cursor->trie_key_was_held = trie_find(trie, next);
	return end == -ENOENT ? 0 : end;
}

static int hash_batch(const struct table_state *map, struct table_cursor *cursor,
		      table_visit_fn *visit, void *context)
{
	AUTO(free) uint8_t *keys = reallocarray(NULL, HASH_BATCH_ENTRIES, map->key_size);
	AUTO(free) uint8_t *values = reallocarray(NULL, HASH_BATCH_ENTRIES, map->value_size);
	uint32_t count = HASH_BATCH_ENTRIES;
	int end, result = 0;

	if (!keys || !values)
		return -ENOMEM;
	end = bpf_map_lookup_batch(map->fd, cursor->started ? &cursor->bucket : NULL,
				   &cursor->bucket, keys, values, &count, NULL);
	if (end && end != -ENOENT)
		return end;
	cursor->started = !end;
	cursor->visited += count;
	for (size_t i = 0; !result && i < count; i++)
		result = visit(keys + i * map->key_size, values + i * map->value_size, context);
	return result;
}

/* Returns the result that stopped it, or 0. The cursor stays started if more entries follow. */
static int visit_batch(const struct table_state *map, struct table_cursor *cursor,
		       table_visit_fn *visit, void *context)
{
	int result = (map->is_trie ? trie_batch : hash_batch)(map, cursor, visit, context);

	if (result)
		cursor->started = false;
	return result;
}

int map_scan(const struct table_state *map, struct table_cursor *cursor, table_visit_fn *visit,
	     void *context)
{
	int error = visit_batch(map, cursor, visit, context);

	return error ? error : cursor->started;
}

int map_each(const struct table_state *map, table_visit_fn *visit, void *context)
{
	struct table_cursor cursor = {};
	int result;

	do
		result = visit_batch(map, &cursor, visit, context);
	while (cursor.started);
	return result;
}

int table_scan(struct datapath *datapath, enum table table, struct table_cursor *cursor,
	       table_visit_fn *visit, void *context)
{
	struct table_state *map = &datapath->tables[table];
	int more;

	if (!cursor->started)
		*cursor = (struct table_cursor){ .writes = map->writes };
	more = map_scan(map, cursor, visit, context);

	/* Entries that something else has added or deleted make the count wrong until now. */
	if (!more && (!map->is_trie || tables[table].by_dataplane) && cursor->writes == map->writes)
		map->count = cursor->visited;
	return more;
}

int table_each(struct datapath *datapath, enum table table, table_visit_fn *visit, void *context)
{
	return map_each(&datapath->tables[table], visit, context);
}

int tables_open(struct datapath *datapath)
{
	for (enum table table = 0; table < TABLE_COUNT; table++) {
		const struct bpf_map *map =
			bpf_object__find_map_by_name(datapath->object, tables[table].map);
		struct table_state *state = &datapath->tables[table];
		int error;

		*state = (struct table_state){
			.fd = bpf_map__fd(map),
			.key_size = bpf_map__key_size(map),
			.value_size = bpf_map__value_size(map),
			.capacity = bpf_map__max_entries(map),
			.is_trie = bpf_map__type(map) == BPF_MAP_TYPE_LPM_TRIE,
		};
		assert(!state->is_trie ||
		       (state->key_size <= sizeof((struct table_cursor){}.trie_key) &&
			state->value_size <= TRIE_VALUE_MAX));
		error = tables[table].by_dataplane ? 0 : map_each(state, note_entry, state);
		if (error)
			return fail_errno(error, "cannot read %s", tables[table].map);
	}
	return 0;
}

void tables_close(struct datapath *datapath)
{
	for (enum table table = 0; table < TABLE_COUNT; table++)
		for (size_t shard = 0; shard < TRIE_KEY_SHARDS; shard++)
			hash_clear(&datapath->tables[table].trie_keys[shard], free);
}
