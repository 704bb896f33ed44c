/*
 * Cuts a list or a watch stream into its objects as it arrives, so that no tree is ever larger
 * than one object.
 */
#pragma once

#include "lib/base/json.h"

/* The API server stores at most 1.5 MiB, and accepts at most 3 MiB. */
#define SPLITTER_OBJECT_MAX (16u << 20)
#define SPLITTER_ENVELOPE_MAX (64u << 10)

struct splitter_text {
	char *data;
	size_t size;
};

/* Set the first four members, and zero the rest. */
struct splitter {
	bool is_list;
	const char *fields; /* to keep of each object, as in json_fields.h */
	/* A negative errno ends the feed. */
	int (*on_object)(void *context, cJSON *object);
	void *context;

	bool in_items;
	struct json_scanner envelope_scanner;
	struct json_scanner object_scanner;
	struct splitter_text envelope; /* a list without its items */
	struct splitter_text object;   /* the one that is arriving */
};

/* `error` is left alone when it is on_object that failed. */
int splitter_feed(struct splitter *splitter, const char *data, size_t size,
		  struct parse_error *error);

/* At the end of a list: all of it but the items. Fails if it was cut short. */
int splitter_finish(struct splitter *splitter, cJSON **out, struct parse_error *error);
void splitter_clear(struct splitter *splitter);
