/* Typed readers of JSON values, for the decoders. */
#include "lib/kube/decode/decoder.h"

#include <ctype.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/array.h"
#include "lib/base/intern.h"
#include "lib/base/text.h"
#include "lib/config/yaml.h"

#define PATH_SIZE 120

/* Writes the path from `from` down to `to`, as in ".spec.ports[0]". */
static bool find_path(const cJSON *from, const cJSON *to, char *path, size_t used)
{
	const cJSON *child;
	size_t index = 0;

	path[used] = '\0';
	if (from == to)
		return true;
	cJSON_ArrayForEach(child, from) {
		if (cJSON_IsObject(from))
			snprintf(path + used, PATH_SIZE - used, ".%s", child->string);
		else
			snprintf(path + used, PATH_SIZE - used, "[%zu]", index++);
		if (find_path(child, to, path, strlen(path)))
			return true;
	}
	path[used] = '\0';
	return false;
}

void decode_fail(struct decoder *d, const cJSON *at, const char *format, ...)
{
	char message[sizeof(d->error.message)];
	char path[PATH_SIZE];
	va_list arguments;

	if (d->faults++)
		return;
	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);

	at = at ?: d->root;
	find_path(d->root, at, path, 0);
	parse_fail(&d->error, -EINVAL, d->from_file ? yaml_line(at) : 0, "%s%s%s",
		   path + (*path == '.'), *path ? ": " : "", message);
}

static const void *hold(struct decoder *d, const void *interned)
{
	if (interned && !array_push(d->held, d->held_count, interned))
		intern_unref(take(interned));
	d->out_of_memory |= !interned;
	return interned;
}

const char *decode_intern(struct decoder *d, const char *text)
{
	return (*text ? hold(d, intern(text)) : NULL) ?: intern("");
}

const void *decode_keep(struct decoder *d, const void *interned)
{
	return interned ? hold(d, intern_ref(interned)) : NULL;
}

static void release(struct decoder *d, size_t mark)
{
	while (d->held_count > mark)
		intern_unref(d->held[--d->held_count]);
}

const void *decode_seal(struct decoder *d, size_t mark, const void *items, size_t size)
{
	size_t count = d->held_count - mark;

	if (!size) {
		release(d, mark);
		return NULL;
	}
	d->held_count = mark;
	return hold(d, intern_block(items, size, count ? d->held + mark : NULL, count));
}

const cJSON *decode_member(struct decoder *d, const cJSON *mapping, const char *key)
{
	const cJSON *value;

	if (!cJSON_IsObject(mapping))
		return NULL;
	value = cJSON_GetObjectItemCaseSensitive(mapping, key);
	if (!value && d->from_file) {
		const cJSON *other_case = cJSON_GetObjectItem(mapping, key);

		if (other_case)
			decode_fail(d, other_case, "unknown field; did you mean \"%s\"?", key);
	}
	return cJSON_IsNull(value) ? NULL : value;
}

static bool expect(struct decoder *d, const cJSON *value, bool matches, const char *type)
{
	if (value && !matches)
		decode_fail(d, value, "expected %s, not %s", type, json_type_name(value));
	return value && matches;
}

bool decode_is_mapping(struct decoder *d, const cJSON *value)
{
	return expect(d, value, cJSON_IsObject(value), "a mapping");
}

const cJSON *decode_mapping(struct decoder *d, const cJSON *mapping, const char *key)
{
	const cJSON *value = decode_member(d, mapping, key);

	return decode_is_mapping(d, value) ? value : NULL;
}

const cJSON *decode_array(struct decoder *d, const cJSON *mapping, const char *key)
{
	const cJSON *value = decode_member(d, mapping, key);

	return expect(d, value, cJSON_IsArray(value), "a list") ? value : NULL;
}

bool decode_require(struct decoder *d, const cJSON *mapping, const char *key)
{
	if (decode_member(d, mapping, key))
		return true;
	decode_fail(d, mapping, "\"%s\" is missing", key);
	return false;
}

static int position(const char *word, const char *const *words)
{
	for (int i = 0; words[i]; i++) {
		if (strcmp(word, words[i]) == 0)
			return i;
	}
	return -1;
}

void decode_only(struct decoder *d, const cJSON *mapping, const char *const *keys)
{
	const cJSON *member;

	if ((d->from_file ? d->faults : !d->knows_every_key) || !cJSON_IsObject(mapping))
		return;
	cJSON_ArrayForEach(member, mapping) {
		struct nearest nearest = { .word = member->string };

		if (position(member->string, keys) >= 0)
			continue;
		for (; *keys; keys++)
			nearest_offer(&nearest, *keys);
		if (nearest.best)
			decode_fail(d, member, "unknown field; did you mean \"%s\"?", nearest.best);
		else
			decode_fail(d, member, "unknown field");
		return;
	}
}

const char *decode_text_of(struct decoder *d, const cJSON *value)
{
	if (!value || cJSON_IsNull(value))
		return "";
	if (cJSON_IsString(value))
		return value->valuestring;
	decode_fail(d, value, "expected a string, not %s%s", json_type_name(value),
		    cJSON_IsNumber(value) || cJSON_IsBool(value) ? ": put it in quotes" : "");
	return "";
}

const char *decode_text(struct decoder *d, const cJSON *mapping, const char *key)
{
	return decode_text_of(d, decode_member(d, mapping, key));
}

const char *decode_string(struct decoder *d, const cJSON *mapping, const char *key)
{
	return decode_intern(d, decode_text(d, mapping, key));
}

bool decode_bool(struct decoder *d, const cJSON *mapping, const char *key, bool fallback)
{
	const cJSON *value = decode_member(d, mapping, key);

	return expect(d, value, cJSON_IsBool(value), "a boolean") ? cJSON_IsTrue(value) : fallback;
}

int decode_int(struct decoder *d, const cJSON *mapping, const char *key, int min, int max)
{
	const cJSON *value = decode_member(d, mapping, key);
	double number;

	if (!expect(d, value, cJSON_IsNumber(value), "a number"))
		return 0;
	number = value->valuedouble;
	if (number >= min && number <= max && number == (int)number)
		return (int)number;
	decode_fail(d, value, "expected a whole number from %d to %d, not %g", min, max, number);
	return 0;
}

int decode_choice(struct decoder *d, const cJSON *value, const char *const *words)
{
	const char *word = decode_text_of(d, value);
	int found = *word ? position(word, words) : 0;
	char list[100] = "";

	if (found >= 0)
		return found;
	for (size_t i = 0; words[i]; i++) {
		const char *separator = words[i + 1] ? ", " : " or ";

		snprintf(list + strlen(list), sizeof(list) - strlen(list), "%s%s",
			 i ? separator : "", words[i]);
	}
	decode_fail(d, value, "expected %s, not \"%.40s\"", list, word);
	return 0;
}

int decode_enum(struct decoder *d, const cJSON *mapping, const char *key, const char *const *words)
{
	return decode_choice(d, decode_member(d, mapping, key), words);
}

uint8_t decode_protocol(struct decoder *d, const cJSON *mapping)
{
	static const uint8_t numbers[] = { IPPROTO_TCP, IPPROTO_UDP, IPPROTO_SCTP };

	return numbers[decode_enum(d, mapping, "protocol", WORDS("TCP", "UDP", "SCTP"))];
}

/* The size of the white space character that `text` starts with, as Go counts them, or 0. */
static size_t space_size(const char *text)
{
	static const char *const wide[] = {
		"\xc2\x85", "\u00a0", "\u1680", "\u2000", "\u2001", "\u2002", "\u2003",
		"\u2004",   "\u2005", "\u2006", "\u2007", "\u2008", "\u2009", "\u200a",
		"\u2028",   "\u2029", "\u202f", "\u205f", "\u3000",
	};

	if (isascii((unsigned char)*text))
		return isspace((unsigned char)*text) ? 1 : 0;
	for (size_t i = 0; i < ARRAY_SIZE(wide); i++) {
		if (strncmp(text, wide[i], strlen(wide[i])) == 0)
			return strlen(wide[i]);
	}
	return 0;
}

static const char *skip_spaces(const char *text)
{
	while (space_size(text))
		text += space_size(text);
	return text;
}

const char *decode_tidy_address(char out[PREFIX_TEXT_SIZE], const char *text)
{
	const char *c = skip_spaces(text);
	size_t length = 0;

	for (; *c && !space_size(c) && length < PREFIX_TEXT_SIZE - 1; c++) {
		bool starts_number = !length || strchr(".:/", out[length - 1]);

		if (!(starts_number && *c == '0' && isxdigit((unsigned char)c[1])))
			out[length++] = *c;
	}
	out[length] = '\0';
	return *skip_spaces(c) ? text : out;
}

bool decode_string_item(struct decoder *d, const cJSON *value, void *item)
{
	*(const char **)item = decode_intern(d, decode_text_of(d, value));
	return true;
}

bool decode_addr_item(struct decoder *d, const cJSON *value, void *item)
{
	const char *text = decode_text_of(d, value);
	char tidy[PREFIX_TEXT_SIZE];

	if (addr_parse(decode_tidy_address(tidy, text), item) == 0)
		return true;
	decode_fail(d, value, "\"%.60s\" is not an IP address", text);
	return false;
}

bool decode_unchecked_addr(struct decoder *d, const cJSON *value, struct ip_addr *out)
{
	char tidy[PREFIX_TEXT_SIZE];

	if (d->from_file)
		return decode_addr_item(d, value, out);
	return addr_parse(decode_tidy_address(tidy, decode_text_of(d, value)), out) == 0;
}

bool decode_prefix_item(struct decoder *d, const cJSON *value, void *item)
{
	const char *text = decode_text_of(d, value);
	char tidy[PREFIX_TEXT_SIZE];

	if (prefix_parse(decode_tidy_address(tidy, text), item) == 0)
		return true;
	decode_fail(d, value, "\"%.60s\" is not a CIDR such as 10.0.0.0/8", text);
	return false;
}

struct decode_list decode_list_start(const struct decoder *d, size_t item_size)
{
	return (struct decode_list){ .item_size = item_size, .mark = d->held_count };
}

void decode_list_push(struct decoder *d, struct decode_list *list, const void *item)
{
	void *slot = array_reserve(&list->items, list->count, 1, list->item_size);

	if (!slot) {
		d->out_of_memory = true;
		return;
	}
	memcpy(slot, item, list->item_size);
	list->count++;
}

void decode_list_add(struct decoder *d, struct decode_list *list, const cJSON *value,
		     decode_item_fn *read)
{
	size_t mark = d->held_count;
	void *item = array_reserve(&list->items, list->count, 1, list->item_size);

	if (!item) {
		d->out_of_memory = true;
		return;
	}
	memset(item, 0, list->item_size);
	if (read(d, value, item))
		list->count++;
	else
		release(d, mark);
}

void decode_list_add_each(struct decoder *d, struct decode_list *list, const cJSON *values,
			  decode_item_fn *read)
{
	const cJSON *value;

	cJSON_ArrayForEach(value, values)
		decode_list_add(d, list, value, read);
}

void decode_list_sort(struct decode_list *list, int (*compare)(const void *, const void *))
{
	list->count = array_sort_unique_items(list->items, list->count, list->item_size, compare);
}

const void *decode_list_end(struct decoder *d, struct decode_list *list, size_t *count)
{
	const void *items = decode_seal(d, list->mark, list->items, list->count * list->item_size);

	free(take(list->items));
	*count = items ? list->count : 0;
	return items;
}

const void *decode_items(struct decoder *d, const cJSON *mapping, const char *key, size_t item_size,
			 decode_item_fn *read, size_t *count)
{
	struct decode_list list = decode_list_start(d, item_size);

	decode_list_add_each(d, &list, decode_array(d, mapping, key), read);
	return decode_list_end(d, &list, count);
}
