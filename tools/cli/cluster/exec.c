/*
 * Each node has one WebSocket, on which nothing is sent after the request. Standard input is
 * attached all the same, because its end tells the remote command that this process has gone.
 */
#include "tools/cli/cluster/exec.h"

#include <string.h>

#include "tools/cli/cluster/pod_state.h"

#define PARALLEL_MAX 32
#define MESSAGES_MAX (64 << 10)
#define OUTPUT_MAX (256 << 20)

/* The key only protects browsers from caching proxies, so any 16 bytes will do here. */
static const char *const upgrade_headers[] = {
	"Connection: Upgrade",
	"Upgrade: websocket",
	"Sec-WebSocket-Version: 13",
	"Sec-WebSocket-Key: d2VmdHdlZnR3ZWZ0d2VmdA==",
	("Sec-WebSocket-Protocol: " CHANNELS_PROTOCOL),
	NULL,
};

static void try_next_pod(struct remote_node *node);

void remote_stop(struct remote *remote, int result)
{
	if (!remote->result)
		remote->result = result;
	event_base_loopbreak(remote->base);
}

const char *remote_failure(struct remote_node *node)
{
	if (node->exit_status >= 0 && !*node->error) {
		AUTO(free) char *line = evbuffer_readln(node->err, NULL, EVBUFFER_EOL_LF);
		const char *text = line ?: "its answer was cut short";

		snprintf(node->error, sizeof(node->error), "%s",
			 strncmp(text, "weft: ", 6) == 0 ? text + 6 : text);
	}
	return node->error;
}

cJSON *remote_json(struct remote_node *node)
{
	size_t size = evbuffer_get_length(node->out);
	AUTO(cJSON_Delete) cJSON *json = NULL;

	if (size)
		json_parse(&json, (char *)evbuffer_pullup(node->out, -1), size, NULL);
	return cJSON_IsObject(json) ? take(json) : NULL;
}

static void report_progress(struct remote_node *node)
{
	struct remote *remote = node->remote;
	int result = 0;

	if (!remote->result && remote->on_progress)
		result = remote->on_progress(node, remote->context);
	if (result)
		remote_stop(remote, result);
}

/* What an earlier pod said is kept: a later one is often only one that the user may not enter. */
static void note_failure(struct remote_node *node, const char *error)
{
	if (node->exit_status < 0 && !*node->error)
		snprintf(node->error, sizeof(node->error), "%s", error);
}

static void finish(struct remote_node *node)
{
	node->done = true;
	node->remote->running--;
	report_progress(node);
	event_base_loopbreak(node->remote->base);
}

/* The command's result arrives as a Kubernetes Status, whose first cause holds any exit code. */
static void read_status(struct remote_node *node, const char *otherwise)
{
	AUTO(cJSON_Delete)
	cJSON *status = cJSON_ParseWithLength((char *)evbuffer_pullup(node->status, -1),
					      evbuffer_get_length(node->status));
	const cJSON *cause = cJSON_GetArrayItem(json_get(status, "details.causes"), 0);
	int64_t code;

	if (strcmp(json_string(status, "status", ""), "Success") == 0)
		node->exit_status = 0;
	else if (strcmp(json_string(cause, "reason", ""), "ExitCode") == 0 &&
		 text_parse_int(json_string(cause, "message", ""), 0, 255, &code) == 0)
		node->exit_status = (int)code;
	else
		note_failure(node, json_string(status, "message", otherwise));
}

static int on_channel(enum channel channel, const void *data, size_t size, void *context)
{
	struct remote_node *node = context;

	node->has_output |= channel == CHANNEL_STDOUT && size;
	if (channel == CHANNEL_STDOUT && evbuffer_get_length(node->out) > OUTPUT_MAX)
		return -EMSGSIZE;
	if (channel == CHANNEL_STDOUT)
		return evbuffer_add(node->out, data, size) ? -ENOMEM : 0;
	if (channel == CHANNEL_STDERR && evbuffer_get_length(node->err) < MESSAGES_MAX)
		return evbuffer_add(node->err, data, size) ? -ENOMEM : 0;
	if (channel == CHANNEL_STATUS && evbuffer_get_length(node->status) < MESSAGES_MAX)
		return evbuffer_add(node->status, data, size) ? -ENOMEM : 0;
	return 0;
}

static void forget_result(struct remote_node *node)
{
	evbuffer_drain(node->err, evbuffer_get_length(node->err));
	node->exit_status = -1;
	node->error[0] = '\0';
}

static int on_data(void *context, const char *data, size_t size)
{
	struct remote_node *node = context;
	int error;

	if (!node->connected)
		forget_result(node);
	node->connected = true;
	error = channels_parse(&node->channels, (const uint8_t *)data, size, on_channel, node);
	report_progress(node);
	return !error && node->channels.closed ? -ESHUTDOWN : error;
}

static void on_done(void *context, const struct fetch_result *result)
{
	struct remote_node *node = context;
	struct parse_error error = { .message = "the connection was closed" };

	node->fetch = NULL;
	if (!node->channels.closed && (result->error || result->status != 101))
		kube_describe(result, &error);
	read_status(node, error.message);
	if (node->has_output || node->exit_status == 0 || node->remote->result)
		finish(node);
	else
		try_next_pod(node);
}

static bool start_in_pod(struct remote_node *node, const struct remote_pod *pod)
{
	struct remote *remote = node->remote;
	AUTO(free)
	char *path = text_printf("%s&stdin=true&stdout=true&stderr=true&command=weft%s",
				 pod->exec_path, node->query ?: remote->query);
	const struct kube_request request = {
		.path = path,
		.headers = upgrade_headers,
		.upgrade = true,
		.silence_ms = remote->silence_ms,
		.on_data = on_data,
		.on_done = on_done,
		.context = node,
	};
	struct parse_error error = { .message = "out of memory" };

	node->channels = (struct channels){};
	node->connected = false;
	evbuffer_drain(node->status, evbuffer_get_length(node->status));
	if (path && kube_start(remote->client, &request, &node->fetch, &error) == 0)
		return true;
	note_failure(node, error.message);
	return false;
}

/* A pod whose container is said to be down is tried too, because a pod's status lags behind. */
static void try_next_pod(struct remote_node *node)
{
	while (node->next_pod < node->pods.count) {
		const struct remote_pod *pod = &node->pods.items[node->next_pod++];
		char text[POD_TEXT_SIZE];

		if (pod_state(pod->json, text) >= POD_STARTING)
			note_failure(node, text);
		if (pod->exec_path && start_in_pod(node, pod))
			return;
	}
	note_failure(node, "it has no pod of Weft's");
	finish(node);
}

static void start(struct remote_node *node)
{
	forget_result(node);
	evbuffer_drain(node->out, evbuffer_get_length(node->out));
	node->next_pod = 0;
	node->has_output = node->done = false;
	node->remote->running++;
	try_next_pod(node);
}

bool remote_can_ask(const struct remote_node *node)
{
	for (size_t i = 0; i < node->pods.count; i++)
		if (node->pods.items[i].exec_path)
			return true;
	return false;
}

void remote_add_argument(struct remote *remote, const char *argument)
{
	AUTO(free) char *encoded = argument ? text_url_encode(argument) : NULL;
	AUTO(free) char *query = remote->query;

	remote->query = query && encoded ? text_printf("%s&command=%s", query, encoded) : NULL;
}

static int run(struct remote *remote, struct remote_node *const *nodes, size_t count)
{
	size_t started = 0;

	if (!remote->query)
		return fail(-ENOMEM, "out of memory");
	while (!remote->result && (started < count || remote->running)) {
		if (started < count && remote->running < PARALLEL_MAX)
			start(nodes[started++]);
		else if (event_base_dispatch(remote->base))
			return fail(-EIO, "the event loop failed");
	}
	remote->query[0] = '\0';
	return remote->result;
}

int remote_exec(struct remote *remote)
{
	return run(remote, remote->nodes, remote->count);
}

int remote_exec_on(struct remote_node *node)
{
	return run(node->remote, &node, 1);
}

int remote_get(struct remote *remote, const char *path)
{
	remote_add_argument(remote, "relay");
	remote_add_argument(remote, path);
	return remote_exec(remote);
}

void remote_start_get(struct remote_node *node, const char *path)
{
	AUTO(free) char *encoded = path ? text_url_encode(path) : NULL;

	free(node->query);
	node->query = encoded ? text_printf("&command=relay&command=%s", encoded) : NULL;
	if (node->query)
		start(node);
	else
		remote_stop(node->remote, fail(-ENOMEM, "out of memory"));
}
