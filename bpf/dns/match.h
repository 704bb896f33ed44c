/* Walking a name through a rule set's automaton, and asking the rules that it matches. */
#pragma once

#include "bpf/dns/state.h"
#include "bpf/base/rules.h"

WEFT_INLINE const struct pattern_chunk *chunk_of(__u32 automaton, __u32 index)
{
	struct chunk_key key = { automaton, index / CHUNK_CELLS };

	return bpf_map_lookup_elem(&weft_patterns, &key);
}

WEFT_INLINE __u32 cell_at(__u32 automaton, __u64 index)
{
	const struct pattern_chunk *chunk = chunk_of(automaton, index);

	barrier_var(index);
	return chunk ? chunk->cell[index % CHUNK_CELLS] : 0;
}

WEFT_INLINE __u32 state_follow(__u32 automaton, __u32 state, __u32 symbol)
{
	__u32 cell = cell_at(automaton, state + symbol);

	return CELL_SYMBOL(cell) == symbol ? CELL_NEXT(cell) : 0;
}

struct name_walk {
	__u32 automaton;
	__u32 state;
	__u32 left; /* bytes of the name */
};

/* Returns whether there is more to read. */
SUBPROG weft_name_step(const struct dns_name *name, struct name_walk *walk)
{
	__u32 symbol, next;
	__u64 at;

	if (!name || !walk || !walk->left)
		return false;
	at = --walk->left;
	barrier_var(at);
	symbol = name_symbol(name->text[at & 0xff]);
	barrier_var(symbol);
	next = symbol ? state_follow(walk->automaton, walk->state, symbol) : 0;
	if (!next && symbol > SYMBOL_DOT)
		next = state_follow(walk->automaton, walk->state, SYMBOL_WILDCARD);
	walk->state = next;
	return next;
}

/* Returns the index of the name's list of struct name_match, or 0 if it matches no pattern. */
SUBPROG weft_name_walk(const struct dns_name *name, __u32 automaton)
{
	struct name_walk walk = { .automaton = automaton, .state = cell_at(automaton, CELL_START) };

	if (!name || !walk.state)
		return 0;
	walk.left = name->size;
	for (int i = 0; i < NAME_TEXT_MAX; i++)
		if (!weft_name_step(name, &walk))
			break;
	return walk.state ? state_follow(automaton, walk.state, SYMBOL_END) : 0;
}

/* What one variant of the set says about the trial's peer and port. */
WEFT_INLINE __u32 trial_decide(const struct name_trial *trial, __u32 variant)
{
	struct rule_key key = trial->key;

	key.variant = variant;
	return rules_find(&key);
}

SUBPROG weft_trial_verdict(__u32 variant)
{
	const struct dns_work *work = dns_work();

	return work ? DECISION_VERDICT(trial_decide(&work->trial, variant)) : VERDICT_DENY;
}

/* Finds the automaton of the pod's set. */
SUBPROG weft_trial_automaton(void)
{
	struct rule_key key = { .bits = RULE_BITS_CLASS, .variant = VARIANT_AUTOMATON };
	struct dns_work *work = dns_work();
	const __u32 *automaton;

	if (!work)
		return 0;
	key.set = work->pod.egress_set;
	automaton = bpf_map_lookup_elem(&weft_rules, &key);
	work->trial.automaton = automaton ? *automaton : 0;
	return 0;
}

/* Tries the struct name_match at an index. Returns whether the list is worth following further. */
SUBPROG weft_trial_match(__u32 index)
{
	struct dns_work *work = dns_work();
	const struct pattern_chunk *chunk;
	struct name_trial *trial;
	__u32 rule, pattern, decision;
	__u64 at = index;

	if (!work || !(chunk = chunk_of(work->trial.automaton, index)))
		return false;
	trial = &work->trial;
	barrier_var(at);
	rule = chunk->cell[at & (CHUNK_CELLS - 2)];
	pattern = chunk->cell[(at & (CHUNK_CELLS - 2)) + 1];
	if (!rule)
		return false;
	if ((rule & (trial->excluded | trial->required)) != trial->required ||
	    (trial->pattern && pattern != trial->pattern))
		return true;
	decision = trial_decide(trial, MATCH_VARIANT(rule));
	if (DECISION_VERDICT(decision) < DECISION_VERDICT(trial->decision)) {
		trial->decision = decision;
		trial->deciding_pattern = pattern | !(trial->excluded & MATCH_CLUSTER_WIDE);
	}
	return DECISION_VERDICT(trial->decision) != VERDICT_ALLOW;
}

/* Rules by name only ever accept, so each can only improve the trial's decision. */
SUBPROG weft_trial_matches(__u32 list)
{
	for (__u32 i = 0; list && i < NAME_MATCHES_MAX; i++)
		if (!weft_trial_match(list + 2 * i))
			break;
	return 0;
}
