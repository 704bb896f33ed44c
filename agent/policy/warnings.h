/* Tells the operator about policies that are not enforced as they were written. */
#pragma once

#include "agent/core/agent.h"
#include "lib/http/metrics.h"
#include "lib/policy/select.h"

/* Logs, and raises Events, about a policy or a Namespace that is new or has changed. */
void warnings_check(const struct agent *agent, const struct policy_settings *settings,
		    const struct kube_object *object);

void warnings_status(const struct store *store, const struct policy_settings *settings,
		     struct status *status);
void warnings_metrics(const struct store *store, const struct policy_settings *settings,
		      struct metrics *metrics);
