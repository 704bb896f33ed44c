/* What the files of the YAML reader share. */
#pragma once

#include "lib/config/yaml.h"

struct yaml_source {
	const char *text; /* what is left, until libyaml has started */
	const char *end;
	unsigned int line; /* of `text` */
	struct parse_error *error;
};

/* As yaml_reader_next(), but returns 0 if the next document is not strict JSON. */
int yaml_next_json(struct yaml_source *source, cJSON **out);

/* Of equal keys the first stays. Among the first `written` members, equal keys are an error. */
int yaml_settle_keys(cJSON *mapping, size_t written, struct parse_error *error);

/* Null, a boolean, a number or a string, by YAML 1.1 as Kubernetes applies it. */
cJSON *yaml_resolve_scalar(const char *text);
