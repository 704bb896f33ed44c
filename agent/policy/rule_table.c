#include "agent/policy/rule_table.h"

#include <errno.h>
#include <string.h>
#include <utlist.h>

/* One table of blocks for each set, so that no hash table grows with the product of the two. */
struct set_blocks {
	struct hash_node node;
	uint32_t id;
	struct hash_index by_class;
};

struct rule_block {
	struct hash_node node;
	struct rule_block *prev, *next;
	struct set_blocks *set;
	uint32_t class;
	bool reserved, leftover;
	struct rule_entries entries; /* in the order of rule_entry_compare() */
	size_t written;		     /* the first so many are in the kernel */
	uint8_t *seen_in_pass;	     /* for each entry, when it was last known to be there */
};

static struct set_blocks *set_find(const struct rule_table *table, uint32_t id)
{
	return hash_find(&table->sets, &id, sizeof(id));
}

static struct rule_block *block_find(const struct rule_table *table, uint32_t set, uint32_t class)
{
	const struct set_blocks *blocks = set_find(table, set);

	return blocks ? hash_find(&blocks->by_class, &class, sizeof(class)) : NULL;
}

static struct rule_block **list_of(struct rule_table *table, const struct rule_block *block)
{
	return block->reserved || block->leftover ? &table->kept : &table->released;
}

static void block_link(struct rule_table *table, struct rule_block *block)
{
	DL_APPEND(*list_of(table, block), block);
	table->reserved += block->reserved ? block->entries.count : block->written;
}

static void block_unlink(struct rule_table *table, struct rule_block *block)
{
	if (table->next_to_check == block)
		table->next_to_check = block->next;
	DL_DELETE(*list_of(table, block), block);
	table->reserved -= block->reserved ? block->entries.count : block->written;
}

static void block_mark(struct rule_table *table, struct rule_block *block, bool reserved,
		       bool leftover)
{
	block_unlink(table, block);
	block->reserved = reserved;
	block->leftover = leftover;
	block_link(table, block);
}

static struct rule_block *block_new(struct rule_table *table, uint32_t set, uint32_t class)
{
	struct rule_block *block = must(calloc(1, sizeof(*block)));

	block->set = set_find(table, set);
	if (!block->set) {
		block->set = must(calloc(1, sizeof(*block->set)));
		block->set->id = set;
		hash_add(&table->sets, block->set, node, id);
	}
	block->class = class;
	hash_add(&block->set->by_class, block, node, class);
	block_link(table, block);
	return block;
}

static void block_free(struct rule_table *table, struct rule_block *block)
{
	block_unlink(table, block);
	hash_remove(&block->set->by_class, block);
	if (!block->set->by_class.count) {
		hash_remove(&table->sets, block->set);
		free(block->set);
	}
	free(block->entries.items);
	free(block->seen_in_pass);
	free(block);
}

/* No entry is added after this, so the array gives back its spare room. */
static void block_seal(const struct rule_table *table, struct rule_block *block)
{
	struct rule_entries *entries = &block->entries;

	entries->items =
		must(reallocarray(entries->items, entries->count, sizeof(*entries->items)));
	block->seen_in_pass = must(realloc(block->seen_in_pass, entries->count));
	memset(block->seen_in_pass, table->pass, entries->count);
}

void rule_table_clear(struct rule_table *table)
{
	while (table->kept)
		block_free(table, table->kept);
	while (table->released)
		block_free(table, table->released);
}

/* ---- Writing ---- */

static int entry_put(const struct rule_table *table, const struct rule_entry *entry)
{
	return table->kernel->put(table->kernel->self, TABLE_RULES, &entry->key, entry->decision);
}

/* A failure leaves a stray entry, which the next verification finds. */
static void entry_remove(const struct rule_table *table, const struct rule_key *key)
{
	table->kernel->remove(table->kernel->self, TABLE_RULES, key);
}

static struct rule_entry *entry_find(const struct rule_entry *entries, size_t count,
				     const struct rule_key *key)
{
	return count ? bsearch(key, entries, count, sizeof(*entries), rule_entry_compare) : NULL;
}

/*
 * Ids are made from content, so a block that comes back normally has the entries that it had. This
 * is for one that does not: it may be in use, so it is corrected in place. Longer keys are
 * written first and removed last, so that no key is ever left without its exceptions.
 */
static int block_overwrite(const struct rule_table *table, const struct rule_block *block,
			   const struct rule_entries *entries)
{
	for (size_t i = 0; i < entries->count; i++) {
		int error = entry_put(table, &entries->items[i]);

		if (error)
			return error;
	}
	for (size_t i = block->written; i-- > 0;) {
		if (!entry_find(entries->items, entries->count, &block->entries.items[i].key))
			entry_remove(table, &block->entries.items[i].key);
	}
	return 0;
}

static int block_fill(struct rule_table *table, struct rule_block *block,
		      const struct rule_entries *entries)
{
	size_t written = block->written;

	if (written > entries->count ||
	    (written && memcmp(block->entries.items, entries->items,
			       written * sizeof(*entries->items)) != 0)) {
		int error = block_overwrite(table, block, entries);

		if (error)
			return error;
		written = entries->count;
	}
	block_unlink(table, block);
	free(block->entries.items);
	block->entries = *entries;
	block->written = written;
	block->reserved = entries->count > 0;
	if (block->reserved)
		block_seal(table, block);
	block_link(table, block);
	return 0;
}

bool rule_table_is_reserved(const struct rule_table *table, uint32_t set, uint32_t class)
{
	const struct rule_block *block = block_find(table, set, class);

	return block && block->reserved;
}

int rule_table_reserve(struct rule_table *table, uint32_t set, uint32_t class,
		       struct rule_entries entries)
{
	struct rule_block *block = block_find(table, set, class);
	size_t others = table->reserved - (block ? block->written : 0);
	int error = -ENOSPC;

	if (!entries.count && (!block || block->leftover))
		return 0;
	for (size_t i = 0; i < entries.count; i++) {
		entries.items[i].key.set = set;
		entries.items[i].key.peer_class = class;
	}
	array_sort(entries.items, entries.count, rule_entry_compare);
	if (others + entries.count <= table->kernel->capacity(table->kernel->self, TABLE_RULES)) {
		if (!block)
			block = block_new(table, set, class);
		error = block_fill(table, block, &entries);
	}
	if (error)
		free(entries.items);
	return error;
}

int rule_table_write(struct rule_table *table, uint32_t set, uint32_t class, uint64_t deadline_ns)
{
	struct rule_block *block = block_find(table, set, class);

	while (block && block->reserved && block->written < block->entries.count) {
		int error = entry_put(table, &block->entries.items[block->written]);

		if (error)
			return error;
		block->seen_in_pass[block->written++] = table->pass;
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

/* ---- Deleting ---- */

void rule_table_release(struct rule_table *table, uint32_t set, uint32_t class)
{
	struct rule_block *block = block_find(table, set, class);

	if (block)
		block_mark(table, block, false, block->leftover);
}

void rule_table_release_set(struct rule_table *table, uint32_t set)
{
	const struct set_blocks *blocks = set_find(table, set);

	if (!blocks)
		return;
	hash_for_each(struct rule_block, block, &blocks->by_class)
		block_mark(table, block, false, block->leftover);
}

int rule_table_delete_released(struct rule_table *table, uint64_t deadline_ns)
{
	while (table->released) {
		struct rule_block *block = table->released;

		if (block->written) {
			entry_remove(table, &block->entries.items[--block->written].key);
			table->reserved--;
		} else {
			block_free(table, block);
		}
		if (deadline_passed(deadline_ns))
			break;
	}
	return table->released ? RECONCILE_MORE : RECONCILE_DONE;
}

/* ---- The previous agent's entries ---- */

static int load_entry(const void *key, const void *value, void *context)
{
	struct rule_table *table = context;
	struct rule_entry entry;
	struct rule_block *block;

	memcpy(&entry.key, key, sizeof(entry.key));
	memcpy(&entry.decision, value, sizeof(entry.decision));
	block = block_find(table, entry.key.set, entry.key.peer_class);
	if (!block)
		block = block_new(table, entry.key.set, entry.key.peer_class);
	must_push(&block->entries, entry);
	return 0;
}

int rule_table_load(struct rule_table *table)
{
	struct table_cursor cursor = {};
	int result;

	do
		result = table->kernel->scan(table->kernel->self, TABLE_RULES, &cursor, load_entry,
					     table);
	while (result > 0);
	if (result) {
		rule_table_clear(table);
		return result;
	}
	while (table->released) {
		struct rule_block *block = table->released;

		block_unlink(table, block);
		array_sort_unique(block->entries.items, block->entries.count, rule_entry_compare);
		block_seal(table, block);
		block->written = block->entries.count;
		block->leftover = table->has_leftovers = true;
		block_link(table, block);
	}
	return 0;
}

void rule_table_copy_set(const struct rule_table *table, uint32_t set, struct rule_entries *out)
{
	const struct set_blocks *blocks = set_find(table, set);

	if (!blocks)
		return;
	hash_for_each(const struct rule_block, block, &blocks->by_class) {
		for (size_t i = 0; i < block->written; i++)
			must_push(out, block->entries.items[i]);
	}
	array_sort(out->items, out->count, rule_entry_compare);
}

void rule_table_sweep(struct rule_table *table)
{
	struct rule_block *block, *next;

	DL_FOREACH_SAFE(table->kept, block, next) {
		if (block->reserved)
			block->leftover = false;
		else
			block_mark(table, block, false, false);
	}
	table->has_leftovers = false;
}

/* ---- Verifying: finding wrong, stray and missing entries ---- */

static int check_entry(const void *key_bytes, const void *value, void *context)
{
	struct rule_table *table = context;
	const struct rule_entry *entry = NULL;
	struct rule_block *block;
	struct rule_key key;

	memcpy(&key, key_bytes, sizeof(key));
	block = block_find(table, key.set, key.peer_class);
	if (block)
		entry = entry_find(block->entries.items, block->written, &key);
	if (!entry) {
		entry_remove(table, &key);
		table->repaired = true;
	} else if (memcmp(value, &entry->decision, sizeof(entry->decision)) == 0) {
		block->seen_in_pass[entry - block->entries.items] = table->pass;
	}
	return 0;
}

static int restore_unseen(struct rule_table *table, uint64_t deadline_ns)
{
	for (struct rule_block *block; (block = table->next_to_check);) {
		for (size_t i = 0; i < block->written; i++) {
			int error;

			if (block->seen_in_pass[i] == table->pass)
				continue;
			error = entry_put(table, &block->entries.items[i]);
			if (error)
				return error;
			block->seen_in_pass[i] = table->pass;
			table->repaired = true;
			if (deadline_passed(deadline_ns))
				return RECONCILE_MORE;
		}
		table->next_to_check = block->next;
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

int rule_table_verify(struct rule_table *table, bool restart, uint64_t deadline_ns)
{
	if (restart) {
		table->pass++;
		table->cursor = (struct table_cursor){};
		table->scanned = table->repaired = false;
	}
	while (!table->scanned) {
		int more = table->kernel->scan(table->kernel->self, TABLE_RULES, &table->cursor,
					       check_entry, table);

		if (more < 0)
			return more;
		table->scanned = !more;
		table->next_to_check = table->kept;
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return restore_unseen(table, deadline_ns);
}
