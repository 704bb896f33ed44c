#include "lib/linux/failure_record.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/json.h"
#include "lib/base/text.h"

#define RECORD_NAME "failure.json"
#define RECORD_VERSION 1
#define RECORD_SIZE_MAX 65536

static const char *const retry_names[] = {
	[RETRY_ALWAYS] = "always",
	[RETRY_WHEN_ALONE] = "whenAlone",
	[RETRY_NEVER] = "never",
};

int failure_record_read(const char *path, struct failure_record *out)
{
	AUTO(cJSON_Delete) cJSON *json = NULL;
	AUTO(free) char *text = NULL;
	size_t size = 0;
	int err = file_read(path, RECORD_SIZE_MAX, &text, &size);

	if (err)
		return err;
	if (json_parse(&json, text, size, NULL) ||
	    json_number(json, "version", 0) != RECORD_VERSION)
		return -EBADMSG;
	snprintf(out->pod, sizeof(out->pod), "%s", json_string(json, "pod", ""));
	snprintf(out->cause, sizeof(out->cause), "%s", json_string(json, "cause", ""));
	out->retry = RETRY_ALWAYS;
	for (size_t i = 0; i < ARRAY_SIZE(retry_names); i++)
		if (strcmp(json_string(json, "retry", ""), retry_names[i]) == 0)
			out->retry = i;
	return 0;
}

int failure_record_load(const char *folder, struct failure_record *out)
{
	AUTO(free) char *path = text_printf("%s/" RECORD_NAME, folder);

	return path ? failure_record_read(path, out) : -ENOMEM;
}

int failure_record_save(const char *folder, const struct failure_record *record)
{
	AUTO(free) char *path = text_printf("%s/" RECORD_NAME, folder);
	AUTO(cJSON_Delete) cJSON *json = cJSON_CreateObject();
	AUTO(free) char *text = NULL;

	if (cJSON_AddNumberToObject(json, "version", RECORD_VERSION) &&
	    cJSON_AddStringToObject(json, "pod", record->pod) &&
	    cJSON_AddStringToObject(json, "cause", record->cause) &&
	    cJSON_AddStringToObject(json, "retry", retry_names[record->retry]))
		text = cJSON_PrintUnformatted(json);
	return path && text ? file_write_atomic(path, text, strlen(text), 0600) : -ENOMEM;
}

void failure_record_remove(const char *folder)
{
	AUTO(free) char *path = text_printf("%s/" RECORD_NAME, folder);

	if (path)
		unlink(path);
}
