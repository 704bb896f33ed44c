/* Labels and label selectors. */
#include "lib/kube/objects/selector.h"

#include <stdio.h>
#include <string.h>

const char *labels_get(const struct labels *labels, const char *key)
{
	for (size_t i = 0; i < labels->count; i++) {
		if (strcmp(labels->items[i].key, key) == 0)
			return labels->items[i].value;
	}
	return NULL;
}

static bool term_holds(const struct selector_term *term, const struct labels *labels)
{
	const char *value = NULL;
	bool listed = false;

	for (size_t i = 0; i < labels->count && !value; i++) {
		if (labels->items[i].key == term->key)
			value = labels->items[i].value;
	}
	for (unsigned int i = 0; value && i < term->value_count && !listed; i++)
		listed = term->values[i] == value;

	switch (term->op) {
	case SELECTOR_IN:
		return listed;
	case SELECTOR_NOT_IN:
		return !listed;
	case SELECTOR_EXISTS:
		return value != NULL;
	default:
		return value == NULL;
	}
}

bool selector_matches(const struct selector *selector, const struct labels *labels)
{
	for (size_t i = 0; i < selector->count; i++) {
		if (!term_holds(&selector->terms[i], labels))
			return false;
	}
	return true;
}

static void append(char *buffer, size_t size, const char *first, const char *second)
{
	size_t used = strlen(buffer);

	snprintf(buffer + used, size - used, "%s%s", first, second);
}

static void append_term(char *buffer, size_t size, const struct selector_term *term)
{
	bool in = term->op == SELECTOR_IN;

	append(buffer, size, term->op == SELECTOR_DOES_NOT_EXIST ? "!" : "", term->key);
	if (!in && term->op != SELECTOR_NOT_IN)
		return;
	if (term->value_count == 1) {
		append(buffer, size, in ? "=" : "!=", term->values[0]);
		return;
	}
	append(buffer, size, in ? " in" : " notin", " (");
	for (unsigned int i = 0; i < term->value_count; i++)
		append(buffer, size, i ? "," : "", term->values[i]);
	append(buffer, size, ")", "");
}

const char *selector_format(const struct selector *selector, char *buffer, size_t size)
{
	buffer[0] = '\0';
	for (size_t i = 0; i < selector->count; i++) {
		append(buffer, size, i ? "," : "", "");
		append_term(buffer, size, &selector->terms[i]);
	}
	return buffer;
}
