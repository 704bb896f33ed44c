/* What the replies of ARM and of the token services mean. Nothing here has effects. */
#pragma once

#include "lib/base/json.h"

enum arm_fault {
	ARM_OK,
	ARM_BUSY, /* throttled, or another writer came first: only a matter of time */
	ARM_DENIED,
	ARM_SUBNET_FULL,
	ARM_LIMIT,
	ARM_NO_NIC,
	ARM_FAILED,
	ARM_FAULT_COUNT,
};

/* For an HTTP status of 400 or more, or for a failed operation's body with status 200. */
enum arm_fault reply_fault(int status, const cJSON *body, struct parse_error *why);

enum operation_state {
	OPERATION_RUNNING,
	OPERATION_SUCCEEDED,
	OPERATION_FAILED,
};

enum operation_state reply_operation(const cJSON *body);

/* Borrowed from the body. NULL if it has no usable token. */
const char *reply_token(const cJSON *body, unsigned int *lifetime_s);
