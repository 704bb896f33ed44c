#include "agent/policy/warnings.h"

#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/policy/audit.h"
#include "lib/policy/differences.h"

/* Every agent reads every policy. Only this many, by node name, raise Events about one. */
#define REPORTING_NODES 3

/* The status names this many policies, and counts the rest. */
#define NAMED_MAX 5

static bool is_reporting_node(const struct agent *agent)
{
	size_t before = 0;

	for (const struct kube_object *node = store_first(agent->store, KUBE_NODE);
	     node && before < REPORTING_NODES; node = store_next(node))
		before += strcmp(node->name, agent->node_name) < 0;
	return before < REPORTING_NODES;
}

static void warn_about(const struct agent *agent, const struct kube_object *object,
		       const char *reason, const char *message)
{
	log_warn("%s %s%s%s: %s", kube_kinds[object->kind].name, object->namespace,
		 object->namespace[0] ? "/" : "", object->name, message);
	if (is_reporting_node(agent))
		cluster_event(agent->cluster, object, KUBE_WARNING, reason, "%s", message);
}

void warnings_check(const struct agent *agent, const struct policy_settings *settings,
		    const struct kube_object *object)
{
	const struct kube_policy *policy = kube_as_policy(object);
	bool is_cilium = KUBE_BIT(object->kind) & KUBE_CILIUM_POLICY_KINDS;
	AUTO(cJSON_Delete) cJSON *differences = policy ? policy_differences(policy) : NULL;
	const char *ignored = audit_why_ignored(settings, object);
	const cJSON *difference;

	cJSON_ArrayForEach(difference, differences)
		warn_about(agent, object, is_cilium ? "RuleNotEnforced" : "UnsupportedPeer",
			   difference->valuestring);
	if (ignored)
		warn_about(agent, object, "AuditIgnored", ignored);
}

/* Counts those with differences or errors. With `status`, names the first few of the former. */
static size_t count_differing(const struct store *store, struct status *status)
{
	size_t count = 0, named = 0;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const struct kube_object *object =
			KUBE_BIT(kind) & KUBE_POLICY_KINDS ? store_first(store, kind) : NULL;

		for (; object; object = store_next(object)) {
			AUTO(cJSON_Delete)
			cJSON *differences = policy_differences(kube_as_policy(object));

			count += differences || object->error[0];
			if (status && differences && named++ < NAMED_MAX)
				status_problem(
					status,
					"Rewrite that part. `weft policy check` lists every such policy.",
					"%s %s%s%s: %s", kube_kinds[kind].name, object->namespace,
					object->namespace[0] ? "/" : "", object->name,
					differences->child->valuestring);
		}
	}
	return count;
}

static size_t count_cilium(const struct store *store)
{
	return store_count(store, KUBE_CILIUM_POLICY) +
	       store_count(store, KUBE_CILIUM_CLUSTER_POLICY);
}

void warnings_status(const struct store *store, const struct policy_settings *settings,
		     struct status *status)
{
	cJSON *fields = status_fields(status);

	cJSON_AddNumberToObject(fields, "ciliumNetworkPolicies",
				store_count(store, KUBE_CILIUM_POLICY));
	cJSON_AddNumberToObject(fields, "ciliumClusterwideNetworkPolicies",
				store_count(store, KUBE_CILIUM_CLUSTER_POLICY));
	cJSON_AddBoolToObject(fields, "auditCilium", settings->audit_cilium);
	cJSON_AddNumberToObject(fields, "partlyEnforcedPolicies", count_differing(store, status));
	if (settings->audit_cilium && count_cilium(store))
		status_problem(
			status,
			"Review them with `weft policy check` and `weft flows --verdict AUDIT`. Then delete them, or set policy.cilium to enforce.",
			"%zu Cilium policies are dry runs, and are not enforced",
			count_cilium(store));
}

void warnings_metrics(const struct store *store, const struct policy_settings *settings,
		      struct metrics *metrics)
{
	metrics_gauge(metrics, "weft_policy_partly_enforced",
		      "Policies with a part that Weft cannot read or enforce.",
		      count_differing(store, NULL));
	metrics_gauge(metrics, "weft_policy_cilium_dry_runs",
		      "Cilium policies that are dry runs because of policy.cilium.",
		      settings->audit_cilium ? count_cilium(store) : 0);
}
