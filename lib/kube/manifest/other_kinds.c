#include "lib/kube/manifest/other_kinds.h"

#include <errno.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/config/yaml.h"
#include "lib/kube/manifest/workload.h"
#include "lib/kube/objects/objects.h"

/* These exist, though each is spelt much like a kind that Weft reads. */
static const char *const similar_kinds[] = {
	"AdminNetworkPolicy",
	"BaselineAdminNetworkPolicy",
	"CiliumLocalRedirectPolicy",
	"DeploymentConfig",
	"Endpoints",
	"Role",
	"Route",
};

/* Calico's NetworkPolicy and Knative's Service share only their names with ours. */
bool manifest_is_other_group(const char *api_version, const char *ours)
{
	size_t group_length = strcspn(api_version, "/");

	return api_version[group_length] && memchr(api_version, '.', group_length) &&
	       strncmp(api_version, ours, group_length + 1) != 0;
}

static bool is_real(const char *kind)
{
	for (size_t i = 0; i < ARRAY_SIZE(similar_kinds); i++) {
		if (strcmp(kind, similar_kinds[i]) == 0)
			return true;
	}
	return false;
}

int other_kind_check_spelling(const struct manifest_document *document, struct parse_error *error)
{
	bool has_items = cJSON_IsArray(json_get(document->json, "items"));
	struct nearest nearest = { .word = document->kind };

	if (is_real(document->kind) || (strstr(document->kind, "List") && !has_items))
		return 0;
	for (size_t i = 0; i < KUBE_KIND_COUNT; i++) {
		if (!manifest_is_other_group(document->api_version, kube_kinds[i].api_version))
			nearest_offer(&nearest, kube_kinds[i].name);
	}
	for (size_t i = 0; i < WORKLOAD_KIND_COUNT; i++) {
		if (!manifest_is_other_group(document->api_version, workload_kinds[i].api_version))
			nearest_offer(&nearest, workload_kinds[i].name);
	}
	if (has_items && !manifest_is_other_group(document->api_version, "v1"))
		nearest.best = "List";
	if (!nearest.best)
		return 0;
	return parse_fail(error, -EINVAL,
			  yaml_line(json_get(document->json, "kind") ?: document->json),
			  "there is no kind %.60s; did you mean %s?", document->kind, nearest.best);
}

bool other_kind_is_policy(const struct manifest_document *document)
{
	const cJSON *spec = json_get(document->json, "spec");

	if (strcasestr(document->kind, "NetworkPolic") || json_get(spec, "policyTypes") ||
	    strstr(document->api_version, "policy.networking.k8s.io/"))
		return true;
	return strcasestr(document->kind, "polic") &&
	       (json_get(spec, "podSelector") || json_get(spec, "ingress") ||
		json_get(spec, "egress") || strstr(document->api_version, "security.istio.io/"));
}
