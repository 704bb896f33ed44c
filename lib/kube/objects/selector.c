/* Labels and label selectors. */
#include "lib/kube/objects/selector.h"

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

bool selector_matches_account(const struct selector *selector, const char *account)
{
	struct label label = { selector->count ? selector->terms[0].key : NULL, account };

	return selector_matches(selector, &(struct labels){ &label, 1 });
}
