/* The kinds of term that a filter is made of. */
#pragma once

#include "lib/flow/filter/labels.h"

enum side {
	SIDE_SOURCE = 1 << FLOW_SOURCE,
	SIDE_DESTINATION = 1 << FLOW_DESTINATION,
};

struct term {
	const struct term_kind *kind;
	unsigned int sides;
	unsigned int group; /* the position of the first term that it is an alternative to */
	bool negated;
	char *value;
	char *scope; /* what came before a slash, or NULL */
	const char *name;
	int number;
	struct ip_prefix prefix;
	struct label_query *labels;
};

/* What a term is tested against. */
struct subject {
	const struct flow *flow;
	const char *node;
	const struct flow_name *node_labels; /* NULL if unknown */
	enum flow_slot side;
	bool names_namespaces; /* the filter does, so a bare name is not in "default" */
};

struct term_kind {
	const char *name;
	bool has_sides;
	bool (*matches)(const struct term *term, const struct subject *subject);
	int (*parse)(struct term *term); /* NULL for a switch, or one of the words */
	const char *expected;
	const char *const *words;
};

/* Ends with {}. */
extern const struct term_kind term_kinds[];
