/*
 * The http module puts the tap on the pods that opt in. ENDPOINT_OBSERVED is set for as long as a
 * pod may have the tap's filters, so an agent that starts with the feature off knows to remove
 * them.
 */
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/flow/flows.h"
#include "agent/flow/http_observer.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/http/metrics.h"
#include "lib/kube/store/store.h"

#define ANNOTATION "weft.io/observe-http"
#define KINDS (KUBE_BIT(KUBE_POD) | KUBE_BIT(KUBE_NAMESPACE))

/* The supervisor kills an agent that takes five seconds to stop, and other modules close later. */
#define DETACH_BUDGET_NS (3 * NS_PER_S)

static const struct config_key keys[] = {
	{ "flows.http.enabled", CONFIG_BOOL, "false",
	  .help = "Record HTTP and TLS of pods that have, or whose namespace has, the annotation " ANNOTATION
		  "." },
	{ "flows.http.namespaces", CONFIG_STRINGS, NULL,
	  .help = "If not empty, only pods of these namespaces may opt in. In a name, * matches anything." },
	{ "flows.http.recordRate", CONFIG_INT, "200",
	  .help = "HTTP requests and TLS handshakes that a node records each second, shared equally by its busy pods. Metrics count the others too.",
	  .max = 100000 },
	{},
};

struct http_module {
	struct agent *agent;
	struct observer observer;
	struct reconciler *reconciler;
	struct endpoint_observer endpoint_observer;
	struct event *ring_filling;
	unsigned int changes; /* attachments and detachments, which are slow */
	int error;	      /* of the last attachment that failed, until a whole step succeeds */
};

static const char *annotation_of(const struct kube_object *object)
{
	return object ? labels_get(&object->annotations, ANNOTATION) : NULL;
}

/* The pod's own value overrides its namespace's. NULL if neither has one. */
static const char *value_for(const struct agent *agent, const struct kube_pod *pod)
{
	const struct kube_namespace *namespace = store_namespace(agent->store, pod->meta.namespace);

	return annotation_of(&pod->meta) ?: annotation_of(namespace ? &namespace->meta : NULL);
}

/* A pod whose Pod is not known stays as it is. A new one might have opted out. */
static bool opts_in(const struct agent *agent, const struct endpoint *endpoint)
{
	const struct kube_pod *pod = pods_find(agent->endpoints, endpoint);
	const char *value = pod ? value_for(agent, pod) : NULL;

	if (!value && (!pod || !store_synced(agent->store, KINDS)))
		return endpoint->value.flags & ENDPOINT_OBSERVED;
	return value && strcmp(value, "true") == 0;
}

static bool is_allowed(const struct agent *agent, const struct endpoint *endpoint)
{
	const char *const *patterns;
	size_t count = config_strings(agent->config, "flows.http.namespaces", &patterns);

	for (size_t i = 0; i < count; i++)
		if (fnmatch(patterns[i], endpoint->pod_namespace, 0) == 0)
			return true;
	return count == 0;
}

static int observe(struct http_module *http, const struct endpoint *endpoint)
{
	struct observed_pod *pod = observer_add(&http->observer, endpoint);
	int error;

	if (!pod || pod->attached)
		return pod ? 0 : -ENOMEM;
	error = endpoint_set_flags(http->agent->endpoints, endpoint, ENDPOINT_OBSERVED,
				   ENDPOINT_OBSERVED);
	if (!error)
		error = tap_attach(http->observer.tap, (int)pod->ifindex);
	pod->attached = !error;
	http->changes += !error;
	return error;
}

static int release(struct http_module *http, const struct endpoint *endpoint)
{
	int error;

	observer_remove(&http->observer, endpoint->value.ifindex);
	if (!(endpoint->value.flags & ENDPOINT_OBSERVED))
		return 0;
	error = tap_detach((int)endpoint->value.ifindex);
	if (!error)
		error = endpoint_set_flags(http->agent->endpoints, endpoint, ENDPOINT_OBSERVED, 0);
	http->changes += !error;
	return error;
}

static int apply(struct http_module *http, const struct endpoint *endpoint)
{
	bool wanted = http->observer.tap && opts_in(http->agent, endpoint) &&
		      is_allowed(http->agent, endpoint);
	int error = wanted ? observe(http, endpoint) : release(http, endpoint);

	/* These mean that the sandbox is coming or going. */
	if (!error || error == -ENOTCONN || error == -ENODEV)
		return 0;
	if (http->error != error)
		log_errno(error, "cannot apply " ANNOTATION " to %s/%s", endpoint->pod_namespace,
			  endpoint->pod_name);
	return http->error = error;
}

/* A pod that is in order costs a few lookups, so each call starts from the first. */
static int step(void *context, uint64_t deadline_ns)
{
	struct http_module *http = context;
	const struct endpoint *each = NULL;
	int error = 0;

	/* During a handover, the running programs keep the taps that they have. */
	if (!datapath_is_live(http->agent->datapath))
		return RECONCILE_DONE;
	while ((each = endpoint_next(http->agent->endpoints, each))) {
		unsigned int before = http->changes;
		int result = apply(http, each);

		if (result)
			error = result;
		else if (http->changes != before && deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return http->error = error;
}

static int verify(void *context, bool restart, uint64_t deadline_ns)
{
	struct http_module *http = context;

	hash_for_each(struct observed_pod, pod, &http->observer.pods)
		pod->attached = false;
	if (http->observer.pods.count)
		reconciler_mark(http->reconciler);
	return RECONCILE_DONE;
}

/* A new pod is observed before its ADD is answered, and so from its first connection. */
static void on_endpoint(const struct endpoint *endpoint, enum endpoint_change change, void *context)
{
	struct http_module *http = context;

	if (change == ENDPOINT_REMOVED)
		observer_remove(&http->observer, endpoint->value.ifindex);
	else if (datapath_is_live(http->agent->datapath) && apply(http, endpoint))
		reconciler_mark(http->reconciler);
}

static bool is_valid(const char *value)
{
	return !value || strcmp(value, "true") == 0 || strcmp(value, "false") == 0;
}

static void on_object(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct http_module *http = context;
	const struct kube_pod *pod = new &&new->kind == KUBE_POD ? kube_as_pod(new) : NULL;

	if (pod ? strcmp(pod->node, http->agent->node_name) != 0 : !new)
		return;
	if (http->observer.tap)
		reconciler_mark(http->reconciler);
	if (pod && (!old || old->annotations.items != new->annotations.items) &&
	    !is_valid(annotation_of(new)))
		cluster_event(
			http->agent->cluster, new, KUBE_WARNING, "InvalidAnnotation",
			ANNOTATION
			" is \"%.40s\", not \"true\" or \"false\", so the pod is not observed",
			annotation_of(new));
}

static void on_readiness(struct agent *agent)
{
	reconciler_mark(agent->http->reconciler);
}

static void on_ring_filling(evutil_socket_t fd, short what, void *agent)
{
	flows_wake(agent);
}

static int open_tap(struct http_module *http)
{
	struct agent *agent = http->agent;
	struct collector *collector = flows_collector(agent);
	int error = observer_init(&http->observer, collector,
				  config_int(agent->config, "flows.http.recordRate"));

	if (error)
		return error;
	http->ring_filling = event_new(agent->base, tap_fd(http->observer.tap),
				       EV_READ | EV_PERSIST | EV_ET, on_ring_filling, agent);
	if (!http->ring_filling || event_add(http->ring_filling, NULL))
		return fail_errno(-ENOMEM, "cannot observe HTTP");
	collector->read_payloads = observer_read;
	collector->payloads = &http->observer;
	return 0;
}

static int http_check(struct agent *agent)
{
	AUTO(tap_close) struct tap *tap = NULL;

	return config_bool(agent->config, "flows.http.enabled") ? tap_open(&tap, NULL, NULL) : 0;
}

static int http_open(struct agent *agent)
{
	static const struct reconciler_ops ops = { "http", .step = step, .verify = verify };
	struct http_module *http = agent->http = calloc(1, sizeof(*http));
	const struct store_subscriber subscriber = { KINDS, on_object, NULL, http };
	int error;

	if (!http)
		return fail_errno(-ENOMEM, "cannot observe HTTP");
	http->agent = agent;
	http->endpoint_observer = (struct endpoint_observer){ on_endpoint, http, NULL };
	endpoint_subscribe(agent->endpoints, &http->endpoint_observer);
	error = reconciler_new(&http->reconciler, agent, &ops, http);
	if (!error)
		error = store_subscribe(agent->store, &subscriber);
	if (error)
		return fail_errno(error, "cannot observe HTTP");
	reconciler_mark(http->reconciler);
	return config_bool(agent->config, "flows.http.enabled") ? open_tap(http) : 0;
}

/*
 * The filters are of no use without this agent, which alone can read their ring, and after an
 * uninstall no other would remove them. The flag stays, so that the next agent resumes even if it
 * cannot reach the API server.
 */
static void detach_all(const struct agent *agent)
{
	uint64_t deadline_ns = clock_ns(CLOCK_MONOTONIC) + DETACH_BUDGET_NS;
	const struct endpoint *each = NULL;

	while ((each = endpoint_next(agent->endpoints, each))) {
		int error = -ETIMEDOUT;

		if (!(each->value.flags & ENDPOINT_OBSERVED))
			continue;
		if (!deadline_passed(deadline_ns))
			error = tap_detach((int)each->value.ifindex);
		if (error)
			log_errno(error, "cannot stop observing %s/%s", each->pod_namespace,
				  each->pod_name);
	}
}

static void http_close(struct agent *agent)
{
	struct http_module *http = take(agent->http);

	if (!http)
		return;
	detach_all(agent);
	flows_collector(agent)->read_payloads = NULL;
	endpoint_unsubscribe(agent->endpoints, &http->endpoint_observer);
	store_unsubscribe(agent->store, http);
	timer_free(http->ring_filling);
	observer_destroy(&http->observer);
	free(http);
}

struct pod_counts {
	unsigned int observed, asking, refused, invalid;
};

static struct pod_counts count_pods(const struct agent *agent)
{
	const struct endpoint *each = NULL;
	struct pod_counts counts = {};

	while ((each = endpoint_next(agent->endpoints, each))) {
		const struct kube_pod *pod = pods_find(agent->endpoints, each);

		counts.observed += !!(each->value.flags & ENDPOINT_OBSERVED);
		counts.asking += opts_in(agent, each);
		counts.refused += opts_in(agent, each) && !is_allowed(agent, each);
		counts.invalid += pod && !is_valid(value_for(agent, pod));
	}
	return counts;
}

static void http_status(struct agent *agent, struct status *status)
{
	const struct observer *observer = &agent->http->observer;
	struct pod_counts pods = count_pods(agent);
	cJSON *fields = status_fields(status);
	char invalid[96] = "", refused[96] = "";
	uint64_t unread = 0;

	for (enum unread why = 0; why < UNREAD_COUNT; why++)
		unread += observer_unread(observer, why);
	cJSON_AddNumberToObject(fields, "observedPods", pods.observed);
	cJSON_AddNumberToObject(fields, "unreadConnections", (double)unread);
	cJSON_AddNumberToObject(fields, "skippedRecords", (double)observer->skipped_records);
	if (pods.invalid)
		snprintf(invalid, sizeof(invalid),
			 "; " ANNOTATION " is not \"true\" or \"false\" for %u pods", pods.invalid);
	if (pods.refused)
		snprintf(refused, sizeof(refused), "; %u pods opt in outside flows.http.namespaces",
			 pods.refused);
	if (observer->tap)
		status_summary(status,
			       "%u pods observed; %" PRIu64 " connections not read, %" PRIu64
			       " records skipped%s%s",
			       pods.observed, unread, observer->skipped_records, invalid, refused);
	else if (pods.asking)
		status_summary(status, "off; %u pods opt in, which needs flows.http.enabled",
			       pods.asking);
	else
		status_summary(status, "off");
	if (agent->http->error)
		status_problem(status, "The agent's log names the pod.",
			       "cannot apply " ANNOTATION ": %s", strerror(-agent->http->error));
}

static void http_metrics(struct agent *agent, struct metrics *metrics)
{
	const struct observer *observer = &agent->http->observer;

	metrics_gauge(metrics, "weft_http_observed_pods", "Pods whose HTTP and TLS are observed.",
		      count_pods(agent).observed);
	metrics_family(metrics, "weft_http_unread_connections_total", METRIC_COUNTER,
		       "TCP connections of observed pods that were not read to their end.");
	for (enum unread why = UNREAD_NONE + 1; observer->tap && why < UNREAD_COUNT; why++)
		metrics_sample(metrics, LABELS("reason", unread_names[why]),
			       (double)observer_unread(observer, why));
	metrics_counter(
		metrics, "weft_http_skipped_records_total",
		"HTTP and TLS records over flows.http.recordRate. Metrics still count them.",
		(double)observer->skipped_records);
	metrics_counter(metrics, "weft_http_lost_bytes_total",
			"Payload that the kernel could not copy, because the agent was behind.",
			observer->tap ? (double)tap_counters(observer->tap)->lost_bytes : 0);
}

const struct module http_module = {
	.name = "http",
	.keys = keys,
	.check = http_check,
	.open = http_open,
	.readiness_changed = on_readiness,
	.close = http_close,
	.status = http_status,
	.metrics = http_metrics,
};
