#include "plugin/client.h"

#include <errno.h>
#include <string.h>

#include "lib/http/unix_client.h"
#include "weft/cni.h"

#define RETRY_PAUSE_US 50000
#define RELEASE_TIMEOUT_MS 2000

static int code_for_status(int status)
{
	switch (status) {
	case 400:
		return CNI_BAD_CONFIG;
	case 404:
		return CNI_UNKNOWN_CONTAINER;
	case 409:
		return CNI_CHECK_FAILED;
	case 503:
	case 507:
		return CNI_TRY_AGAIN;
	default:
		return CNI_FAILED;
	}
}

static bool is_restarting(int err)
{
	return err == -ENOENT || err == -ECONNREFUSED || err == -ECONNRESET;
}

int client_ask(struct call *call, const struct client_request *request, cJSON **reply)
{
	AUTO(free) char *body = request->body ? cJSON_PrintUnformatted(request->body) : NULL;
	const struct http_request http = {
		.socket_path = call->socket_path,
		.method = body ? "POST" : "GET",
		.target = request->path,
		.body = body,
		.timeout_ms = request->timeout_ms,
	};
	uint64_t deadline_ms = monotonic_ms() + request->retry_ms;
	AUTO(free) struct http_reply *answer = NULL;
	AUTO(cJSON_Delete) cJSON *json = NULL;
	int err;

	if (request->body && !body)
		return call_fail_memory(call);
	while (is_restarting(err = http_call(&http, &answer)) && monotonic_ms() < deadline_ms)
		usleep(RETRY_PAUSE_US);
	if (err)
		return call_fail(call, CNI_TRY_AGAIN,
				 "the agent, weftd, does not answer at %s (%s): try again later",
				 call->socket_path, strerror(-err));

	if (json_parse(&json, answer->body, answer->size, NULL))
		return call_fail(call, CNI_FAILED, "the agent's reply (status %d) is not JSON",
				 answer->status);
	if (answer->status != 200)
		return call_fail(call, code_for_status(answer->status), "%s",
				 json_string(json, "error", "the agent gave no reason"));
	if (reply)
		*reply = take(json);
	return 0;
}

void client_release(const struct call *call, const char *host_interface)
{
	AUTO(cJSON_Delete) cJSON *body = cJSON_CreateObject();
	const struct client_request request = {
		.path = CNI_PATH_DEL,
		.body = body,
		.timeout_ms = RELEASE_TIMEOUT_MS,
	};
	struct call quiet = { .socket_path = call->socket_path };

	if (cJSON_AddStringToObject(body, "hostInterface", host_interface))
		client_ask(&quiet, &request, NULL);
}
