/*
 * Takes the automata of rule sets into weft_patterns. An automaton never changes, and is written
 * before the first block of a set that needs it. Its chunks are deleted once no set names it.
 */
#include <errno.h>

#include "agent/policy/state.h"

struct automaton {
	struct hash_node node;
	uint32_t id;
	uint32_t users;
	struct automaton_builder *builder; /* while it is being compiled */
	struct automaton_cells cells;
	size_t written; /* chunks */
	int error;	/* of compiling it, which would only fail again */
};

static struct automaton *automaton_of(const struct policies *policies, uint32_t id)
{
	return hash_find(&policies->automata, &id, sizeof(id));
}

void automaton_get(struct policies *policies, uint32_t id)
{
	struct automaton *automaton = automaton_of(policies, id);

	if (!id)
		return;
	if (!automaton) {
		automaton = must(calloc(1, sizeof(*automaton)));
		automaton->id = id;
		hash_add(&policies->automata, automaton, node, id);
	}
	automaton->users++;
}

void automaton_put(struct policies *policies, uint32_t id)
{
	struct automaton *automaton = automaton_of(policies, id);

	if (!automaton || --automaton->users)
		return;
	hash_remove(&policies->automata, automaton);
	automaton_builder_free(automaton->builder);
	free(automaton->cells.items);
	free(automaton);
	policies->automata_freed = true;
}

static int automaton_compile(const struct policies *policies, struct automaton *automaton,
			     const struct rule_set *rules, uint64_t deadline_ns)
{
	int result;

	if (!automaton->builder) {
		struct rule_patterns patterns = {};

		set_names_list_patterns(rules, &patterns);
		automaton->builder = automaton_builder_new(&patterns, policies->settings.name_salt);
		free(patterns.items);
	}
	while ((result = automaton_builder_step(automaton->builder, &automaton->cells)) > 0) {
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	automaton_builder_free(take(automaton->builder));
	automaton->error = result;
	return RECONCILE_DONE;
}

/* Returns 1 if it had to be written. After a restart it is normally there already. */
static int chunk_write(const struct policies *policies, const struct automaton *automaton,
		       size_t index)
{
	const struct policy_tables *tables = &policies->tables;
	const uint32_t *cells = &automaton->cells.items[index * CHUNK_CELLS];
	struct chunk_key key = { automaton->id, index };

	if (tables->has_chunk(tables->self, &key, cells))
		return 0;
	return tables->put_chunk(tables->self, &key, cells) ?: 1;
}

int automaton_write(struct policies *policies, const struct installed_set *set,
		    uint64_t deadline_ns)
{
	struct automaton *automaton = automaton_of(policies, set->names.automaton);

	if (!automaton || set->inherited)
		return RECONCILE_DONE;
	if (!automaton->cells.count && !automaton->error &&
	    automaton_compile(policies, automaton, &set->rules, deadline_ns))
		return RECONCILE_MORE;
	if (automaton->error) {
		policies->failure = (struct failure){ automaton->error, TABLE_PATTERNS };
		return automaton->error;
	}
	while (automaton->written < automaton->cells.count / CHUNK_CELLS) {
		int error = chunk_write(policies, automaton, automaton->written);

		if (error < 0)
			return table_refused(policies, TABLE_PATTERNS, error);
		automaton->written++;
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

static int sweep_chunk(const void *key, const void *value, void *context)
{
	const struct policies *policies = context;

	if (automaton_of(policies, ((const struct chunk_key *)key)->automaton))
		return 0;
	return policies->tables.remove(policies->tables.self, TABLE_PATTERNS, key);
}

int automata_sweep(struct policies *policies, uint64_t deadline_ns)
{
	const struct policy_tables *tables = &policies->tables;

	while (policies->automata_freed || policies->automata_cursor.started) {
		policies->automata_freed &= policies->automata_cursor.started;
		if (tables->count(tables->self, TABLE_PATTERNS))
			tables->scan(tables->self, TABLE_PATTERNS, &policies->automata_cursor,
				     sweep_chunk, policies);
		else
			policies->automata_cursor.started = false;
		if (policies->automata_cursor.started && deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

/* An automaton is at most some megabytes, which takes a few milliseconds to compare. */
int automata_verify(const struct policies *policies)
{
	int repaired = 0;

	hash_for_each(struct automaton, automaton, &policies->automata) {
		for (size_t i = 0; i < automaton->written; i++) {
			int result = chunk_write(policies, automaton, i);

			if (result < 0)
				return result;
			repaired |= result;
		}
	}
	return repaired;
}
