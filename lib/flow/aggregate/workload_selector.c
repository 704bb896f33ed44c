#include "lib/flow/aggregate/workload_selector.h"

#include <errno.h>
#include <string.h>

#include "lib/kube/manifest/workload.h"

static bool has_value(const struct flow_name *pod, const char *key, const char *value)
{
	const char *own = flow_name_label(pod, key);

	return own && (!value || strcmp(own, value) == 0);
}

/* How many of the workload's sets of labels have this one. A NULL value stands for any. */
static size_t count_label(const struct workload *workload, const char *key, const char *value)
{
	size_t count = 0;

	for (size_t i = 0; i < workload->pods.count; i++)
		count += has_value(workload->pods.items[i], key, value);
	return count;
}

static bool all_have(const struct workload *workload, const char *key, const char *value)
{
	return count_label(workload, key, value) == workload->pods.count;
}

static bool is_positive(const cJSON *term)
{
	const char *operator_name = json_string(term, "operator", "");

	return strcmp(operator_name, "In") == 0 || strcmp(operator_name, "Exists") == 0;
}

static bool term_matches(const cJSON *term, const struct flow_name *pod)
{
	const cJSON *values = json_get(term, "values"), *value;
	const char *key = json_string(term, "key", "");
	bool found = !cJSON_GetArraySize(values) && has_value(pod, key, NULL);

	cJSON_ArrayForEach(value, values)
		found |= has_value(pod, key, json_string(value, "", ""));
	return found == is_positive(term);
}

static bool matches(const cJSON *selector, const struct flow_name *pod)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, json_get(selector, "matchLabels")) {
		if (!has_value(pod, item->string, json_string(item, "", "")))
			return false;
	}
	cJSON_ArrayForEach(item, json_get(selector, "matchExpressions")) {
		if (!term_matches(item, pod))
			return false;
	}
	return true;
}

/* Any other selector would match a pod with no labels at all, which anyone might start later. */
static bool requires_a_label(const cJSON *selector)
{
	return !matches(selector, &(struct flow_name){});
}

static int add_label(cJSON *selector, const char *key, const char *value)
{
	cJSON *labels = cJSON_GetObjectItemCaseSensitive(selector, "matchLabels");

	return cJSON_AddStringToObject(labels, key, value) ? 0 : -ENOMEM;
}

static int add_term(cJSON *selector, const char *key, const char *operator_name)
{
	cJSON *terms = cJSON_GetObjectItemCaseSensitive(selector, "matchExpressions");
	cJSON *term = cJSON_CreateObject();

	if (!cJSON_AddItemToArray(terms, term) || !cJSON_AddStringToObject(term, "key", key) ||
	    !cJSON_AddStringToObject(term, "operator", operator_name))
		return -ENOMEM;
	return 0;
}

/* A Job that nothing controls has the same name the next time that it is applied. */
static int add_job_name(cJSON *selector, const struct workload *workload)
{
	if (strcmp(workload->kind, "Job") != 0 ||
	    !all_have(workload, JOB_NAME_LABEL, workload->name))
		return -ENOENT;
	return add_label(selector, JOB_NAME_LABEL, workload->name);
}

static bool is_common_and_lasting(const struct workload *workload, const char *const *label)
{
	return label_is_lasting(label[0], label[1]) && all_have(workload, label[0], label[1]);
}

static int add_first_terms(cJSON *selector, const struct workload *workload)
{
	const cJSON *own = workload->own_selector, *item;
	const struct flow_name *pod = workload->pods.items[0];
	cJSON *terms = cJSON_AddArrayToObject(selector, "matchExpressions");

	if (!terms || !cJSON_AddObjectToObject(selector, "matchLabels"))
		return -ENOMEM;
	cJSON_ArrayForEach(item, json_get(own, "matchLabels")) {
		if (add_label(selector, item->string ?: "", json_string(item, "", "")))
			return -ENOMEM;
	}
	cJSON_ArrayForEach(item, json_get(own, "matchExpressions")) {
		if (!cJSON_AddItemToArray(terms, cJSON_Duplicate(item, true)))
			return -ENOMEM;
	}
	if (requires_a_label(selector))
		return 0;
	for (size_t i = 0; i + 1 < pod->item_count; i += 2) {
		if (is_common_and_lasting(workload, &pod->items[i]) &&
		    add_label(selector, pod->items[i], pod->items[i + 1]))
			return -ENOMEM;
	}
	return requires_a_label(selector) ? 0 : add_job_name(selector, workload);
}

/* Adds one term that all of the workload's pods meet and the other pod does not. */
static int keep_out(cJSON *selector, const struct workload *workload, const struct flow_name *other)
{
	const struct flow_name *pod = workload->pods.items[0];

	for (size_t i = 0; i + 1 < pod->item_count; i += 2) {
		if (is_common_and_lasting(workload, &pod->items[i]) &&
		    !has_value(other, pod->items[i], pod->items[i + 1]))
			return add_label(selector, pod->items[i], pod->items[i + 1]);
	}
	for (size_t i = 0; i + 1 < other->item_count; i += 2) {
		if (label_is_lasting(other->items[i], other->items[i + 1]) &&
		    !count_label(workload, other->items[i], NULL))
			return add_term(selector, other->items[i], "DoesNotExist");
	}
	/* The values of a controller's labels change, but their keys tell the kinds apart. */
	for (size_t i = 0; i + 1 < pod->item_count; i += 2) {
		if (label_is_from_controller(pod->items[i]) &&
		    all_have(workload, pod->items[i], NULL) &&
		    !has_value(other, pod->items[i], NULL))
			return add_term(selector, pod->items[i], "Exists");
	}
	for (size_t i = 0; i + 1 < other->item_count; i += 2) {
		if (label_is_from_controller(other->items[i]) &&
		    !count_label(workload, other->items[i], NULL))
			return add_term(selector, other->items[i], "DoesNotExist");
	}
	return has_value(other, JOB_NAME_LABEL, workload->name) ? -ENOENT
								: add_job_name(selector, workload);
}

int workload_selector(const struct workloads *workloads, const struct workload *workload,
		      cJSON **out, const struct workload **rival)
{
	AUTO(cJSON_Delete) cJSON *selector = cJSON_CreateObject();
	int err = add_first_terms(selector, workload);

	*rival = NULL;
	if (err)
		return err;
	hash_for_each(const struct workload, other, &workloads->index) {
		if (other == workload || strcmp(other->namespace, workload->namespace) != 0)
			continue;
		for (size_t i = 0; i < other->pods.count && !err; i++) {
			if (matches(selector, other->pods.items[i]))
				err = keep_out(selector, workload, other->pods.items[i]);
		}
		if (err) {
			*rival = other;
			return err;
		}
	}
	*out = take(selector);
	return 0;
}
