/*
 * Glushkov's automaton: each character, class or anchor of the pattern is a position, and a set of
 * positions is a word of bits. The anchors match two extra symbols, which frame the text.
 */
#include "lib/flow/filter/regex.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "lib/base/util.h"

#define DEPTH_MAX 16
#define ATOMS_MAX 1024 /* ends repetitions of empty groups, which use no position */
#define UNLIMITED (-1)

enum {
	SYMBOL_BEGIN = 256,
	SYMBOL_END,
	SYMBOLS
};

/* A subexpression: where a match of it can begin and end, and whether that can be empty. */
struct part {
	__uint128_t first, last;
	bool optional;
};

struct regex {
	__uint128_t accepting[SYMBOLS];
	__uint128_t following[REGEX_POSITIONS_MAX];
	struct part whole;
};

struct parser {
	struct regex *regex;
	const char *next;
	unsigned int positions, atoms, depth;
	bool ignores_case, failed;
};

static struct part parse_choice(struct parser *parser);

static bool consume(struct parser *parser, const char *text)
{
	if (strncmp(parser->next, text, strlen(text)) != 0)
		return false;
	parser->next += strlen(text);
	return true;
}

static void link_positions(struct parser *parser, __uint128_t from, __uint128_t to)
{
	for (size_t i = 0; from; i++, from >>= 1)
		if (from & 1)
			parser->regex->following[i] |= to;
}

static struct part join(struct parser *parser, struct part a, struct part b)
{
	link_positions(parser, a.last, b.first);
	return (struct part){ a.first | (a.optional ? b.first : 0),
			      b.last | (b.optional ? a.last : 0), a.optional && b.optional };
}

/* Returns a single character, or adds a class such as \d to the set and returns -1. */
static int parse_character(struct parser *parser, bool *set)
{
	bool escaped = consume(parser, "\\");
	int letter = (unsigned char)*parser->next, kind = tolower(letter);

	parser->failed |= !letter;
	parser->next += letter != 0;
	if (!escaped || !isalnum(letter))
		return letter;
	parser->failed |= !strchr("dsw", kind);
	for (int c = 0; c < SYMBOL_BEGIN; c++) {
		bool member = kind == 'd'   ? isdigit(c)
			      : kind == 's' ? isspace(c)
					    : isalnum(c) || c == '_';

		set[c] |= member == (letter == kind);
	}
	return -1;
}

static void parse_member(struct parser *parser, bool *set, bool in_class)
{
	int low = parse_character(parser, set), high = low;

	if (low < 0)
		return;
	if (in_class && strncmp(parser->next, "-]", 2) != 0 && consume(parser, "-"))
		high = parse_character(parser, set);
	parser->failed |= high < low;
	for (int c = low; c <= high; c++) {
		set[c] = true;
		if (parser->ignores_case)
			set[tolower(c)] = set[toupper(c)] = true;
	}
}

static void parse_set(struct parser *parser, bool *set)
{
	bool negated = consume(parser, "[^");

	if (negated || consume(parser, "[")) {
		do {
			parser->failed |= consume(parser, "[:");
			parse_member(parser, set, true);
		} while (!parser->failed && !consume(parser, "]"));
	} else if (consume(parser, ".")) {
		negated = true;
	} else if (consume(parser, "^")) {
		set[SYMBOL_BEGIN] = true;
	} else if (consume(parser, "$")) {
		set[SYMBOL_END] = true;
	} else {
		parser->failed |= strchr("*+?", *parser->next) != NULL;
		parse_member(parser, set, false);
	}
	for (int c = 0; negated && c < SYMBOL_BEGIN; c++)
		set[c] = !set[c];
}

/* NOLINTBEGIN(misc-no-recursion): DEPTH_MAX bounds it. */
static struct part parse_atom(struct parser *parser)
{
	bool set[SYMBOLS] = {};
	struct part part = {};

	parser->failed |= ++parser->atoms > ATOMS_MAX || parser->depth > DEPTH_MAX;
	if (!parser->failed && (consume(parser, "(?:") || consume(parser, "("))) {
		parser->depth++;
		part = parse_choice(parser);
		parser->depth--;
		parser->failed |= !consume(parser, ")");
		return part;
	}
	parser->failed |= parser->positions == REGEX_POSITIONS_MAX;
	if (parser->failed)
		return part;
	parse_set(parser, set);
	part.first = part.last = (__uint128_t)1 << parser->positions++;
	for (size_t c = 0; c < SYMBOLS; c++)
		parser->regex->accepting[c] |= set[c] ? part.first : 0;
	return part;
}

static bool parse_number(struct parser *parser, long *out)
{
	if (!isdigit((unsigned char)*parser->next))
		return false;
	*out = strtol(parser->next, (char **)&parser->next, 10);
	return true;
}

/* Leaves both at 1 if no repetition follows. */
static void parse_bounds(struct parser *parser, long *min, long *max)
{
	if (*parser->next && strchr("*+?", *parser->next)) {
		*min = *parser->next == '+';
		*max = *parser->next++ == '?' ? 1 : UNLIMITED;
	} else if (consume(parser, "{")) {
		parser->failed |= !parse_number(parser, min);
		*max = consume(parser, ",") ? UNLIMITED : *min;
		parse_number(parser, max);
		parser->failed |= !consume(parser, "}") || !*max || (*max > 0 && *max < *min);
	} else {
		return;
	}
	/* Whether a repetition is greedy does not change what matches. */
	consume(parser, "?");
}

/* Each copy of a repeated atom needs positions of its own, so the atom is read again for each. */
static struct part parse_repetition(struct parser *parser)
{
	const char *atom = parser->next, *end;
	struct part copy = parse_atom(parser), all = { .optional = true };
	long min = 1, max = 1;

	parse_bounds(parser, &min, &max);
	end = parser->next;
	for (long count = 1; !parser->failed; count++) {
		copy.optional |= count > min;
		all = join(parser, all, copy);
		if (count >= (max == UNLIMITED ? min : max))
			break;
		parser->next = atom;
		copy = parse_atom(parser);
	}
	if (max == UNLIMITED)
		link_positions(parser, copy.last, copy.first);
	parser->next = end;
	return all;
}

static struct part parse_choice(struct parser *parser)
{
	struct part all = {};

	do {
		struct part branch = { .optional = true };

		while (!parser->failed && !strchr("|)", *parser->next))
			branch = join(parser, branch, parse_repetition(parser));
		all = (struct part){ all.first | branch.first, all.last | branch.last,
				     all.optional || branch.optional };
	} while (consume(parser, "|"));
	return all;
}
/* NOLINTEND(misc-no-recursion) */

int regex_parse(struct regex **out, const char *pattern)
{
	AUTO(free) struct regex *regex = calloc(1, sizeof(*regex));
	struct parser parser = { .regex = regex, .next = pattern };

	if (!regex)
		return -ENOMEM;
	parser.ignores_case = consume(&parser, "(?i)");
	regex->whole = parse_choice(&parser);
	if (parser.failed || *parser.next)
		return -EINVAL;
	*out = take(regex);
	return 0;
}

bool regex_matches(const struct regex *regex, const char *text)
{
	__uint128_t active = 0;
	int symbol = SYMBOL_BEGIN;

	while (!regex->whole.optional) {
		__uint128_t reached = regex->whole.first;

		for (size_t half = 0; half < REGEX_POSITIONS_MAX; half += 64)
			for (uint64_t bits = active >> half; bits; bits &= bits - 1)
				reached |= regex->following[half + __builtin_ctzll(bits)];
		active = reached & regex->accepting[symbol];
		if (active & regex->whole.last)
			break;
		if (symbol == SYMBOL_END)
			return false;
		symbol = *text ? (unsigned char)*text++ : SYMBOL_END;
	}
	return true;
}
