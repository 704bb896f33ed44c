/* A whole node's records may be many, so they are streamed, one pod in each turn of the loop. */
#include "agent/names/listing.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/core/api.h"
#include "agent/datapath/names.h"
#include "agent/endpoint/endpoint.h"
#include "lib/base/addr.h"
#include "lib/base/json.h"

#define POD_TEXT_SIZE 320

struct listing {
	struct agent *agent;
	struct api_request *request;
	ARRAY(, uint32_t) links; /* of the pods to list */
	size_t next;
};

static void listing_free(void *context)
{
	struct listing *listing = context;

	free(listing->links.items);
	free(listing);
}

static const char *pod_text(char out[POD_TEXT_SIZE], const struct endpoint *endpoint)
{
	snprintf(out, POD_TEXT_SIZE, "%s/%s", endpoint->pod_namespace,
		 *endpoint->pod_name ? endpoint->pod_name : endpoint->container_id);
	return out;
}

static cJSON *describe_pod(const struct agent *agent, const struct endpoint *endpoint)
{
	cJSON *json = cJSON_CreateObject(), *records;
	struct learned_names learned = {};
	int error = datapath_learned_names(agent->datapath, endpoint->value.ifindex, &learned);
	char pod[POD_TEXT_SIZE];

	cJSON_AddStringToObject(json, "pod", pod_text(pod, endpoint));
	if (error)
		cJSON_AddStringToObject(json, "error", strerror(-error));
	records = cJSON_AddArrayToObject(json, "records");
	for (size_t i = 0; records && i < learned.count; i++) {
		const struct learned_name *record = &learned.items[i];
		cJSON *item = cJSON_CreateObject();

		cJSON_AddStringToObject(item, "name", record->name);
		cJSON_AddStringToObject(item, "address", addr_text(&record->addr));
		cJSON_AddNumberToObject(item, "expiresInSeconds", record->seconds_left);
		cJSON_AddStringToObject(item, "trust", record->trusted ? "cluster" : "namespace");
		cJSON_AddItemToArray(records, item);
	}
	free(learned.items);
	return json;
}

static void send_next(void *context)
{
	struct listing *listing = context;

	while (listing->next < listing->links.count) {
		const struct endpoint *endpoint = endpoint_by_ifindex(
			listing->agent->endpoints, listing->links.items[listing->next++]);
		AUTO(cJSON_Delete)
		cJSON *json = endpoint ? describe_pod(listing->agent, endpoint) : NULL;

		if (json && !api_stream_json(listing->request, json))
			return;
	}
	api_stream_end(listing->request);
	listing_free(listing);
}

static void handle(struct api_request *request, void *context)
{
	struct listing *listing = calloc(1, sizeof(*listing));
	const char *wanted = api_query(request, "pod");
	const struct endpoint *endpoint = NULL;
	struct agent *agent = context;
	char pod[POD_TEXT_SIZE];

	while (listing && (endpoint = endpoint_next(agent->endpoints, endpoint))) {
		if ((!wanted || strcmp(wanted, pod_text(pod, endpoint)) == 0) &&
		    !array_push(listing->links.items, listing->links.count,
				endpoint->value.ifindex))
			listing_free(take(listing));
	}
	if (!listing) {
		api_reply(request, API_OK, NULL);
	} else if (wanted && !listing->links.count) {
		api_reply_error(request, API_NOT_FOUND, "there is no pod %s on %s", wanted,
				agent->node_name);
		listing_free(listing);
	} else {
		listing->agent = agent;
		listing->request = request;
		api_stream_start(request, API_JSON_LINES, listing_free, listing);
		api_stream_on_drained(request, send_next);
		send_next(listing);
	}
}

int names_serve(struct agent *agent)
{
	return api_route(agent->api, API_GET, "/v1/fqdn", handle, agent);
}
