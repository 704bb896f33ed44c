/* YAML and JSON text. Whatever is read must be within the limits of JSON too. */
#include "lib/config/yaml.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(cJSON_Delete) cJSON *again = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *printed = NULL;
	struct parse_error error = {};

	if (yaml_parse(&json, (const char *)data, size, &error)) {
		assert(*error.message);
		fuzz_check_printable(error.message);
		return 0;
	}
	printed = cJSON_PrintUnformatted(json);
	if (json_parse(&again, printed, strlen(printed), &error))
		abort();
	assert(cJSON_GetArraySize(json) == cJSON_GetArraySize(again));
	return 0;
}
