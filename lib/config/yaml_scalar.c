#include "lib/config/yaml_scalar.h"

#include <errno.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/util.h"

#define NUMBER_TEXT_MAX 80

static const char *const nulls[] = { "", "~", "null", "Null", "NULL", NULL };
static const char *const trues[] = { "true", "True", "TRUE", "yes", "Yes", "YES",
				     "on",   "On",   "ON",   "y",   "Y",   NULL };
static const char *const falses[] = { "false", "False", "FALSE", "no", "No", "NO",
				      "off",   "Off",	"OFF",	 "n",  "N",  NULL };

static bool is_one_of(const char *text, const char *const *words)
{
	for (; *words; words++) {
		if (text[0] == (*words)[0] && strcmp(text, *words) == 0)
			return true;
	}
	return false;
}

static bool only(const char *text, const char *characters)
{
	return *text && !text[strspn(text, characters)];
}

static bool parse_integer(const char *text, double *out)
{
	const char *digits = text + (*text == '-' || *text == '+');
	unsigned long long value;
	int base = digits[0] == '0' ? 8 : 10;
	char *end;

	if (digits[0] == '0' && digits[1] && strchr("xXoObB", digits[1])) {
		base = strchr("xX", digits[1]) ? 16 : strchr("oO", digits[1]) ? 8 : 2;
		digits += 2;
	}
	if (!only(digits, "0123456789abcdefABCDEF"))
		return false;

	errno = 0;
	value = strtoull(digits, &end, base);
	if (errno || *end)
		return false;
	*out = *text == '-' ? -(double)value : (double)value;
	return true;
}

static bool parse_number(const char *text, double *out)
{
	char plain[NUMBER_TEXT_MAX + 1] = "";
	size_t length = 0;
	char *end;

	if (!strchr("+-.0123456789", *text) || strlen(text) > NUMBER_TEXT_MAX)
		return false;
	for (; *text; text++) {
		if (*text != '_')
			plain[length++] = *text;
	}
	if (parse_integer(plain, out))
		return true;
	if (!only(plain, "+-.0123456789eE"))
		return false;
	*out = strtod(plain, &end);
	return !*end && isfinite(*out);
}

void yaml_resolve_scalar(cJSON *string)
{
	const char *text = string->valuestring;
	double number;

	if (is_one_of(text, nulls)) {
		string->type = cJSON_NULL;
	} else if (is_one_of(text, trues)) {
		string->type = cJSON_True;
	} else if (is_one_of(text, falses)) {
		string->type = cJSON_False;
	} else if (parse_number(text, &number)) {
		string->type = cJSON_Number;
		string->valuedouble = number;
	} else {
		return;
	}
	free(take(string->valuestring));
}
