/* Calls to the agent's socket, with their failures explained for the user. */
#include <event2/buffer.h>
#include <string.h>

#include "tools/cli/core/cli.h"

#define CALL_TIMEOUT_MS 30000
#define LINE_MAX_BYTES (16 << 20)

struct stream {
	int (*receive)(const char *data, size_t size, void *context);
	void *context;
	int result; /* kept apart from the failures of the call itself */
};

struct lines {
	int (*receive)(const cJSON *object, void *context);
	void *context;
	struct evbuffer *pending; /* the start of a line whose end has not arrived */
};

static int explain_failure(const struct cli *cli, int err)
{
	if (err == -EINTR)
		return err;
	if (err == -ENOENT || err == -ECONNREFUSED)
		return fail(err, "no agent is listening on %s; is weftd running on this node?",
			    cli->socket_path);
	if (err == -EACCES || err == -EPERM)
		return fail(err, "only root may use %s", cli->socket_path);
	return fail_errno(err, "no answer from the agent on %s", cli->socket_path);
}

static int explain_refusal(const struct http_reply *reply)
{
	AUTO(cJSON_Delete) cJSON *body = NULL;
	int err = reply->status == 404 ? -ENOENT : -EIO;

	if (reply->status / 100 == 2)
		return 0;
	if (json_parse(&body, reply->body, reply->size, NULL) || !json_string(body, "error", NULL))
		return fail(err, "the agent answered with status %d", reply->status);
	return fail(err, "%s", json_string(body, "error", ""));
}

static int parse_reply(const char *text, size_t size, cJSON **out)
{
	struct parse_error error;

	if (json_parse(out, text, size, &error))
		return fail(-EPROTO, "the agent's answer is not JSON: %s", error.message);
	return 0;
}

int cli_try(const struct cli *cli, const char *path, const cJSON *body, int timeout_ms,
	    struct http_reply **reply)
{
	AUTO(free) char *text = body ? cJSON_PrintUnformatted(body) : NULL;
	const struct http_request request = {
		.socket_path = cli->socket_path,
		.method = body ? "POST" : "GET",
		.target = path,
		.body = text,
		.timeout_ms = timeout_ms,
	};

	return body && !text ? -ENOMEM : http_call(&request, reply);
}

int cli_call(struct cli *cli, const char *path, const cJSON *body, cJSON **reply)
{
	AUTO(free) struct http_reply *answer = NULL;
	int err = cli_try(cli, path, body, CALL_TIMEOUT_MS, &answer);

	if (err)
		return explain_failure(cli, err);
	err = explain_refusal(answer);
	return err ? err : parse_reply(answer->body, answer->size, reply);
}

int cli_get(struct cli *cli, const char *path, cJSON **reply)
{
	return cli_call(cli, path, NULL, reply);
}

static int on_data(const char *data, size_t size, void *context)
{
	struct stream *stream = context;

	stream->result = stream->receive(data, size, stream->context);
	return stream->result;
}

int cli_stream(struct cli *cli, const char *path,
	       int (*receive)(const char *data, size_t size, void *context), void *context)
{
	AUTO(free) struct http_reply *answer = NULL;
	struct stream stream = { .receive = receive, .context = context };
	struct http_request request = {
		.socket_path = cli->socket_path,
		.target = path,
		.timeout_ms = CALL_TIMEOUT_MS,
		.receive = on_data,
		.context = &stream,
	};
	int err = http_call(&request, &answer);

	if (stream.result)
		return stream.result;
	return err ? explain_failure(cli, err) : explain_refusal(answer);
}

static int split_lines(const char *data, size_t size, void *context)
{
	struct lines *lines = context;
	int result = 0;

	if (evbuffer_get_length(lines->pending) > LINE_MAX_BYTES)
		return fail(-EMSGSIZE, "a line of the agent's answer is too long");
	if (evbuffer_add(lines->pending, data, size))
		return fail(-ENOMEM, "out of memory");
	while (!result) {
		AUTO(free) char *text = evbuffer_readln(lines->pending, &size, EVBUFFER_EOL_LF);
		AUTO(cJSON_Delete) cJSON *object = NULL;

		if (!text)
			break;
		result = size ? parse_reply(text, size, &object) : 0;
		if (object)
			result = lines->receive(object, lines->context);
	}
	return result;
}

int cli_stream_json(struct cli *cli, const char *path,
		    int (*receive)(const cJSON *object, void *context), void *context)
{
	struct lines lines = { receive, context, evbuffer_new() };
	int result;

	if (!lines.pending)
		return fail(-ENOMEM, "out of memory");
	result = cli_stream(cli, path, split_lines, &lines);
	if (!result && evbuffer_get_length(lines.pending))
		result = fail(-ECONNRESET, "the agent's answer was cut short");
	evbuffer_free(lines.pending);
	return result;
}

int cli_show(struct cli *cli, const char *path, int (*print)(struct cli *cli, const cJSON *reply))
{
	AUTO(cJSON_Delete) cJSON *reply = NULL;
	int err = cli_get(cli, path, &reply);

	if (err)
		return err;
	return cli->json ? cli_print_json(reply) : print(cli, reply);
}
