#include "lib/flow/record/name.h"

#include <string.h>

#include "lib/base/hash_index.h"
#include "lib/base/text.h"
#include "lib/kube/objects/objects.h"

#define NAME_TEXT_MAX 1024

static bool is_plain(const char *text)
{
	for (; *text; text++)
		if (*text < ' ' || *text > '~')
			return false;
	return true;
}

/* Copies the text, escaped, unless `to` is NULL. Returns the size of the copy. */
static size_t copy_text(char *to, const char *text)
{
	char escaped[NAME_TEXT_MAX];
	size_t size;

	if (!text)
		text = "";
	size = strlen(text) + 1;
	if (size > sizeof(escaped) || !is_plain(text)) {
		text = text_escape(escaped, sizeof(escaped), text);
		size = strlen(text) + 1;
	}
	if (to)
		memcpy(to, text, size);
	return size;
}

static const char *append_text(char **cursor, const char *text)
{
	char *copy = *cursor;

	*cursor += copy_text(copy, text);
	return copy;
}

static uint32_t hash_text(uint32_t seed, const char *text)
{
	const uint32_t pair[] = { seed, hash_bytes(text, strlen(text)) };

	return hash_bytes(pair, sizeof(pair));
}

struct flow_name *flow_name_new(const struct name_spec *spec)
{
	size_t size = sizeof(struct flow_name) + spec->item_count * sizeof(char *) +
		      copy_text(NULL, spec->namespace) + copy_text(NULL, spec->name) +
		      copy_text(NULL, spec->workload_kind) + copy_text(NULL, spec->workload);
	struct flow_name *name;
	char *cursor;

	for (size_t i = 0; i < spec->item_count; i++)
		size += copy_text(NULL, spec->items[i]);
	name = malloc(size);
	if (!name)
		return NULL;

	*name = (struct flow_name){
		.references = 1, .size = size, .kind = spec->kind, .item_count = spec->item_count
	};
	cursor = (char *)&name->items[spec->item_count];
	name->namespace = append_text(&cursor, spec->namespace);
	name->name = append_text(&cursor, spec->name);
	name->workload_kind = append_text(&cursor, spec->workload_kind);
	name->workload = append_text(&cursor, spec->workload);
	for (size_t i = 0; i < spec->item_count; i++)
		name->items[i] = append_text(&cursor, spec->items[i]);

	name->namespace_hash = hash_text(0, name->namespace);
	name->hash = hash_text(name->namespace_hash + spec->kind, name->name);
	name->workload_hash = hash_text(name->namespace_hash, name->workload);
	return name;
}

struct flow_name *flow_name_of_http(const char *version, const char *method, const char *url)
{
	const char *items[] = { [MESSAGE_VERSION] = version, [MESSAGE_METHOD] = method };

	return flow_name_new(&(struct name_spec){
		.kind = NAME_HTTP, .name = url, .items = items, .item_count = ARRAY_SIZE(items) });
}

struct flow_name *flow_name_of_tls(const char *version, const char *server_name)
{
	return flow_name_new(&(struct name_spec){
		.kind = NAME_TLS, .name = server_name, .items = &version, .item_count = 1 });
}

size_t flow_name_label_items(const char **items, const struct kube_object *object)
{
	size_t count = 0;

	for (size_t i = 0; i < object->labels.count && count < NAME_LABEL_ITEMS_MAX; i++) {
		items[count++] = object->labels.items[i].key;
		items[count++] = object->labels.items[i].value;
	}
	return count;
}

struct flow_name *flow_name_of_object(const struct kube_object *object)
{
	const struct kube_pod *pod = object->kind == KUBE_POD ? kube_as_pod(object) : NULL;
	const char *items[NAME_LABEL_ITEMS_MAX];

	return flow_name_new(&(struct name_spec){
		.kind = NAME_POD,
		.namespace = object->namespace,
		.name = object->name,
		.workload_kind = pod ? pod->workload_kind : NULL,
		.workload = pod ? pod->workload_name : NULL,
		.items = items,
		.item_count = flow_name_label_items(items, object),
	});
}

const char *flow_name_label(const struct flow_name *name, const char *key)
{
	for (size_t i = 0; name && i + 1 < name->item_count; i += 2)
		if (strcmp(name->items[i], key) == 0)
			return name->items[i + 1];
	return NULL;
}
