#include "lib/kube/manifest/workload.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#define NAME_SIZE 300
#define ORDINAL_MAX 1e9

/* No selector that was written for a real value matches this one. */
#define MADE_UP "generated"

const struct workload_kind_info workload_kinds[WORKLOAD_KIND_COUNT] = {
	[WORKLOAD_DEPLOYMENT] = { "Deployment", "apps/v1", "deployments", "deploy" },
	[WORKLOAD_STATEFUL_SET] = { "StatefulSet", "apps/v1", "statefulsets", "sts" },
	[WORKLOAD_DAEMON_SET] = { "DaemonSet", "apps/v1", "daemonsets", "ds" },
	[WORKLOAD_REPLICA_SET] = { "ReplicaSet", "apps/v1", "replicasets", "rs" },
	[WORKLOAD_REPLICATION_CONTROLLER] = { "ReplicationController", "v1",
					      "replicationcontrollers", "rc" },
	[WORKLOAD_JOB] = { "Job", "batch/v1", "jobs", "job" },
	[WORKLOAD_CRON_JOB] = { "CronJob", "batch/v1", "cronjobs", "cj" },
};

/* What adds a label. Any one workload has several of these. */
enum label_source {
	BY_DEPLOYMENT = 1 << WORKLOAD_DEPLOYMENT,
	BY_STATEFUL_SET = 1 << WORKLOAD_STATEFUL_SET,
	BY_DAEMON_SET = 1 << WORKLOAD_DAEMON_SET,
	BY_JOB_SELECTOR = 1 << WORKLOAD_KIND_COUNT,
	BY_JOB_INDEX = 2 << WORKLOAD_KIND_COUNT,
};

enum label_value {
	VALUE_MADE_UP,
	VALUE_NAME,
	VALUE_INDEX,
	VALUE_COUNT,
};

static const struct {
	const char *key;
	unsigned int sources;
	enum label_value value;
} controller_labels[] = {
	{ "pod-template-hash", BY_DEPLOYMENT, VALUE_MADE_UP },
	{ "controller-revision-hash", BY_STATEFUL_SET | BY_DAEMON_SET, VALUE_MADE_UP },
	{ "pod-template-generation", BY_DAEMON_SET, VALUE_MADE_UP },
	{ "statefulset.kubernetes.io/pod-name", BY_STATEFUL_SET, VALUE_NAME },
	{ "apps.kubernetes.io/pod-index", BY_STATEFUL_SET, VALUE_INDEX },
	{ JOB_NAME_LABEL, BY_JOB_SELECTOR, VALUE_NAME },
	{ "job-name", BY_JOB_SELECTOR, VALUE_NAME },
	{ "batch.kubernetes.io/controller-uid", BY_JOB_SELECTOR, VALUE_MADE_UP },
	{ "controller-uid", BY_JOB_SELECTOR, VALUE_MADE_UP },
	{ "batch.kubernetes.io/job-completion-index", BY_JOB_INDEX, VALUE_INDEX },
	{ "rollouts-pod-template-hash", 0, VALUE_MADE_UP }, /* Argo Rollouts */
};

int workload_kind_named(const char *word)
{
	for (int kind = 0; kind < WORKLOAD_KIND_COUNT; kind++) {
		const struct workload_kind_info *info = &workload_kinds[kind];

		if (strcasecmp(word, info->name) == 0 || strcmp(word, info->resource) == 0 ||
		    strcmp(word, info->short_name) == 0)
			return kind;
	}
	return -1;
}

bool label_is_from_controller(const char *key)
{
	for (size_t i = 0; i < ARRAY_SIZE(controller_labels); i++) {
		if (strcmp(key, controller_labels[i].key) == 0)
			return true;
	}
	return false;
}

/* Returns the part that holds the pod template. */
static const cJSON *spec_of(enum workload_kind kind, const cJSON *workload)
{
	return json_get(workload, kind == WORKLOAD_CRON_JOB ? "spec.jobTemplate.spec" : "spec");
}

static unsigned int label_sources(enum workload_kind kind, const cJSON *spec)
{
	bool indexed = strcmp(json_string(spec, "completionMode", ""), "Indexed") == 0;

	if (kind != WORKLOAD_JOB && kind != WORKLOAD_CRON_JOB)
		return 1u << kind;
	return (json_bool(spec, "manualSelector", false) ? 0 : BY_JOB_SELECTOR) |
	       (indexed ? BY_JOB_INDEX : 0);
}

size_t workload_pod_count(enum workload_kind kind, const cJSON *workload)
{
	const cJSON *spec = spec_of(kind, workload);
	double count = 1;

	if (!json_get(spec, "template") || !json_get(workload, "metadata.name"))
		return 0;
	if (kind == WORKLOAD_STATEFUL_SET)
		count = json_number(spec, "replicas", 1);
	else if (label_sources(kind, spec) & BY_JOB_INDEX)
		count = json_number(spec, "completions", 1);
	if (count > WORKLOAD_PODS_MAX)
		return WORKLOAD_PODS_MAX;
	return count > 1 ? (size_t)count : 1;
}

static bool add_labels(cJSON *metadata, unsigned int sources, const char *const values[VALUE_COUNT])
{
	cJSON *labels = cJSON_GetObjectItemCaseSensitive(metadata, "labels");

	if (!labels)
		labels = cJSON_AddObjectToObject(metadata, "labels");
	/* Labels that are not a mapping are left for the decoder to refuse. */
	for (size_t i = 0; cJSON_IsObject(labels) && i < ARRAY_SIZE(controller_labels); i++) {
		const char *key = controller_labels[i].key;

		if (controller_labels[i].sources & sources &&
		    !cJSON_GetObjectItemCaseSensitive(labels, key) &&
		    !cJSON_AddStringToObject(labels, key, values[controller_labels[i].value]))
			return false;
	}
	return labels;
}

static bool add_owner(cJSON *metadata, enum workload_kind kind, const cJSON *workload)
{
	cJSON *owners = cJSON_AddArrayToObject(metadata, "ownerReferences");
	cJSON *owner = owners ? cJSON_CreateObject() : NULL;

	return cJSON_AddItemToArray(owners, owner) && cJSON_AddTrueToObject(owner, "controller") &&
	       cJSON_AddStringToObject(owner, "kind", workload_kinds[kind].name) &&
	       json_copy_member(owner, workload, "metadata.name");
}

cJSON *workload_make_pod(enum workload_kind kind, const cJSON *workload, size_t index)
{
	const cJSON *spec = spec_of(kind, workload), *template = json_get(spec, "template");
	const char *name = json_string(workload, "metadata.name", "");
	double first = json_number(spec, "ordinals.start", 0);
	unsigned int sources = label_sources(kind, spec);
	AUTO(cJSON_Delete) cJSON *pod = cJSON_CreateObject();
	cJSON *metadata = cJSON_AddObjectToObject(pod, "metadata");
	char number[24], numbered[NAME_SIZE], job[NAME_SIZE];
	const char *values[VALUE_COUNT] = { MADE_UP, name, number };

	snprintf(number, sizeof(number), "%zu",
		 index + (first > 0 && first < ORDINAL_MAX ? (size_t)first : 0));
	snprintf(numbered, sizeof(numbered), "%.253s-%s", name, number);
	snprintf(job, sizeof(job), "%.253s-" MADE_UP, name);
	if (kind == WORKLOAD_STATEFUL_SET)
		values[VALUE_NAME] = numbered;
	if (kind == WORKLOAD_CRON_JOB)
		values[VALUE_NAME] = job;
	if (sources & (BY_STATEFUL_SET | BY_JOB_INDEX))
		name = numbered;

	if (!cJSON_AddStringToObject(metadata, "name", name) ||
	    !add_owner(metadata, kind, workload) ||
	    !json_copy_member(metadata, workload, "metadata.namespace") ||
	    !json_copy_member(metadata, template, "metadata.labels") ||
	    !json_copy_member(metadata, template, "metadata.annotations") ||
	    !json_copy_member(pod, template, "spec") || !add_labels(metadata, sources, values))
		return NULL;
	return take(pod);
}
