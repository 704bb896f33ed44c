/*
 * YAML or JSON text to cJSON trees, read as kubectl reads it: yes/no/on/off are booleans, 0644 is
 * octal, quoted scalars are strings, anchors and merge keys work, and keys become strings. A BOM,
 * UTF-16, CRLF, comments and empty documents are accepted. A repeated key is an error.
 */
#pragma once

#include "lib/base/json.h"

/* Input beyond any of these, or nested deeper than JSON_MAX_DEPTH, is refused with -E2BIG. */
#define YAML_MAX_BYTES (256u << 20)
#define YAML_MAX_NODES 4000000u		 /* in one document */
#define YAML_MAX_ALIAS_BYTES (16u << 20) /* copied by all the aliases of one text */
#define YAML_MAX_TAG_BYTES 1024u	 /* in the %TAG directives of one document */

struct yaml_reader;

/* `text` must outlive the reader. */
int yaml_reader_new(struct yaml_reader **out, const char *text, size_t size,
		    struct parse_error *error);
void yaml_reader_free(struct yaml_reader *reader);
DEFINE_AUTO(struct yaml_reader *, yaml_reader_free)

/* Returns 1 and the next document that is not empty, 0 at the end, or a negative errno. */
int yaml_reader_next(struct yaml_reader *reader, cJSON **out, struct parse_error *error);

/* Reads a text of at most one document. With none, `*out` is an empty mapping. */
int yaml_parse(cJSON **out, const char *text, size_t size, struct parse_error *error);

/*
 * The line, counted from 1, of a value that this reader made. A member of a mapping has its key's
 * line. The line is kept in `valueint`, so read numbers from `valuedouble`.
 */
unsigned int yaml_line(const cJSON *value);
