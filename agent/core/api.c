#include "agent/core/api.h"

#include <errno.h>
#include <event2/http.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "lib/base/array.h"
#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/http/server.h"

#define JSON_TYPE "application/json"
#define PARAMETERS_MAX 1024

struct route {
	enum api_method method;
	const char *path;
	void (*handle)(struct api_request *request, void *context);
	void *context;
};

struct api {
	struct sockaddr_un address;
	struct event_base *base;
	struct stat file; /* the socket's, as it was bound */
	struct http_server *server;
	struct http_pool pool;
	struct route *routes;
	size_t route_count;
	bool any_user;
};

struct parameter {
	char *name;
	char *value;
};

struct api_request {
	struct http_connection http;
	struct parameter *parameters;
	size_t parameter_count;
	cJSON *body;

	/* Set by the handler. */
	void (*gone)(void *context);
	void (*drained)(void *context);
	void *context;
};

static const char *const method_names[] = {
	[API_GET] = "GET",
	[API_POST] = "POST",
	[API_PUT] = "PUT",
	[API_DELETE] = "DELETE",
};

/* ---- Requests ---- */

const cJSON *api_body(const struct api_request *request)
{
	return request->body;
}

const char *api_query(const struct api_request *request, const char *name)
{
	for (size_t i = 0; i < request->parameter_count; i++)
		if (strcmp(request->parameters[i].name, name) == 0)
			return request->parameters[i].value;
	return NULL;
}

int api_query_each(const struct api_request *request,
		   int (*callback)(const char *name, const char *value, void *context),
		   void *context)
{
	int result = 0;

	for (size_t i = 0; i < request->parameter_count && !result; i++)
		result = callback(request->parameters[i].name, request->parameters[i].value,
				  context);
	return result;
}

/* Returns NULL for text with an encoded NUL, which would cut the string short. */
static char *decode(const char *text)
{
	size_t size;
	AUTO(free) char *decoded = evhttp_uridecode(text, 1, &size);

	return decoded && strlen(decoded) == size ? take(decoded) : NULL;
}

static int parse_query(struct api_request *request)
{
	char *rest = request->http.head.query;

	for (char *pair; (pair = strsep(&rest, "&"));) {
		struct parameter *added;

		if (!*pair)
			continue;
		if (request->parameter_count == PARAMETERS_MAX)
			return -E2BIG;
		added = array_push(request->parameters, request->parameter_count, {});
		if (!added)
			return -ENOMEM;
		added->name = decode(strsep(&pair, "="));
		added->value = decode(pair ?: "");
		if (!added->name || !added->value)
			return -EINVAL;
	}
	return 0;
}

static bool peer_is_trusted(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
	       (peer.uid == 0 || peer.uid == geteuid());
}

static void on_head(struct http_connection *connection, int refusal, void *context)
{
	struct api_request *request = (struct api_request *)connection;
	const struct api *api = context;

	if (!api->any_user && !peer_is_trusted(bufferevent_getfd(connection->stream)))
		api_reply_error(request, API_FORBIDDEN, "only root may use this socket");
	else if (refusal == 431)
		api_reply_error(request, refusal, "the headers exceed %d bytes", API_HEADERS_MAX);
	else if (refusal == API_INTERNAL)
		api_reply(request, refusal, NULL);
	else if (refusal)
		api_reply_error(request, refusal, "expected HTTP/1.1, with a length for any body");
	else if (connection->head.content_length > API_BODY_MAX)
		api_reply_error(request, 413, "the body exceeds %d bytes", API_BODY_MAX);
	else if (parse_query(request))
		api_reply_error(request, API_BAD_REQUEST, "the query is malformed or too long");
}

/* A NULL method matches any. */
static const struct route *find_route(const struct api *api, const char *method, const char *path)
{
	for (size_t i = 0; i < api->route_count; i++) {
		const struct route *route = &api->routes[i];

		if (strcmp(route->path, path) == 0 &&
		    (!method || strcmp(method_names[route->method], method) == 0))
			return route;
	}
	return NULL;
}

static void on_body(struct http_connection *connection, const char *body, void *api)
{
	struct api_request *request = (struct api_request *)connection;
	const struct http_head *head = &connection->head;
	const struct route *route = find_route(api, head->method, head->path);
	struct parse_error error;

	if (head->content_length && json_parse(&request->body, body, head->content_length, &error))
		api_reply_error(request, API_BAD_REQUEST, "the body is not JSON: %s",
				error.message);
	else if (route)
		route->handle(request, route->context);
	else if (find_route(api, NULL, head->path))
		api_reply_error(request, API_BAD_METHOD, "%s does not take %s", head->path,
				head->method);
	else
		api_reply_error(request, API_NOT_FOUND, "weftd " WEFT_VERSION " has no %s",
				head->path);
}

static void on_drained(struct http_connection *connection)
{
	struct api_request *request = (struct api_request *)connection;

	if (request->drained)
		request->drained(request->context);
}

static void on_free(struct http_connection *connection)
{
	struct api_request *request = (struct api_request *)connection;

	if (connection->state == HTTP_HANDLING && request->gone)
		request->gone(request->context);
	for (size_t i = 0; i < request->parameter_count; i++) {
		free(request->parameters[i].name);
		free(request->parameters[i].value);
	}
	free(request->parameters);
	cJSON_Delete(request->body);
}

/* ---- The socket and its routes ---- */

static const struct http_service service = {
	.connection_size = sizeof(struct api_request),
	.head_max = API_HEADERS_MAX,
	.backlog = 4096,
	.on_head = on_head,
	.on_body = on_body,
	.on_drained = on_drained,
	.on_free = on_free,
};

static int start_server(struct api *api)
{
	AUTO(close) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	const char *path = api->address.sun_path;

	/* The file takes its mode from the socket, so other users never have access to it. */
	if (fd < 0 || fchmod(fd, 0600) || (unlink(path) && errno != ENOENT) ||
	    bind(fd, (const struct sockaddr *)&api->address, sizeof(api->address)) ||
	    stat(path, &api->file))
		return -errno;
	api->pool.limit = API_OPEN_REQUESTS_MAX;
	http_server_close(take(api->server));
	return http_server_open(&api->server, api->base, take_fd(&fd), &service, &api->pool, api);
}

static int listen_at(struct api *api, struct event_base *base, const char *path)
{
	if (strlen(path) >= sizeof(api->address.sun_path))
		return -ENAMETOOLONG;
	api->address.sun_family = AF_UNIX;
	memcpy(api->address.sun_path, path, strlen(path));
	api->base = base;
	return start_server(api);
}

static bool is_reachable(const struct api *api)
{
	struct stat file;

	return api->server && stat(api->address.sun_path, &file) == 0 &&
	       file.st_dev == api->file.st_dev && file.st_ino == api->file.st_ino;
}

int api_repair(struct api *api)
{
	int err;

	if (is_reachable(api))
		return 0;
	err = start_server(api);
	return err ? err : 1;
}

int api_open(struct api **out, struct event_base *base, const char *socket_path)
{
	AUTO(api_close) struct api *api = calloc(1, sizeof(*api));
	int err = api ? listen_at(api, base, socket_path) : -ENOMEM;

	if (err)
		return fail_errno(err, "cannot listen on %s", socket_path);
	*out = take(api);
	return 0;
}

void api_close(struct api *api)
{
	if (!api)
		return;
	if (is_reachable(api))
		unlink(api->address.sun_path);
	http_server_close(api->server);
	free(api->routes);
	free(api);
}

void api_pause(struct api *api, bool paused)
{
	http_server_pause(api->server, paused);
}

int api_route(struct api *api, enum api_method method, const char *path,
	      void (*handle)(struct api_request *request, void *context), void *context)
{
	if (find_route(api, method_names[method], path))
		return fail(-EEXIST, "%s %s is routed twice", method_names[method], path);
	if (!array_push(api->routes, api->route_count, { method, path, handle, context }))
		return fail_errno(-ENOMEM, "cannot route %s", path);
	return 0;
}

int api_share(struct api *to, const struct api *from, enum api_method method, const char *path)
{
	const struct route *route = find_route(from, method_names[method], path);

	if (!route)
		return -ENOENT;
	to->any_user = true;
	return api_route(to, method, route->path, route->handle, route->context);
}

/* ---- Replies and streams ---- */

static struct evbuffer *output_of(const struct api_request *request)
{
	return bufferevent_get_output(request->http.stream);
}

void api_stream_end(struct api_request *request)
{
	http_reply_end(&request->http);
}

void api_reply_bytes(struct api_request *request, int code, const char *content_type,
		     const void *data, size_t size)
{
	struct evbuffer *out = http_reply_begin(&request->http, code, content_type);

	evbuffer_add_printf(out, "Content-Length: %zu\r\n\r\n", size);
	if (size)
		evbuffer_add(out, data, size);
	api_stream_end(request);
}

void api_reply(struct api_request *request, int code, cJSON *body)
{
	static const char no_memory[] = "{\"error\":\"the agent is out of memory\"}";
	AUTO(free) char *text = body ? cJSON_PrintUnformatted(body) : NULL;

	cJSON_Delete(body);
	if (text)
		api_reply_bytes(request, code, JSON_TYPE, text, strlen(text));
	else
		api_reply_bytes(request, API_INTERNAL, JSON_TYPE, no_memory, strlen(no_memory));
}

void api_reply_error(struct api_request *request, int code, const char *format, ...)
{
	cJSON *body = cJSON_CreateObject();
	char message[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	cJSON_AddStringToObject(body, "error", message);
	api_reply(request, code, body);
}

void api_defer(struct api_request *request, void (*gone)(void *context), void *context)
{
	request->gone = gone;
	request->context = context;
}

void api_stream_start(struct api_request *request, const char *content_type,
		      void (*gone)(void *context), void *context)
{
	evbuffer_add(http_reply_begin(&request->http, API_OK, content_type), "\r\n", 2);
	api_defer(request, gone, context);
}

bool api_stream_congested(const struct api_request *request)
{
	return evbuffer_get_length(output_of(request)) > API_STREAM_BUFFER_MAX;
}

int api_stream_write(struct api_request *request, const void *data, size_t size)
{
	if (api_stream_congested(request))
		return -ENOBUFS;
	return evbuffer_add(output_of(request), data, size) ? -ENOMEM : 0;
}

int api_stream_json(struct api_request *request, const cJSON *object)
{
	AUTO(free) char *text = NULL;
	size_t length;

	if (api_stream_congested(request))
		return -ENOBUFS;
	text = cJSON_PrintUnformatted(object);
	if (!text)
		return -ENOMEM;

	length = strlen(text);
	text[length] = '\n';
	return api_stream_write(request, text, length + 1);
}

void api_stream_on_drained(struct api_request *request, void (*drained)(void *context))
{
	request->drained = drained;
}
