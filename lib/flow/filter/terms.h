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
	unsigned int group; /* the index of the first term with the same name */
	bool negated;
	char *value;
	char *scope;	  /* what came before a slash, or NULL */
	const char *name; /* what came after it, or all of the value */
	int number;
	struct ip_prefix prefix;
	struct label_query *labels;
	struct regex *regex;
};

/* What a term is tested against. */
struct subject {
	const struct flow *flow;
	const char *node;
	const struct flow_name *node_labels; /* NULL if unknown */
	enum flow_slot side;
	bool names_namespaces; /* the filter has a namespace term */
};

struct term_kind {
	const char *name;
	bool has_sides;
	bool (*matches)(const struct term *term, const struct subject *subject);
	int (*parse)(struct term *term); /* NULL for a switch, or if `words` is set */
	const char *expected;		 /* what a valid value is, for the error */
	const char *const *words;
};

/* Ends with {}. */
extern const struct term_kind term_kinds[];
