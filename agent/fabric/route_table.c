#include "agent/fabric/route_table.h"

#include <errno.h>
#include <string.h>

#include "agent/core/reconciler.h"

enum entry_state {
	ENTRY_UNWRITTEN,
	ENTRY_WRITTEN,
	ENTRY_UNVERIFIED, /* written, but not yet found by the verification under way */
};

struct scan {
	struct route_table *table;
	size_t *damaged;
};

static int load_entry(const void *key, const void *value, void *context)
{
	struct route_list *list = context;
	struct route_entry entry;

	memcpy(&entry.prefix, key, sizeof(entry.prefix));
	memcpy(&entry.value, value, sizeof(entry.value));
	return array_push(list->entries, list->count, entry) ? 0 : -ENOMEM;
}

int route_table_load(struct route_table *table, struct datapath *datapath, enum table which)
{
	int err = table_each(datapath, which, load_entry, &table->wanted);

	if (err)
		return err;
	route_list_sort(&table->wanted);
	table->datapath = datapath;
	table->which = which;
	table->states = malloc(table->wanted.count + 1);
	if (!table->states)
		return -ENOMEM;
	memset(table->states, ENTRY_WRITTEN, table->wanted.count);
	return 0;
}

void route_table_clear(struct route_table *table)
{
	route_list_clear(&table->wanted);
	free(table->states);
	free(table->unwanted.items);
}

static int add_unwanted(struct route_table *table, const struct ip_prefix *prefix)
{
	return array_push(table->unwanted.items, table->unwanted.count, *prefix) ? 0 : -ENOMEM;
}

/* Both lists are in order, so one walk finds the entries that stay and those that go. */
int route_table_set(struct route_table *table, struct route_list *wanted)
{
	AUTO(free) uint8_t *states = calloc(wanted->count + 1, 1);
	const struct route_entry *new = wanted->entries, *end = new + wanted->count;
	int err = states ? 0 : -ENOMEM;

	for (size_t i = 0; !err && i < table->wanted.count; i++) {
		const struct route_entry *old = &table->wanted.entries[i];

		while (new < end && prefix_compare(&new->prefix, &old->prefix) < 0)
			new ++;
		if (new == end || !prefix_equal(&new->prefix, &old->prefix))
			err = add_unwanted(table, &old->prefix);
		else if (memcmp(&new->value, &old->value, sizeof(new->value)) == 0)
			states[new - wanted->entries] = table->states[i];
	}
	if (err) {
		route_list_clear(wanted);
		return err;
	}
	route_list_clear(&table->wanted);
	free(table->states);
	table->wanted = *wanted;
	table->states = take(states);
	return 0;
}

/* Returns false if no entry is left to write in this pass. */
static bool put_next(struct route_table *table)
{
	while (table->next_wanted < table->wanted.count) {
		size_t i = table->next_wanted++;
		const struct route_entry *entry = &table->wanted.entries[i];
		int err;

		if (table->states[i] != ENTRY_UNWRITTEN)
			continue;
		err = table_put(table->datapath, table->which, &entry->prefix, &entry->value);
		if (err)
			table->error = err;
		else
			table->states[i] = ENTRY_WRITTEN;
		return true;
	}
	return false;
}

/* Returns false if nothing is left to delete, or if a deletion fails. */
static bool delete_next(struct route_table *table)
{
	const struct ip_prefix *prefix;
	int err = 0;

	if (!table->unwanted.count)
		return false;
	prefix = &table->unwanted.items[table->unwanted.count - 1];
	if (!route_list_find(&table->wanted, prefix))
		err = table_delete(table->datapath, table->which, prefix);
	if (err) {
		table->error = err;
		return false;
	}

	/* What did not fit is tried again, now that the deletions have made room. */
	if (--table->unwanted.count == 0 && table->error) {
		table->next_wanted = 0;
		table->error = 0;
	}
	return true;
}

/* Adds before it deletes, so that an address that moves to another prefix always has a route. */
int route_table_write(struct route_table *table, uint64_t deadline_ns)
{
	if (!table->writing) {
		table->writing = true;
		table->next_wanted = 0;
		table->error = 0;
	}
	while (put_next(table) || delete_next(table))
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	table->writing = false;
	return table->error;
}

static int verify_entry(const void *key, const void *value, void *context)
{
	const struct scan *scan = context;
	struct route_table *table = scan->table;
	const struct route_entry *entry = route_list_find(&table->wanted, key);
	uint8_t *state;

	if (!entry) {
		(*scan->damaged)++;
		return add_unwanted(table, key);
	}
	state = &table->states[entry - table->wanted.entries];
	if (*state == ENTRY_UNVERIFIED && memcmp(&entry->value, value, sizeof(entry->value)) == 0)
		*state = ENTRY_WRITTEN;
	return 0;
}

static size_t change_states(struct route_table *table, enum entry_state from, enum entry_state to)
{
	size_t changed = 0;

	for (size_t i = 0; i < table->wanted.count; i++) {
		if (table->states[i] == from) {
			table->states[i] = to;
			changed++;
		}
	}
	return changed;
}

int route_table_verify(struct route_table *table, bool restart, uint64_t deadline_ns,
		       size_t *damaged)
{
	struct scan scan = { table, damaged };
	int more;

	if (restart) {
		table->cursor = (struct table_cursor){};
		change_states(table, ENTRY_WRITTEN, ENTRY_UNVERIFIED);
	}
	do
		more = table_scan(table->datapath, table->which, &table->cursor, verify_entry,
				  &scan);
	while (more > 0 && !deadline_passed(deadline_ns));

	/* What the whole scan has not found is missing or wrong. */
	if (!more)
		*damaged += change_states(table, ENTRY_UNVERIFIED, ENTRY_UNWRITTEN);
	return more;
}
