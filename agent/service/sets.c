#include "agent/service/sets.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "agent/service/tables.h"
#include "lib/base/addr.h"

#define SOURCE_SET_BITS 32

/* An entry of either table, as it is read back. */
struct stored_item {
	uint32_t set;
	uint32_t slot;
	union {
		struct backend_value backend;
		struct ip_prefix source;
	};
};

union item_key {
	struct backend_key backend;
	struct source_key source;
};

struct stored_items {
	enum table table;
	uint32_t digest;
	struct stored_item *items;
	size_t count, capacity;
};

static size_t item_size(const struct service_sets *sets)
{
	return sets->table == TABLE_BACKENDS ? sizeof(struct backend_value)
					     : sizeof(struct ip_prefix);
}

uint32_t entry_digest(const void *key, size_t key_size, const void *value, size_t value_size)
{
	uint32_t digest = 1, word;

	for (size_t at = 0; at < key_size + value_size; at += sizeof(word)) {
		memcpy(&word,
		       at < key_size ? (const char *)key + at : (const char *)value + at - key_size,
		       sizeof(word));
		digest = hash_mix(digest, word);
	}
	return digest;
}

static uint32_t item_digest(enum table table, const void *key, const void *value)
{
	if (table == TABLE_BACKENDS)
		return entry_digest(key, sizeof(struct backend_key), value,
				    sizeof(struct backend_value));
	return entry_digest(key, sizeof(struct source_key), NULL, 0);
}

/* Fills the key, and returns the value. */
static const void *item_at(const struct service_sets *sets, const struct service_set *set,
			   uint32_t slot, union item_key *key)
{
	static const uint8_t present = 1;
	const struct ip_prefix *prefix = (const struct ip_prefix *)set->items + slot;

	if (sets->table == TABLE_BACKENDS) {
		key->backend = (struct backend_key){ set->id, slot };
		return (const struct backend_value *)set->items + slot;
	}
	key->source = (struct source_key){ SOURCE_SET_BITS + prefix->bits, set->id, prefix->addr };
	return &present;
}

static int item_write(struct service_sets *sets, const struct service_set *set, uint32_t slot)
{
	union item_key key;
	const void *value = item_at(sets, set, slot, &key);
	int error = table_put(sets->datapath, sets->table, &key, value);

	if (!error)
		sets->digest += item_digest(sets->table, &key, value);
	return error;
}

/* From the last slot down, so that what a crash leaves is still a set without gaps. */
static void items_delete(struct service_sets *sets, const struct service_set *set, uint32_t count)
{
	while (count--) {
		union item_key key;
		const void *value = item_at(sets, set, count, &key);

		/* An entry that stays shows as drift, and is deleted then. */
		table_delete(sets->datapath, sets->table, &key);
		if (sets->table != TABLE_BACKENDS || ((const struct backend_value *)value)->port)
			sets->digest -= item_digest(sets->table, &key, value);
	}
}

static struct service_set *set_new(const struct service_sets *sets, uint32_t id, uint32_t count)
{
	struct service_set *set = calloc(1, sizeof(*set) + count * item_size(sets));

	if (set) {
		set->id = id;
		set->count = count;
	}
	return set;
}

static void set_idle(struct service_sets *sets, struct service_set *set)
{
	set->idle_since_ms = monotonic_ms();
	DL_APPEND(sets->idle, set);
}

static uint32_t id_hash(const struct hash_node *node)
{
	return hash_entry(node, struct service_set, by_id)->id;
}

static uint32_t content_hash(const struct hash_node *node)
{
	return hash_entry(node, struct service_set, by_content)->content_hash;
}

static void set_insert(struct service_sets *sets, struct service_set *set)
{
	set->content_hash = entry_digest(set->items, set->count * item_size(sets), NULL, 0);
	hash_index_add(&sets->by_id, &set->by_id);
	hash_index_add(&sets->by_content, &set->by_content);
	set_idle(sets, set);
}

struct service_set *service_sets_find(const struct service_sets *sets, uint32_t id)
{
	struct hash_node *node = hash_index_chain(&sets->by_id, id);

	while (node && id_hash(node) != id)
		node = node->next;
	return node ? hash_entry(node, struct service_set, by_id) : NULL;
}

static struct service_set *find_content(const struct service_sets *sets, const void *items,
					uint32_t count)
{
	size_t size = count * item_size(sets);
	uint32_t hash = entry_digest(items, size, NULL, 0);

	for (struct hash_node *n = hash_index_chain(&sets->by_content, hash); n; n = n->next) {
		struct service_set *set = hash_entry(n, struct service_set, by_content);

		if (set->count == count && !memcmp(set->items, items, size))
			return set;
	}
	return NULL;
}

static uint32_t next_id(struct service_sets *sets)
{
	do
		sets->last_id++;
	while (!sets->last_id || service_sets_find(sets, sets->last_id));
	return sets->last_id;
}

static bool has_room(const struct service_sets *sets, uint32_t count, uint32_t replaced)
{
	const struct service_set *old = service_sets_find(sets, replaced);
	uint32_t limit = table_capacity(sets->datapath, sets->table);

	if (!old || count > old->count)
		limit -= limit / SERVICE_RESERVE_SHARE;
	return (uint64_t)table_count(sets->datapath, sets->table) + count <= limit;
}

static int set_write(struct service_sets *sets, const void *items, uint32_t count,
		     struct service_set **out)
{
	AUTO(free) struct service_set *set = set_new(sets, next_id(sets), count);

	if (!set)
		return -ENOMEM;
	memcpy(set->items, items, count * item_size(sets));

	for (uint32_t slot = 0; slot < count; slot++) {
		int error = item_write(sets, set, slot);

		if (error) {
			items_delete(sets, set, slot);
			return error;
		}
	}
	set_insert(sets, set);
	*out = take(set);
	return 0;
}

int service_sets_acquire(struct service_sets *sets, const void *items, uint32_t count,
			 uint32_t replaced, uint32_t *id)
{
	struct service_set *set;

	if (!count) {
		*id = 0;
		return 0;
	}
	if (count > BACKEND_SET_MAX)
		return -E2BIG;

	set = find_content(sets, items, count);
	if (!set) {
		int error = has_room(sets, count, replaced) ? set_write(sets, items, count, &set)
							    : -ENOSPC;

		if (error)
			return error;
	}
	service_sets_hold(sets, set->id);
	*id = set->id;
	return 0;
}

void service_sets_hold(struct service_sets *sets, uint32_t id)
{
	struct service_set *set = service_sets_find(sets, id);

	/* An id that a frontend names must not be given to another set. */
	if (!set && id > sets->last_id)
		sets->last_id = id;
	if (set && !set->users++)
		DL_DELETE(sets->idle, set);
}

void service_sets_release(struct service_sets *sets, uint32_t id)
{
	struct service_set *set = service_sets_find(sets, id);

	if (set && set->users && !--set->users)
		set_idle(sets, set);
}

bool service_sets_collect(struct service_sets *sets, uint64_t now_ms)
{
	while (sets->idle && sets->idle->idle_since_ms + SERVICE_SET_GRACE_MS <= now_ms) {
		struct service_set *set = sets->idle;

		items_delete(sets, set, set->count);
		DL_DELETE(sets->idle, set);
		hash_index_remove(&sets->by_id, &set->by_id);
		hash_index_remove(&sets->by_content, &set->by_content);
		free(set);
	}
	return sets->idle;
}

static int sum_item(const void *key, const void *value, void *context)
{
	struct stored_items *stored = context;

	stored->digest += item_digest(stored->table, key, value);
	return 0;
}

int service_sets_drifted(const struct service_sets *sets)
{
	struct stored_items stored = { .table = sets->table };

	return table_each(sets->datapath, sets->table, sum_item, &stored)
		       ?: stored.digest != sets->digest;
}

static int store_item(const void *key, const void *value, void *context)
{
	struct stored_items *stored = context;
	struct stored_item *item;

	if (stored->count == stored->capacity) {
		size_t capacity = stored->capacity ? 2 * stored->capacity : 256;

		item = reallocarray(stored->items, capacity, sizeof(*item));
		if (!item)
			return -ENOMEM;
		stored->items = item;
		stored->capacity = capacity;
	}

	sum_item(key, value, stored);
	item = &stored->items[stored->count++];
	if (stored->table == TABLE_BACKENDS) {
		const struct backend_key *backend = key;

		*item = (struct stored_item){ .set = backend->set, .slot = backend->slot };
		memcpy(&item->backend, value, sizeof(item->backend));
	} else {
		const struct source_key *source = key;

		*item = (struct stored_item){
			.set = source->set,
			.source = { source->bits - SOURCE_SET_BITS, source->addr },
		};
	}
	return 0;
}

static int stored_compare(const void *left, const void *right)
{
	const struct stored_item *a = left, *b = right;

	if (a->set != b->set)
		return a->set < b->set ? -1 : 1;
	if (a->slot != b->slot)
		return a->slot < b->slot ? -1 : 1;
	return prefix_compare(&a->source, &b->source);
}

/* A missing slot reads as zeroes, which no wanted set equals, so a damaged set gets replaced. */
static int adopt_set(struct service_sets *sets, const struct stored_item *items, size_t count)
{
	bool slotted = sets->table == TABLE_BACKENDS;
	size_t size = item_size(sets);
	struct service_set *set;

	while (count && items[count - 1].slot >= BACKEND_SET_MAX)
		count--;
	if (!count || !items->set)
		return 0;

	set = set_new(sets, items->set, slotted ? items[count - 1].slot + 1 : count);
	if (!set)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		memcpy((char *)set->items + (slotted ? items[i].slot : i) * size, &items[i].backend,
		       size);
	set_insert(sets, set);
	sets->last_id = set->id;
	return 0;
}

int service_sets_adopt(struct service_sets *sets, struct datapath *datapath, enum table table)
{
	struct stored_items stored = { .table = table };
	int error = table_each(datapath, table, store_item, &stored);
	AUTO(free) struct stored_item *items = stored.items;

	*sets = (struct service_sets){ .datapath = datapath,
				       .table = table,
				       .by_id.hash = id_hash,
				       .by_content.hash = content_hash };
	if (error || !items)
		return error;

	sets->digest = stored.digest;
	qsort(items, stored.count, sizeof(*items), stored_compare);
	for (size_t first = 0, end; first < stored.count && !error; first = end) {
		for (end = first; end < stored.count && items[end].set == items[first].set;)
			end++;
		error = adopt_set(sets, &items[first], end - first);
	}
	return error;
}

static void set_free(struct hash_node *node)
{
	free(hash_entry(node, struct service_set, by_id));
}

void service_sets_clear(struct service_sets *sets)
{
	hash_index_clear(&sets->by_content, NULL);
	hash_index_clear(&sets->by_id, set_free);
	sets->idle = NULL;
}
