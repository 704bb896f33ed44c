/* Compares the tables with the model, and puts back whatever someone else has changed. */
#include <string.h>

#include "agent/policy/state.h"

VECTOR(prefixes, struct ip_prefix);

struct inspection {
	struct policies *policies;
	enum table table;
	struct prefixes strays;
};

static struct holder *holders_of(const struct policies *policies, enum table table)
{
	return table == TABLE_PEERS ? policies->addresses : policies->regions;
}

static const void *key_of(enum table table, const struct ip_prefix *prefix)
{
	return table == TABLE_PEERS ? (const void *)&prefix->addr : prefix;
}

static int inspect_holder(const void *key, const void *value, void *context)
{
	struct inspection *inspection = context;
	size_t size = inspection->table == TABLE_PEERS ? sizeof(struct ip_addr)
						       : sizeof(struct ip_prefix);
	struct holder *holders = holders_of(inspection->policies, inspection->table), *holder;
	struct ip_prefix stray = {};

	HASH_FIND(hh, holders, key, size, holder);
	if (holder && holder->class) {
		holder->verified = memcmp(value, &holder->class->id, sizeof(uint32_t)) == 0;
		return 0;
	}
	memcpy((void *)key_of(inspection->table, &stray), key, size);
	vector_push(&inspection->strays, stray);
	return 0;
}

static bool repair_holders(struct policies *policies, enum table table)
{
	const struct policy_tables *tables = &policies->tables;
	struct inspection inspection = { .policies = policies, .table = table };
	bool complete = tables->each(tables->self, table, inspect_holder, &inspection) == 0;
	bool repaired = false;

	for (size_t i = 0; i < inspection.strays.count; i++)
		repaired |= !tables->remove(tables->self, table,
					    key_of(table, &inspection.strays.items[i]));
	for (struct holder *holder = holders_of(policies, table); holder;
	     holder = holder->hh.next) {
		if (complete && holder->class && !holder->verified)
			repaired |= !tables->put(tables->self, table,
						 key_of(table, &holder->prefix), holder->class->id);
		holder->verified = false;
	}
	free(inspection.strays.items);
	return repaired;
}

static bool repair_rules(struct policies *policies)
{
	uint64_t before = policies->rule_writes;

	/* With a reading of the table to go by, writing a set writes only what differs. */
	if (rules_read(policies) == 0) {
		for (struct rule_set *set = policies->sets_by_id; set; set = set->by_id.next)
			set_write(policies, set);
	}
	rules_sweep(policies);
	return policies->rule_writes != before;
}

unsigned int policies_repair(struct policies *policies)
{
	unsigned int repaired = 0;

	if (!policies->started || policies->unswept || policies->old_entry_count)
		return 0;
	repaired |= repair_rules(policies) << TABLE_RULES;
	repaired |= repair_holders(policies, TABLE_PREFIXES) << TABLE_PREFIXES;
	repaired |= repair_holders(policies, TABLE_PEERS) << TABLE_PEERS;
	if (repaired)
		policies->tables.advance(policies->tables.self);
	return repaired;
}
