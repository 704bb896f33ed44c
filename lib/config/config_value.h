/* Checks one setting against its key's type, whether it came as text or from a file. */
#pragma once

#include "lib/base/json.h"
#include "lib/config/config.h"

/* A checked value. json is its normal form, from which the other members are derived. */
struct config_value {
	cJSON *json;
	int64_t number; /* a bool, an int, a duration in ms, or the position of a choice */
	void *items;	/* prefixes, or pointers to the strings in json */
	size_t count;
};

/* Each returns 0, or a negative errno and the cause. NULL text is the type's empty value. */
int config_value_from_text(struct config_value *out, const struct config_key *key, const char *text,
			   struct parse_error *error);
int config_value_from_json(struct config_value *out, const struct config_key *key,
			   const cJSON *json, struct parse_error *error);
void config_value_clear(struct config_value *value);

/* What the key takes: "a duration", "overlay or vnet". Returns out. */
char *config_describe_type(char *out, size_t size, const struct config_key *key);
