/* What a pattern of DNS names means. Names here are in lower case, and have no final dot. */
#pragma once

#include "lib/kube/objects/objects.h"
#include "weft/names.h"

/* A pattern in the one form to which both dialects come down. */
struct name_glob {
	enum {
		GLOB_WHOLE, /* `rest` matches the whole name */
		GLOB_BELOW, /* one or more labels and a dot come before `rest` */
		GLOB_EVERY, /* every name; `rest` is empty */
	} kind;
	const char *rest; /* in which a star is any run of characters but the dot */
};

struct name_glob name_glob_of(const struct kube_name_pattern *pattern);

/* This does not use the automaton, so the tests can check each by the other. */
bool name_patterns_match(const struct kube_name_pattern *patterns, size_t count, const char *name);

/* Brings a name as people write it into the form above. False if no pattern could match it. */
bool name_normalize(char out[NAME_TEXT_MAX + 1], const char *text);
