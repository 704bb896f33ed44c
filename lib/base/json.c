#include "lib/base/json.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int parse_fail(struct parse_error *error, int code, unsigned int line, const char *format, ...)
{
	char message[sizeof(error->message)];
	va_list arguments;

	if (!error)
		return code;

	/* Format into a copy, because an argument may be the message that this replaces. */
	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);

	for (char *c = message; *c; c++) {
		if ((unsigned char)*c < ' ' || *c == 0x7f)
			*c = '?';
	}
	memcpy(error->message, message, strlen(message) + 1);
	error->line = line;
	return code;
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's lowest byte comes first");

/* Returns the position of the next quote or backslash, or the size. It reads a word at a time. */
static size_t skip_plain_text(const char *text, size_t at, size_t size)
{
	const uint64_t ones = UINT64_MAX / 0xff;

	for (uint64_t word; size - at >= sizeof(word); at += sizeof(word)) {
		uint64_t quotes, slashes, found;

		memcpy(&word, text + at, sizeof(word));
		quotes = word ^ ones * '"';
		slashes = word ^ ones * '\\';
		found = (((quotes - ones) & ~quotes) | ((slashes - ones) & ~slashes)) & ones << 7;
		if (found)
			return at + __builtin_ctzll(found) / 8;
	}
	while (at < size && text[at] != '"' && text[at] != '\\')
		at++;
	return at;
}

size_t json_scan(struct json_scanner *scanner, const char *text, size_t size)
{
	struct json_scanner at = *scanner;
	size_t used = 0;

	while (used < size) {
		char c;

		/* The last byte is left, so that there is always one to take. */
		if (at.in_string && !at.escaped)
			used = skip_plain_text(text, used, size - 1);
		c = text[used++];
		if (at.escaped) {
			at.escaped = false;
		} else if (at.in_string) {
			at.escaped = c == '\\';
			at.in_string = c != '"';
		} else if (c == '"') {
			at.in_string = true;
		} else if (c == '{' || c == '[') {
			if (++at.depth > at.deepest)
				at.deepest = at.depth;
		} else if ((c == '}' || c == ']') && at.depth && --at.depth == 0) {
			break;
		}
	}
	*scanner = at;
	return used;
}

unsigned int line_at(const char *text, size_t offset)
{
	unsigned int line = 1;

	for (size_t i = 0; i < offset; i++)
		line += text[i] == '\n';
	return line;
}

static bool too_deep(const cJSON *json, unsigned int depth)
{
	const cJSON *child;

	if (depth >= JSON_MAX_DEPTH)
		return cJSON_IsArray(json) || cJSON_IsObject(json);
	cJSON_ArrayForEach(child, json) {
		if (too_deep(child, depth + 1))
			return true;
	}
	return false;
}

static int fail_depth(struct parse_error *error)
{
	return parse_fail(error, -E2BIG, 0, "nested more than %d deep", JSON_MAX_DEPTH);
}

int json_parse(cJSON **out, const char *text, size_t size, struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	struct json_scanner scanner = {};
	const char *end = text;

	if (size == 0)
		return parse_fail(error, -EINVAL, 1, "invalid JSON: no text");

	json = cJSON_ParseWithLengthOpts(text, size, &end, false);
	if (!json) {
		json_scan(&scanner, text, size);
		if (scanner.deepest > JSON_MAX_DEPTH)
			return fail_depth(error);
		return parse_fail(error, -EINVAL, line_at(text, end - text), "invalid JSON%s",
				  scanner.depth || scanner.in_string ? ": it ends too soon" : "");
	}
	while (end < text + size && *end && strchr(" \t\r\n", *end))
		end++;
	if (end < text + size)
		return parse_fail(error, -EINVAL, line_at(text, end - text),
				  "invalid JSON: text follows the value");
	if (too_deep(json, 0))
		return fail_depth(error);

	*out = take(json);
	return 0;
}

static const cJSON *member(const cJSON *object, const char *key, size_t length)
{
	const cJSON *child;

	if (!cJSON_IsObject(object))
		return NULL;
	cJSON_ArrayForEach(child, object) {
		if (strncmp(child->string, key, length) == 0 && !child->string[length])
			return child;
	}
	return NULL;
}

const cJSON *json_get(const cJSON *json, const char *path)
{
	while (json && *path) {
		size_t length = strcspn(path, ".");

		json = member(json, path, length);
		path += length + (path[length] == '.');
	}
	return cJSON_IsNull(json) ? NULL : json;
}

const char *json_string(const cJSON *json, const char *path, const char *fallback)
{
	json = json_get(json, path);
	return json && cJSON_IsString(json) ? json->valuestring : fallback;
}

double json_number(const cJSON *json, const char *path, double fallback)
{
	json = json_get(json, path);
	return json && cJSON_IsNumber(json) ? json->valuedouble : fallback;
}

uint64_t json_count(const cJSON *json, const char *path)
{
	double number = json_number(json, path, 0);

	return number > 0 && number < 0x1p63 ? (uint64_t)number : 0;
}

bool json_bool(const cJSON *json, const char *path, bool fallback)
{
	json = json_get(json, path);
	return cJSON_IsBool(json) ? cJSON_IsTrue(json) : fallback;
}

bool json_copy_member(cJSON *to, const cJSON *from, const char *path)
{
	const cJSON *value = json_get(from, path);

	return !value ||
	       (to && cJSON_AddItemToObject(to, value->string, cJSON_Duplicate(value, true)));
}

const char *json_type_name(const cJSON *json)
{
	if (cJSON_IsString(json))
		return "a string";
	if (cJSON_IsNumber(json))
		return "a number";
	if (cJSON_IsBool(json))
		return "a boolean";
	if (cJSON_IsArray(json))
		return "a list";
	return cJSON_IsObject(json) ? "a mapping" : "nothing";
}
