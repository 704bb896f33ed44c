/* Says what the weft.io/audit annotations in the cluster do. */
#pragma once

#include "agent/core/agent.h"
#include "lib/policy/select.h"

/* Why the annotation of a Namespace or a policy has no effect. NULL if it has, or there is none. */
const char *audit_why_ignored(const struct policy_settings *settings,
			      const struct kube_object *object);

/* An ignored annotation is a problem, and an honoured one is a note. */
void audit_report(const struct store *store, const struct policy_settings *settings,
		  struct status *status);
