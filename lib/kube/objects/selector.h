/* Labels and label selectors. Every string and array here is interned. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct label {
	const char *key;
	const char *value;
};

/* Sorted by key. Two equal sets have the same `items` pointer. */
struct labels {
	const struct label *items;
	size_t count;
};

enum selector_op {
	SELECTOR_IN,
	SELECTOR_NOT_IN,
	SELECTOR_EXISTS,
	SELECTOR_DOES_NOT_EXIST,
};

struct selector_term {
	const char *key;
	const char *const *values; /* sorted */
	unsigned int value_count;
	enum selector_op op;
};

/*
 * All terms must hold, so none selects everything. matchLabels become SELECTOR_IN terms. Terms are
 * sorted, and two equal selectors have the same `terms` pointer, which intern_ref() can keep.
 */
struct selector {
	const struct selector_term *terms;
	size_t count;
};

/* A pod must match all three. */
struct pod_selector {
	struct selector namespaces;
	struct selector pods;
	struct selector accounts; /* its terms share one key, whose value is the service account */
};

/* NULL if absent. `key` need not be interned. */
const char *labels_get(const struct labels *labels, const char *key);

bool selector_matches(const struct selector *selector, const struct labels *labels);

/* For the `accounts` of a pod_selector. `account` is interned, or NULL if there is no Pod. */
bool selector_matches_account(const struct selector *selector, const char *account);
