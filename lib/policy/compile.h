/* The desired entries of weft_rules, as a pure function of a rule set and a peer class. */
#pragma once

#include "lib/policy/rule_set.h"
#include "weft/policy.h"

/* For addresses whose own class does not fit: every rule that denies applies, and no other. */
#define CLASS_QUARANTINE 1

struct rule_entry {
	struct rule_key key;
	uint32_t decision;
};

ARRAY(rule_entries, struct rule_entry);

/* Appends the entries for a class that has these matches. The caller fills in the keys' ids. */
void rule_set_compile(const struct rule_set *set, uint32_t class_id, const struct matches *matches,
		      struct rule_entries *out);

/* For entries of one set: by class, and then a longer key before the keys that it overrides. */
int rule_entry_compare(const void *left, const void *right);

/* Appends those of one class, out of entries that are in that order. */
void rule_entries_of_class(const struct rule_entries *sorted, uint32_t class_id,
			   struct rule_entries *out);
