#include "lib/policy/names/pattern.h"

#include <ctype.h>
#include <string.h>

#define LABEL_MAX 63

struct name_glob name_glob_of(const struct kube_name_pattern *pattern)
{
	const char *text = pattern->text;
	size_t stars = strspn(text, "*");

	if (!text[stars])
		return (struct name_glob){ GLOB_EVERY, "" };
	if (text[stars] == '.' && stars > (pattern->dialect == KUBE_NAMES_CILIUM))
		return (struct name_glob){ GLOB_BELOW, text + stars + 1 };
	return (struct name_glob){ GLOB_WHOLE, text };
}

/* No star spans a dot, so after a mismatch it is enough to let the latest one take more. */
static bool glob_matches(const char *glob, const char *name)
{
	const char *star = NULL, *taken = NULL;

	while (*name) {
		if (*glob == '*') {
			star = ++glob;
			taken = name;
		} else if (*glob == *name) {
			glob++;
			name++;
		} else if (star && *taken != '.') {
			glob = star;
			name = ++taken;
		} else {
			return false;
		}
	}
	return !glob[strspn(glob, "*")];
}

static bool pattern_matches(const struct kube_name_pattern *pattern, const char *name)
{
	struct name_glob glob = name_glob_of(pattern);

	if (glob.kind != GLOB_BELOW)
		return glob.kind == GLOB_EVERY || glob_matches(glob.rest, name);
	for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
		if (glob_matches(glob.rest, dot + 1))
			return true;
	}
	return false;
}

bool name_patterns_match(const struct kube_name_pattern *patterns, size_t count, const char *name)
{
	for (const char *at = name; *at; at++) {
		if (!name_symbol(*at))
			return false;
	}
	for (size_t i = 0; i < count; i++) {
		if (pattern_matches(&patterns[i], name))
			return true;
	}
	return false;
}

bool name_normalize(char out[NAME_TEXT_MAX + 1], const char *text)
{
	size_t size = strlen(text), label = 0;

	size -= size && text[size - 1] == '.';
	if (size > NAME_TEXT_MAX)
		return false;
	for (size_t i = 0; i < size; i++) {
		out[i] = tolower((unsigned char)text[i]);
		if (!name_symbol(out[i]) || (out[i] == '.' ? !label : label == LABEL_MAX))
			return false;
		label = out[i] == '.' ? 0 : label + 1;
	}
	out[size] = '\0';
	return label;
}
