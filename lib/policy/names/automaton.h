/*
 * Compiles patterns of DNS names into the deterministic automaton that weft/names.h describes, so
 * that matching a name takes a step for each byte however many patterns there are.
 */
#pragma once

#include "lib/base/array.h"
#include "lib/policy/names/pattern.h"

struct rule_pattern {
	struct name_glob glob;
	uint32_t rule; /* as in struct name_match */
};

ARRAY(rule_patterns, struct rule_pattern);
ARRAY(automaton_cells, uint32_t);

struct automaton_builder;

/* The patterns' text must last until it returns. `salt` goes into the patterns' ids. */
struct automaton_builder *automaton_builder_new(const struct rule_patterns *patterns,
						uint64_t salt);
void automaton_builder_free(struct automaton_builder *builder);

/*
 * Adds a few states, and returns 1 while more remain. It ends with 0 and whole chunks in *out,
 * which the caller frees, or with -E2BIG if the patterns overlap in too many ways.
 */
int automaton_builder_step(struct automaton_builder *builder, struct automaton_cells *out);
