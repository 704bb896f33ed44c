/*
 * Accepts, reads and routes requests. evhttp would not notice a client that leaves while its
 * request is deferred, which streams and CNI calls must. A request is only ever freed from the
 * loop, so a handler's pointer is good until it returns.
 */
#include "agent/core/api.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <utlist.h>

#include "agent/core/request.h"
#include "lib/base/json.h"
#include "lib/base/log.h"

#define BACKLOG 4096
#define PARAMETERS_MAX 1024

struct route {
	enum api_method method;
	const char *path;
	void (*handle)(struct api_request *request, void *context);
	void *context;
	struct route *next;
};

struct api {
	struct sockaddr_un address;
	struct evconnlistener *socket;
	struct event *resume;
	struct route *routes;
	struct api_request *requests;
	size_t request_count;
	bool any_user;
};

static const char *const method_names[] = {
	[API_GET] = "GET",
	[API_POST] = "POST",
	[API_PUT] = "PUT",
	[API_DELETE] = "DELETE",
};

static void request_free(struct api_request *request)
{
	struct api *api = request->api;

	if (request->state == REQUEST_OPEN && request->gone)
		request->gone(request->context);

	DL_DELETE(api->requests, request);
	if (api->request_count-- == API_OPEN_REQUESTS_MAX)
		evconnlistener_enable(api->socket);

	for (size_t i = 0; i < request->parameter_count; i++) {
		free(request->parameters[i].name);
		free(request->parameters[i].value);
	}
	free(request->parameters);
	free(request->head_text);
	cJSON_Delete(request->body);
	bufferevent_free(request->stream);
	free(request);
}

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
		   int (*visit)(const char *name, const char *value, void *context), void *context)
{
	int result = 0;

	for (size_t i = 0; i < request->parameter_count && !result; i++)
		result = visit(request->parameters[i].name, request->parameters[i].value, context);
	return result;
}

/* NULL for text that hides a NUL, which would cut it short. */
static char *decode(const char *text)
{
	size_t size;
	AUTO(free) char *decoded = evhttp_uridecode(text, 1, &size);

	return decoded && strlen(decoded) == size ? take(decoded) : NULL;
}

static int parse_query(struct api_request *request)
{
	char *rest = request->head.query;

	for (char *pair; (pair = strsep(&rest, "&"));) {
		struct api_parameter *list, *added;

		if (!*pair)
			continue;
		if (request->parameter_count == PARAMETERS_MAX)
			return -E2BIG;
		list = reallocarray(request->parameters, request->parameter_count + 1,
				    sizeof(*list));
		if (!list)
			return -ENOMEM;
		request->parameters = list;

		added = &list[request->parameter_count++];
		added->name = decode(strsep(&pair, "="));
		added->value = decode(pair ?: "");
		if (!added->name || !added->value)
			return -EINVAL;
	}
	return 0;
}

static void dispatch(struct api_request *request)
{
	const struct http_head *head = &request->head;
	const struct route *route;
	bool known_path = false;

	LL_FOREACH(request->api->routes, route) {
		if (strcmp(route->path, head->path) != 0)
			continue;
		known_path = true;
		if (strcmp(method_names[route->method], head->method) == 0) {
			request->state = REQUEST_OPEN;
			bufferevent_set_timeouts(request->stream, NULL, NULL);
			route->handle(request, route->context);
			return;
		}
	}

	if (known_path)
		api_reply_error(request, API_BAD_METHOD, "%s does not take %s", head->path,
				head->method);
	else
		api_reply_error(request, API_NOT_FOUND, "weftd " WEFT_VERSION " has no %s",
				head->path);
}

/* Returns whether the head is there and acceptable. */
static bool read_head(struct api_request *request, struct evbuffer *input)
{
	size_t size = http_head_size(input);
	int refusal;

	if ((size ?: evbuffer_get_length(input)) > API_HEADERS_MAX) {
		api_reply_error(request, 431, "the headers exceed %d bytes", API_HEADERS_MAX);
		return false;
	}
	if (!size)
		return false;

	request->head_text = calloc(1, size + 1);
	if (!request->head_text) {
		api_reply(request, API_INTERNAL, NULL);
		return false;
	}
	evbuffer_remove(input, request->head_text, size);
	refusal = http_head_parse(request->head_text, &request->head);

	if (!request->trusted)
		api_reply_error(request, API_FORBIDDEN, "only root may use this socket");
	else if (refusal)
		api_reply_error(request, refusal, "expected HTTP/1.1, with a length for any body");
	else if (request->head.content_length > API_BODY_MAX)
		api_reply_error(request, 413, "the body exceeds %d bytes", API_BODY_MAX);
	else if (parse_query(request))
		api_reply_error(request, API_BAD_REQUEST, "the query is malformed or too long");
	return request->state == REQUEST_READING;
}

static void on_readable(struct bufferevent *stream, void *context)
{
	struct evbuffer *input = bufferevent_get_input(stream);
	struct api_request *request = context;
	struct parse_error error;
	size_t size;

	/* Reading goes on only to notice that the client has left. */
	if (request->state != REQUEST_READING) {
		evbuffer_drain(input, evbuffer_get_length(input));
		return;
	}
	if (!request->head_text && !read_head(request, input))
		return;

	size = request->head.content_length;
	if (evbuffer_get_length(input) < size)
		return;
	if (size && json_parse(&request->body, (char *)evbuffer_pullup(input, (ev_ssize_t)size),
			       size, &error)) {
		api_reply_error(request, API_BAD_REQUEST, "the body is not JSON: %s",
				error.message);
		return;
	}
	evbuffer_drain(input, size);
	dispatch(request);
}

static void on_sent(struct bufferevent *stream, void *context)
{
	struct api_request *request = context;

	if (evbuffer_get_length(bufferevent_get_output(stream)))
		return;
	if (request->state == REQUEST_ENDED)
		request_free(request);
	else if (request->drained)
		request->drained(request->context);
}

static void on_closed(struct bufferevent *stream, short what, void *request)
{
	request_free(request);
}

static bool peer_is_trusted(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof(peer);

	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
	       (peer.uid == 0 || peer.uid == geteuid());
}

static void on_accept(struct evconnlistener *socket, evutil_socket_t fd, struct sockaddr *peer,
		      int peer_size, void *context)
{
	struct api_request *request = calloc(1, sizeof(*request));
	struct api *api = context;

	if (request)
		request->stream = bufferevent_socket_new(evconnlistener_get_base(socket), fd,
							 BEV_OPT_CLOSE_ON_FREE);
	if (!request || !request->stream) {
		free(request);
		close(fd);
		return;
	}

	request->api = api;
	request->trusted = api->any_user || peer_is_trusted(fd);
	DL_APPEND(api->requests, request);

	/* Further clients wait in the backlog. */
	if (++api->request_count == API_OPEN_REQUESTS_MAX)
		evconnlistener_disable(socket);

	bufferevent_setcb(request->stream, on_readable, on_sent, on_closed, request);
	bufferevent_set_timeouts(request->stream, API_STALL_TIMEOUT, NULL);
	bufferevent_set_max_single_write(request->stream, API_STREAM_BUFFER_MAX);
	bufferevent_enable(request->stream, EV_READ);
}

/* Out of descriptors, the socket stays readable: rest instead of spinning. */
static void on_accept_error(struct evconnlistener *socket, void *context)
{
	struct api *api = context;

	evconnlistener_disable(socket);
	evtimer_add(api->resume, &(struct timeval){ .tv_usec = 100000 });
}

static void on_resume(evutil_socket_t fd, short what, void *context)
{
	struct api *api = context;

	if (api->request_count < API_OPEN_REQUESTS_MAX)
		evconnlistener_enable(api->socket);
}

static int bind_socket(const struct sockaddr_un *address)
{
	AUTO(close) int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	/* The file takes its mode from the socket, so it is never open to others. */
	if (fd < 0 || fchmod(fd, 0600) || (unlink(address->sun_path) && errno != ENOENT) ||
	    bind(fd, (const struct sockaddr *)address, sizeof(*address)) || listen(fd, BACKLOG))
		return -errno;
	return take_fd(&fd);
}

int api_open(struct api **out, struct event_base *base, const char *socket_path)
{
	AUTO(api_close) struct api *api = calloc(1, sizeof(*api));
	AUTO(close) int fd = -1;

	if (!api)
		return fail_errno(-ENOMEM, "cannot listen on %s", socket_path);
	if (strlen(socket_path) >= sizeof(api->address.sun_path))
		return fail_errno(-ENAMETOOLONG, "cannot listen on %s", socket_path);
	api->address.sun_family = AF_UNIX;
	memcpy(api->address.sun_path, socket_path, strlen(socket_path) + 1);

	fd = bind_socket(&api->address);
	if (fd < 0)
		return fail_errno(fd, "cannot listen on %s", socket_path);

	api->resume = evtimer_new(base, on_resume, api);
	if (api->resume)
		api->socket = evconnlistener_new(
			base, on_accept, api, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
	if (!api->socket)
		return fail_errno(-ENOMEM, "cannot listen on %s", socket_path);
	take_fd(&fd);
	evconnlistener_set_error_cb(api->socket, on_accept_error);

	*out = take(api);
	return 0;
}

void api_pause(struct api *api, bool paused)
{
	if (paused)
		evconnlistener_disable(api->socket);
	else
		evconnlistener_enable(api->socket);
}

static const struct route *find_route(const struct api *api, enum api_method method,
				      const char *path)
{
	const struct route *route = api->routes;

	while (route && (route->method != method || strcmp(route->path, path) != 0))
		route = route->next;
	return route;
}

int api_route(struct api *api, enum api_method method, const char *path,
	      void (*handle)(struct api_request *request, void *context), void *context)
{
	struct route *route;

	if (find_route(api, method, path))
		return fail(-EEXIST, "%s %s is routed twice", method_names[method], path);

	route = malloc(sizeof(*route));
	if (!route)
		return fail_errno(-ENOMEM, "cannot route %s", path);
	*route = (struct route){ method, path, handle, context, api->routes };
	api->routes = route;
	return 0;
}

int api_share(struct api *to, const struct api *from, enum api_method method, const char *path)
{
	const struct route *route = find_route(from, method, path);

	if (!route)
		return -ENOENT;
	to->any_user = true;
	return api_route(to, method, route->path, route->handle, route->context);
}

/* A reply that is owed may be for a change that has been made, so it gets one last chance. */
static void flush(struct api_request *request)
{
	struct evbuffer *output = bufferevent_get_output(request->stream);

	evbuffer_unfreeze(output, 1);
	if (request->state == REQUEST_ENDED && evbuffer_get_length(output))
		evbuffer_write(output, bufferevent_getfd(request->stream));
}

void api_close(struct api *api)
{
	struct route *route, *next;

	if (!api)
		return;

	while (api->requests) {
		flush(api->requests);
		request_free(api->requests);
	}
	if (api->socket) {
		evconnlistener_free(api->socket);
		unlink(api->address.sun_path);
	}
	if (api->resume)
		event_free(api->resume);
	LL_FOREACH_SAFE(api->routes, route, next)
		free(route);
	free(api);
}
