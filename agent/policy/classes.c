/*
 * Writes cells to weft_rules, and keeps the classes. The agent holds no copy of the table: to
 * delete a cell, it compiles it again.
 */
#include <errno.h>
#include <string.h>

#include "lib/policy/digest.h"
#include "agent/policy/state.h"

enum cell_action {
	CELL_COUNT,
	CELL_WRITE,
	CELL_ERASE,
};

int tables_refused(struct policies *policies, enum table table, int error)
{
	policies->refusals++;
	policies->failure = (struct failure){ error, table };
	return error;
}

static const struct entry *old_rule(const struct policies *policies, const struct entry *entry)
{
	if (!policies->old_rules.count)
		return NULL;
	return bsearch(entry, policies->old_rules.items, policies->old_rules.count, sizeof(*entry),
		       entry_compare);
}

static int rule_write(struct policies *policies, const struct entry *entry)
{
	policies->rule_writes++;
	return policies->tables.put(policies->tables.self, TABLE_RULES, &entry->key,
				    entry->decision);
}

/* A later sweep finds whatever could not be deleted. */
static void rule_erase(struct policies *policies, const struct rule_key *key)
{
	policies->rule_writes++;
	if (policies->tables.remove(policies->tables.self, TABLE_RULES, key))
		policies->unswept = true;
}

/* Counting takes from *room, and stops when that runs out. */
static int cell_apply(struct policies *policies, const struct rule_set *set,
		      const struct peer_class *class, enum cell_action action, int64_t *room)
{
	int error = 0;

	cell_compile(set, class, &policies->cell);
	for (size_t i = 0; i < policies->cell.count && !error; i++) {
		const struct entry *entry = &policies->cell.items[i];
		const struct entry *old = old_rule(policies, entry);

		if (action == CELL_COUNT && !old && --*room < 0)
			error = -ENOSPC;
		else if (action == CELL_ERASE && !old)
			rule_erase(policies, &entry->key);
		else if (action == CELL_WRITE && (!old || old->decision != entry->decision))
			error = rule_write(policies, entry);
	}
	return error;
}

/* Covers the set's cells for every class or, without a set, the class's for every active set. */
static int cells_apply(struct policies *policies, const struct rule_set *set,
		       const struct peer_class *class, enum cell_action action, int64_t *room)
{
	int error = 0;

	if (set) {
		for (class = policies->classes_by_id; class && !error; class = class->by_id.next)
			error = cell_apply(policies, set, class, action, room);
		return error;
	}
	for (set = policies->sets_by_id; set && !error; set = set->by_id.next) {
		if (set->active)
			error = cell_apply(policies, set, class, action, room);
	}
	return error;
}

static int cells_write(struct policies *policies, const struct rule_set *set,
		       const struct peer_class *class)
{
	const struct policy_tables *tables = &policies->tables;
	int64_t room = (int64_t)tables->capacity(tables->self, TABLE_RULES) -
		       tables->count(tables->self, TABLE_RULES);
	int error = cells_apply(policies, set, class, CELL_COUNT, &room);

	if (error)
		return tables_refused(policies, TABLE_RULES, error);
	error = cells_apply(policies, set, class, CELL_WRITE, NULL);
	if (!error)
		return 0;
	cells_apply(policies, set, class, CELL_ERASE, NULL);
	return tables_refused(policies, TABLE_RULES, error);
}

int set_write(struct policies *policies, const struct rule_set *set)
{
	return cells_write(policies, set, NULL);
}

void set_erase(struct policies *policies, const struct rule_set *set)
{
	cells_apply(policies, set, NULL, CELL_ERASE, NULL);
}

void class_erase(struct policies *policies, const struct peer_class *class)
{
	cells_apply(policies, NULL, class, CELL_ERASE, NULL);
}

static struct peer_class *class_by_id(const struct policies *policies, uint32_t id)
{
	struct peer_class *class;

	HASH_FIND(by_id, policies->classes_by_id, &id, sizeof(id), class);
	return class;
}

struct peer_class *class_new(struct policies *policies, uint32_t id, const struct answers *answers)
{
	size_t size = answers->count * sizeof(*answers->items);
	struct peer_class *class = must(calloc(1, sizeof(*class) + size));

	class->id = id;
	class->count = answers->count;
	class->idle_epoch = policies->epoch;
	for (size_t i = 0; i < answers->count; i++) {
		class->answers[i] = answers->items[i];
		class->answers[i].atom->references++;
		if (class->answers[i].atom == policies->previous)
			class->previous = class_by_id(policies, class->answers[i].value);
	}
	if (class->previous)
		class->previous->users++;
	if (size)
		HASH_ADD_KEYPTR(hh, policies->classes, class->answers, size, class);
	HASH_ADD(by_id, policies->classes_by_id, id, sizeof(id), class);
	return class;
}

void class_free(struct policies *policies, struct peer_class *class)
{
	if (class->previous) {
		class->previous->users--;
		class->previous->idle_epoch = policies->epoch;
	}
	if (class->count)
		HASH_DELETE(hh, policies->classes, class);
	HASH_DELETE(by_id, policies->classes_by_id, class);
	for (size_t i = 0; i < class->count; i++)
		atom_put(policies, class->answers[i].atom);
	free(class);
}

static uint32_t choose_id(const struct policies *policies, const struct answers *answers)
{
	uint64_t digest = DIGEST_START;

	for (size_t i = 0; i < answers->count; i++) {
		digest = digest_number(digest, answers->items[i].atom->digest);
		digest = digest_number(digest, answers->items[i].value);
	}
	while (class_by_id(policies, (uint32_t)digest))
		digest = digest_number(digest, 0);
	return (uint32_t)digest;
}

int class_for(struct policies *policies, const struct answers *answers, struct peer_class **out)
{
	struct peer_class *class = policies->any;
	int error;

	if (answers->count)
		HASH_FIND(hh, policies->classes, answers->items,
			  answers->count * sizeof(*answers->items), class);
	if (!class) {
		class = class_new(policies, choose_id(policies, answers), answers);
		error = cells_write(policies, NULL, class);
		if (error) {
			class_free(policies, class);
			return error;
		}
	}
	*out = class;
	return 0;
}

static int read_rule(const void *key, const void *value, void *context)
{
	struct entry entry;

	memcpy(&entry.key, key, sizeof(entry.key));
	memcpy(&entry.decision, value, sizeof(entry.decision));
	vector_push((struct entries *)context, entry);
	return 0;
}

int rules_read(struct policies *policies)
{
	struct entries *out = &policies->old_rules;
	int error;

	out->count = 0;
	error = policies->tables.each(policies->tables.self, TABLE_RULES, read_rule, out);
	vector_sort(out, entry_compare);
	return error;
}

static void compile_cell_of(struct policies *policies, const struct rule_key *key)
{
	const struct rule_set *set = set_by_id(policies, key->set);
	const struct peer_class *class = class_by_id(policies, key->peer_class);

	policies->cell.count = 0;
	if (set && set->active && class)
		cell_compile(set, class, &policies->cell);
	vector_sort(&policies->cell, entry_compare);
}

void rules_sweep(struct policies *policies)
{
	const struct entries *cell = &policies->cell;
	struct entries *present = &policies->old_rules;

	policies->unswept = false;
	for (size_t i = 0; i < present->count; i++) {
		const struct rule_key *key = &present->items[i].key;

		if (i == 0 || key->set != present->items[i - 1].key.set ||
		    key->peer_class != present->items[i - 1].key.peer_class)
			compile_cell_of(policies, key);
		if (!cell->count ||
		    !bsearch(key, cell->items, cell->count, sizeof(*cell->items), entry_compare))
			rule_erase(policies, key);
	}
	free(present->items);
	*present = (struct entries){};
}
