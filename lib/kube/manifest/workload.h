/* The kinds that make pods from a template, and the pods that their controllers would make. */
#pragma once

#include "lib/base/json.h"

/* Of a larger StatefulSet, only this many pods are made. */
#define WORKLOAD_PODS_MAX 1000

#define JOB_NAME_LABEL "batch.kubernetes.io/job-name"

enum workload_kind {
	WORKLOAD_DEPLOYMENT,
	WORKLOAD_STATEFUL_SET,
	WORKLOAD_DAEMON_SET,
	WORKLOAD_REPLICA_SET,
	WORKLOAD_REPLICATION_CONTROLLER,
	WORKLOAD_JOB,
	WORKLOAD_CRON_JOB,
	WORKLOAD_KIND_COUNT,
};

struct workload_kind_info {
	const char *name;
	const char *api_version;
	const char *resource;
	const char *short_name;
};

extern const struct workload_kind_info workload_kinds[WORKLOAD_KIND_COUNT];

/* Takes any of kubectl's names for a kind, such as "deploy". Returns the kind, or -1. */
int workload_kind_named(const char *word);

/* How many pods differ in their labels: each of a StatefulSet or an indexed Job, and else one. */
size_t workload_pod_count(enum workload_kind kind, const cJSON *workload);

/*
 * Makes one of them as a Pod object, with every label that its controllers would add. Hashes and
 * uids are made up. A StatefulSet's pods have their real names, and a pod that stands for all of a
 * workload's has the workload's name. Returns NULL without memory.
 */
cJSON *workload_make_pod(enum workload_kind kind, const cJSON *workload, size_t index);

/* Whether a controller sets this label, with a value that differs between pods or releases. */
bool label_is_from_controller(const char *key);
