#include "lib/flow/filter/labels.h"

#include <errno.h>
#include <string.h>

#define KEY_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-/:"

/* One requirement of a selector: the key has one of the values, or exists if there are none. */
struct label_query {
	char *key;
	char *values; /* each between commas: ",a,b," */
	bool negated;
	struct label_query *next;
};

void label_query_free(struct label_query *query)
{
	while (query) {
		struct label_query *next = query->next;

		free(query->key);
		free(query->values);
		free(query);
		query = next;
	}
}

static bool skip(const char **text, const char *token)
{
	*text += strspn(*text, " ");
	if (strncmp(*text, token, strlen(token)) != 0)
		return false;
	*text += strlen(token);
	*text += strspn(*text, " ");
	return true;
}

static int parse_values(struct label_query *term, const char **text, bool list)
{
	char *end = term->values = calloc(1, strlen(*text) + 3);

	if (!end)
		return -ENOMEM;
	if (list && !skip(text, "("))
		return -EINVAL;
	*end++ = ',';
	do {
		size_t size = strspn(*text, KEY_CHARACTERS);

		memcpy(end, *text, size);
		end += size;
		*end++ = ',';
		*text += size;
	} while (list && skip(text, ","));
	return !list || skip(text, ")") ? 0 : -EINVAL;
}

static int parse_term(struct label_query *term, const char **text)
{
	size_t size;

	term->negated = skip(text, "!");
	if (!skip(text, "k8s:"))
		skip(text, "any:");
	size = strspn(*text, KEY_CHARACTERS);
	if (!size)
		return -EINVAL;
	term->key = strndup(*text, size);
	if (!term->key)
		return -ENOMEM;
	*text += size;
	if (term->negated)
		return 0;
	if ((term->negated = skip(text, "!=")) || skip(text, "==") || skip(text, "="))
		return parse_values(term, text, false);
	if ((term->negated = skip(text, "notin")) || skip(text, "in"))
		return parse_values(term, text, true);
	return 0;
}

int label_query_parse(struct label_query **out, const char *text)
{
	AUTO(label_query_free) struct label_query *query = NULL;

	do {
		struct label_query *term = calloc(1, sizeof(*term));
		int error;

		if (!term)
			return -ENOMEM;
		term->next = query;
		query = term;
		error = parse_term(term, &text);
		if (error)
			return error;
	} while (skip(&text, ","));
	if (*text)
		return -EINVAL;
	*out = take(query);
	return 0;
}

static const char *value_of(const struct flow_name *end, const char *key)
{
	switch (flow_name_kind(end)) {
	case NAME_POD:
		if (strcmp(key, "io.kubernetes.pod.namespace") == 0)
			return end->namespace;
		return flow_name_label(end, key);
	case NAME_HOST:
		return strcmp(key, "reserved:host") == 0 ? "" : NULL;
	case NAME_NODE:
		return strcmp(key, "reserved:remote-node") == 0 ? "" : NULL;
	default:
		return strcmp(key, "reserved:world") == 0 ? "" : NULL;
	}
}

static bool is_listed(const char *values, const char *value)
{
	size_t size = strlen(value);

	for (; values[1]; values = strchr(values + 1, ','))
		if (strncmp(values + 1, value, size) == 0 && values[1 + size] == ',')
			return true;
	return false;
}

bool label_query_matches(const struct label_query *query, const struct flow_name *end)
{
	for (; query; query = query->next) {
		const char *value = value_of(end, query->key);
		bool found = value && (!query->values || is_listed(query->values, value));

		if (found == query->negated)
			return false;
	}
	return true;
}
