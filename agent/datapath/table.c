/* Reading and writing the tables, and counting their entries. */
#include <errno.h>
#include <string.h>
#include <uthash.h>

#include "agent/datapath/internal.h"
#include "lib/base/log.h"

#define BATCH_ENTRIES 512

/* Large enough for a key or a value of any table. */
union field {
	struct conn_value largest;
};

struct trie_key {
	UT_hash_handle hh;
	uint8_t bytes[];
};

static const struct {
	const char *map;
	bool by_dataplane;
} tables[TABLE_COUNT] = {
	[TABLE_ENDPOINTS] = { "weft_endpoints", false },
	[TABLE_ROUTES] = { "weft_routes", false },
	[TABLE_GATEWAYS] = { "weft_gateways", false },
	[TABLE_FRONTENDS] = { "weft_frontends", false },
	[TABLE_BACKENDS] = { "weft_backends", false },
	[TABLE_SOURCES] = { "weft_sources", false },
	[TABLE_LINKS] = { "weft_links", false },
	[TABLE_AFFINITY] = { "weft_affinity", true },
	[TABLE_SOCKETS] = { "weft_sockets", true },
	[TABLE_PEERS] = { "weft_peers", false },
	[TABLE_PREFIXES] = { "weft_prefixes", false },
	[TABLE_RULES] = { "weft_rules", false },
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

static struct trie_key *trie_find(const struct table_state *trie, const void *key)
{
	struct trie_key *found;

	HASH_FIND(hh, trie->keys, key, trie->key_size, found);
	return found;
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
		HASH_ADD_KEYPTR(hh, map->keys, known->bytes, map->key_size, known);
	}
	map->count++;
	return 0;
}

/* Sets of backends and sources take effect only through a frontend, whose own write counts. */
static void note_write(struct datapath *datapath, enum table table)
{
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
		HASH_DEL(map->keys, known);
		free(known);
	}
	if ((map->is_trie ? known != NULL : !error) && map->count && !tables[table].by_dataplane)
		map->count--;
	return 0;
}

/* The next key is fetched before the visit, since a walk from a deleted key starts again. */
static int trie_each(const struct table_state *trie,
		     int (*visit)(const void *key, const void *value, void *context), void *context)
{
	union field key, next, value;
	int more = bpf_map_get_next_key(trie->fd, NULL, &next);

	while (!more) {
		int result;

		key = next;
		more = bpf_map_get_next_key(trie->fd, &key, &next);
		result =
			bpf_map_lookup_elem(trie->fd, &key, &value) ?: visit(&key, &value, context);
		if (result)
			return result;
	}
	return more == -ENOENT ? 0 : more;
}

int map_each(const struct table_state *map,
	     int (*visit)(const void *key, const void *value, void *context), void *context)
{
	AUTO(free) uint8_t *values = NULL;
	AUTO(free) uint8_t *keys = NULL;
	uint32_t bucket = 0;
	int end = 0;

	if (map->is_trie)
		return trie_each(map, visit, context);
	keys = calloc(BATCH_ENTRIES, map->key_size);
	values = calloc(BATCH_ENTRIES, map->value_size);
	if (!keys || !values)
		return -ENOMEM;

	while (!end) {
		uint32_t count = BATCH_ENTRIES;

		end = bpf_map_lookup_batch(map->fd, &bucket, &bucket, keys, values, &count, NULL);
		if (end && end != -ENOENT)
			return end;
		for (uint32_t i = 0; i < count; i++) {
			int result = visit(keys + i * map->key_size, values + i * map->value_size,
					   context);

			if (result)
				return result;
		}
	}
	return 0;
}

int table_each(struct datapath *datapath, enum table table,
	       int (*visit)(const void *key, const void *value, void *context), void *context)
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
		error = tables[table].by_dataplane ? 0 : map_each(state, note_entry, state);
		if (error)
			return fail_errno(error, "cannot read %s", tables[table].map);
	}
	return 0;
}

void tables_close(struct datapath *datapath)
{
	for (enum table table = 0; table < TABLE_COUNT; table++) {
		struct trie_key *key = datapath->tables[table].keys;

		HASH_CLEAR(hh, datapath->tables[table].keys);
		while (key) {
			struct trie_key *next = key->hh.next;

			free(key);
			key = next;
		}
	}
}
