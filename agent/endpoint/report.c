/* The endpoints as operators see them: the listing, the status section and the metrics. */
#include <utlist.h>

#include "agent/cluster/cluster.h"
#include "agent/endpoint/internal.h"
#include "lib/base/log.h"

#define UNMANAGED_REMEDY "Delete those pods, so that Weft connects their replacements."

static const char *const state_names[] = {
	[SANDBOX_CONNECTED] = "connected",
	[SANDBOX_WAITING] = "waiting",
	[SANDBOX_DISCONNECTED] = "disconnected",
};

static cJSON *describe_sandbox(const struct sandbox *sandbox)
{
	const struct endpoint_value *value = &sandbox->endpoint.value;
	cJSON *json = endpoint_to_json(&sandbox->endpoint);

	cJSON_AddStringToObject(json, "state", state_names[sandbox->state]);
	cJSON_AddBoolToObject(json, "ingressPolicy", value->ingress_set != RULE_SET_NONE);
	cJSON_AddBoolToObject(json, "egressPolicy", value->egress_set != RULE_SET_NONE);
	cJSON_AddBoolToObject(json, "serviceTranslation", !(value->flags & ENDPOINT_NO_SERVICES));
	return json;
}

static cJSON *describe_unmanaged(const struct kube_pod *pod)
{
	cJSON *json = cJSON_CreateObject();
	cJSON *addresses;

	cJSON_AddStringToObject(json, "namespace", pod->meta.namespace);
	cJSON_AddStringToObject(json, "name", pod->meta.name);
	addresses = cJSON_AddArrayToObject(json, "addresses");
	for (enum family family = 0; addresses && family < FAMILY_COUNT; family++) {
		if (!addr_is_unset(&pod->ip[family]))
			cJSON_AddItemToArray(addresses,
					     cJSON_CreateString(addr_text(&pod->ip[family])));
	}
	return json;
}

void report_handle_list(struct api_request *request, void *context)
{
	const struct endpoints *endpoints = context;
	cJSON *json = cJSON_CreateObject();
	cJSON *list = cJSON_AddArrayToObject(json, "endpoints");
	const struct kube_pod *pod = NULL;

	for (const struct sandbox *each = endpoints->sandboxes; list && each; each = each->next)
		cJSON_AddItemToArray(list, describe_sandbox(each));
	list = cJSON_AddArrayToObject(json, "unmanaged");
	while (list && (pod = pods_next_unmanaged(endpoints, pod)))
		cJSON_AddItemToArray(list, describe_unmanaged(pod));
	api_reply(request, API_OK, json);
}

struct census {
	size_t in_state[ARRAY_SIZE(state_names)];
	size_t unmanaged;
	const struct sandbox *first_disconnected;
	const struct kube_pod *first_unmanaged;
};

static struct census take_census(const struct endpoints *endpoints)
{
	struct census census = { .first_unmanaged = pods_next_unmanaged(endpoints, NULL) };
	const struct sandbox *sandbox;

	DL_FOREACH(endpoints->sandboxes, sandbox) {
		if (!census.in_state[sandbox->state]++ && sandbox->state == SANDBOX_DISCONNECTED)
			census.first_disconnected = sandbox;
	}
	for (const struct kube_pod *pod = census.first_unmanaged; pod;
	     pod = pods_next_unmanaged(endpoints, pod))
		census.unmanaged++;
	return census;
}

static char *format_unmanaged(char out[WHY_SIZE], const struct census *census)
{
	snprintf(
		out, WHY_SIZE,
		"unmanaged pods: %zu, such as %s/%s; Weft did not wire them, and gives them neither "
		"policy nor Services",
		census->unmanaged, census->first_unmanaged->meta.namespace,
		census->first_unmanaged->meta.name);
	return out;
}

void report_unmanaged(void *context)
{
	struct endpoints *endpoints = context;
	struct census census = take_census(endpoints);
	char text[WHY_SIZE];

	if (census.unmanaged > endpoints->unmanaged_reported) {
		log_warn("%s", format_unmanaged(text, &census));
		cluster_event(endpoints->agent->cluster, NULL, KUBE_WARNING, "UnmanagedPods",
			      "%s. " UNMANAGED_REMEDY, text);
	}
	endpoints->unmanaged_reported = census.unmanaged;
}

void report_status(struct agent *agent, struct status *status)
{
	struct census census = take_census(agent->endpoints);
	cJSON *fields = status_fields(status);
	char text[WHY_SIZE];

	status_summary(status, "%zu connected", census.in_state[SANDBOX_CONNECTED]);
	for (size_t state = 0; state < ARRAY_SIZE(state_names); state++)
		cJSON_AddNumberToObject(fields, state_names[state], census.in_state[state]);
	cJSON_AddNumberToObject(fields, "unmanaged", census.unmanaged);

	if (census.first_disconnected)
		status_problem(status, "Delete those pods: `weft endpoints` lists them.",
			       "disconnected pods: %zu, such as %s; their addresses are not this "
			       "node's any more",
			       census.in_state[SANDBOX_DISCONNECTED],
			       sandbox_name(&census.first_disconnected->endpoint));
	if (census.unmanaged)
		status_problem(status, UNMANAGED_REMEDY, "%s", format_unmanaged(text, &census));
}

void report_metrics(struct agent *agent, struct metrics *metrics)
{
	static const char *const results[ADD_RESULT_COUNT] = { "ok", "try_again", "pool_full",
							       "failed" };
	const struct endpoints *endpoints = agent->endpoints;
	struct census census = take_census(endpoints);

	metrics_family(metrics, "weft_endpoints", METRIC_GAUGE, "Pod sandboxes on this node.");
	for (size_t state = 0; state < ARRAY_SIZE(state_names); state++)
		metrics_sample(metrics, LABELS("state", state_names[state]),
			       census.in_state[state]);
	metrics_gauge(metrics, "weft_unmanaged_pods", "Pods on this node that Weft did not wire.",
		      census.unmanaged);

	metrics_family(metrics, "weft_cni_adds_total", METRIC_COUNTER,
		       "CNI ADD requests that the agent answered.");
	for (enum add_result result = 0; result < ADD_RESULT_COUNT; result++)
		metrics_sample(metrics, LABELS("result", results[result]), endpoints->adds[result]);
	metrics_family(metrics, "weft_cni_add_duration_seconds", METRIC_HISTOGRAM,
		       "The agent's part of each successful CNI ADD.");
	metrics_histogram(metrics, NULL, &endpoints->add_seconds);

	metrics_counter(metrics, "weft_endpoint_removals_total",
			"Sandboxes removed, by DEL or because their link had gone.",
			endpoints->removals);
}
