/* Kubernetes' label selectors. */
#include <string.h>

#include "lib/kube/decode/decoder.h"

static int compare_strings(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static int compare_terms(const void *left, const void *right)
{
	const struct selector_term *a = left;
	const struct selector_term *b = right;
	int order = strcmp(a->key, b->key) ?: (int)a->op - (int)b->op;

	for (unsigned int i = 0; !order && i < a->value_count && i < b->value_count; i++)
		order = strcmp(a->values[i], b->values[i]);
	return order ?: (int)a->value_count - (int)b->value_count;
}

static void end_values(struct decoder *d, struct decode_list *list, struct selector_term *term)
{
	size_t count;

	decode_list_sort(list, compare_strings);
	term->values = decode_list_end(d, list, &count);
	term->value_count = count;
}

static bool read_match_label(struct decoder *d, const cJSON *value, void *item)
{
	struct decode_list list = decode_list_start(d, sizeof(const char *));
	struct selector_term *term = item;
	unsigned int faults = d->faults;

	decode_list_add(d, &list, value, decode_string_item);
	end_values(d, &list, term);
	term->key = decode_intern(d, value->string);
	term->op = SELECTOR_IN;
	return d->faults == faults;
}

static bool read_expression(struct decoder *d, const cJSON *value, void *item)
{
	struct decode_list list = decode_list_start(d, sizeof(const char *));
	struct selector_term *term = item;
	unsigned int faults = d->faults;
	bool takes_values;

	decode_is_mapping(d, value);
	decode_only(d, value, WORDS("key", "operator", "values"));
	decode_list_add_each(d, &list, decode_array(d, value, "values"), decode_string_item);
	end_values(d, &list, term);
	term->key = decode_string(d, value, "key");
	term->op =
		decode_enum(d, value, "operator", WORDS("In", "NotIn", "Exists", "DoesNotExist"));

	takes_values = term->op == SELECTOR_IN || term->op == SELECTOR_NOT_IN;
	if (!*term->key || !*decode_text(d, value, "operator"))
		decode_fail(d, value, "needs a key and an operator");
	else if (takes_values != (term->value_count > 0))
		decode_fail(d, value, "%s %s values", decode_text(d, value, "operator"),
			    takes_values ? "needs" : "takes no");
	return d->faults == faults;
}

struct selector decode_selector_end(struct decoder *d, struct decode_list *terms)
{
	struct selector selector;

	decode_list_sort(terms, compare_terms);
	selector.terms = decode_list_end(d, terms, &selector.count);
	return selector;
}

struct selector decode_selector_of(struct decoder *d, const cJSON *value)
{
	struct decode_list list = decode_list_start(d, sizeof(struct selector_term));

	decode_only(d, value, WORDS("matchLabels", "matchExpressions"));
	decode_list_add_each(d, &list, decode_mapping(d, value, "matchLabels"), read_match_label);
	decode_list_add_each(d, &list, decode_array(d, value, "matchExpressions"), read_expression);
	return decode_selector_end(d, &list);
}

struct selector decode_selector(struct decoder *d, const cJSON *mapping, const char *key)
{
	return decode_selector_of(d, decode_mapping(d, mapping, key));
}
