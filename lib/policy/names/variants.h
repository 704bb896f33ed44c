/*
 * A rule set's rules about DNS names: the patterns for its automaton, and its entries of weft_rules
 * beyond VARIANT_WHOLE.
 *
 * Such rules only ever accept. So a connection is allowed if it would be with any one of the rules
 * that its names match, and each rule can be compiled alone, among those that deny or pass.
 */
#pragma once

#include "lib/policy/compile.h"
#include "lib/policy/names/automaton.h"

struct set_names {
	uint16_t flags;	 /* for its pods' enum endpoint_flag; 0 if it has no such rules */
	uint64_t digest; /* of all that the set's own digest leaves out */
	uint32_t automaton;
};

/* For a set that has been built. Sets with the same patterns for the same variants share an id. */
struct set_names set_names_of(const struct rule_set *set, uint64_t salt);

/* Appends to `out`, whose text lasts as long as the set. */
void set_names_list_patterns(const struct rule_set *set, struct rule_patterns *out);

/* Appends what rule_set_compile() leaves out. */
void set_names_compile(const struct rule_set *set, const struct set_names *names, uint32_t class_id,
		       const struct matches *matches, struct rule_entries *out);
