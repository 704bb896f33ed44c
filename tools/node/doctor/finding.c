/* The list of findings that every check adds to. */
#include <stdarg.h>

#include "tools/node/doctor/doctor.h"

void finding_add(cJSON *findings, const char *result, const char *check, const char *remedy,
		 const char *format, ...)
{
	cJSON *finding = cJSON_CreateObject();
	char message[LOG_MESSAGE_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	cJSON_AddStringToObject(finding, "name", check);
	cJSON_AddStringToObject(finding, "result", result);
	cJSON_AddStringToObject(finding, "message", message);
	if (remedy)
		cJSON_AddStringToObject(finding, "remedy", remedy);
	cJSON_AddItemToArray(findings, finding);
}
