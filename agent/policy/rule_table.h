/*
 * The agent's copy of weft_rules, and the only writer of that table. It deals in blocks: the
 * entries for one rule set and one peer class. A block is first reserved, which is the step that
 * can find the table too small, and then written. A released block is deleted later, a little at a
 * time.
 *
 * Functions that take a deadline return RECONCILE_MORE if it came first, and must be called again.
 */
#pragma once

#include "agent/datapath/policy_tables.h"
#include "lib/policy/compile.h"

struct rule_table {
	const struct policy_tables *kernel;
	struct hash_index sets;
	struct rule_block *kept, *released;
	size_t reserved;    /* entries that are in the kernel, or have room set aside there */
	bool has_leftovers; /* blocks of the previous agent, which stay until the sweep */

	/* The current verification pass. */
	uint8_t pass;
	bool scanned;
	struct table_cursor cursor;
	struct rule_block *next_to_check;
	bool repaired;
};

/* Leaves the kernel's table as it is. */
void rule_table_clear(struct rule_table *table);

bool rule_table_is_reserved(const struct rule_table *table, uint32_t set, uint32_t class);

/* Takes the entries, which may be none, and fills in the ids of their keys. */
int rule_table_reserve(struct rule_table *table, uint32_t set, uint32_t class,
		       struct rule_entries entries);
int rule_table_write(struct rule_table *table, uint32_t set, uint32_t class, uint64_t deadline_ns);

void rule_table_release(struct rule_table *table, uint32_t set, uint32_t class);
void rule_table_release_set(struct rule_table *table, uint32_t set);
int rule_table_delete_released(struct rule_table *table, uint64_t deadline_ns);

/* Reads the previous agent's blocks. Those that are reserved again need not be written again. */
int rule_table_load(struct rule_table *table);

/* Appends all the entries of one set, in the order of rule_entry_compare(). */
void rule_table_copy_set(const struct rule_table *table, uint32_t set, struct rule_entries *out);

/* Releases the previous agent's blocks that nobody has reserved. */
void rule_table_sweep(struct rule_table *table);

/* Undoes what others did to the kernel's table, and sets `repaired` if there was anything. */
int rule_table_verify(struct rule_table *table, bool restart, uint64_t deadline_ns);
