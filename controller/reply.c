/* What the replies of ARM and of the token services mean. */
#include "controller/reply.h"

#include <string.h>

#include "lib/base/text.h"

#define LIFETIME_MAX_S (7 * 24 * 3600)

static const struct {
	const char *code;
	enum arm_fault fault;
} codes[] = {
	{ "SubnetIsFull", ARM_SUBNET_FULL },
	{ "AuthorizationFailed", ARM_DENIED },
	{ "LinkedAuthorizationFailed", ARM_DENIED },
	{ "DenyAssignmentAuthorizationFailed", ARM_DENIED },
	{ "ScopeLocked", ARM_DENIED },
	{ "PreconditionFailed", ARM_BUSY },
	{ "AnotherOperationInProgress", ARM_BUSY },
	{ "OperationPreempted", ARM_BUSY },
	{ "CanceledAndSupersededDueToAnotherOperation", ARM_BUSY },
	{ "RetryableError", ARM_BUSY },
};

/* The compute provider wraps the network provider's errors in its own. */
static const cJSON *find_known(const cJSON *error, enum arm_fault *fault)
{
	const cJSON *details = json_get(error, "details");
	const cJSON *detail;

	cJSON_ArrayForEach(detail, details) {
		const cJSON *known = find_known(detail, fault);

		if (known)
			return known;
	}
	for (size_t i = 0; i < ARRAY_SIZE(codes); i++) {
		if (strcmp(json_string(error, "code", ""), codes[i].code) == 0) {
			*fault = codes[i].fault;
			return error;
		}
	}
	return NULL;
}

enum arm_fault reply_fault(int status, const cJSON *body, struct parse_error *why)
{
	const cJSON *error = json_get(body, "error");
	enum arm_fault fault = ARM_FAILED;

	if (status == 429 || status == 412 ||
	    strcmp(json_string(body, "status", ""), "Canceled") == 0)
		fault = ARM_BUSY;
	else if (status == 403)
		fault = ARM_DENIED;
	error = find_known(error, &fault) ?: error;

	if (error && cJSON_IsString(error))
		parse_fail(why, 0, 0, "%.60s: %s", error->valuestring,
			   json_string(body, "error_description", ""));
	else if (*json_string(error, "code", ""))
		parse_fail(why, 0, 0, "%.60s: %s", json_string(error, "code", ""),
			   json_string(error, "message", ""));
	else
		parse_fail(why, 0, 0, "HTTP %d with no reason", status);
	return fault;
}

enum operation_state reply_operation(const cJSON *body)
{
	const char *status = json_string(body, "status", "");

	if (strcasecmp(status, "Succeeded") == 0)
		return OPERATION_SUCCEEDED;
	if (strcasecmp(status, "Failed") == 0 || strcasecmp(status, "Canceled") == 0)
		return OPERATION_FAILED;
	return OPERATION_RUNNING;
}

/* IMDS gives the lifetime as a string, and Entra ID as a number. */
const char *reply_token(const cJSON *body, unsigned int *lifetime_s)
{
	const char *token = json_string(body, "access_token", "");
	double seconds = json_number(body, "expires_in", 0);
	int64_t written;

	if (text_parse_int(json_string(body, "expires_in", ""), 1, INT32_MAX, &written) == 0)
		seconds = (double)written;
	if (!*token || strpbrk(token, " \t\r\n") || !(seconds >= 1))
		return NULL;
	*lifetime_s = seconds < LIFETIME_MAX_S ? (unsigned int)seconds : LIFETIME_MAX_S;
	return token;
}
