#include "lib/base/json_fields.h"

#include <errno.h>
#include <string.h>

#include "lib/base/json.h"

#define CHOICE_FIELDS 16

struct field {
	const char *name;
	size_t length;
	const char *members;
};

/* Reads one field of a list, which ends at its closing bracket or with the text. */
static bool next_field(const char **list, struct field *field)
{
	const char *at = *list;

	if (!*at || *at == ')')
		return false;
	*field = (struct field){ .name = at, .length = strcspn(at, ",()") };
	at += field->length;
	if (*at == '(') {
		field->members = ++at;
		for (size_t depth = 1; depth && *(at += strcspn(at, "()")); at++)
			depth = *at == '(' ? depth + 1 : depth - 1;
	}
	*list = at + (*at == ',');
	return true;
}

static bool matches_pattern(const struct field *field, const char *key, size_t length)
{
	bool any_start = field->length && field->name[0] == '*';
	size_t fixed = field->length - any_start;
	const char *name = field->name + any_start;
	bool any_end = fixed && name[fixed - 1] == '*';

	fixed -= any_end;
	for (size_t at = 0; at + fixed <= length && (any_start || !at); at++) {
		if ((any_end || at + fixed == length) && memcmp(key + at, name, fixed) == 0)
			return true;
	}
	return false;
}

static inline bool matches(const struct field *field, const char *key, size_t length)
{
	if (field->length && (field->name[0] == '*' || field->name[field->length - 1] == '*'))
		return matches_pattern(field, key, length);
	return length == field->length && memcmp(key, field->name, length) == 0;
}

bool json_fields_find(const char *fields, const char *key, size_t length, const char **members)
{
	struct field field;

	while (next_field(&fields, &field)) {
		if (matches(&field, key, length)) {
			*members = field.members;
			return true;
		}
	}
	return false;
}

/* The depth of the recursion is that of `fields`. */
bool json_fields_cover(const char *fields, const char *wanted)
{
	const char *members;
	struct field field;

	if (!fields || !wanted)
		return !fields;
	for (const char *list = wanted; next_field(&list, &field);) {
		if (!json_fields_find(fields, field.name, field.length, &members) ||
		    !json_fields_cover(members, field.members))
			return false;
	}
	/* A pattern of `wanted` may take in a member of which `fields` keeps only a part. */
	for (const char *list = fields; next_field(&list, &field);) {
		if (json_fields_find(wanted, field.name, field.length, &members) &&
		    !json_fields_cover(field.members, members))
			return false;
	}
	return true;
}

/* ---- Filtering. Text only ever moves toward the start. ---- */

/* The fields of a list that have been read, so that an object's members do not each read them. */
struct choice {
	struct field read[CHOICE_FIELDS];
	size_t count;
	const char *rest;
};

static bool choice_find(struct choice *choice, const char *key, size_t length, const char **members)
{
	for (size_t i = 0; i < CHOICE_FIELDS; i++) {
		if (i == choice->count) {
			if (!next_field(&choice->rest, &choice->read[i]))
				return false;
			choice->count++;
		}
		if (matches(&choice->read[i], key, length)) {
			*members = choice->read[i].members;
			return true;
		}
	}
	return json_fields_find(choice->rest, key, length, members);
}

struct filter {
	const char *in, *end;
	char *out;
};

/* The next character that is not white space, or NUL at the end. */
static inline char peek(struct filter *f)
{
	while (f->in < f->end && (*f->in == ' ' || (*f->in >= '\t' && *f->in <= '\r')))
		f->in++;
	return f->in < f->end ? *f->in : '\0';
}

static inline bool skip_char(struct filter *f, char c)
{
	if (peek(f) != c)
		return false;
	f->in++;
	return true;
}

static bool skip_value(struct filter *f)
{
	char first = peek(f);
	const char *start = f->in;

	if (first == '{' || first == '[') {
		f->in += json_scan(&(struct json_scanner){}, f->in, f->end - f->in);
	} else if (first == '"') {
		const char *at = start + 1;

		while (at < f->end && *at != '"') {
			if (*at++ == '\\' && at < f->end)
				at++;
		}
		f->in = at;
		return skip_char(f, '"');
	} else {
		while (f->in < f->end && !strchr(",]}", *f->in))
			f->in++;
	}
	return f->in > start;
}

static void keep_since(struct filter *f, const char *start)
{
	memmove(f->out, start, f->in - start);
	f->out += f->in - start;
}

static bool filter_value(struct filter *f, const char *fields, bool in_list);

static bool filter_member(struct filter *f, struct choice *choice, bool after_another)
{
	const char *key = peek(f) == '"' ? f->in : NULL;
	const char *members;

	if (!key || !skip_value(f))
		return false;
	if (!choice_find(choice, key + 1, f->in - key - 2, &members))
		return skip_char(f, ':') && skip_value(f);
	if (after_another)
		*f->out++ = ',';
	keep_since(f, key);
	if (!skip_char(f, ':'))
		return false;
	*f->out++ = ':';
	return filter_value(f, members, false);
}

static bool filter_container(struct filter *f, const char *fields)
{
	bool is_list = *f->in == '[';
	char closing = is_list ? ']' : '}';
	const char *content = f->out + 1;
	struct choice choice;

	choice.count = 0;
	choice.rest = fields;
	*f->out++ = *f->in++;
	for (bool first = true; !skip_char(f, closing); first = false) {
		if (!first && !skip_char(f, ','))
			return false;
		if (is_list && !first)
			*f->out++ = ',';
		if (is_list ? !filter_value(f, fields, true)
			    : !filter_member(f, &choice, f->out > content))
			return false;
	}
	*f->out++ = closing;
	return true;
}

/* A list within a list is kept whole, so that the text cannot choose the depth of the recursion. */
static bool filter_value(struct filter *f, const char *fields, bool in_list)
{
	char first = peek(f);
	const char *start = f->in;

	if (fields && (first == '{' || (first == '[' && !in_list)))
		return filter_container(f, fields);
	if (!skip_value(f))
		return false;
	keep_since(f, start);
	return true;
}

int json_fields_filter(const char *fields, char *text, size_t *size)
{
	struct filter f = { .in = text, .end = text + *size };

	f.out = text;
	if (!filter_value(&f, fields, false))
		return -EINVAL;
	*size = f.out - text;
	return 0;
}
