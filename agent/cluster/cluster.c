#include "agent/cluster/cluster.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "agent/cluster/folder.h"
#include "agent/cluster/pod_scope.h"
#include "agent/core/agent.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/kube/client/kubeconfig.h"
#include "lib/kube/decode/decode.h"
#include "lib/http/metrics.h"

#define NAMESPACE_DEFAULT "kube-system"

/* In a small cluster this is enough for all pods, and so every flow is named from the first. */
#define NAMES_PATIENCE_MS 1000

struct cluster {
	struct agent *agent;
	struct folder *folder; /* exactly one of these two is set */
	struct kube_session *session;
	struct pod_scope scope;
	struct event
		*names_overdue; /* pending while readiness waits for pods that only name flows */
};

static const struct config_key keys[] = {
	{ .name = "manifests",
	  .type = CONFIG_STRING,
	  .help = "A folder of YAML and JSON manifests to follow, in place of an API server." },
	{ .name = "kubeconfig",
	  .type = CONFIG_STRING,
	  .help = "The kubeconfig file. Without one: $KUBECONFIG or ~/.kube/config, then the pod's "
		  "service account." },
	{ .name = "apiServer",
	  .type = CONFIG_STRING,
	  .help = "The API server, as a URL or HOST[:PORT], in place of the one that the "
		  "credentials name." },
	{ .name = "apiRelay.tokenFile",
	  .type = CONFIG_STRING,
	  .help = "A token whose audience is weft-api-relay. With one, lists and watches go through "
		  "that relay." },
	{ .name = "apiSilenceTimeout",
	  .type = CONFIG_DURATION,
	  .fallback = "90s",
	  .min = 2000,
	  .max = 3600000,
	  .help = "How long a list or a watch may stay silent before the agent connects again." },
	{ .name = "remotePodsLinger",
	  .type = CONFIG_DURATION,
	  .fallback = "10m",
	  .min = 1000,
	  .max = 24 * 3600 * 1000,
	  .help = "How long the agent goes on watching other nodes' pods once nothing needs them." },
	{ .name = "namespace",
	  .type = CONFIG_STRING,
	  .cluster_wide = true,
	  .help = "Where the Leases of address blocks are kept. Without it: the credentials' "
		  "namespace, else kube-system." },
	{},
};

struct kube_session *cluster_session(const struct cluster *cluster)
{
	return cluster ? cluster->session : NULL;
}

int cluster_get(struct cluster *cluster, enum kube_kind kind, const char *namespace,
		const char *name, kube_done_fn *done, void *context)
{
	if (!cluster_has_api(cluster))
		return -ENOTSUP;
	return kube_requests_get(&cluster->session->requests, kind, namespace, name, done, context);
}

void cluster_cancel(struct cluster *cluster, const void *context)
{
	if (cluster_has_api(cluster))
		kube_requests_cancel(&cluster->session->requests, context);
}

void cluster_event(struct cluster *cluster, const struct kube_object *object,
		   enum kube_event_type type, const char *reason, const char *format, ...)
{
	char text[KUBE_EVENT_MESSAGE_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	if (cluster_has_api(cluster))
		kube_record_event(cluster->session->recorder, object, type, reason, text);
}

void cluster_warn(struct cluster *cluster, const char *reason, const char *format, ...)
{
	char text[LOG_MESSAGE_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	log_warn("%s", text);
	cluster_event(cluster, NULL, KUBE_WARNING, reason, "%s", text);
}

void cluster_refresh(struct cluster *cluster)
{
	if (cluster && cluster->folder)
		folder_refresh(cluster->folder);
}

static void update_readiness(void *context)
{
	struct cluster *cluster = context;
	struct agent *agent = cluster->agent;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const char *failure =
			cluster->session ? cluster->session->watches[kind].failure.message : "";

		if (!store_synced(agent->store, KUBE_BIT(kind))) {
			agent_not_ready(agent, "cluster", "%s have not been read yet%s%s",
					kube_kinds[kind].resource, *failure ? ": " : "", failure);
			return;
		}
	}
	if (cluster->names_overdue && evtimer_pending(cluster->names_overdue, NULL) &&
	    store_awaits_pods(agent->store, POD_NEED_FLOWS))
		agent_not_ready(agent, "cluster", "other nodes' pods have not been read yet");
	else
		agent_ready(agent, "cluster");
}

static void on_names_overdue(evutil_socket_t fd, short what, void *cluster)
{
	update_readiness(cluster);
}

static void on_policy(void *context, const struct kube_object *old, const struct kube_object *new)
{
	if (!new || !*new->error)
		return;
	log_warn("%s %s%s%s fails closed: %s", kube_kinds[new->kind].name, new->namespace,
		 *new->namespace ? "/" : "", new->name, new->error);
	cluster_event(context, new, KUBE_WARNING, "PolicyUnreadable",
		      "Part of this policy cannot be read, and fails closed: %s", new->error);
}

static unsigned int watched_kinds(const struct agent *agent)
{
	if (config_bool(agent->config, "egressGateway.enabled"))
		return KUBE_ALL_KINDS;
	return KUBE_ALL_KINDS & ~KUBE_BIT(KUBE_EGRESS_POLICY);
}

static int open_api(struct cluster *cluster)
{
	struct agent *agent = cluster->agent;
	const struct kube_session_options options = {
		.client = { .kubeconfig = config_string(agent->config, "kubeconfig"),
			    .server = config_string(agent->config, "apiServer"),
			    .default_namespace = NAMESPACE_DEFAULT,
			    .no_exec = true },
		.watch = { .base = agent->base,
			   .store = agent->store,
			   .namespace = config_string(agent->config, "namespace"),
			   .silence_ms = config_duration_ms(agent->config, "apiSilenceTimeout"),
			   .paused = true,
			   .on_failure = update_readiness,
			   .context = cluster },
		.kinds = watched_kinds(agent),
		.relay_token_file = config_string(agent->config, "apiRelay.tokenFile"),
		.component = "weftd",
		.node_name = agent->node_name,
	};
	struct parse_error error;
	int err = kube_session_open(&cluster->session, &options, &error);

	if (err)
		return fail(
			err,
			"cannot connect to the API server: %s; give --kubeconfig or --manifests",
			error.message);
	store_mark_synced(agent->store, KUBE_ALL_KINDS & ~options.kinds);
	agent->has_early_work = true;
	cluster->names_overdue = evtimer_new(agent->base, on_names_overdue, cluster);
	if (!cluster->names_overdue)
		return fail_errno(-ENOMEM, "cannot start the watches");
	err = scope_start(&cluster->scope, &cluster->session->watches[KUBE_POD], agent->node_name,
			  config_duration_ms(agent->config, "remotePodsLinger"));
	return err ? fail_errno(err, "cannot start the watches") : 0;
}

static int cluster_open(struct agent *agent)
{
	const char *manifests = config_string(agent->config, "manifests");
	struct cluster *cluster = calloc(1, sizeof(*cluster));
	struct store_subscriber subscriber = { KUBE_POLICY_KINDS | KUBE_BIT(KUBE_POD), on_policy,
					       update_readiness, cluster };

	agent->cluster = cluster;
	if (!cluster || store_new(&agent->store) || store_subscribe(agent->store, &subscriber))
		return fail_errno(-ENOMEM, "cannot make the store");
	cluster->agent = agent;
	kube_decode_for_node(agent->node_name);
	update_readiness(cluster);

	if (!*manifests)
		return open_api(cluster);
	if (*config_string(agent->config, "kubeconfig") ||
	    *config_string(agent->config, "apiServer"))
		return fail(-EINVAL,
			    "manifests cannot be set together with kubeconfig or apiServer");
	return folder_open(&cluster->folder, agent->base, agent->store, manifests, agent->run_dir);
}

/* Subscribers are not told of objects that were there before them, so the store fills only now. */
static void cluster_start(struct agent *agent)
{
	if (!agent->cluster->session)
		return;
	timer_arm(agent->cluster->names_overdue, NAMES_PATIENCE_MS);
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		if (watched_kinds(agent) & KUBE_BIT(kind))
			watch_resume(&agent->cluster->session->watches[kind]);
}

/* Reading every kind shows that the address, the credentials and the role are right. */
static int cluster_check(struct agent *agent)
{
	int err = cluster_open(agent);

	if (!err && agent->cluster->folder)
		folder_leave_copies(agent->cluster->folder);
	if (!err)
		cluster_start(agent);
	return err;
}

static void cluster_close(struct agent *agent)
{
	struct cluster *cluster = take(agent->cluster);

	if (cluster) {
		timer_free(cluster->names_overdue);
		scope_stop(&cluster->scope);
		kube_session_close(cluster->session);
		folder_close(cluster->folder);
	}
	free(cluster);
	kube_decode_for_node(NULL);
	store_free(take(agent->store));
}

/* ---- Status and metrics ---- */

static double age_seconds(const struct watch *watch)
{
	return (monotonic_ms() - watch->heard_ms) / 1000.0;
}

static void report_file(void *status, const char *message)
{
	status_problem(status, "Correct the file. Its last good content stays in force until then.",
		       "%s", message);
}

static void report_policies(const struct store *store, enum kube_kind kind, struct status *status)
{
	for (const struct kube_object *o = store_first(store, kind); o; o = store_next(o)) {
		if (*o->error)
			status_problem(status, "Correct the policy. It fails closed until then.",
				       "%s %s%s%s: %s", kube_kinds[kind].name, o->namespace,
				       *o->namespace ? "/" : "", o->name, o->error);
	}
}

static void report_watches(const struct cluster *cluster, struct status *status)
{
	cJSON *all = cJSON_AddObjectToObject(status_fields(status), "watches");
	const struct watch *worst = NULL;
	unsigned int failing = 0;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const struct watch *watch = &cluster->session->watches[kind];
		cJSON *fields;

		if (!(watched_kinds(cluster->agent) & KUBE_BIT(kind)))
			continue;
		fields = cJSON_AddObjectToObject(all, kube_kinds[kind].resource);
		cJSON_AddBoolToObject(fields, "synced",
				      store_synced(cluster->agent->store, KUBE_BIT(kind)));
		cJSON_AddBoolToObject(fields, "served", !watch->absent);
		cJSON_AddBoolToObject(fields, "viaRelay", watch->via_relay);
		cJSON_AddNumberToObject(fields, "ageSeconds", age_seconds(watch));
		cJSON_AddStringToObject(fields, "error", watch->failure.message);
		if (*watch->failure.message && (!failing++ || watch->heard_ms < worst->heard_ms))
			worst = watch;
	}
	if (worst)
		status_problem(
			status,
			"Check the API server, the node's route to it, and the agent's "
			"credentials and role. Traffic follows the last state that was read.",
			"%u of %d watches are failing; %s, %.0f s old: %s", failing,
			cJSON_GetArraySize(all), kube_kinds[worst->reflector.kind].resource,
			age_seconds(worst), worst->failure.message);
}

static void report_relay(const struct api_relay *relay, struct status *status)
{
	const struct kube_config *replica = api_relay_replica(relay);

	cJSON_AddStringToObject(status_fields(status), "relay", replica ? replica->server : "");
	if (*api_relay_problem(relay))
		status_problem(
			status,
			"Check the pods of weft-api-relay, and the node's route to their port. "
			"The agent reads from the API server meanwhile.",
			"no relay can be used: %s", api_relay_problem(relay));
}

static const struct {
	const char *name;
	const char *phrase;
} scopes[] = {
	[POD_SCOPE_NODE] = { "node", " (of this node only)" },
	[POD_SCOPE_WAITING] = { "waiting", " (of this node, with the others yet to be listed)" },
	[POD_SCOPE_LISTING] = { "listing", " (with those of other nodes being listed)" },
	[POD_SCOPE_CLUSTER] = { "cluster", "" },
};

static enum scope_state scope_of(const struct cluster *cluster)
{
	return cluster->folder ? POD_SCOPE_CLUSTER : cluster->scope.state;
}

static void report_scope(const struct cluster *cluster, cJSON *fields)
{
	static const char *const names[POD_NEED_COUNT] = {
		[POD_NEED_FLOWS] = "flows",	  [POD_NEED_POLICY] = "policy",
		[POD_NEED_TAKEOVER] = "takeover", [POD_NEED_EXPLAIN] = "explain",
		[POD_NEED_GATEWAYS] = "gateways", [POD_NEED_MIGRATION] = "migration",
		[POD_NEED_JUMBO] = "jumbo",
	};
	cJSON *needs = cJSON_AddArrayToObject(fields, "remotePodsNeededBy");

	cJSON_AddStringToObject(fields, "podScope", scopes[scope_of(cluster)].name);
	for (enum pod_need need = 0; needs && need < POD_NEED_COUNT; need++) {
		if (store_pod_needs(cluster->agent->store) & 1u << need)
			cJSON_AddItemToArray(needs, cJSON_CreateString(names[need]));
	}
}

/* Tells a reader, who may not list the agents' pods, that a rollout has not finished here. */
static size_t count_agent_pods(const struct agent *agent)
{
	const char *namespace = kube_client_namespace(agent->cluster->session->client);
	size_t count = 0;

	for (const struct kube_pod *pod = store_first_pod_on(agent->store, agent->node_name); pod;
	     pod = store_next_pod_on(pod)) {
		const char *name = labels_get(&pod->meta.labels, "app.kubernetes.io/name");
		const char *part = labels_get(&pod->meta.labels, "app.kubernetes.io/component");

		count += name && part && !strcmp(name, "weft") && !strcmp(part, "agent") &&
			 !strcmp(pod->meta.namespace, namespace) && !pod->meta.deleting;
	}
	return count;
}

static size_t count_windows_nodes(const struct store *store)
{
	size_t count = 0;

	for (const struct kube_object *node = store_first(store, KUBE_NODE); node;
	     node = store_next(node))
		count += !strcmp(labels_get(&node->labels, "kubernetes.io/os") ?: "", "windows");
	return count;
}

static void cluster_status(struct agent *agent, struct status *status)
{
	const struct cluster *cluster = agent->cluster;
	const char *source = cluster->session ? kube_client_server(cluster->session->client)
					      : config_string(agent->config, "manifests");
	cJSON *fields = status_fields(status);
	cJSON *counts;

	status_summary(status, "%zu nodes, %zu pods%s, %zu Services and %zu policies from %s",
		       store_count(agent->store, KUBE_NODE), store_count(agent->store, KUBE_POD),
		       scopes[scope_of(cluster)].phrase, store_count(agent->store, KUBE_SERVICE),
		       store_count(agent->store, KUBE_POLICY) +
			       store_count(agent->store, KUBE_CLUSTER_POLICY) +
			       store_count(agent->store, KUBE_CILIUM_POLICY) +
			       store_count(agent->store, KUBE_CILIUM_CLUSTER_POLICY),
		       source);
	cJSON_AddStringToObject(fields, cluster->session ? "apiServer" : "manifests", source);
	report_scope(cluster, fields);
	counts = cJSON_AddObjectToObject(fields, "objects");
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		cJSON_AddNumberToObject(counts, kube_kinds[kind].resource,
					store_count(agent->store, kind));
	if (cluster->folder) {
		cJSON_AddNumberToObject(fields, "files", folder_file_count(cluster->folder));
		folder_each_fault(cluster->folder, report_file, status);
		return;
	}
	cJSON_AddNumberToObject(fields, "agentPods", (double)count_agent_pods(agent));
	cJSON_AddNumberToObject(fields, "windowsNodes", (double)count_windows_nodes(agent->store));
	report_watches(cluster, status);
	if (cluster->session->relay)
		report_relay(cluster->session->relay, status);
	report_policies(agent->store, KUBE_POLICY, status);
	report_policies(agent->store, KUBE_CLUSTER_POLICY, status);
	report_policies(agent->store, KUBE_CILIUM_POLICY, status);
	report_policies(agent->store, KUBE_CILIUM_CLUSTER_POLICY, status);
}

static const struct {
	const char *name;
	enum metric_type type;
	const char *help;
} watch_families[] = {
	{ "weft_watch_age_seconds", METRIC_GAUGE,
	  "Time since the API server last showed the agent's copy to be current." },
	{ "weft_watch_up", METRIC_GAUGE, "1 if the kind has been read and its watch is working." },
	{ "weft_watch_lists_total", METRIC_COUNTER, "Complete lists." },
	{ "weft_watch_events_total", METRIC_COUNTER, "Watch events, bookmarks included." },
	{ "weft_watch_errors_total", METRIC_COUNTER, "Lists and watches that failed." },
	{ "weft_watch_unreadable_total", METRIC_COUNTER, "Objects that could not be read." },
	{ "weft_watch_received_bytes_total", METRIC_COUNTER,
	  "Bytes of lists and watches, as they were sent." },
	{ "weft_watch_via_relay", METRIC_GAUGE, "1 if the kind is read from a relay." },
};

static void write_watch_sample(struct metrics *metrics, const struct watch *watch, size_t family)
{
	const struct reflector *reflector = &watch->reflector;
	const double values[ARRAY_SIZE(watch_families)] = {
		age_seconds(watch),
		store_synced(reflector->store, KUBE_BIT(reflector->kind)) &&
			!*watch->failure.message,
		watch->lists,
		reflector->changes,
		watch->errors,
		reflector->unreadable,
		watch->received_bytes,
		watch->via_relay,
	};

	metrics_sample(metrics, LABELS("resource", kube_kinds[reflector->kind].resource),
		       values[family]);
}

static void cluster_metrics(struct agent *agent, struct metrics *metrics)
{
	const struct cluster *cluster = agent->cluster;

	metrics_family(metrics, "weft_cluster_objects", METRIC_GAUGE,
		       "Objects that the agent holds.");
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		metrics_sample(metrics, LABELS("resource", kube_kinds[kind].resource),
			       store_count(agent->store, kind));
	if (cluster->folder) {
		metrics_gauge(metrics, "weft_manifest_errors",
			      "Manifest files that cannot be read.",
			      folder_each_fault(cluster->folder, NULL, NULL));
		return;
	}
	metrics_family(metrics, "weft_watch_pod_scope", METRIC_GAUGE,
		       "1 for the present scope of the watch of Pods.");
	for (enum scope_state state = 0; state < ARRAY_SIZE(scopes); state++)
		metrics_sample(metrics, LABELS("scope", scopes[state].name),
			       state == scope_of(cluster));
	for (size_t i = 0; i < ARRAY_SIZE(watch_families); i++) {
		metrics_family(metrics, watch_families[i].name, watch_families[i].type,
			       watch_families[i].help);
		for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
			if (watched_kinds(agent) & KUBE_BIT(kind))
				write_watch_sample(metrics, &cluster->session->watches[kind], i);
	}
}

const struct module cluster_module = {
	.name = "cluster",
	.keys = keys,
	.check = cluster_check,
	.open = cluster_open,
	.start = cluster_start,
	.close = cluster_close,
	.status = cluster_status,
	.metrics = cluster_metrics,
};
