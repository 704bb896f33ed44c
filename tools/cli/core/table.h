/* Aligned columns of text. The terminal's control characters in a cell are escaped. */
#pragma once

#include <cjson/cJSON.h>
#include <stdio.h>

#include "lib/base/util.h"

struct text_table;

/* The headings are one string with tabs: "NAME\tADDRESS". NULL if memory ran out. */
struct text_table *text_table_new(const char *headings);
void text_table_free(struct text_table *table);
DEFINE_AUTO(struct text_table *, text_table_free)

/* Adds the next cell, row by row. An empty one prints as "-". Printing reports any failure. */
void text_table_cell(struct text_table *table, const char *format, ...) PRINTF(2, 3);

/* Adds a member of a JSON object as a cell. The items of an array are joined by commas. */
void text_table_field(struct text_table *table, const cJSON *object, const char *name);

/* Returns 0 or -ENOMEM. All three functions accept a NULL table. */
int text_table_print(const struct text_table *table, FILE *out);
