/* Calls to Azure Resource Manager, with a token that is kept fresh. */
#pragma once

#include "lib/config/config.h"
#include "controller/reply.h"
#include "lib/http/fetch.h"

extern const struct config_key arm_keys[];

struct arm;

/* Contacts nobody. Logs. */
int arm_open(struct arm **out, struct event_base *base, const struct config *config);
void arm_close(struct arm *arm);

/* Whether there is a token now. Starts to get one when that is due, so call it often. */
bool arm_ready(struct arm *arm);

/* Why the last attempt to get a token failed, or "". */
const char *arm_token_failure(const struct arm *arm);

/* ARM refused the token, or it may predate a role assignment. */
void arm_renew_token(struct arm *arm);

/*
 * `target` is a path, or a URL that ARM gave. -EPERM for a URL elsewhere, which gets no token.
 * `etag` and `body` may be NULL.
 */
int arm_start(struct arm *arm, const char *method, const char *target, const char *etag,
	      const cJSON *body, void (*on_done)(void *, const struct fetch_result *),
	      void *context, struct fetch **out);
