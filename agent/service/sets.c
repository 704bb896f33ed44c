#include "agent/service/sets.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

#include "agent/core/reconciler.h"
#include "lib/base/array.h"
#include "lib/service/frontend.h"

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
	struct stored_item *items;
	size_t count;
};

static size_t item_size(const struct service_sets *sets)
{
	return sets->table == TABLE_BACKENDS ? sizeof(struct backend_value)
					     : sizeof(struct ip_prefix);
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

	return table_put(sets->datapath, sets->table, &key, value);
}

/* From the last slot down, so that what a crash leaves is still a set without gaps. */
static void items_delete(struct service_sets *sets, const struct service_set *set, uint32_t count)
{
	while (count--) {
		union item_key key;

		/* If this fails, the next verification deletes the entry. */
		item_at(sets, set, count, &key);
		table_delete(sets->datapath, sets->table, &key);
	}
}

static struct service_set *set_new(const struct service_sets *sets, uint32_t id, uint32_t count)
{
	struct service_set *set = calloc(1, sizeof(*set) + count * item_size(sets));

	if (set) {
		set->id = id;
		set->count = count;
		set->size = count * item_size(sets);
	}
	return set;
}

static void set_idle(struct service_sets *sets, struct service_set *set)
{
	set->idle_since_ms = monotonic_ms();
	DL_APPEND(sets->idle, set);
}

/* Sets that an earlier agent left may have equal content. Any of them will do for a lookup. */
static struct hash_key content_of(const void *entry)
{
	const struct service_set *set = entry;

	return (struct hash_key){ set->items, set->size };
}

static void set_insert(struct service_sets *sets, struct service_set *set)
{
	hash_add(&sets->by_id, set, by_id, id);
	hash_add_by(&sets->by_content, set, by_content, content_of);
	set_idle(sets, set);
}

struct service_set *service_sets_find(const struct service_sets *sets, uint32_t id)
{
	return hash_find(&sets->by_id, &id, sizeof(id));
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
	memcpy(set->items, items, set->size);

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

	set = hash_find(&sets->by_content, items, count * item_size(sets));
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

bool service_sets_collect(struct service_sets *sets, uint64_t now_ms, uint64_t deadline_ns)
{
	while (sets->idle && sets->idle->idle_since_ms + SERVICE_SET_GRACE_MS <= now_ms) {
		struct service_set *set = sets->idle;

		items_delete(sets, set, set->count);
		DL_DELETE(sets->idle, set);
		hash_remove(&sets->by_id, set);
		hash_remove(&sets->by_content, set);
		free(set);
		if (deadline_passed(deadline_ns))
			break;
	}
	return sets->idle;
}

/* ---- Reading the kernel's table ---- */

static struct stored_item read_item(enum table table, const void *key, const void *value)
{
	const struct backend_key *backend = key;
	const struct source_key *source = key;

	if (table == TABLE_BACKENDS)
		return (struct stored_item){ backend->set, backend->slot,
					     .backend = *(const struct backend_value *)value };
	return (struct stored_item){ source->set,
				     .source = { source->bits - SOURCE_SET_BITS, source->addr } };
}

void service_sets_unconfirm(struct service_sets *sets)
{
	hash_for_each(struct service_set, set, &sets->by_id)
		set->unconfirmed = set->count - set->holes;
}

/* A backend with the wrong value belongs to its set, but does not confirm its slot. */
bool service_sets_confirm(struct service_sets *sets, const void *key, const void *value)
{
	struct stored_item item = read_item(sets->table, key, value);
	struct service_set *set = service_sets_find(sets, item.set);
	size_t size = item_size(sets);
	bool intact = true;

	if (!set || item.slot >= set->count)
		return false;
	if (sets->table == TABLE_BACKENDS)
		intact = !memcmp((char *)set->items + item.slot * size, &item.backend, size);
	else if (!bsearch(&item.source, set->items, set->count, size, source_compare))
		return false;
	if (intact && set->unconfirmed)
		set->unconfirmed--;
	return true;
}

static bool is_hole(const struct service_set *set, uint32_t slot)
{
	return set->holes && !((const struct backend_value *)set->items)[slot].port;
}

int service_sets_rewrite(struct service_sets *sets, int limit)
{
	int written = 0;

	hash_for_each(struct service_set, set, &sets->by_id) {
		for (uint32_t slot = 0; set->unconfirmed && slot < set->count; slot++) {
			int error = is_hole(set, slot) ? 0 : item_write(sets, set, slot);

			if (error)
				return error;
			written++;
		}
		set->unconfirmed = 0;
		if (written >= limit)
			break;
	}
	return written;
}

static int store_item(const void *key, const void *value, void *context)
{
	struct stored_items *stored = context;
	struct stored_item item = read_item(stored->table, key, value);

	return array_push(stored->items, stored->count, item) ? 0 : -ENOMEM;
}

static int stored_compare(const void *left, const void *right)
{
	const struct stored_item *a = left, *b = right;

	return ORDER(a->set, b->set) ?: ORDER(a->slot, b->slot) ?: prefix_compare(&a->source, &b->source);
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
	set->holes = set->count - count;
	set_insert(sets, set);
	sets->last_id = set->id;
	return 0;
}

int service_sets_adopt(struct service_sets *sets, struct datapath *datapath, enum table table)
{
	struct stored_items stored = { .table = table };
	int error = table_each(datapath, table, store_item, &stored);
	AUTO(free) struct stored_item *items = stored.items;

	*sets = (struct service_sets){ .datapath = datapath, .table = table };
	if (error || !items)
		return error;

	array_sort(items, stored.count, stored_compare);
	for (size_t first = 0, end; first < stored.count && !error; first = end) {
		for (end = first; end < stored.count && items[end].set == items[first].set;)
			end++;
		error = adopt_set(sets, &items[first], end - first);
	}
	return error;
}

void service_sets_clear(struct service_sets *sets)
{
	hash_clear(&sets->by_content, NULL);
	hash_clear(&sets->by_id, free);
	sets->idle = NULL;
}
