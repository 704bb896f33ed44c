/*
 * POST /v1/captures {"pod": "NAMESPACE/NAME"} makes the pod's packets visible on its host link for
 * a few seconds. The client repeats it, so nothing is left behind by one that is killed.
 */
#include <stdio.h>
#include <string.h>

#include "agent/core/agent.h"
#include "agent/core/api.h"
#include "agent/endpoint/endpoint.h"
#include "lib/base/json.h"
#include "lib/base/log.h"

#define LEASE_MS 5000
#define CHECK_MS 2000
#define CAPTURES_MAX 64
#define UNUSED 0 /* the ifindex of a free lease */

static struct lease {
	uint32_t ifindex;
	uint64_t until_ms;
} leases[CAPTURES_MAX];

static struct lease *lease_of(uint32_t ifindex)
{
	for (size_t i = 0; i < CAPTURES_MAX; i++)
		if (leases[i].ifindex == ifindex)
			return &leases[i];
	return NULL;
}

static void expire(void *context)
{
	struct agent *agent = context;

	for (struct lease *lease = leases; lease < leases + CAPTURES_MAX; lease++) {
		const struct endpoint *endpoint;

		if (lease->ifindex == UNUSED || lease->until_ms > monotonic_ms())
			continue;
		endpoint = endpoint_by_ifindex(agent->endpoints, lease->ifindex);
		if (!endpoint ||
		    endpoint_set_flags(agent->endpoints, endpoint, ENDPOINT_CAPTURE, 0) == 0)
			lease->ifindex = UNUSED;
	}
}

static const struct endpoint *find_pod(const struct agent *agent, const char *pod)
{
	const char *slash = strchr(pod, '/');
	char namespace[256] = "default";

	if (slash)
		snprintf(namespace, sizeof(namespace), "%.*s", (int)(slash - pod), pod);
	pod = slash ? slash + 1 : pod;
	return *pod ? endpoint_by_pod(agent->endpoints, namespace, pod) : NULL;
}

static void on_capture(struct api_request *request, void *context)
{
	struct agent *agent = context;
	const char *pod = json_string(api_body(request), "pod", "");
	const struct endpoint *endpoint = find_pod(agent, pod);
	struct lease *lease;
	cJSON *reply;
	int error;

	if (!endpoint) {
		api_reply_error(request, API_NOT_FOUND,
				"%s has no pod \"%.300s\"; see weft endpoints", agent->node_name,
				pod);
		return;
	}
	lease = lease_of(endpoint->value.ifindex) ?: lease_of(UNUSED);
	if (!lease) {
		api_reply_error(request, API_UNAVAILABLE, "%d captures are the limit",
				CAPTURES_MAX);
		return;
	}
	if (!(endpoint->value.flags & ENDPOINT_CAPTURE)) {
		error = endpoint_set_flags(agent->endpoints, endpoint, ENDPOINT_CAPTURE,
					   ENDPOINT_CAPTURE);
		if (error) {
			api_reply_error(request, API_INTERNAL, "cannot capture: %s",
					strerror(-error));
			return;
		}
		log_info("capturing the packets of %s/%s", endpoint->pod_namespace,
			 endpoint->pod_name);
	}
	*lease = (struct lease){ endpoint->value.ifindex, monotonic_ms() + LEASE_MS };

	reply = cJSON_CreateObject();
	cJSON_AddStringToObject(reply, "pod", pod);
	cJSON_AddStringToObject(reply, "interface", endpoint->host_interface);
	cJSON_AddNumberToObject(reply, "ifindex", endpoint->value.ifindex);
	api_reply(request, API_OK, reply);
}

/* Captures that an earlier agent began get one more lease. */
static int capture_open(struct agent *agent)
{
	struct lease *lease = leases;
	int error;

	for (const struct endpoint *endpoint = endpoint_next(agent->endpoints, NULL);
	     endpoint && lease < leases + CAPTURES_MAX;
	     endpoint = endpoint_next(agent->endpoints, endpoint))
		if (endpoint->value.flags & ENDPOINT_CAPTURE)
			*lease++ = (struct lease){ endpoint->value.ifindex,
						   monotonic_ms() + LEASE_MS };
	error = agent_every(agent, CHECK_MS, expire, agent);
	return error ? error : api_route(agent->api, API_POST, "/v1/captures", on_capture, agent);
}

const struct module capture_module = {
	.name = "capture",
	.open = capture_open,
};
