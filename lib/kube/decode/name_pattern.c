/* DNS names and patterns of them, as policies write them. */
#include <ctype.h>
#include <string.h>

#include "lib/kube/decode/decoder.h"

#define PATTERN_MAX 255
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-_."

static bool is_well_formed(const char *text, enum kube_name_dialect dialect)
{
	const char *allowed = NAME_CHARACTERS "*";

	if (dialect == KUBE_NAMES_STANDARD) {
		allowed = NAME_CHARACTERS;
		text += strncmp(text, "*.", 2) == 0 ? 2 : 0;
	}
	return *text && !text[strspn(text, allowed)] && text[0] != '.' && !strstr(text, "..") &&
	       text[strlen(text) - 1] != '.';
}

bool decode_name_pattern(struct decoder *d, const cJSON *value, enum kube_name_dialect dialect,
			 struct kube_name_pattern *out)
{
	const char *given = decode_text_of(d, value);
	size_t length = strlen(given);
	char text[PATTERN_MAX + 1] = "";

	if (length && given[length - 1] == '.')
		length--;
	for (size_t i = 0; length <= PATTERN_MAX && i < length; i++)
		text[i] = (char)tolower((unsigned char)given[i]);
	if (!is_well_formed(text, dialect)) {
		decode_fail(d, value, "\"%.60s\" is not a DNS name, or a pattern such as %s", given,
			    "*.example.com");
		return false;
	}
	out->text = decode_intern(d, text);
	out->dialect = dialect;
	return true;
}
