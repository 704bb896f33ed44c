/*
 * Builds cJSON trees from libyaml's events, and enforces the limits while it does. libyaml decodes
 * the text, and reads JSON as the subset of YAML that it is. Its own tree builder is not used,
 * because that has no limits and looks up anchors in quadratic time.
 */
#include "lib/config/yaml.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <yaml.h>

#include "lib/base/array.h"
#include "lib/base/hash_index.h"
#include "lib/config/yaml_scalar.h"

#define BOM "\xef\xbb\xbf"
#define SURROGATE_PAIR_SIZE (sizeof("\\ud83d\\ude00") - 1)

struct anchor {
	struct hash_node by_name;
	char *name;
	const cJSON *node;
};

struct member {
	cJSON *node;
	size_t position;
};

struct yaml_reader {
	const char *text;
	size_t size;
	size_t offset; /* how much of the text libyaml has taken */
	yaml_parser_t parser;
	yaml_event_t event;
	struct parse_error *error;
	size_t alias_bytes;

	/* These belong to the document that is being read. */
	struct hash_index anchors;
	cJSON *detached; /* keys and "<<" values: not in the tree, but anchors may point to them */
	size_t nodes;
};

unsigned int yaml_line(const cJSON *value)
{
	return value ? value->valueint : 0;
}

#define fail_here(reader, code, ...) \
	parse_fail((reader)->error, code, (reader)->event.start_mark.line + 1, __VA_ARGS__)

/* ---- Events ---- */

static bool has_too_many_tags(const yaml_parser_t *parser)
{
	size_t bytes = 0;

	for (const yaml_tag_directive_t *tag = parser->tag_directives.start;
	     tag < parser->tag_directives.top; tag++)
		bytes += strlen((char *)tag->handle) + strlen((char *)tag->prefix);
	return bytes > YAML_MAX_TAG_BYTES;
}

/* The UTF-16 code unit that six bytes such as \u00e9 spell, or 0. */
static unsigned int escaped_unit(const char *text)
{
	char digits[5] = "";

	if (text[0] != '\\' || text[1] != 'u')
		return 0;
	return strtoul(memcpy(digits, text + 2, 4), NULL, 16);
}

/* The character that a surrogate pair at the start of the text stands for, or 0. */
static unsigned int escaped_pair(const char *text, size_t size)
{
	unsigned int high, low;

	if (size < SURROGATE_PAIR_SIZE)
		return 0;
	high = escaped_unit(text) - 0xd800;
	low = escaped_unit(text + SURROGATE_PAIR_SIZE / 2) - 0xdc00;
	return high < 0x400 && low < 0x400 ? 0x10000 + (high << 10) + low : 0;
}

/*
 * Feeds libyaml, and works around two of its faults:
 * - It refuses JSON's escape for an emoji, \ud83d\ude00. So each piece ends before a backslash, and
 *   inside braces or brackets such a pair is rewritten in YAML's form, \U0001f600.
 * - It compares each %TAG directive with all the earlier ones, and yields no event until the last.
 *   Its request for more input is the only chance to stop it.
 */
static int give_input(void *context, unsigned char *buffer, size_t room, size_t *given)
{
	struct yaml_reader *reader = context;
	const char *text = reader->text + reader->offset;
	size_t size = MIN(reader->size - reader->offset, room);
	const char *backslash = size ? memchr(text + 1, '\\', size - 1) : NULL;
	unsigned int character = reader->parser.flow_level ? escaped_pair(text, size) : 0;

	if (character) {
		*given = snprintf((char *)buffer, room, "\\U%08x", character);
		reader->offset += SURROGATE_PAIR_SIZE;
	} else {
		*given = backslash ? (size_t)(backslash - text) : size;
		memcpy(buffer, text, *given);
		reader->offset += *given;
	}
	return !has_too_many_tags(&reader->parser);
}

/* Names a hard-to-see cause of a syntax error, if there is one on this line or the one before. */
static const char *find_hint(const struct yaml_reader *reader, unsigned int line)
{
	const char *end = reader->text + reader->size;
	bool indenting = true;
	unsigned int at = 1;

	for (const char *c = reader->text; c < end && at <= line; at += *c++ == '\n') {
		bool near = at + 1 >= line;

		if (near && indenting && *c == '\t')
			return "; indent with spaces, not tabs";
		if (near && indenting && *c == '`')
			return "; remove the Markdown fence";
		if (near && indenting && *c == '/' && c + 1 < end && c[1] == '/')
			return "; remove the // comment";
		if (near && *c == '\xc2' && c + 1 < end && c[1] == '\xa0')
			return "; replace the no-break space (U+00A0) on this line or the one before";
		indenting = *c == '\n' || (indenting && *c == ' ');
	}
	return "";
}

static int fail_syntax(struct yaml_reader *reader)
{
	const yaml_parser_t *parser = &reader->parser;
	unsigned int line = parser->problem_mark.line + 1;
	const char *hint;

	if (parser->error == YAML_MEMORY_ERROR)
		return -ENOMEM;
	if (parser->error == YAML_READER_ERROR)
		line = line_at(reader->text, parser->problem_offset);
	hint = find_hint(reader, line);
	if (!parser->context || *hint)
		return parse_fail(reader->error, -EINVAL, line, "%s%s", parser->problem, hint);
	return parse_fail(reader->error, -EINVAL, line, "%s (%s, from line %zu)", parser->problem,
			  parser->context, parser->context_mark.line + 1);
}

static int next_event(struct yaml_reader *reader)
{
	bool ok;

	yaml_event_delete(&reader->event);
	ok = yaml_parser_parse(&reader->parser, &reader->event);
	if ((!ok || reader->event.type == YAML_DOCUMENT_START_EVENT) &&
	    has_too_many_tags(&reader->parser))
		return parse_fail(reader->error, -E2BIG, reader->parser.mark.line + 1,
				  "more than %u KiB of %%TAG directives", YAML_MAX_TAG_BYTES >> 10);
	return ok ? 0 : fail_syntax(reader);
}

/* ---- Anchors and aliases ---- */

static void anchor_free(void *anchor)
{
	free(((struct anchor *)anchor)->name);
	free(anchor);
}

static char *take_anchor_name(yaml_event_t *event)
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

static int set_anchor(struct yaml_reader *reader, char **name, const cJSON *node)
{
	struct anchor *anchor = hash_find_string(&reader->anchors, *name);

	if (!anchor) {
		anchor = malloc(sizeof(*anchor));
		if (!anchor)
			return -ENOMEM;
		anchor->name = take(*name);
		hash_add_string(&reader->anchors, anchor, by_name, name);
	}
	anchor->node = node;
	return 0;
}

/* Counts a copy of `node` against the limits, before the copy is made. */
static int check_copy(struct yaml_reader *reader, const cJSON *node, unsigned int depth)
{
	int err = 0;

	reader->alias_bytes +=
		sizeof(*node) + strlen(node->string ?: "") + strlen(node->valuestring ?: "");
	if (reader->alias_bytes > YAML_MAX_ALIAS_BYTES)
		return fail_here(reader, -E2BIG, "aliases expand to more than %u MiB",
				 YAML_MAX_ALIAS_BYTES >> 20);
	if (depth >= JSON_MAX_DEPTH && (cJSON_IsArray(node) || cJSON_IsObject(node)))
		return fail_here(reader, -E2BIG, "nested more than %d deep", JSON_MAX_DEPTH);
	for (const cJSON *child = node->child; child && !err; child = child->next)
		err = check_copy(reader, child, depth + 1);
	return err;
}

static int copy_node(struct yaml_reader *reader, const cJSON *node, unsigned int depth, cJSON **out)
{
	int err = check_copy(reader, node, depth);

	if (err)
		return err;
	*out = cJSON_Duplicate(node, true);
	return *out ? 0 : -ENOMEM;
}

static int read_alias(struct yaml_reader *reader, unsigned int depth, cJSON **out)
{
	const char *name = (const char *)reader->event.data.alias.anchor;
	const struct anchor *anchor = hash_find_string(&reader->anchors, name);
	int err;

	if (!anchor)
		return fail_here(reader, -EINVAL, "alias *%.80s has no anchor that ends before it",
				 name);
	err = copy_node(reader, anchor->node, depth, out);
	if (!err)
		free(take((*out)->string));
	return err;
}

/* Appends copies of the members of a mapping, or of each mapping in a list. */
static int merge(struct yaml_reader *reader, const cJSON *source, unsigned int depth, cJSON *into)
{
	int err = 0;

	if (!cJSON_IsObject(source) && !cJSON_IsArray(source))
		return parse_fail(reader->error, -EINVAL, yaml_line(source),
				  "<< merges mappings, not %s", json_type_name(source));
	for (const cJSON *child = source->child; child && !err; child = child->next) {
		cJSON *copy = NULL;

		if (cJSON_IsArray(source))
			err = merge(reader, child, depth, into);
		else
			err = copy_node(reader, child, depth + 1, &copy);
		cJSON_AddItemToArray(into, copy);
	}
	return err;
}

/* ---- Values ---- */

static int read_node(struct yaml_reader *reader, unsigned int depth, bool is_key, cJSON **out);

static int read_scalar(struct yaml_reader *reader, bool is_key, cJSON **out)
{
	yaml_event_t *event = &reader->event;
	char *text = (char *)event->data.scalar.value;
	const char *tag = (const char *)event->data.scalar.tag;
	bool resolve = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;

	if (strlen(text) != event->data.scalar.length)
		return fail_here(reader, -EINVAL, "a string holds a NUL character");
	/* YAML lets each document start with a byte order mark, but libyaml only the first. */
	if (event->start_mark.column == 0 && strncmp(text, BOM, strlen(BOM)) == 0)
		memmove(text, text + strlen(BOM), strlen(text) - strlen(BOM) + 1);
	if (tag)
		resolve = strcmp(tag, YAML_INT_TAG) == 0 || strcmp(tag, YAML_FLOAT_TAG) == 0 ||
			  strcmp(tag, YAML_BOOL_TAG) == 0 || strcmp(tag, YAML_NULL_TAG) == 0;

	/* The node takes over libyaml's string, which saves a copy. */
	*out = cJSON_CreateNull();
	if (!*out)
		return -ENOMEM;
	(*out)->type = cJSON_String;
	(*out)->valuestring = (char *)take(event->data.scalar.value);
	if (resolve && !is_key)
		yaml_resolve_scalar(*out);
	return 0;
}

static int read_sequence(struct yaml_reader *reader, unsigned int depth, cJSON *list)
{
	for (;;) {
		cJSON *item = NULL;
		int err = next_event(reader);

		if (err || reader->event.type == YAML_SEQUENCE_END_EVENT)
			return err;
		err = read_node(reader, depth + 1, false, &item);
		if (err)
			return err;
		cJSON_AddItemToArray(list, item);
	}
}

/* Adds a key and its value to `mapping`. The value of the merge key, <<, goes to `merges`. */
static int read_member(struct yaml_reader *reader, unsigned int depth, cJSON *mapping,
		       cJSON *merges)
{
	bool plain = reader->event.type == YAML_SCALAR_EVENT &&
		     reader->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
	AUTO(cJSON_Delete) cJSON *key = NULL;
	cJSON *value = NULL;
	int err = read_node(reader, depth + 1, true, &key);

	if (err)
		return err;
	if (!cJSON_IsString(key))
		return parse_fail(reader->error, -EINVAL, yaml_line(key),
				  "a key must be a string, not %s", json_type_name(key));
	err = next_event(reader);
	if (!err)
		err = read_node(reader, depth + 1, false, &value);
	if (err)
		return err;

	value->valueint = key->valueint;
	cJSON_AddItemToArray(plain && strcmp(key->valuestring, "<<") == 0 ? merges : mapping,
			     value);
	if (reader->anchors.count) {
		value->string = strdup(key->valuestring);
		cJSON_AddItemToArray(reader->detached, take(key));
	} else {
		value->string = take(key->valuestring);
	}
	return value->string ? 0 : -ENOMEM;
}

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left, *b = right;

	return strcmp(a->node->string, b->node->string) ?: ORDER(a->position, b->position);
}

/* A key may be written only once. Those after the first `written` were merged, so they lose. */
static int drop_repeated_keys(struct yaml_reader *reader, cJSON *mapping, size_t written)
{
	AUTO(free) struct member *members = NULL;
	size_t count = 0;

	if (!mapping->child || !mapping->child->next)
		return 0;
	for (cJSON *node = mapping->child; node; node = node->next) {
		if (!array_push(members, count, { node, count }))
			return -ENOMEM;
	}
	array_sort(members, count, compare_members);

	for (size_t i = count; i-- > 1;) {
		cJSON *node = members[i].node;

		if (strcmp(node->string, members[i - 1].node->string) != 0)
			continue;
		if (members[i].position < written)
			return parse_fail(reader->error, -EINVAL, yaml_line(node),
					  "key \"%.80s\" was already set on line %u", node->string,
					  yaml_line(members[i - 1].node));
		cJSON_Delete(cJSON_DetachItemViaPointer(mapping, node));
	}
	return 0;
}

static int read_mapping(struct yaml_reader *reader, unsigned int depth, cJSON *mapping)
{
	cJSON merges = { .type = cJSON_Array };
	int err = next_event(reader);
	size_t written;

	while (!err && reader->event.type != YAML_MAPPING_END_EVENT) {
		err = read_member(reader, depth, mapping, &merges);
		if (!err)
			err = next_event(reader);
	}
	written = cJSON_GetArraySize(mapping);
	if (!err)
		err = merge(reader, &merges, depth, mapping);
	while (merges.child)
		cJSON_AddItemToArray(reader->detached, cJSON_DetachItemFromArray(&merges, 0));
	return err ? err : drop_repeated_keys(reader, mapping, written);
}

static int read_collection(struct yaml_reader *reader, unsigned int depth, cJSON **out)
{
	bool mapping = reader->event.type == YAML_MAPPING_START_EVENT;

	if (depth >= JSON_MAX_DEPTH)
		return fail_here(reader, -E2BIG, "nested more than %d deep", JSON_MAX_DEPTH);
	*out = mapping ? cJSON_CreateObject() : cJSON_CreateArray();
	if (!*out)
		return -ENOMEM;
	return mapping ? read_mapping(reader, depth, *out) : read_sequence(reader, depth, *out);
}

/* Reads the node that starts at the current event, and stops at its last event. */
static int read_node(struct yaml_reader *reader, unsigned int depth, bool is_key, cJSON **out)
{
	AUTO(free) char *anchor = take_anchor_name(&reader->event);
	AUTO(cJSON_Delete) cJSON *node = NULL;
	size_t line = reader->event.start_mark.line + 1;
	int err;

	if (!is_key && ++reader->nodes > YAML_MAX_NODES)
		err = fail_here(reader, -E2BIG, "more than %u values in one document",
				YAML_MAX_NODES);
	else if (reader->event.type == YAML_ALIAS_EVENT)
		err = read_alias(reader, depth, &node);
	else if (reader->event.type == YAML_SCALAR_EVENT)
		err = read_scalar(reader, is_key, &node);
	else
		err = read_collection(reader, depth, &node);
	if (!err && anchor)
		err = set_anchor(reader, &anchor, node);
	if (err || !node)
		return err ?: -EINVAL;

	node->valueint = (int)line;
	*out = take(node);
	return 0;
}

/* ---- Documents ---- */

/* Reads from the event that starts a document to the one that ends it. */
static int read_document(struct yaml_reader *reader, cJSON **out)
{
	AUTO(cJSON_Delete) cJSON *detached = cJSON_CreateArray();
	int err = detached ? next_event(reader) : -ENOMEM;
	bool in_braces = reader->event.type == YAML_MAPPING_START_EVENT &&
			 reader->event.data.mapping_start.style == YAML_FLOW_MAPPING_STYLE;

	reader->detached = detached;
	reader->nodes = 0;
	if (!err)
		err = read_node(reader, 0, false, out);
	if (!err)
		err = next_event(reader);
	hash_clear(&reader->anchors, anchor_free);

	/* As for kubectl, JSON objects may follow one another with no "---" between them. */
	if (!err && in_braces && reader->event.data.document_end.implicit)
		reader->parser.state = YAML_PARSE_IMPLICIT_DOCUMENT_START_STATE;
	return err;
}

int yaml_reader_next(struct yaml_reader *reader, cJSON **out, struct parse_error *error)
{
	reader->error = error;
	for (;;) {
		AUTO(cJSON_Delete) cJSON *document = NULL;
		int err = next_event(reader);

		if (!err && reader->event.type == YAML_DOCUMENT_START_EVENT)
			err = read_document(reader, &document);
		if (err == -ENOMEM)
			return parse_fail(error, err, 0, "out of memory");
		if (err || reader->event.type == YAML_NO_EVENT)
			return err;
		if (document && !cJSON_IsNull(document)) {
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

	reader->text = text;
	reader->size = size;
	yaml_parser_set_input(&reader->parser, give_input, reader);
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
