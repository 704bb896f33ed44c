/* Writes a label selector for one workload that matches no other, and that outlasts a rollout. */
#pragma once

#include "lib/flow/aggregate/workloads.h"

/*
 * Returns 0 and a LabelSelector, which the caller frees. If there can be none, returns -ENOENT, and
 * sets *rival to a workload that cannot be kept out, or to NULL if no label lasts. Or -ENOMEM.
 */
int workload_selector(const struct workloads *workloads, const struct workload *workload,
		      cJSON **out, const struct workload **rival);
