/* Calls to the agent, and what their failures mean to the person at the terminal. */
#include <errno.h>
#include <string.h>

#include "lib/http/unix_client.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "tools/cli/core/cli.h"

#define CALL_TIMEOUT_MS 30000
#define LINE_MAX_BYTES (16 << 20)

struct stream {
	int (*receive)(const void *data, size_t size, void *context);
	void *context;
	int result;
};

struct lines {
	int (*receive)(const cJSON *object, void *context);
	void *context;
	char *partial;
	size_t size;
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
	int err = reply->status == 404 ? -ENOENT : -EREMOTEIO;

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

int cli_call(struct cli *cli, const char *method, const char *path, const cJSON *body,
	     cJSON **reply)
{
	AUTO(free) char *text = body ? cJSON_PrintUnformatted(body) : NULL;
	AUTO(free) struct http_reply *answer = NULL;
	struct http_request request = {
		.socket_path = cli->socket_path,
		.method = method,
		.target = path,
		.body = text,
		.timeout_ms = CALL_TIMEOUT_MS,
	};
	int err = body && !text ? -ENOMEM : http_call(&request, &answer);

	if (err)
		return explain_failure(cli, err);
	err = explain_refusal(answer);
	return err || !reply ? err : parse_reply(answer->body, answer->size, reply);
}

int cli_get(struct cli *cli, const char *path, cJSON **reply)
{
	return cli_call(cli, "GET", path, NULL, reply);
}

static int on_data(const char *data, size_t size, void *context)
{
	struct stream *stream = context;

	stream->result = stream->receive(data, size, stream->context);
	return stream->result;
}

int cli_stream(struct cli *cli, const char *path,
	       int (*receive)(const void *data, size_t size, void *context), void *context)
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

static int on_line(const struct lines *lines, const char *text, size_t size)
{
	AUTO(cJSON_Delete) cJSON *object = NULL;

	if (!size)
		return 0;
	return parse_reply(text, size, &object) ?: lines->receive(object, lines->context);
}

static int split_lines(const void *data, size_t size, void *context)
{
	struct lines *lines = context;
	char *start, *end, *newline;
	int result = 0;

	if (lines->size > LINE_MAX_BYTES)
		return fail(-EMSGSIZE, "a line of the agent's answer is too long");
	start = realloc(lines->partial, lines->size + size + 1);
	if (!start)
		return fail(-ENOMEM, "out of memory");
	lines->partial = start;
	end = mempcpy(start + lines->size, data, size);

	while (!result && (newline = memchr(start, '\n', (size_t)(end - start)))) {
		result = on_line(lines, start, (size_t)(newline - start));
		start = newline + 1;
	}
	lines->size = (size_t)(end - start);
	memmove(lines->partial, start, lines->size);
	return result;
}

int cli_stream_json(struct cli *cli, const char *path,
		    int (*receive)(const cJSON *object, void *context), void *context)
{
	struct lines lines = { .receive = receive, .context = context };
	int result = cli_stream(cli, path, split_lines, &lines);

	free(lines.partial);
	if (!result && lines.size)
		return fail(-ECONNRESET, "the agent's answer was cut short");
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
