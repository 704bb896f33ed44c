#include "tools/cli/cluster/agent_settings.h"

#include <string.h>

#include "lib/base/addr.h"

#define CONFIG_ANNOTATION "weft.io/config"
#define SYSTEM_NAMESPACE "kube-system"

static bool has_label(const struct kube_object *object, const char *key, const char *value)
{
	return strcmp(labels_get(&object->labels, key) ?: "", value) == 0;
}

static bool is_agent(const struct kube_object *object)
{
	return kube_as_pod(object)->host_network && !object->deleting &&
	       has_label(object, "app.kubernetes.io/name", "weft") &&
	       has_label(object, "app.kubernetes.io/component", "agent") &&
	       labels_get(&object->annotations, CONFIG_ANNOTATION);
}

/* Anyone may label a pod, so those of kube-system come first. In a rollout, the newest counts. */
static bool is_better(const struct kube_object *pod, const struct kube_object *best)
{
	bool is_system = strcmp(pod->namespace, SYSTEM_NAMESPACE) == 0;

	if (best && is_system == (strcmp(best->namespace, SYSTEM_NAMESPACE) == 0))
		return pod->created_s > best->created_s;
	return !best || is_system;
}

static void add_words(struct agent_settings *settings, const cJSON *value)
{
	char *rest = cJSON_GetStringValue(value);

	for (char *word; (word = strtok_r(rest, ", ", &rest));)
		must_push(&settings->exempt, word);
}

/* A list may also be one text with commas. */
static void read_exempt(struct agent_settings *settings)
{
	const cJSON *list = json_get(settings->config, "policy.imdsExemptNamespaces"), *item;

	if (!list)
		must_push(&settings->exempt, SYSTEM_NAMESPACE);
	if (cJSON_IsString(list))
		add_words(settings, list);
	cJSON_ArrayForEach(item, list) {
		if (cJSON_IsString(item))
			add_words(settings, item);
	}
	settings->policy.imds_exempt = settings->exempt.items;
	settings->policy.imds_exempt_count = settings->exempt.count;
}

static void read_ranges(struct agent_settings *settings)
{
	const cJSON *item;

	cJSON_ArrayForEach(item, json_get(settings->config, "podCIDRs")) {
		struct ip_prefix range;

		if (prefix_parse(json_string(item, "", ""), &range) == 0)
			must_push(&settings->ranges, range);
	}
	settings->policy.pod_ranges = settings->ranges.items;
	settings->policy.pod_range_count = settings->ranges.count;
}

bool agent_settings_read(struct agent_settings *settings, const struct store *store)
{
	struct policy_settings *policy = &settings->policy;
	const struct kube_object *best = NULL;
	const char *text;

	for (const struct kube_object *pod = store_first(store, KUBE_POD); pod;
	     pod = store_next(pod)) {
		if (is_agent(pod) && is_better(pod, best))
			best = pod;
	}
	text = best ? labels_get(&best->annotations, CONFIG_ANNOTATION) : NULL;
	if (!text || json_parse(&settings->config, text, strlen(text), NULL))
		return false;
	policy->audit_annotations = json_bool(settings->config, "policy.auditAnnotations", false);
	policy->audit_all = json_bool(settings->config, "policy.auditAll", false);
	policy->audit_cilium =
		strcmp(json_string(settings->config, "policy.cilium", ""), "audit") == 0;
	policy->block_imds = json_bool(settings->config, "policy.blockIMDS", false);
	policy->shared_pod_ranges = strcmp(json_string(settings->config, "ipam", ""), "vnet") == 0;
	read_exempt(settings);
	read_ranges(settings);
	return true;
}

void auto_agent_settings_clear(struct agent_settings *settings)
{
	cJSON_Delete(settings->config);
	free(settings->exempt.items);
	free(settings->ranges.items);
}
