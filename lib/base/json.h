/* Bounded JSON parsing with positions in its errors, and accessors over cJSON. */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>
#include <stddef.h>

#include "lib/base/util.h"

#define JSON_MAX_DEPTH 100

DEFINE_AUTO(cJSON *, cJSON_Delete)

struct parse_error {
	unsigned int line; /* from 1; 0 when unknown */
	char message[256];
};

/* Fills `error`, which may be NULL, and returns `code`. Control characters become '?'. */
int parse_fail(struct parse_error *error, int code, unsigned int line, const char *format, ...)
	PRINTF(4, 5);

/* Finds where a list or an object ends, in text that may come in pieces. Starts as zeroes. */
struct json_scanner {
	unsigned int depth;
	unsigned int deepest;
	bool in_string;
	bool escaped;
};

/* Returns how much it took: all of `size`, unless that brought `depth` back to 0. */
size_t json_scan(struct json_scanner *scanner, const char *text, size_t size);

/* The line, from 1, that holds this offset. */
unsigned int line_at(const char *text, size_t offset);

/* Parses exactly one value. `text` need not end in NUL. Returns 0, -EINVAL or -E2BIG. */
int json_parse(cJSON **out, const char *text, size_t size, struct parse_error *error);

/* Follows a dotted path of keys, case-sensitively. NULL if `json` or a step is NULL or null. */
const cJSON *json_get(const cJSON *json, const char *path);

/* These return `fallback` when the value is absent or of another type. */
const char *json_string(const cJSON *json, const char *path, const char *fallback);
double json_number(const cJSON *json, const char *path, double fallback);
bool json_bool(const cJSON *json, const char *path, bool fallback);

/* 0 unless the value is a number that fits. */
uint64_t json_count(const cJSON *json, const char *path);

/* Copies the value at `path`, if any, to `to` under its own key. False without memory. */
bool json_copy_member(cJSON *to, const cJSON *from, const char *path);

/* "a string", "a list" and so on, for messages. */
const char *json_type_name(const cJSON *json);
