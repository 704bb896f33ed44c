#include "lib/config/config_value.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/config/yaml.h"

#define LIST_SEPARATORS ", \t\r\n"

void config_value_clear(struct config_value *value)
{
	cJSON_Delete(value->json);
	free(value->items);
	*value = (struct config_value){};
}

static bool has_range(const struct config_key *key)
{
	return key->min || key->max;
}

static void describe_choices(char *out, size_t size, const char *const *choices)
{
	snprintf(out, size, "%s", choices[0]);
	for (size_t i = 1; choices[i]; i++)
		text_append(out, size, "%s%s", choices[i + 1] ? ", " : " or ", choices[i]);
}

char *config_describe_type(char *out, size_t size, const struct config_key *key)
{
	static const char *const names[] = {
		[CONFIG_BOOL] = "true or false",
		[CONFIG_INT] = "a whole number",
		[CONFIG_STRING] = "text",
		[CONFIG_DURATION] = "a duration",
		[CONFIG_PREFIXES] = "a list of CIDRs",
		[CONFIG_STRINGS] = "a list",
		[CONFIG_JSON] = "YAML",
	};
	char min[DURATION_TEXT_SIZE], max[DURATION_TEXT_SIZE];

	if (key->type == CONFIG_ENUM)
		describe_choices(out, size, key->choices);
	else if (key->type == CONFIG_INT && has_range(key))
		snprintf(out, size, "a whole number from %" PRId64 " to %" PRId64, key->min,
			 key->max);
	else if (key->type == CONFIG_DURATION && has_range(key))
		snprintf(out, size, "a duration from %s to %s",
			 text_format_duration(min, (uint64_t)key->min),
			 text_format_duration(max, (uint64_t)key->max));
	else
		snprintf(out, size, "%s", names[key->type]);
	return out;
}

static int refuse(const struct config_key *key, const char *found, struct parse_error *error)
{
	char type[160];

	return parse_fail(error, -EINVAL, 0, "expected %s%s, not %s",
			  config_describe_type(type, sizeof(type), key),
			  key->type == CONFIG_DURATION ? " (written like 30s)" : "", found);
}

static int parse_number(const struct config_key *key, const char *text, int64_t *out)
{
	int64_t max = has_range(key) ? key->max : INT64_MAX;
	uint64_t ms;

	switch (key->type) {
	case CONFIG_BOOL:
		*out = strcasecmp(text, "true") == 0;
		return *out || strcasecmp(text, "false") == 0 ? 0 : -EINVAL;
	case CONFIG_INT:
		return text_parse_int(text, key->min, max, out);
	case CONFIG_DURATION:
		if (text_parse_duration(text, &ms) || ms < (uint64_t)key->min || ms > (uint64_t)max)
			return -EINVAL;
		*out = (int64_t)ms;
		return 0;
	case CONFIG_ENUM:
		for (*out = 0; key->choices[*out]; ++*out)
			if (strcmp(key->choices[*out], text) == 0)
				return 0;
		return -EINVAL;
	default:
		return 0;
	}
}

static int set_scalar(struct config_value *out, const struct config_key *key, const char *text,
		      struct parse_error *error)
{
	struct config_value value = {};
	char quoted[80];

	if (text && parse_number(key, text, &value.number)) {
		snprintf(quoted, sizeof(quoted), "\"%.64s\"", text);
		return refuse(key, quoted, error);
	}

	if (key->type == CONFIG_BOOL)
		value.json = cJSON_CreateBool(value.number != 0);
	else if (key->type == CONFIG_INT)
		value.json = cJSON_CreateNumber((double)value.number);
	else if (key->type == CONFIG_ENUM)
		value.json = cJSON_CreateString(key->choices[value.number]);
	else
		value.json = cJSON_CreateString(text ?: key->type == CONFIG_DURATION ? "0" : "");
	if (!value.json)
		return parse_fail(error, -ENOMEM, 0, "out of memory");

	*out = value;
	return 0;
}

static int set_list(struct config_value *out, const struct config_key *key, const cJSON *list,
		    struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *json = cJSON_Duplicate(list, true);
	AUTO(free) void *items = calloc(cJSON_GetArraySize(list) + 1, sizeof(struct ip_prefix));
	const cJSON *item;
	size_t count = 0;

	if (!json || !items)
		return parse_fail(error, -ENOMEM, 0, "out of memory");

	cJSON_ArrayForEach(item, json) {
		if (!cJSON_IsString(item))
			return parse_fail(error, -EINVAL, 0, "item %zu is %s, not text", count + 1,
					  json_type_name(item));
		if (key->type == CONFIG_STRINGS)
			((const char **)items)[count] = item->valuestring;
		else if (prefix_parse(item->valuestring, (struct ip_prefix *)items + count))
			return parse_fail(error, -EINVAL, 0,
					  "\"%.64s\" is not a CIDR such as 10.244.0.0/16",
					  item->valuestring);
		count++;
	}

	*out = (struct config_value){ .json = take(json), .items = take(items), .count = count };
	return 0;
}

static cJSON *split_list(const char *text)
{
	AUTO(cJSON_Delete) cJSON *list = cJSON_CreateArray();
	AUTO(free) char *copy = strdup(text ?: "");
	char *rest = copy;

	if (!list || !copy)
		return NULL;
	for (const char *word; (word = strsep(&rest, LIST_SEPARATORS));)
		if (*word && !cJSON_AddItemToArray(list, cJSON_CreateString(word)))
			return NULL;
	return take(list);
}

static bool is_list(const struct config_key *key)
{
	return key->type == CONFIG_PREFIXES || key->type == CONFIG_STRINGS;
}

int config_value_from_text(struct config_value *out, const struct config_key *key, const char *text,
			   struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	int err;

	if (key->type == CONFIG_JSON && (!text || !*text)) {
		*out = (struct config_value){};
		return 0;
	}
	if (key->type != CONFIG_JSON && !is_list(key))
		return set_scalar(out, key, text, error);

	if (key->type == CONFIG_JSON || (text && text[0] == '[')) {
		err = yaml_parse(&json, text, strlen(text), error);
		if (err)
			return err;
	} else {
		json = split_list(text);
	}

	if (is_list(key))
		return set_list(out, key, json, error);
	*out = (struct config_value){ .json = take(json) };
	return 0;
}

/* YAML reads a bare on or off as a boolean, and either may be one of the choices. */
static const char *boolean_text(const struct config_key *key, bool value)
{
	const char *word = value ? "on" : "off";
	int64_t position;

	if (key->type == CONFIG_ENUM && parse_number(key, word, &position) == 0)
		return word;
	return value ? "true" : "false";
}

int config_value_from_json(struct config_value *out, const struct config_key *key,
			   const cJSON *json, struct parse_error *error)
{
	char number[32];

	if (cJSON_IsNull(json))
		return config_value_from_text(out, key, key->fallback, error);

	if (key->type == CONFIG_JSON) {
		*out = (struct config_value){ .json = cJSON_Duplicate(json, true) };
		return out->json ? 0 : parse_fail(error, -ENOMEM, 0, "out of memory");
	}
	if (cJSON_IsString(json))
		return config_value_from_text(out, key, json->valuestring, error);
	if (cJSON_IsArray(json) && is_list(key))
		return set_list(out, key, json, error);
	if (cJSON_IsBool(json) && (key->type == CONFIG_BOOL || key->type == CONFIG_ENUM))
		return set_scalar(out, key, boolean_text(key, cJSON_IsTrue(json)), error);
	if (!cJSON_IsNumber(json) || is_list(key))
		return refuse(key, json_type_name(json), error);

	snprintf(number, sizeof(number), "%.17g", json->valuedouble);
	return set_scalar(out, key, number, error);
}
