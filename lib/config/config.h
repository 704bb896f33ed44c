/*
 * The agent's settings: each module's typed keys, set by one YAML or JSON file and then by --set.
 * In the file "policy.reject: true" and "policy: {reject: true}" mean the same. Values are checked
 * as they are set, so reading one cannot fail.
 */
#pragma once

#include <cjson/cJSON.h>
#include <stdio.h>

#include "lib/base/addr.h"
#include "lib/base/util.h"

enum config_type {
	CONFIG_BOOL,
	CONFIG_INT,
	CONFIG_STRING,
	CONFIG_ENUM,
	CONFIG_DURATION, /* "250ms", "1h30m" */
	CONFIG_PREFIXES, /* a list, or text with commas */
	CONFIG_STRINGS,	 /* likewise */
	CONFIG_JSON,	 /* any value, which its module checks */
};

/* A table of these ends with {}. */
struct config_key {
	const char *name;
	enum config_type type;
	const char *fallback; /* the default, written as for --set; NULL for false, 0 or empty */
	const char *help;
	int64_t min, max; /* of an int, or a duration in ms; both 0 for any that is not negative */
	const char *const *choices; /* of an enum, ending with NULL */

	/* Nodes lose traffic while they disagree on it, so `weftd --check` refuses a change. */
	bool cluster_wide;
};

#define CONFIG_CHOICES(...) ((const char *const[]){ __VA_ARGS__, NULL })

struct config;

/* These return 0, or log the cause and return a negative errno. */
int config_new(struct config **out);
void config_free(struct config *config);
DEFINE_AUTO(struct config *, config_free)

/* The table must outlive the config. */
int config_declare(struct config *config, const struct config_key *keys);
int config_load_file(struct config *config, const char *path);
int config_set(struct config *config, const char *name, const char *text);

/* "KEY=VALUE" */
int config_assign(struct config *config, const char *assignment);

/* A name that was not declared, or has another type, is a programmer's mistake and aborts. */
bool config_bool(const struct config *config, const char *name);
int64_t config_int(const struct config *config, const char *name);
uint64_t config_duration_ms(const struct config *config, const char *name);

/* Of a string or an enum. Never NULL. */
const char *config_string(const struct config *config, const char *name);

/* The position among the key's choices. */
int config_enum(const struct config *config, const char *name);

/* These return the count. The lists belong to the config. */
size_t config_prefixes(const struct config *config, const char *name, const struct ip_prefix **out);
size_t config_strings(const struct config *config, const char *name, const char *const **out);

/* NULL if it has no value. */
const cJSON *config_json(const struct config *config, const char *name);

/* Whether the file or --set named it. */
bool config_is_set(const struct config *config, const char *name);

/* Every key with its help, type and value, as a config file. */
void config_print(const struct config *config, FILE *out);

/* An object of every key and its value. The caller frees it. */
cJSON *config_to_json(const struct config *config);
