/* The entries of weft_rules that pass only what two versions of a rule set both pass. */
#pragma once

#include "lib/policy/compile.h"

/* What one rule set has for a class, and for CLASS_ANY if the dataplane falls back on that. */
struct class_entries {
	struct rule_entries own, fallback;
};

/*
 * Appends the entries for the class, each with the decision of one version or the other. `missing`
 * is the decision where no entry matches. The inputs are reordered, and their keys lose their ids.
 */
void entries_intersect(struct class_entries versions[2], uint32_t missing,
		       struct rule_entries *out);
