/* The list of findings that every check adds to. */
#include <stdarg.h>
#include <string.h>

#include "tools/cli/doctor/report.h"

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

static bool is_failure(const cJSON *finding)
{
	return strcmp(json_string(finding, "result", ""), "failed") == 0;
}

size_t findings_count_failures(const cJSON *findings)
{
	const cJSON *finding;
	size_t count = 0;

	cJSON_ArrayForEach(finding, findings)
		count += is_failure(finding);
	return count;
}

void findings_print(const cJSON *findings, bool only_failures)
{
	const cJSON *finding;

	cJSON_ArrayForEach(finding, findings) {
		if (only_failures && !is_failure(finding))
			continue;
		cli_print_line("%-8s %-11s %s",
			       is_failure(finding) ? "FAILED" : json_string(finding, "result", ""),
			       json_string(finding, "name", ""),
			       json_string(finding, "message", ""));
		if (*json_string(finding, "remedy", ""))
			cli_print_line("%-20s %s", "", json_string(finding, "remedy", ""));
	}
}

void findings_print_report(const cJSON *findings)
{
	size_t failures = findings_count_failures(findings);

	findings_print(findings, false);
	if (failures)
		printf("\n%zu of %d checks failed.\n", failures, cJSON_GetArraySize(findings));
	else
		puts("\nNo check failed.");
}
