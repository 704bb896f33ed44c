#include "lib/flow/filter/filter.h"

#include <errno.h>
#include <string.h>

#include "lib/flow/filter/terms.h"
#include "lib/base/text.h"

struct filter {
	struct term terms[FILTER_TERMS_MAX];
	size_t count;
	uint64_t groups; /* a bit for each group of terms that a record must match */
	bool names_namespaces;
	struct flow_name *node_labels;
};

struct filter *filter_new(void)
{
	return calloc(1, sizeof(struct filter));
}

static void term_destroy(struct term *term)
{
	free(term->value);
	free(term->scope);
	free(term->regex);
	label_query_free(term->labels);
}

void filter_free(struct filter *filter)
{
	if (!filter)
		return;
	for (size_t i = 0; i < filter->count; i++)
		term_destroy(&filter->terms[i]);
	flow_name_unref(filter->node_labels);
	free(filter);
}

static bool strip(const char **text, const char *prefix)
{
	if (strncmp(*text, prefix, strlen(prefix)) != 0)
		return false;
	*text += strlen(prefix);
	return true;
}

static int read_name(struct term *term, const char *name, const char **value,
		     struct parse_error *error)
{
	const char *bare = name;
	struct nearest nearest;

	term->negated = strip(&bare, "not-");
	term->sides = strip(&bare, "from-") ? SIDE_SOURCE
		      : strip(&bare, "to-") ? SIDE_DESTINATION
					    : SIDE_SOURCE | SIDE_DESTINATION;
	if (strcmp(bare, "ipv4") == 0 || strcmp(bare, "ipv6") == 0) {
		*value = bare + strlen("ipv");
		bare = "ip-version";
	}
	nearest = (struct nearest){ .word = bare };
	for (size_t i = 0; term_kinds[i].name; i++) {
		if (!term_kinds[i].has_sides && term->sides != (SIDE_SOURCE | SIDE_DESTINATION))
			continue;
		if (strcmp(term_kinds[i].name, bare) == 0) {
			term->kind = &term_kinds[i];
			return 0;
		}
		nearest_offer(&nearest, term_kinds[i].name);
	}
	if (nearest.best)
		return parse_fail(error, -EINVAL, 0, "no filter is called \"%s\"; did you mean %s?",
				  name, nearest.best);
	return parse_fail(error, -EINVAL, 0, "no filter is called \"%s\"", name);
}

static int read_word(struct term *term, const char *name, struct parse_error *error)
{
	const char *const *words = term->kind->words;
	struct nearest nearest = { .word = term->value };
	char list[161] = "";

	term->number = flow_word_index(words, term->value);
	if (term->number >= 0)
		return 0;
	for (size_t i = 0; words[i]; i++) {
		nearest_offer(&nearest, words[i]);
		text_append(list, sizeof(list), "%s%s", i ? ", " : "", words[i]);
	}
	if (nearest.best)
		return parse_fail(error, -EINVAL, 0, "%s \"%.60s\" is unknown; did you mean %s?",
				  name, term->value, nearest.best);
	return parse_fail(error, -EINVAL, 0, "%s \"%.60s\" is unknown; expected one of %.159s%s",
			  name, term->value, list, list[sizeof(list) - 2] ? "..." : "");
}

static int read_value(struct term *term, const char *name, const char *value,
		      struct parse_error *error)
{
	int result;

	term->name = term->value = strdup(value);
	if (!term->value)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	if (term->kind->words)
		return read_word(term, name, error);
	if (!term->kind->parse)
		return 0;
	result = *value ? term->kind->parse(term) : -EINVAL;
	if (result)
		return parse_fail(error, result, 0, "%s \"%.100s\": expected %s", name, value,
				  term->kind->expected);
	return 0;
}

int filter_add(struct filter *filter, const char *name, const char *value,
	       struct parse_error *error)
{
	struct term term = {};
	int result;

	if (filter->count == FILTER_TERMS_MAX || strlen(value) > FILTER_VALUE_MAX)
		return parse_fail(error, -E2BIG, 0, "the limit is %d filters of %d characters each",
				  FILTER_TERMS_MAX, FILTER_VALUE_MAX);
	result = read_name(&term, name, &value, error);
	if (term.kind)
		result = read_value(&term, name, value, error);
	if (result || !term.kind) {
		term_destroy(&term);
		return result;
	}

	for (; term.group < filter->count; term.group++) {
		const struct term *other = &filter->terms[term.group];

		if (other->kind == term.kind && other->sides == term.sides && !other->negated)
			break;
	}
	if (!term.negated) {
		filter->groups |= 1ULL << term.group;
		filter->names_namespaces |= strstr(term.kind->name, "namespace") != NULL;
	}
	filter->terms[filter->count++] = term;
	return 0;
}

static bool term_matches(const struct term *term, struct subject *subject)
{
	if (!term->kind->has_sides)
		return term->kind->matches(term, subject);
	for (subject->side = FLOW_SOURCE; subject->side <= FLOW_DESTINATION; subject->side++)
		if (term->sides & 1 << subject->side && term->kind->matches(term, subject))
			return true;
	return false;
}

bool filter_matches(const struct filter *filter, const struct flow *flow, const char *node)
{
	struct subject subject = { .flow = flow,
				   .node = node,
				   .node_labels = filter->node_labels,
				   .names_namespaces = filter->names_namespaces };
	uint64_t met = 0;

	if (flow->event == EVENT_LOST)
		return true;
	for (const struct term *term = filter->terms; term < filter->terms + filter->count;
	     term++) {
		if (!term_matches(term, &subject))
			continue;
		if (term->negated)
			return false;
		met |= 1ULL << term->group;
	}
	return met == filter->groups;
}

bool filter_needs_node(const struct filter *filter)
{
	for (size_t i = 0; i < filter->count; i++)
		if (strcmp(filter->terms[i].kind->name, "node-label") == 0)
			return true;
	return false;
}

bool filter_suits_totals(const struct filter *filter)
{
	static const char *const kinds[] = { "namespace",	 "all-namespaces",
					     "workload",	 "verdict",
					     "drop-reason-desc", "node-name",
					     "node-label",	 NULL };

	for (size_t i = 0; i < filter->count; i++)
		if (flow_word_index(kinds, filter->terms[i].kind->name) < 0)
			return false;
	return true;
}

void filter_set_node(struct filter *filter, struct flow_name *labels)
{
	flow_name_unref(filter->node_labels);
	filter->node_labels = labels;
}

const struct term *filter_term(const struct filter *filter, size_t index)
{
	return index < filter->count ? &filter->terms[index] : NULL;
}

bool filter_term_occurs(const struct filter *filter, size_t index, const struct flow *flow,
			const char *node, const struct flow_name *node_labels)
{
	struct term term = filter->terms[index];
	struct subject subject = { .flow = flow,
				   .node = node,
				   .node_labels = node_labels,
				   .names_namespaces = filter->names_namespaces };

	term.sides = SIDE_SOURCE | SIDE_DESTINATION;
	return term_matches(&term, &subject);
}
