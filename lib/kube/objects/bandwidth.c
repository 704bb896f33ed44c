#include "lib/kube/objects/bandwidth.h"

#include <errno.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/base/util.h"

#define DIGITS "0123456789"
#define QUANTITY_SIZE 64
#define EXPONENT_MAX 99

static int parse_suffix(const char *suffix, double *out)
{
	static const struct {
		const char *suffix;
		double factor;
	} factors[] = {
		{ "", 1 },	  { "n", 1e-9 },    { "u", 1e-6 },    { "m", 1e-3 },
		{ "k", 1e3 },	  { "M", 1e6 },	    { "G", 1e9 },     { "T", 1e12 },
		{ "P", 1e15 },	  { "E", 1e18 },    { "Ki", 0x1p10 }, { "Mi", 0x1p20 },
		{ "Gi", 0x1p30 }, { "Ti", 0x1p40 }, { "Pi", 0x1p50 }, { "Ei", 0x1p60 },
	};
	int64_t exponent;

	for (size_t i = 0; i < ARRAY_SIZE(factors); i++) {
		if (strcmp(suffix, factors[i].suffix) == 0) {
			*out = factors[i].factor;
			return 0;
		}
	}
	if ((suffix[0] != 'e' && suffix[0] != 'E') ||
	    text_parse_int(suffix + 1 + (suffix[1] == '+'), -EXPONENT_MAX, EXPONENT_MAX, &exponent))
		return -EINVAL;
	for (*out = 1; exponent; exponent += exponent < 0 ? 1 : -1)
		*out *= exponent < 0 ? 0.1 : 10;
	return 0;
}

/* A double holds every whole number of the range exactly. */
int kube_bandwidth_parse(const char *text, uint64_t *out)
{
	size_t sign = text[0] == '+' || text[0] == '-';
	size_t whole = strspn(text + sign, DIGITS);
	size_t point = text[sign + whole] == '.';
	size_t fraction = strspn(text + sign + whole + point, DIGITS);
	size_t length = sign + whole + point + fraction;
	char number[QUANTITY_SIZE] = {};
	double value;

	if (whole + fraction == 0 || length >= sizeof(number) ||
	    parse_suffix(text + length, &value))
		return -EINVAL;
	memcpy(number, text, length);
	value = value * strtod(number, NULL) + 0.5;
	if (value < KUBE_BANDWIDTH_MIN || value >= KUBE_BANDWIDTH_MAX + 1)
		return -ERANGE;
	*out = (uint64_t)value;
	return 0;
}
