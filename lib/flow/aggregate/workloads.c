#include "lib/flow/aggregate/workloads.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <strings.h>

#include "lib/base/text.h"
#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/workload.h"

#define DIGITS "0123456789"
#define HASH_LENGTH_MIN 7
#define KEY_SIZE 4096

/* Words in the keys of labels that describe a release, or the place where one pod runs. */
static const char *const passing_words[] = {
	"build", "chart",    "checksum", "commit", "date",	"digest",   "git", "hash",
	"rev",	 "revision", "sha",	 "tag",	   "timestamp", "topology", "uid", "version",
};

/* Words are separated by punctuation, or begin with a capital. */
static bool has_word(const char *text, const char *word)
{
	size_t length = strlen(word);

	for (const char *at = text; *at; at++) {
		bool begins = at == text || !isalpha((unsigned char)at[-1]) ||
			      isupper((unsigned char)*at);

		if (begins && strncasecmp(at, word, length) == 0 &&
		    !islower((unsigned char)at[length]))
			return true;
	}
	return false;
}

static bool looks_like_release(const char *value)
{
	const char *number = value + (*value == 'v');
	size_t digits = strspn(number, DIGITS);

	if (digits && number[digits] == '.')
		return true;
	return strlen(value) >= HASH_LENGTH_MIN && !value[strspn(value, DIGITS "abcdef")] &&
	       strpbrk(value, DIGITS);
}

bool label_is_lasting(const char *key, const char *value)
{
	for (size_t i = 0; i < ARRAY_SIZE(passing_words); i++) {
		if (has_word(key, passing_words[i]))
			return false;
	}
	return !label_is_from_controller(key) && !looks_like_release(value);
}

static void workload_free(void *entry)
{
	struct workload *workload = entry;

	for (size_t i = 0; i < workload->pods.count; i++)
		flow_name_unref(workload->pods.items[i]);
	free(workload->pods.items);
	free(workload->namespace);
	free(workload->kind);
	free(workload->name);
	cJSON_Delete(workload->own_selector);
	free(workload);
}

/* Within a namespace and a kind, `identity` tells workloads apart. */
static struct workload *find_or_add(struct workloads *workloads, const char *namespace,
				    const char *kind, const char *name, const char *identity)
{
	AUTO(free) char *key = text_printf("%s\n%s\n%s", namespace, identity, kind);
	struct workload *workload = key ? hash_find_string(&workloads->index, key) : NULL;

	if (workload || !key)
		return workload && workload->owner ? workload->owner : workload;
	workload = calloc(1, sizeof(*workload) + strlen(key) + 1);
	if (!workload)
		return NULL;
	memcpy(workload->key, key, strlen(key));
	workload->namespace = strdup(namespace);
	workload->kind = strdup(kind);
	workload->name = strdup(name);
	if (!workload->namespace || !workload->kind || !workload->name) {
		workload_free(workload);
		return NULL;
	}
	hash_add_string(&workloads->index, workload, node, key);
	return workload;
}

/* Pods without a controller count as replicas of each other if their lasting labels are equal. */
struct workload *workloads_find(struct workloads *workloads, const struct flow_name *pod)
{
	char labels[KEY_SIZE] = "";

	if (*pod->workload && strcmp(pod->workload_kind, "Node") != 0)
		return find_or_add(workloads, pod->namespace, pod->workload_kind, pod->workload,
				   pod->workload);
	for (size_t i = 0; i + 1 < pod->item_count; i += 2) {
		if (label_is_lasting(pod->items[i], pod->items[i + 1]))
			text_append(labels, sizeof(labels), "%s=%s,", pod->items[i],
				    pod->items[i + 1]);
	}
	return find_or_add(workloads, pod->namespace, "Pod", pod->name,
			   *labels ? labels : pod->name);
}

static bool same_labels(const struct flow_name *a, const struct flow_name *b)
{
	for (size_t i = 0; i < a->item_count && i < b->item_count; i++) {
		if (strcmp(a->items[i], b->items[i]) != 0)
			return false;
	}
	return a->item_count == b->item_count;
}

static bool add_pod(struct workload *workload, struct flow_name *pod)
{
	for (size_t i = 0; i < workload->pods.count; i++) {
		if (same_labels(workload->pods.items[i], pod))
			return true;
	}
	return array_push(workload->pods.items, workload->pods.count, pod) && flow_name_ref(pod);
}

struct workload *workloads_add_pod(struct workloads *workloads, struct flow_name *pod)
{
	struct workload *workload = workloads_find(workloads, pod);

	return workload && add_pod(workload, pod) ? workload : NULL;
}

/* A ReplicaSet or a Job is only one release or one run of whatever controls it. */
static struct workload *join_owner(struct workloads *workloads, struct workload *workload,
				   const cJSON *json)
{
	const cJSON *reference;
	struct workload *owner;
	const char *name;

	cJSON_ArrayForEach(reference, json_get(json, "metadata.ownerReferences")) {
		if (json_bool(reference, "controller", false))
			break;
	}
	if (!reference)
		return workload;
	name = json_string(reference, "name", "");
	owner = find_or_add(workloads, workload->namespace, json_string(reference, "kind", ""),
			    name, name);
	if (!owner || owner == workload)
		return owner;
	workload->owner = owner;
	while (workload->pods.count) {
		AUTO(flow_name_unref)
		struct flow_name *pod = workload->pods.items[--workload->pods.count];

		if (!add_pod(owner, pod))
			return NULL;
	}
	return owner;
}

/* The selector that Kubernetes makes for a Job has its uid, and so fits only that one run. */
static bool keep_selector(struct workload *workload, int kind, const cJSON *json)
{
	const cJSON *selector = json_get(json, "spec.selector");
	cJSON *copy, *labels;

	if (workload->own_selector || kind < 0 || !cJSON_IsObject(selector) ||
	    (kind == WORKLOAD_JOB && !json_bool(json, "spec.manualSelector", false)))
		return true;
	workload->own_selector = copy = cJSON_CreateObject();
	if (kind == WORKLOAD_REPLICATION_CONTROLLER)
		return copy &&
		       cJSON_AddItemToObject(copy, "matchLabels", cJSON_Duplicate(selector, true));
	if (!copy || !json_copy_member(copy, selector, "matchLabels") ||
	    !json_copy_member(copy, selector, "matchExpressions"))
		return false;
	labels = cJSON_GetObjectItemCaseSensitive(copy, "matchLabels");
	if (cJSON_IsObject(labels)) {
		cJSON_DeleteItemFromObjectCaseSensitive(labels, "pod-template-hash");
		cJSON_DeleteItemFromObjectCaseSensitive(labels, "rollouts-pod-template-hash");
	}
	return true;
}

/* An old ReplicaSet or a finished Job makes no more pods, and so need not be kept out. */
static bool is_over(int kind, const cJSON *json)
{
	const cJSON *condition;

	if (kind == WORKLOAD_REPLICA_SET)
		return json_get(json, "metadata.ownerReferences") &&
		       json_number(json, "spec.replicas", 1) == 0;
	cJSON_ArrayForEach(condition, json_get(json, "status.conditions")) {
		const char *type = json_string(condition, "type", "");

		if (kind == WORKLOAD_JOB && (!strcmp(type, "Complete") || !strcmp(type, "Failed")))
			return strcmp(json_string(condition, "status", ""), "True") == 0;
	}
	return false;
}

/* A flow names a pod by its first labels only, but a selector would match on any of them. */
static struct flow_name *name_with_all_labels(const struct kube_pod *pod)
{
	const struct kube_object *meta = &pod->meta;
	AUTO(free) const char **items = calloc(2 * meta->labels.count + 1, sizeof(*items));

	if (!items)
		return NULL;
	for (size_t i = 0; i < meta->labels.count; i++) {
		items[2 * i] = meta->labels.items[i].key;
		items[2 * i + 1] = meta->labels.items[i].value;
	}
	return flow_name_new(&(struct name_spec){ NAME_POD, meta->namespace, meta->name,
						  pod->workload_kind, pod->workload_name, items,
						  2 * meta->labels.count });
}

/* `kind` is negative for a Pod, and otherwise `pod` was made from the object's template. */
static bool add_object(struct workloads *workloads, int kind, const cJSON *json,
		       const struct kube_pod *pod)
{
	AUTO(flow_name_unref) struct flow_name *name = name_with_all_labels(pod);
	struct workload *workload = name ? workloads_find(workloads, name) : NULL;

	if (workload && (kind == WORKLOAD_REPLICA_SET || kind == WORKLOAD_JOB))
		workload = join_owner(workloads, workload, json);
	if (!workload || !keep_selector(workload, kind, json))
		return false;
	workload->declared = true;
	return is_over(kind, json) || !kube_pod_holds_addresses(pod) || add_pod(workload, name);
}

int workloads_add_object(void *workloads, const struct manifest_document *object,
			 struct parse_error *error)
{
	AUTO(kube_object_unref) const struct kube_object *pod = NULL;
	AUTO(cJSON_Delete) cJSON *made = NULL;
	int kind = manifest_workload_kind(object);
	int err;

	if (kind < 0 ? strcmp(object->kind, "Pod") != 0 : !workload_pod_count(kind, object->json))
		return 0;
	if (kind >= 0 && !(made = workload_make_pod(kind, object->json, 0)))
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	err = kube_decode(&pod, KUBE_POD, made ?: object->json, DECODE_API, error);
	if (!err && !add_object(workloads, kind, object->json, kube_as_pod(pod)))
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	return err;
}

void workloads_destroy(struct workloads *workloads)
{
	hash_clear(&workloads->index, workload_free);
}
