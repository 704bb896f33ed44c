#include "tools/cli/core/table.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "lib/base/array.h"
#include "lib/base/json.h"
#include "lib/base/text.h"

#define COLUMNS_MAX 32
#define CELL_MAX_BYTES 4096
#define GAP 2

/* The cells are stored row by row, and the headings are the first row. */
struct text_table {
	char **cells;
	size_t count;
	size_t columns;
	bool failed;
};

struct text_table *text_table_new(const char *headings)
{
	struct text_table *table = calloc(1, sizeof(*table));

	for (bool more = table; more && table->columns < COLUMNS_MAX; table->columns++) {
		size_t length = strcspn(headings, "\t");

		text_table_cell(table, "%.*s", (int)length, headings);
		more = headings[length];
		headings += length + 1;
	}
	return table;
}

void text_table_free(struct text_table *table)
{
	if (!table)
		return;
	for (size_t i = 0; i < table->count; i++)
		free(table->cells[i]);
	free(table->cells);
	free(table);
}

void text_table_cell(struct text_table *table, const char *format, ...)
{
	char text[CELL_MAX_BYTES], escaped[CELL_MAX_BYTES];
	va_list args;
	char *cell;

	if (!table)
		return;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);

	cell = strdup(text_escape(escaped, sizeof(escaped), *text ? text : "-"));
	if (!cell || !array_push(table->cells, table->count, cell)) {
		free(cell);
		table->failed = true;
	}
}

static void append_scalar(char out[CELL_MAX_BYTES], const cJSON *value)
{
	const char *comma = *out ? "," : "";

	if (cJSON_IsNumber(value))
		text_append(out, CELL_MAX_BYTES, "%s%.15g", comma, value->valuedouble);
	else if (cJSON_IsBool(value))
		text_append(out, CELL_MAX_BYTES, "%s%s", comma, cJSON_IsTrue(value) ? "yes" : "no");
	else
		text_append(out, CELL_MAX_BYTES, "%s%s", comma, cJSON_GetStringValue(value) ?: "");
}

void text_table_field(struct text_table *table, const cJSON *object, const char *name)
{
	const cJSON *value = json_get(object, name);
	char text[CELL_MAX_BYTES] = "";

	if (!cJSON_IsArray(value))
		append_scalar(text, value);
	else
		for (value = value->child; value; value = value->next)
			append_scalar(text, value);
	text_table_cell(table, "%s", text);
}

int text_table_print(const struct text_table *table, FILE *out)
{
	size_t widths[COLUMNS_MAX] = { 0 };

	if (!table || table->failed)
		return -ENOMEM;

	for (size_t i = 0; i < table->count; i++) {
		size_t width = text_width(table->cells[i]);

		if (width > widths[i % table->columns])
			widths[i % table->columns] = width;
	}

	for (size_t i = 0; i < table->count; i++) {
		const char *cell = table->cells[i];
		size_t column = i % table->columns;

		if (column + 1 == table->columns || i + 1 == table->count)
			fprintf(out, "%s\n", cell);
		else
			fprintf(out, "%s%*s", cell, (int)(widths[column] + GAP - text_width(cell)),
				"");
	}
	return 0;
}
