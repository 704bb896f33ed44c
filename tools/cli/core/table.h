/* Aligned columns of text. Whatever a cell holds, it cannot steer the terminal. */
#pragma once

#include <cjson/cJSON.h>
#include <stdio.h>

#include "lib/base/util.h"

struct text_table;

/* The headings are one string with tabs: "NAME\tADDRESS". NULL if memory ran out. */
struct text_table *text_table_new(const char *headings);
void text_table_free(struct text_table *table);
DEFINE_AUTO(struct text_table *, text_table_free)

/* Cells fill each row from the left. An empty one prints as "-". Failures show at printing. */
void text_table_cell(struct text_table *table, const char *format, ...) PRINTF(2, 3);

/* A member of an object: a string, number or boolean, or an array of them joined by commas. */
void text_table_field(struct text_table *table, const cJSON *object, const char *name);

/* Returns 0 or -ENOMEM. All three functions accept a NULL table. */
int text_table_print(const struct text_table *table, FILE *out);
