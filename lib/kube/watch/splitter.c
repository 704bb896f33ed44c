/* Cuts a list or a watch stream into its objects, by counting brackets. */
#include "lib/kube/watch/splitter.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "lib/base/array.h"
#include "lib/base/json_fields.h"

#define ITEMS_OPENING "\"items\":["

static int append(struct splitter_text *text, const char *data, size_t size, size_t limit,
		  struct parse_error *error)
{
	char *end;

	if (text->size + size > limit)
		return parse_fail(error, -E2BIG, 0, "an object is larger than %zu KiB",
				  limit >> 10);
	end = array_reserve(&text->data, text->size, size, 1);
	if (!end)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	memcpy(end, data, size);
	text->size += size;
	return 0;
}

static void clear_text(struct splitter_text *text)
{
	free(text->data);
	*text = (struct splitter_text){};
}

static int feed_envelope(struct splitter *splitter, char c, struct parse_error *error)
{
	struct json_scanner *scanner = &splitter->envelope_scanner;
	struct splitter_text *text = &splitter->envelope;
	size_t length = strlen(ITEMS_OPENING);
	int err;

	if (!scanner->in_string && isspace((unsigned char)c))
		return 0;
	json_scan(scanner, &c, 1);
	err = append(text, &c, 1, SPLITTER_ENVELOPE_MAX, error);
	splitter->in_items = !err && scanner->depth == 2 && !scanner->in_string &&
			     text->size >= length &&
			     memcmp(text->data + text->size - length, ITEMS_OPENING, length) == 0;
	return err;
}

/* Returns how much it took, or a negative errno. */
static ssize_t feed_object(struct splitter *splitter, const char *data, size_t size,
			   struct parse_error *error)
{
	size_t used = json_scan(&splitter->object_scanner, data, size);
	struct splitter_text *text = &splitter->object;
	AUTO(cJSON_Delete) cJSON *object = NULL;
	int err = append(text, data, used, SPLITTER_OBJECT_MAX, error);

	if (err || splitter->object_scanner.depth)
		return err ?: (ssize_t)used;

	if (json_fields_filter(splitter->fields, text->data, &text->size))
		err = parse_fail(error, -EINVAL, 0, "invalid JSON");
	else
		err = json_parse(&object, text->data, text->size, error);
	clear_text(text);
	if (!err)
		err = splitter->on_object(splitter->context, object);
	return err ?: (ssize_t)used;
}

int splitter_feed(struct splitter *splitter, const char *data, size_t size,
		  struct parse_error *error)
{
	for (const char *end = data + size; data < end;) {
		bool among_objects = !splitter->is_list || splitter->in_items;
		ssize_t used = 1;

		if (among_objects && (splitter->object_scanner.depth || *data == '{'))
			used = feed_object(splitter, data, end - data, error);
		else if (!among_objects || (splitter->is_list && *data == ']'))
			used = feed_envelope(splitter, *data, error) ?: 1;
		else if (!isspace((unsigned char)*data) && *data != ',')
			used = parse_fail(error, -EINVAL, 0,
					  "the reply is not made of JSON objects");
		if (used < 0)
			return used;
		data += used;
	}
	return 0;
}

int splitter_finish(struct splitter *splitter, cJSON **out, struct parse_error *error)
{
	return json_parse(out, splitter->envelope.data, splitter->envelope.size, error);
}

void splitter_clear(struct splitter *splitter)
{
	clear_text(&splitter->envelope);
	clear_text(&splitter->object);
}
