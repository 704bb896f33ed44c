#include "lib/config/config.h"

#include <errno.h>
#include <string.h>

#include "lib/base/array.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/config/config_value.h"
#include "lib/config/yaml.h"

#define CONFIG_FILE_MAX (1 << 20)
#define KEY_NAME_MAX 256

struct setting {
	const struct config_key *key;
	struct config_value value;
	bool is_set;
	unsigned int line; /* in the file being loaded; 0 if it has not named this key */
};

/* The settings are in order of name. */
struct config {
	struct setting *settings;
	size_t count;
};

int config_new(struct config **out)
{
	*out = calloc(1, sizeof(**out));
	return *out ? 0 : fail_errno(-ENOMEM, "cannot hold the settings");
}

void config_free(struct config *config)
{
	if (!config)
		return;
	for (size_t i = 0; i < config->count; i++)
		config_value_clear(&config->settings[i].value);
	free(config->settings);
	free(config);
}

static struct setting *find(const struct config *config, const char *name)
{
	for (size_t i = 0; i < config->count; i++)
		if (strcmp(config->settings[i].key->name, name) == 0)
			return &config->settings[i];
	return NULL;
}

static int declare(struct config *config, const struct config_key *key)
{
	struct setting *setting;
	struct parse_error error;
	int err;

	if (find(config, key->name))
		return fail(-EEXIST, "the key %s is declared twice", key->name);
	setting = array_push(config->settings, config->count, { .key = key });
	if (!setting)
		return fail_errno(-ENOMEM, "cannot hold the settings");

	err = config_value_from_text(&setting->value, key, key->fallback, &error);
	return err ? fail(err, "the default of %s: %s", key->name, error.message) : 0;
}

static int compare_settings(const void *left, const void *right)
{
	const struct setting *a = left, *b = right;

	return strcmp(a->key->name, b->key->name);
}

int config_declare(struct config *config, const struct config_key *keys)
{
	int err = 0;

	for (; keys && keys->name && !err; keys++)
		err = declare(config, keys);
	array_sort(config->settings, config->count, compare_settings);
	return err;
}

/* The first key under "name.", or NULL. */
static const char *first_in_section(const struct config *config, const char *name)
{
	size_t length = strlen(name);

	for (size_t i = 0; i < config->count; i++) {
		const char *key = config->settings[i].key->name;

		if (strncmp(key, name, length) == 0 && key[length] == '.')
			return key;
	}
	return NULL;
}

static int unknown_key(const struct config *config, const char *where, const char *name)
{
	struct nearest nearest = { .word = name };
	const char *member = first_in_section(config, name);

	if (member)
		return fail(-ENOENT, "%s%s is a section, with keys such as %s", where, name,
			    member);

	for (size_t i = 0; i < config->count; i++)
		nearest_offer(&nearest, config->settings[i].key->name);
	if (nearest.best)
		return fail(-ENOENT, "%sunknown key \"%s\"; did you mean %s?", where, name,
			    nearest.best);
	return fail(-ENOENT, "%sunknown key \"%s\"; weftd --print-config lists them all", where,
		    name);
}

static void replace(struct setting *setting, const struct config_value *value)
{
	config_value_clear(&setting->value);
	setting->value = *value;
	setting->is_set = true;
}

int config_set(struct config *config, const char *name, const char *text)
{
	struct setting *setting = find(config, name);
	struct config_value value;
	struct parse_error error;
	int err;

	if (!setting)
		return unknown_key(config, "", name);

	err = config_value_from_text(&value, setting->key, text, &error);
	if (err)
		return fail(err, "%s: %s", name, error.message);
	replace(setting, &value);
	return 0;
}

int config_assign(struct config *config, const char *assignment)
{
	const char *equals = strchr(assignment, '=');
	char name[KEY_NAME_MAX];

	if (!equals)
		return fail(-EINVAL, "--set %s: expected KEY=VALUE", assignment);
	snprintf(name, sizeof(name), "%.*s", (int)(equals - assignment), assignment);
	return config_set(config, name, equals + 1);
}

static int load_value(struct setting *setting, const char *where, const cJSON *json)
{
	struct config_value value;
	struct parse_error error;
	int err;

	if (setting->line)
		return fail(-EINVAL, "%s%s is already set on line %u", where, setting->key->name,
			    setting->line);

	err = config_value_from_json(&value, setting->key, json, &error);
	if (err)
		return fail(err, "%s%s: %s", where, setting->key->name, error.message);
	replace(setting, &value);
	setting->is_set = !cJSON_IsNull(json);
	setting->line = yaml_line(json);
	return 0;
}

static int load_section(struct config *config, const char *path, const char *section,
			const cJSON *mapping)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, mapping) {
		char name[KEY_NAME_MAX], where[KEY_NAME_MAX];
		struct setting *setting;
		bool is_section;
		int err = 0;

		snprintf(name, sizeof(name), "%s%s%s", section, *section ? "." : "", item->string);
		snprintf(where, sizeof(where), "%.200s:%u: ", path, yaml_line(item));
		setting = find(config, name);
		is_section = first_in_section(config, name);

		/* Descend into a mistyped section too: a whole key gets a better suggestion. */
		if (cJSON_IsObject(item) && (is_section || (!setting && item->child && !*section)))
			err = load_section(config, path, name, item);
		else if (setting)
			err = load_value(setting, where, item);
		else if (!is_section || !cJSON_IsNull(item))
			err = unknown_key(config, where, name);
		if (err)
			return err;
	}
	return 0;
}

int config_load_file(struct config *config, const char *path)
{
	AUTO(cJSON_Delete) cJSON *document = NULL;
	AUTO(free) char *text = NULL;
	struct parse_error error;
	size_t size;
	int err;

	err = file_read(path, CONFIG_FILE_MAX, &text, &size);
	if (err == -EFBIG)
		return fail(err, "%s: a config file may hold at most 1 MiB", path);
	if (err)
		return fail_errno(err, "cannot read %s", path);

	err = yaml_parse(&document, text, size, &error);
	if (err)
		return fail(err, "%s:%u: %s", path, error.line, error.message);
	if (!cJSON_IsObject(document))
		return fail(-EINVAL, "%s: expected keys and values, not %s", path,
			    json_type_name(document));

	for (size_t i = 0; i < config->count; i++)
		config->settings[i].line = 0;
	return load_section(config, path, "", document);
}

static const struct config_value *value_of(const struct config *config, const char *name,
					   enum config_type type)
{
	const struct setting *setting = find(config, name);

	if (setting && (setting->key->type == type ||
			(type == CONFIG_STRING && setting->key->type == CONFIG_ENUM)))
		return &setting->value;

	log_error("no key %s of this type is declared", name);
	abort();
}

bool config_bool(const struct config *config, const char *name)
{
	return value_of(config, name, CONFIG_BOOL)->number;
}

int64_t config_int(const struct config *config, const char *name)
{
	return value_of(config, name, CONFIG_INT)->number;
}

uint64_t config_duration_ms(const struct config *config, const char *name)
{
	return (uint64_t)value_of(config, name, CONFIG_DURATION)->number;
}

const char *config_string(const struct config *config, const char *name)
{
	return value_of(config, name, CONFIG_STRING)->json->valuestring;
}

int config_enum(const struct config *config, const char *name)
{
	return (int)value_of(config, name, CONFIG_ENUM)->number;
}

size_t config_prefixes(const struct config *config, const char *name, const struct ip_prefix **out)
{
	const struct config_value *value = value_of(config, name, CONFIG_PREFIXES);

	*out = value->items;
	return value->count;
}

size_t config_strings(const struct config *config, const char *name, const char *const **out)
{
	const struct config_value *value = value_of(config, name, CONFIG_STRINGS);

	*out = value->items;
	return value->count;
}

const cJSON *config_json(const struct config *config, const char *name)
{
	return value_of(config, name, CONFIG_JSON)->json;
}

bool config_is_set(const struct config *config, const char *name)
{
	const struct setting *setting = find(config, name);

	return setting && setting->is_set;
}

void config_print(const struct config *config, FILE *out)
{
	for (size_t i = 0; i < config->count; i++) {
		const struct setting *setting = &config->settings[i];
		const cJSON *json = setting->value.json;
		AUTO(free) char *value = json ? cJSON_PrintUnformatted(json) : NULL;
		char type[160];

		fprintf(out, "%s# %s\n# Takes %s.\n%s: %s\n", i ? "\n" : "",
			setting->key->help ?: "",
			config_describe_type(type, sizeof(type), setting->key), setting->key->name,
			value ?: "null");
	}
}

cJSON *config_to_json(const struct config *config)
{
	cJSON *object = cJSON_CreateObject();

	for (size_t i = 0; object && i < config->count; i++) {
		const struct setting *setting = &config->settings[i];
		const cJSON *json = setting->value.json;

		cJSON_AddItemToObject(object, setting->key->name,
				      json ? cJSON_Duplicate(json, true) : cJSON_CreateNull());
	}
	return object;
}
