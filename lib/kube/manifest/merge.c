#include "lib/kube/manifest/merge.h"

#include <string.h>

#define LAST_APPLIED "kubectl.kubernetes.io/last-applied-configuration"

static cJSON *member(const cJSON *object, const char *key)
{
	return cJSON_GetObjectItemCaseSensitive(object, key);
}

static bool keep_member(cJSON *to, const cJSON *value)
{
	if (!value || !cJSON_IsObject(to) || member(to, value->string))
		return true;
	return cJSON_AddItemToObject(to, value->string, cJSON_Duplicate(value, true));
}

/* kubectl removes only the labels that an earlier apply set. */
static bool keep_labels(cJSON *metadata, const cJSON *live)
{
	const cJSON *annotation = member(json_get(live, "metadata.annotations"), LAST_APPLIED);
	const char *text = json_string(annotation, "", "");
	AUTO(cJSON_Delete) cJSON *last = NULL;
	const cJSON *label;

	json_parse(&last, text, strlen(text), NULL);
	if (!member(metadata, "labels") && !cJSON_AddObjectToObject(metadata, "labels"))
		return false;
	cJSON_ArrayForEach(label, json_get(live, "metadata.labels")) {
		if (!member(json_get(last, "metadata.labels"), label->string) &&
		    !keep_member(member(metadata, "labels"), label))
			return false;
	}
	return true;
}

static bool keep_node_ports(cJSON *spec, const cJSON *live)
{
	const cJSON *old;
	cJSON *port;

	if (strcmp(json_string(spec, "type", "ClusterIP"), "ClusterIP") == 0)
		return true;
	cJSON_ArrayForEach(port, member(spec, "ports")) {
		cJSON_ArrayForEach(old, json_get(live, "spec.ports")) {
			if (strcmp(json_string(port, "name", ""), json_string(old, "name", "")) ==
				    0 &&
			    !keep_member(port, json_get(old, "nodePort")))
				return false;
		}
	}
	return true;
}

bool merge_live_fields(cJSON *applied, const cJSON *live, enum kube_kind kind)
{
	static const char *const assigned[] = { "spec.clusterIP", "spec.clusterIPs",
						"spec.nodeName", "spec.podCIDRs" };
	cJSON *spec = member(applied, "spec");

	if (KUBE_BIT(kind) & KUBE_POLICY_KINDS)
		return true;
	for (size_t i = 0; i < ARRAY_SIZE(assigned); i++) {
		if (!keep_member(spec, json_get(live, assigned[i])))
			return false;
	}
	if (kind == KUBE_SERVICE && !keep_node_ports(spec, live))
		return false;
	cJSON_DeleteItemFromObjectCaseSensitive(applied, "status");
	return keep_member(applied, json_get(live, "status")) &&
	       keep_labels(member(applied, "metadata"), live);
}
