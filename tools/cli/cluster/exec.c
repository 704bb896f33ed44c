/*
 * Each node has one WebSocket, on which nothing is sent after the request. Standard input is
 * attached all the same, because its end tells the remote command that this process has gone.
 */
#include "tools/cli/cluster/exec.h"

#include <string.h>
#include <sys/resource.h>

#define PARALLEL_MAX 32
#define SILENCE_MS 15000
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

static void node_destroy(struct remote_node *node)
{
	fetch_cancel(node->fetch);
	if (node->out)
		evbuffer_free(node->out);
	if (node->err)
		evbuffer_free(node->err);
	if (node->status)
		evbuffer_free(node->status);
	free(node->exec_path);
	free(node->name);
}

void remote_close(struct remote *remote)
{
	if (!remote)
		return;
	for (size_t i = 0; i < remote->count; i++)
		node_destroy(&remote->nodes[i]);
	kube_client_close(remote->client);
	if (remote->base)
		event_base_free(remote->base);
	free(remote->nodes);
	free(remote->query);
	free(remote);
}

void remote_keep_only(struct remote *remote, size_t index)
{
	for (size_t i = 0; i < remote->count; i++)
		if (i != index)
			node_destroy(&remote->nodes[i]);
	remote->nodes[0] = remote->nodes[index];
	remote->count = 1;
}

void remote_stop(struct remote *remote, int result)
{
	if (!remote->result)
		remote->result = result;
	event_base_loopbreak(remote->base);
}

const char *remote_failure(struct remote_node *node)
{
	if (node->exit_status >= 0) {
		AUTO(free) char *line = evbuffer_readln(node->err, NULL, EVBUFFER_EOL_LF);

		if (line)
			snprintf(node->error, sizeof(node->error), "%s",
				 strncmp(line, "weft: ", 6) == 0 ? line + 6 : line);
		else if (!*node->error)
			snprintf(node->error, sizeof(node->error), "its answer was cut short");
	}
	return node->error;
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

static void finish(struct remote_node *node, const char *error)
{
	if (node->exit_status >= 0)
		node->error[0] = '\0';
	else if (error)
		snprintf(node->error, sizeof(node->error), "%s", error);
	node->fetch = NULL;
	node->done = true;
	node->remote->finished++;
	report_progress(node);
	event_base_loopbreak(node->remote->base);
}

/* The command's result arrives as a Kubernetes Status, whose first cause holds any exit code. */
static void finish_with_status(struct remote_node *node, const char *otherwise)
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
	finish(node, json_string(status, "message", otherwise));
}

static int on_channel(enum channel channel, const void *data, size_t size, void *context)
{
	struct remote_node *node = context;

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

static int on_data(void *context, const char *data, size_t size)
{
	struct remote_node *node = context;
	int error = channels_parse(&node->channels, (const uint8_t *)data, size, on_channel, node);

	report_progress(node);
	return !error && node->channels.closed ? -ESHUTDOWN : error;
}

static void on_done(void *context, const struct fetch_result *result)
{
	struct remote_node *node = context;
	struct parse_error error = { .message = "the connection was closed" };

	if (!node->channels.closed && (result->error || result->status != 101))
		kube_describe(result, &error);
	finish_with_status(node, error.message);
}

static void start(struct remote_node *node)
{
	struct remote *remote = node->remote;
	AUTO(free) char *path = text_printf("%s%s", node->exec_path ?: "", remote->query);
	struct kube_request request = {
		.path = path,
		.headers = upgrade_headers,
		.upgrade = true,
		.silence_ms = SILENCE_MS,
		.on_data = on_data,
		.on_done = on_done,
		.context = node,
	};
	struct parse_error error;

	if (!node->exec_path)
		finish(node, NULL);
	else if (!path)
		finish(node, "out of memory");
	else if (kube_start(remote->client, &request, &node->fetch, &error))
		finish(node, error.message);
}

void remote_add_argument(struct remote *remote, const char *argument)
{
	AUTO(free) char *encoded = argument ? text_url_encode(argument) : NULL;
	AUTO(free) char *query = remote->query;

	remote->query = query && encoded ? text_printf("%s&command=%s", query, encoded) : NULL;
}

static void allow_many_connections(void)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
}

int remote_exec(struct remote *remote)
{
	if (!remote->query)
		return fail(-ENOMEM, "out of memory");
	allow_many_connections();
	while (!remote->result && remote->finished < remote->count) {
		if (remote->started < remote->count &&
		    (remote->endless || remote->started - remote->finished < PARALLEL_MAX))
			start(&remote->nodes[remote->started++]);
		else if (event_base_dispatch(remote->base))
			return fail(-EIO, "the event loop failed");
	}
	return remote->result;
}

int remote_get(struct remote *remote, const char *path)
{
	remote_add_argument(remote, "relay");
	remote_add_argument(remote, path);
	return remote_exec(remote);
}
