/*
 * YAML or JSON text to cJSON trees. Leading documents that are strict JSON go to cJSON, which is
 * faster and knows JSON's escapes and streams. libyaml takes the rest.
 */
#include "lib/config/yaml.h"

#include <errno.h>
#include <string.h>
#include <uthash.h>
#include <yaml.h>

#include "lib/config/yaml_internal.h"

#define BOM "\xef\xbb\xbf"
#define BOM_SIZE 3

struct anchor {
	const cJSON *node;
	UT_hash_handle hh;
	char name[];
};

struct yaml_reader {
	struct yaml_source source;
	bool started;
	yaml_parser_t parser;
	yaml_event_t event;
	size_t alias_bytes;

	/* Of the document being read. Anchors point into it, or into `spare`. */
	struct anchor *anchors;
	cJSON *spare;
	size_t nodes;
};

unsigned int yaml_line(const cJSON *value)
{
	return value ? value->valueint : 0;
}

static int fail_nodes(struct yaml_reader *reader, unsigned int line)
{
	return parse_fail(reader->source.error, -E2BIG, line, "more than %u values in one document",
			  YAML_MAX_NODES);
}

static int fail_depth(struct yaml_reader *reader, unsigned int line)
{
	return parse_fail(reader->source.error, -E2BIG, line, "nested more than %d deep",
			  JSON_MAX_DEPTH);
}

static unsigned int event_line(const struct yaml_reader *reader)
{
	return reader->source.line + reader->event.start_mark.line;
}

/* What libyaml's messages leave out: characters that are hard to see, on this line or the last. */
static const char *find_hint(const struct yaml_source *source, unsigned int line)
{
	unsigned int at = source->line;
	bool indenting = true;

	for (const char *c = source->text; c < source->end && at <= line; at += *c++ == '\n') {
		bool near = at + 1 >= line;

		if (near && indenting && *c == '\t')
			return "; indent with spaces, not tabs";
		if (near && indenting && *c == '`')
			return "; remove the Markdown fence";
		if (near && *c == '\xc2' && c + 1 < source->end && c[1] == '\xa0')
			return "; replace the no-break space (U+00A0) on this line or the one before";
		indenting = *c == '\n' || (indenting && *c == ' ');
	}
	return "";
}

static int advance(struct yaml_reader *reader)
{
	const yaml_parser_t *parser = &reader->parser;
	unsigned int line;
	const char *hint;

	yaml_event_delete(&reader->event);
	if (yaml_parser_parse(&reader->parser, &reader->event))
		return 0;
	if (parser->error == YAML_MEMORY_ERROR)
		return -ENOMEM;

	if (parser->error == YAML_READER_ERROR)
		line = reader->source.line - 1 +
		       line_at(reader->source.text, parser->problem_offset);
	else
		line = reader->source.line + parser->problem_mark.line;
	hint = find_hint(&reader->source, line);
	if (!parser->context || *hint)
		return parse_fail(reader->source.error, -EINVAL, line, "%s%s", parser->problem,
				  hint);
	return parse_fail(reader->source.error, -EINVAL, line, "%s (%s, from line %zu)",
			  parser->problem, parser->context,
			  reader->source.line + parser->context_mark.line);
}

static int set_anchor(struct yaml_reader *reader, const char *name, const cJSON *node)
{
	struct anchor *anchor;

	HASH_FIND_STR(reader->anchors, name, anchor);
	if (!anchor) {
		anchor = calloc(1, sizeof(*anchor) + strlen(name) + 1);
		if (!anchor)
			return -ENOMEM;
		memcpy(anchor->name, name, strlen(name));
		HASH_ADD_STR(reader->anchors, name, anchor);
	}
	anchor->node = node;
	return 0;
}

static void forget_document(struct yaml_reader *reader)
{
	struct anchor *anchor = reader->anchors;

	HASH_CLEAR(hh, reader->anchors);
	while (anchor) {
		struct anchor *next = anchor->hh.next;

		free(anchor);
		anchor = next;
	}
	cJSON_Delete(take(reader->spare));
	reader->nodes = 0;
}

/* Counts a copy of `node` against the limits before it is made. */
static int charge(struct yaml_reader *reader, const cJSON *node, unsigned int depth)
{
	const cJSON *child;
	int err;

	reader->alias_bytes += sizeof(*node) + (node->string ? strlen(node->string) : 0) +
			       (node->valuestring ? strlen(node->valuestring) : 0);
	if (reader->alias_bytes > YAML_MAX_ALIAS_BYTES)
		return parse_fail(reader->source.error, -E2BIG, event_line(reader),
				  "aliases expand to more than %u MiB", YAML_MAX_ALIAS_BYTES >> 20);
	if (depth >= JSON_MAX_DEPTH && (cJSON_IsArray(node) || cJSON_IsObject(node)))
		return fail_depth(reader, event_line(reader));
	cJSON_ArrayForEach(child, node) {
		err = charge(reader, child, depth + 1);
		if (err)
			return err;
	}
	return 0;
}

static int copy_node(struct yaml_reader *reader, const cJSON *node, unsigned int depth, cJSON **out)
{
	int err = charge(reader, node, depth);

	if (err)
		return err;
	*out = cJSON_Duplicate(node, true);
	return *out ? 0 : -ENOMEM;
}

static int read_alias(struct yaml_reader *reader, unsigned int depth, cJSON **out)
{
	const char *name = (const char *)reader->event.data.alias.anchor;
	struct anchor *anchor;
	int err;

	HASH_FIND_STR(reader->anchors, name, anchor);
	if (!anchor)
		return parse_fail(reader->source.error, -EINVAL, event_line(reader),
				  "alias *%.80s has no anchor that ends before it", name);
	err = copy_node(reader, anchor->node, depth, out);
	if (!err)
		cJSON_free(take((*out)->string));
	return err;
}

static int read_scalar(struct yaml_reader *reader, bool is_key, cJSON **out)
{
	const yaml_event_t *event = &reader->event;
	const char *text = (const char *)event->data.scalar.value;
	const char *tag = (const char *)event->data.scalar.tag;
	bool resolve = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;

	if (strlen(text) != event->data.scalar.length)
		return parse_fail(reader->source.error, -EINVAL, event_line(reader),
				  "a string holds a NUL character");
	/* Joining files leaves their byte order marks in the middle. */
	if (event->start_mark.column == 0 && strncmp(text, BOM, BOM_SIZE) == 0)
		text += BOM_SIZE;
	if (tag)
		resolve = strcmp(tag, YAML_INT_TAG) == 0 || strcmp(tag, YAML_FLOAT_TAG) == 0 ||
			  strcmp(tag, YAML_BOOL_TAG) == 0 || strcmp(tag, YAML_NULL_TAG) == 0;

	*out = resolve && !is_key ? yaml_resolve_scalar(text) : cJSON_CreateString(text);
	return *out ? 0 : -ENOMEM;
}

static int read_node(struct yaml_reader *reader, unsigned int depth, bool is_key, cJSON **out);

static int read_sequence(struct yaml_reader *reader, unsigned int depth, cJSON *list)
{
	for (;;) {
		cJSON *item = NULL;
		int err = advance(reader);

		if (err || reader->event.type == YAML_SEQUENCE_END_EVENT)
			return err;
		err = read_node(reader, depth + 1, false, &item);
		if (err)
			return err;
		cJSON_AddItemToArray(list, item);
	}
}

/* Appends copies of the members of a mapping, or of each mapping in a list. */
static int merge(struct yaml_reader *reader, const cJSON *source, unsigned int depth, cJSON *into)
{
	const cJSON *child;

	if (!cJSON_IsObject(source) && !cJSON_IsArray(source))
		return parse_fail(reader->source.error, -EINVAL, yaml_line(source),
				  "<< merges mappings, not %s", json_type_name(source));
	cJSON_ArrayForEach(child, source) {
		cJSON *copy = NULL;
		int err = cJSON_IsArray(source) ? merge(reader, child, depth, into)
						: copy_node(reader, child, depth + 1, &copy);

		if (err)
			return err;
		cJSON_AddItemToArray(into, copy);
	}
	return 0;
}

static int read_member(struct yaml_reader *reader, unsigned int depth, cJSON *mapping,
		       cJSON *merged)
{
	bool plain = reader->event.type == YAML_SCALAR_EVENT &&
		     reader->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
	AUTO(cJSON_Delete) cJSON *owned = NULL;
	int err = read_node(reader, depth + 1, true, &owned);
	const cJSON *key = owned;
	cJSON *value = NULL;

	if (err)
		return err;
	if (reader->anchors)
		cJSON_AddItemToArray(reader->spare, take(owned));
	if (!cJSON_IsString(key))
		return parse_fail(reader->source.error, -EINVAL, yaml_line(key),
				  "a key must be a string, not %s", json_type_name(key));

	err = advance(reader) ?: read_node(reader, depth + 1, false, &value);
	if (err)
		return err;
	value->valueint = key->valueint;
	if (plain && strcmp(key->valuestring, "<<") == 0) {
		cJSON_AddItemToArray(reader->spare, value);
		return merge(reader, value, depth, merged);
	}
	if (cJSON_AddItemToObject(mapping, key->valuestring, value))
		return 0;
	cJSON_Delete(value);
	return -ENOMEM;
}

static int read_mapping(struct yaml_reader *reader, unsigned int depth, cJSON *mapping)
{
	AUTO(cJSON_Delete) cJSON *merged = cJSON_CreateObject();
	size_t written;
	int err = merged ? advance(reader) : -ENOMEM;

	while (!err && reader->event.type != YAML_MAPPING_END_EVENT)
		err = read_member(reader, depth, mapping, merged) ?: advance(reader);
	if (err)
		return err;

	written = cJSON_GetArraySize(mapping);
	while (merged->child)
		cJSON_AddItemToArray(mapping, cJSON_DetachItemViaPointer(merged, merged->child));
	return yaml_settle_keys(mapping, written, reader->source.error);
}

static int read_collection(struct yaml_reader *reader, unsigned int depth, cJSON **out)
{
	bool mapping = reader->event.type == YAML_MAPPING_START_EVENT;

	if (depth >= JSON_MAX_DEPTH)
		return fail_depth(reader, event_line(reader));
	*out = mapping ? cJSON_CreateObject() : cJSON_CreateArray();
	if (!*out)
		return -ENOMEM;
	return mapping ? read_mapping(reader, depth, *out) : read_sequence(reader, depth, *out);
}

static char *take_anchor(yaml_event_t *event)
{
	switch (event->type) {
	case YAML_SCALAR_EVENT:
		return (char *)take(event->data.scalar.anchor);
	case YAML_SEQUENCE_START_EVENT:
		return (char *)take(event->data.sequence_start.anchor);
	case YAML_MAPPING_START_EVENT:
		return (char *)take(event->data.mapping_start.anchor);
	default:
		return NULL;
	}
}

/* Reads the node that starts at the current event, and stops at its last event. */
static int read_node(struct yaml_reader *reader, unsigned int depth, bool is_key, cJSON **out)
{
	AUTO(free) char *anchor = take_anchor(&reader->event);
	AUTO(cJSON_Delete) cJSON *node = NULL;
	unsigned int line = event_line(reader);
	int err;

	if (!is_key && ++reader->nodes > YAML_MAX_NODES)
		err = fail_nodes(reader, line);
	else if (reader->event.type == YAML_ALIAS_EVENT)
		err = read_alias(reader, depth, &node);
	else if (reader->event.type == YAML_SCALAR_EVENT)
		err = read_scalar(reader, is_key, &node);
	else
		err = read_collection(reader, depth, &node);
	if (!err && anchor)
		err = set_anchor(reader, anchor, node);
	if (err || !node)
		return err ?: -EINVAL;

	node->valueint = (int)line;
	*out = take(node);
	return 0;
}

static int next_yaml(struct yaml_reader *reader, cJSON **out)
{
	for (;;) {
		AUTO(cJSON_Delete) cJSON *document = NULL;
		int err = advance(reader);

		if (err || reader->event.type == YAML_STREAM_END_EVENT ||
		    reader->event.type == YAML_NO_EVENT)
			return err;
		if (reader->event.type != YAML_DOCUMENT_START_EVENT)
			continue;

		reader->spare = cJSON_CreateArray();
		err = reader->spare ? advance(reader) : -ENOMEM;
		/* Junk after the root shows only at the document's end. */
		err = err ?: read_node(reader, 0, false, &document) ?: advance(reader);
		forget_document(reader);
		if (err)
			return err;
		if (!cJSON_IsNull(document)) {
			*out = take(document);
			return 1;
		}
	}
}

int yaml_reader_new(struct yaml_reader **out, const char *text, size_t size,
		    struct parse_error *error)
{
	AUTO(free) struct yaml_reader *reader = NULL;

	if (size > YAML_MAX_BYTES)
		return parse_fail(error, -E2BIG, 0, "larger than %u MiB", YAML_MAX_BYTES >> 20);
	reader = calloc(1, sizeof(*reader));
	if (!reader || !yaml_parser_initialize(&reader->parser))
		return parse_fail(error, -ENOMEM, 0, "out of memory");

	reader->source.text = text;
	reader->source.end = text + size;
	reader->source.line = 1;
	if (size >= BOM_SIZE && memcmp(text, BOM, BOM_SIZE) == 0)
		reader->source.text += BOM_SIZE;
	*out = take(reader);
	return 0;
}

void yaml_reader_free(struct yaml_reader *reader)
{
	if (!reader)
		return;
	yaml_event_delete(&reader->event);
	yaml_parser_delete(&reader->parser);
	free(reader);
}

int yaml_reader_next(struct yaml_reader *reader, cJSON **out, struct parse_error *error)
{
	int result = 0;

	reader->source.error = error;
	if (!reader->started)
		result = yaml_next_json(&reader->source, out);
	if (!result && !reader->started) {
		yaml_parser_set_input_string(&reader->parser,
					     (const unsigned char *)reader->source.text,
					     reader->source.end - reader->source.text);
		reader->started = true;
	}
	if (!result)
		result = next_yaml(reader, out);
	return result == -ENOMEM ? parse_fail(error, result, 0, "out of memory") : result;
}

int yaml_parse(cJSON **out, const char *text, size_t size, struct parse_error *error)
{
	AUTO(yaml_reader_free) struct yaml_reader *reader = NULL;
	AUTO(cJSON_Delete) cJSON *first = NULL;
	AUTO(cJSON_Delete) cJSON *second = NULL;
	int result = yaml_reader_new(&reader, text, size, error);

	if (result || !reader)
		return result;
	result = yaml_reader_next(reader, &first, error);
	if (result > 0)
		result = yaml_reader_next(reader, &second, error);
	if (result > 0)
		return parse_fail(error, -EINVAL, yaml_line(second), "expected only one document");
	if (result)
		return result;

	if (!first)
		first = cJSON_CreateObject();
	if (!first)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	*out = take(first);
	return 0;
}
