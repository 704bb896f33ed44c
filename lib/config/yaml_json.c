/* Documents that are strict JSON, with the lines and the checks that YAML ones get. */
#include <errno.h>
#include <string.h>

#include "lib/config/yaml_internal.h"

struct member {
	cJSON *node;
	size_t position;
};

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left;
	const struct member *b = right;
	int order = strcmp(a->node->string, b->node->string);

	return order ? order : (a->position > b->position) - (a->position < b->position);
}

int yaml_settle_keys(cJSON *mapping, size_t written, struct parse_error *error)
{
	AUTO(free) struct member *members = NULL;
	size_t count = 0;
	cJSON *node;

	if (!mapping->child || !mapping->child->next)
		return 0;
	members = calloc(cJSON_GetArraySize(mapping), sizeof(*members));
	if (!members)
		return -ENOMEM;
	cJSON_ArrayForEach(node, mapping) {
		members[count] = (struct member){ node, count };
		count++;
	}
	qsort(members, count, sizeof(*members), compare_members);

	for (size_t i = count; i-- > 1;) {
		node = members[i].node;
		if (strcmp(node->string, members[i - 1].node->string) != 0)
			continue;
		if (members[i].position < written)
			return parse_fail(error, -EINVAL, yaml_line(node),
					  "key \"%.80s\" was already set on line %u", node->string,
					  yaml_line(members[i - 1].node));
		cJSON_Delete(cJSON_DetachItemViaPointer(mapping, node));
	}
	return 0;
}

static void skip(struct yaml_source *source, const char *characters)
{
	while (source->text < source->end &&
	       ((unsigned char)*source->text <= ' ' || strchr(characters, *source->text)))
		source->line += *source->text++ == '\n';
}

static void skip_token(struct yaml_source *source)
{
	char first = *source->text++;

	if (first == '"') {
		for (; *source->text != '"'; source->text++) {
			source->text += *source->text == '\\';
			source->line += *source->text == '\n';
		}
		source->text++;
	} else if (first != '{' && first != '[') {
		source->text += strcspn(source->text, ",]}\n");
	}
}

/* Walks text that cJSON has accepted beside its tree, to learn each value's line. */
static int locate(struct yaml_source *source, cJSON *node)
{
	cJSON *child;
	int err;

	skip(source, ",]}");
	node->valueint = (int)source->line;
	if (node->string) {
		skip_token(source);
		skip(source, ":");
	}
	skip_token(source);
	cJSON_ArrayForEach(child, node) {
		err = locate(source, child);
		if (err)
			return err;
	}
	return cJSON_IsObject(node) ? yaml_settle_keys(node, SIZE_MAX, source->error) : 0;
}

int yaml_next_json(struct yaml_source *source, cJSON **out)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct json_scanner scanner = {};
	const char *start = source->text;
	unsigned int line;
	size_t commas = 0;
	size_t size;
	int err;

	while (start < source->end && *start && strchr(" \t\r\n", *start))
		start++;
	if (start == source->end)
		source->text = start;
	if (start == source->end || *start != '{')
		return 0;

	line = source->line - 1 + line_at(source->text, start - source->text);
	size = json_scan(&scanner, start, source->end - start);
	for (size_t i = 0; i < size; i++)
		commas += start[i] == ',' || start[i] == '[' || start[i] == '{';
	if (commas > YAML_MAX_NODES || memchr(start, 0, size) ||
	    memmem(start, size, "\\u0000", strlen("\\u0000")) ||
	    json_parse(&json, start, size, NULL))
		return 0;

	err = locate(source, json);
	if (err)
		return err;
	source->text = start + size;
	source->line = line - 1 + line_at(start, size);
	*out = take(json);
	return 1;
}
