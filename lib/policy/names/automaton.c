/*
 * The subset construction. All patterns are written backwards into one array of tokens, and a state
 * is the set of places in it that the name so far can have reached. Each state's cells are put at
 * the first index where they fit between those of other states, so the table has few gaps.
 */
#include "lib/policy/names/automaton.h"

#include <errno.h>
#include <string.h>

#include "lib/base/hash_index.h"
#include "lib/policy/digest.h"
#include "lib/policy/must.h"

/* Stars can make the states many more than the patterns' bytes. This bounds time and memory. */
#define PLACES_BASE (1 << 20)
#define PLACES_PER_TOKEN 16
#define CELLS_MAX (1 << 23)

/* Gaps further back than this are left unused, which keeps the search short. */
#define GAP_SEARCH_CELLS 96
#define STATES_PER_STEP 64

/* A token below these is a symbol that matches itself. */
enum token {
	TOKEN_ONE = SYMBOL_COUNT, /* any symbol but the dot */
	TOKEN_STAR,		  /* any number of those */
	TOKEN_REST,		  /* any number of any symbols */
	TOKEN_END,		  /* plus the index in `matches` of the pattern's first rule */
};

ARRAY(numbers, uint32_t);

struct state {
	struct hash_node node;
	uint32_t number;
	uint32_t base; /* the index by which the dataplane knows it */
	uint32_t count;
	uint32_t places[];
};

struct automaton_builder {
	struct numbers tokens;
	ARRAY(, struct name_match) matches; /* each pattern's are followed by zeroes */
	ARRAY(, struct state *) states;
	struct hash_index by_places;
	size_t next_state, place_count;
	struct numbers places; /* of the state that is being looked for */

	/* Until the end, a cell holds the number of a state or an index in `lists`. */
	struct numbers cells, lists;
	ARRAY(, bool) is_base;
};

static struct hash_key state_key(const void *entry)
{
	const struct state *state = entry;

	return (struct hash_key){ state->places, state->count * sizeof(*state->places) };
}

/* Places arrive in order. One at a star may also be past it. */
static void reach(struct automaton_builder *builder, uint32_t place)
{
	struct numbers *places = &builder->places;
	uint32_t token = builder->tokens.items[place];

	if (!places->count || places->items[places->count - 1] < place)
		must_push(places, place);
	if (token == TOKEN_STAR || token == TOKEN_REST)
		reach(builder, place + 1);
}

/* Finds or adds the state of the places that have been reached, and forgets them. */
static uint32_t state_of_places(struct automaton_builder *builder)
{
	size_t count = builder->places.count, size = count * sizeof(uint32_t);
	struct state *state = hash_find(&builder->by_places, builder->places.items, size);

	builder->place_count += count;
	builder->places.count = 0;
	if (state)
		return state->number;
	state = must(malloc(sizeof(*state) + size));
	*state = (struct state){ .number = builder->states.count, .count = count };
	memcpy(state->places, builder->places.items, size);
	hash_add_by(&builder->by_places, state, node, state_key);
	must_push(&builder->states, state);
	return state->number;
}

/* ---- Patterns ---- */

static int glob_compare(const struct name_glob *a, const struct name_glob *b)
{
	return ORDER(a->kind, b->kind) ?: strcmp(a->rest, b->rest);
}

static int pattern_compare(const void *left, const void *right)
{
	const struct rule_pattern *a = left, *b = right;

	return glob_compare(&a->glob, &b->glob) ?: ORDER(a->rule, b->rule);
}

static void add_tokens(struct automaton_builder *builder, const struct name_glob *glob)
{
	struct numbers *tokens = &builder->tokens;
	uint32_t first = tokens->count;

	for (size_t i = strlen(glob->rest); i-- > 0;) {
		if (glob->rest[i] != '*')
			must_push(tokens, name_symbol(glob->rest[i]));
		else if (glob->rest[i + 1] != '*')
			must_push(tokens, TOKEN_STAR);
	}
	if (glob->kind == GLOB_BELOW) {
		must_push(tokens, SYMBOL_DOT);
		must_push(tokens, TOKEN_ONE);
	}
	if (glob->kind != GLOB_WHOLE)
		must_push(tokens, TOKEN_REST);
	must_push(tokens, TOKEN_END + builder->matches.count);
	reach(builder, first);
}

struct automaton_builder *automaton_builder_new(const struct rule_patterns *patterns, uint64_t salt)
{
	struct automaton_builder *builder = must(calloc(1, sizeof(*builder)));
	struct rule_patterns sorted = { .count = patterns->count };

	sorted.items = must(calloc(sorted.count + 1, sizeof(*sorted.items)));
	for (size_t i = 0; i < sorted.count; i++)
		sorted.items[i] = patterns->items[i];
	array_sort_unique(sorted.items, sorted.count, pattern_compare);
	for (size_t i = 0; i < sorted.count; i++) {
		const struct name_glob *glob = &sorted.items[i].glob;
		uint32_t id = digest_text(digest_number(salt, glob->kind), glob->rest) << 1;

		if (!i || glob_compare(&sorted.items[i - 1].glob, glob)) {
			must_push(&builder->matches, (struct name_match){});
			add_tokens(builder, glob);
		}
		must_push(&builder->matches, { sorted.items[i].rule, id ?: 2 });
	}
	must_push(&builder->matches, (struct name_match){});
	free(sorted.items);
	if (builder->places.count)
		state_of_places(builder);
	return builder;
}

void automaton_builder_free(struct automaton_builder *builder)
{
	if (!builder)
		return;
	hash_clear(&builder->by_places, free);
	free(builder->tokens.items);
	free(builder->matches.items);
	free(builder->states.items);
	free(builder->places.items);
	free(builder->cells.items);
	free(builder->lists.items);
	free(builder->is_base.items);
	free(builder);
}

/* ---- States ---- */

static void follow(struct automaton_builder *builder, const struct state *state, uint32_t symbol)
{
	for (uint32_t i = 0; i < state->count; i++) {
		uint32_t place = state->places[i], token = builder->tokens.items[place];

		if (token == TOKEN_REST || (token == TOKEN_STAR && symbol != SYMBOL_DOT))
			reach(builder, place);
		else if (token == symbol || (token == TOKEN_ONE && symbol != SYMBOL_DOT))
			reach(builder, place + 1);
	}
}

/* Appends the rules of the patterns that end here, and returns how many there are. */
static size_t add_list(struct automaton_builder *builder, const struct state *state)
{
	size_t count = 0;

	for (uint32_t i = 0; i < state->count; i++) {
		uint32_t token = builder->tokens.items[state->places[i]];

		for (size_t j = token - TOKEN_END;
		     token >= TOKEN_END && builder->matches.items[j].rule; j++, count++) {
			must_push(&builder->lists, builder->matches.items[j].rule);
			must_push(&builder->lists, builder->matches.items[j].pattern);
		}
	}
	if (count) {
		must_push(&builder->lists, 0);
		must_push(&builder->lists, 0);
	}
	return count;
}

static void pad_to(struct numbers *cells, size_t count)
{
	while (cells->count < count)
		must_push(cells, 0);
}

static uint32_t place_cells(struct automaton_builder *builder, const uint32_t *row, size_t count)
{
	size_t base = AUTOMATON_HEADER_CELLS;

	if (builder->cells.count > base + GAP_SEARCH_CELLS)
		base = builder->cells.count - GAP_SEARCH_CELLS;
	for (;; base++) {
		size_t fitting = 0;

		pad_to(&builder->cells, base + SYMBOL_COUNT);
		while (builder->is_base.count <= base)
			must_push(&builder->is_base, false);
		while (fitting < count && !builder->cells.items[base + CELL_SYMBOL(row[fitting])])
			fitting++;
		if (fitting == count && !builder->is_base.items[base])
			break;
	}
	builder->is_base.items[base] = true;
	for (size_t i = 0; i < count; i++)
		builder->cells.items[base + CELL_SYMBOL(row[i])] = row[i];
	return base;
}

static int add_state(struct automaton_builder *builder, struct state *state)
{
	uint64_t symbols = 1ULL << SYMBOL_WILDCARD | 1ULL << SYMBOL_DOT;
	size_t count = 0, list = builder->lists.count, rules = add_list(builder, state);
	uint32_t row[SYMBOL_COUNT];

	if (rules)
		row[count++] = CELL(SYMBOL_END, list);
	for (uint32_t i = 0; i < state->count; i++) {
		if (builder->tokens.items[state->places[i]] < SYMBOL_COUNT)
			symbols |= 1ULL << builder->tokens.items[state->places[i]];
	}
	for (; symbols; symbols &= symbols - 1) {
		uint32_t symbol = __builtin_ctzll(symbols);

		follow(builder, state, symbol);
		if (builder->places.count)
			row[count++] = CELL(symbol, state_of_places(builder));
	}
	state->base = place_cells(builder, row, count);
	if (rules > NAME_MATCHES_MAX || builder->cells.count + builder->lists.count > CELLS_MAX ||
	    builder->place_count > PLACES_BASE + PLACES_PER_TOKEN * builder->tokens.count)
		return -E2BIG;
	return 0;
}

/* ---- The result ---- */

/* The table by which a connection finds the rules that still have its pattern. */
static void add_index(const struct automaton_builder *builder, struct numbers *cells)
{
	size_t start = cells->count, slots = 1;

	while (slots < builder->matches.count)
		slots *= 2;
	cells->items[CELL_INDEX] = start;
	cells->items[CELL_INDEX_MASK] = slots - 1;
	pad_to(cells, start + 2 * (slots + 1));
	for (size_t i = 0; i < builder->matches.count; i++) {
		const struct name_match *match = &builder->matches.items[i];
		size_t at = start + 2 * (match->pattern / 2 & (slots - 1));

		if (!match->rule)
			continue;
		while (cells->items[at])
			at += 2;
		pad_to(cells, at + 4);
		cells->items[at] = match->rule;
		cells->items[at + 1] = match->pattern;
	}
}

static void finish(struct automaton_builder *builder, struct automaton_cells *out)
{
	struct numbers *cells = &builder->cells;
	size_t lists;

	pad_to(cells, AUTOMATON_HEADER_CELLS);
	pad_to(cells, lists = cells->count + cells->count % 2);
	for (size_t i = 0; i < lists; i++) {
		uint32_t symbol = CELL_SYMBOL(cells->items[i]), next = CELL_NEXT(cells->items[i]);

		if (symbol == SYMBOL_END)
			cells->items[i] = CELL(symbol, lists + next);
		else if (symbol)
			cells->items[i] = CELL(symbol, builder->states.items[next]->base);
	}
	cells->items[CELL_START] = builder->states.count ? builder->states.items[0]->base : 0;
	for (size_t i = 0; i < builder->lists.count; i++)
		must_push(cells, builder->lists.items[i]);
	add_index(builder, cells);
	pad_to(cells, (cells->count + CHUNK_CELLS - 1) / CHUNK_CELLS * CHUNK_CELLS);
	*out = (struct automaton_cells){ take(cells->items), cells->count };
}

int automaton_builder_step(struct automaton_builder *builder, struct automaton_cells *out)
{
	for (int i = 0; i < STATES_PER_STEP && builder->next_state < builder->states.count; i++) {
		int error = add_state(builder, builder->states.items[builder->next_state++]);

		if (error)
			return error;
	}
	if (builder->next_state < builder->states.count)
		return 1;
	finish(builder, out);
	return 0;
}
