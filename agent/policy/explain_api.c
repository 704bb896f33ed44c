#include "agent/policy/explain_api.h"

#include <errno.h>
#include <event2/event.h>
#include <string.h>
#include <utlist.h>

#include "agent/core/api.h"
#include "agent/cluster/cluster.h"
#include "agent/datapath/names.h"
#include "agent/policy/reconcile.h"
#include "lib/policy/explain.h"

/* Less than the silence that `kubectl weft` allows a node. */
#define PATIENCE_MS 10000
#define POLL_US 10000

/* Readers may ask too, and must not use up the requests that pods need. */
#define WAITING_MAX 32

struct question {
	struct explainer *explainer;
	struct api_request *request;
	uint64_t asked_ms;
	struct question *prev, *next;
};

static void list_learned(void *datapath, const struct ip_addr *pod, struct learned_names *out)
{
	struct endpoint_value endpoint;

	if (!table_get(datapath, TABLE_ENDPOINTS, pod, &endpoint))
		datapath_learned_names(datapath, endpoint.ifindex, out);
}

static void answer(const struct explainer *explainer, struct api_request *request)
{
	struct local_pods local_pods = policies_local_pods(explainer->agent->policies);
	struct explain_query query = {
		.store = explainer->agent->store,
		.settings = explainer->settings,
		.local_pods = &local_pods,
		.egress = explainer->agent->egress,
		.gateways = config_json(explainer->agent->config, "gateways"),
		.from = api_query(request, "from") ?: "",
		.to = api_query(request, "to") ?: "",
		.port = api_query(request, "port") ?: "",
		.ipv6 = strcmp(api_query(request, "ipv6") ?: "", "true") == 0,
		.list_learned = list_learned,
		.context = explainer->agent->datapath,
	};
	struct parse_error problem;
	cJSON *reply;
	int error = explain(&query, &reply, &problem);

	free(local_pods.items);
	if (error)
		api_reply_error(request, error == -ENOENT ? API_NOT_FOUND : API_BAD_REQUEST, "%s",
				problem.message);
	else
		api_reply(request, API_OK, reply);
}

static bool is_up_to_date(const struct agent *agent)
{
	return store_has_all_pods(agent->store) && policies_are_applied(agent->policies);
}

/* For a request that cannot wait. The answer needs the pods, but not the tables. */
static void answer_or_put_off(const struct explainer *explainer, struct api_request *request)
{
	if (store_has_all_pods(explainer->agent->store))
		answer(explainer, request);
	else
		api_reply_error(
			request, API_UNAVAILABLE,
			"this agent is still reading other nodes' pods: ask again in a minute");
}

static void question_free(void *context)
{
	struct question *question = context;
	struct explainer *explainer = question->explainer;

	DL_DELETE(explainer->questions, question);
	free(question);
	store_need_all_pods(explainer->agent->store, POD_NEED_EXPLAIN, explainer->questions);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct explainer *explainer = context;
	struct question *question, *next;

	DL_FOREACH_SAFE(explainer->questions, question, next) {
		if (!is_up_to_date(explainer->agent) &&
		    monotonic_ms() - question->asked_ms < PATIENCE_MS)
			continue;
		answer_or_put_off(explainer, question->request);
		question_free(question);
	}
	if (!explainer->questions)
		event_del(explainer->timer);
}

static void defer_until_up_to_date(struct explainer *explainer, struct api_request *request)
{
	struct question *question;
	size_t waiting;

	DL_COUNT(explainer->questions, question, waiting);
	question = waiting < WAITING_MAX ? malloc(sizeof(*question)) : NULL;
	if (!question) {
		answer_or_put_off(explainer, request);
		return;
	}
	*question = (struct question){ explainer, request, .asked_ms = monotonic_ms() };
	DL_APPEND(explainer->questions, question);
	api_defer(request, question_free, question);
	if (!waiting)
		event_add(explainer->timer, &(struct timeval){ .tv_usec = POLL_US });
}

static void handle(struct api_request *request, void *context)
{
	struct explainer *explainer = context;
	struct store *store = explainer->agent->store;

	cluster_refresh(explainer->agent->cluster);
	if (!store_synced(store, POLICY_KINDS)) {
		api_reply_error(request, API_UNAVAILABLE, "the cluster has not been read yet");
		return;
	}
	/* Even a brief need keeps the pods for the next question. */
	store_need_all_pods(store, POD_NEED_EXPLAIN, true);
	if (is_up_to_date(explainer->agent))
		answer(explainer, request);
	else
		defer_until_up_to_date(explainer, request);
	store_need_all_pods(store, POD_NEED_EXPLAIN, explainer->questions);
}

int explainer_open(struct explainer *explainer, struct agent *agent,
		   const struct policy_settings *settings)
{
	explainer->agent = agent;
	explainer->settings = settings;
	explainer->timer = event_new(agent->base, -1, EV_PERSIST, on_timer, explainer);
	if (!explainer->timer)
		return -ENOMEM;
	return api_route(agent->api, API_GET, "/v1/explain", handle, explainer);
}

void explainer_close(struct explainer *explainer)
{
	if (explainer->timer)
		event_free(take(explainer->timer));
}
