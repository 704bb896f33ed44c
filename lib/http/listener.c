/*
 * These ports face the network, and evhttp can bound neither the number of connections nor the
 * time that a dripped request takes. So this answers one request a connection by itself.
 */
#include "lib/http/listener.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <event2/listener.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <utlist.h>

#include "lib/http/message.h"
#include "lib/base/addr.h"
#include "lib/base/text.h"

#define REQUEST_MAX 8192
#define CLIENTS_MAX 256
#define CLIENT_SECONDS 15
#define BACKLOG 256

struct listener {
	struct evconnlistener *socket;
	struct event *resume;
	void (*handle)(const char *path, struct listener_reply *reply, void *context);
	void *context;
};

struct client {
	struct listener *listener;
	struct bufferevent *stream;
	struct event *deadline;
	struct client *prev, *next;
};

/* Of all listeners, oldest first: descriptors are the process's. */
static struct client *clients;
static size_t client_count;

static void client_free(struct client *client)
{
	DL_DELETE(clients, client);
	client_count--;
	if (client->deadline)
		event_free(client->deadline);
	if (client->stream)
		bufferevent_free(client->stream);
	free(client);
}

static void on_sent(struct bufferevent *stream, void *client)
{
	client_free(client);
}

static void on_closed(struct bufferevent *stream, short what, void *client)
{
	client_free(client);
}

static void on_deadline(evutil_socket_t fd, short what, void *client)
{
	client_free(client);
}

/* Returns whether the reply has a body. */
static bool dispatch(struct listener *listener, char *request, struct listener_reply *reply)
{
	struct http_head head;
	int refusal = http_head_parse(request, &head);

	if (refusal) {
		reply->code = refusal;
		return true;
	}

	if (strcmp(head.method, "GET") == 0 || strcmp(head.method, "HEAD") == 0) {
		listener->handle(head.path, reply, listener->context);
	} else {
		reply->code = HTTP_BADMETHOD;
		evhttp_add_header(reply->headers, "Allow", "GET, HEAD");
	}
	return strcmp(head.method, "HEAD") != 0;
}

static void respond(struct client *client, char *request)
{
	struct evbuffer *out = bufferevent_get_output(client->stream);
	struct evkeyvalq headers = TAILQ_HEAD_INITIALIZER(headers);
	struct listener_reply reply = {
		.code = HTTP_OK,
		.content_type = "text/plain; charset=utf-8",
		.body = evbuffer_new(),
		.headers = &headers,
	};
	struct evkeyval *header;
	bool with_body;

	if (!reply.body) {
		client_free(client);
		return;
	}

	with_body = dispatch(client->listener, request, &reply);
	http_reply_begin(out, reply.code, reply.content_type);
	evbuffer_add_printf(out, "Content-Length: %zu\r\n", evbuffer_get_length(reply.body));
	TAILQ_FOREACH(header, &headers, next)
		evbuffer_add_printf(out, "%s: %s\r\n", header->key, header->value);
	evbuffer_add(out, "\r\n", 2);
	if (with_body)
		evbuffer_add_buffer(out, reply.body);

	evhttp_clear_headers(&headers);
	evbuffer_free(reply.body);
	bufferevent_disable(client->stream, EV_READ);
	bufferevent_setcb(client->stream, NULL, on_sent, on_closed, client);
}

static void on_readable(struct bufferevent *stream, void *client)
{
	struct evbuffer *input = bufferevent_get_input(stream);
	size_t size = http_head_size(input);
	char request[REQUEST_MAX + 1] = "";

	/* A head that is too long stays empty, and so is refused. */
	if (size && size <= REQUEST_MAX)
		evbuffer_copyout(input, request, size);
	if (size || evbuffer_get_length(input) >= REQUEST_MAX)
		respond(client, request);
}

static void on_accept(struct evconnlistener *socket, evutil_socket_t fd, struct sockaddr *peer,
		      int peer_size, void *listener)
{
	struct event_base *base = evconnlistener_get_base(socket);
	struct client *client = calloc(1, sizeof(*client));

	if (!client) {
		close(fd);
		return;
	}

	/* The oldest goes, so that idle connections cannot lock a probe out. */
	if (client_count >= CLIENTS_MAX)
		client_free(clients);
	DL_APPEND(clients, client);
	client_count++;

	client->listener = listener;
	client->deadline = evtimer_new(base, on_deadline, client);
	client->stream = bufferevent_socket_new(base, fd, BEV_OPT_CLOSE_ON_FREE);
	if (!client->stream)
		close(fd);
	if (!client->stream || !client->deadline) {
		client_free(client);
		return;
	}

	evtimer_add(client->deadline, &(struct timeval){ .tv_sec = CLIENT_SECONDS });
	bufferevent_setwatermark(client->stream, EV_READ, 0, REQUEST_MAX);
	bufferevent_setcb(client->stream, on_readable, NULL, on_closed, client);
	bufferevent_enable(client->stream, EV_READ);
}

/* Out of descriptors, the socket stays readable: rest instead of spinning. */
static void on_accept_error(struct evconnlistener *socket, void *context)
{
	struct listener *listener = context;

	evconnlistener_disable(socket);
	evtimer_add(listener->resume, &(struct timeval){ .tv_usec = 100000 });
}

static void on_resume(evutil_socket_t fd, short what, void *context)
{
	struct listener *listener = context;

	evconnlistener_enable(listener->socket);
}

static int parse_address(const char *text, struct ip_addr *addr, uint16_t *port)
{
	const char *colon = strrchr(text, ':');
	int bracket = text[0] == '[';
	char host[ADDR_TEXT_SIZE + 1];
	int64_t number;

	if (!colon || text_parse_int(colon + 1, 1, UINT16_MAX, &number))
		return -EINVAL;
	*port = (uint16_t)number;
	*addr = addr_wildcard(FAMILY_V6);
	if (colon == text)
		return 0;

	if (bracket && colon[-1] != ']')
		return -EINVAL;
	snprintf(host, sizeof(host), "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);
	if (!bracket && strchr(host, ':'))
		return -EINVAL;
	return addr_parse(host, addr);
}

static int bind_socket(const struct ip_addr *addr, uint16_t port)
{
	AUTO(close) int fd = socket(addr_af(addr), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	struct sockaddr_in v4 = { AF_INET, htons(port), { addr->word[3] }, { 0 } };
	int err;

	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)))
		return -errno;

	if (addr_is_v4(addr)) {
		err = bind(fd, (struct sockaddr *)&v4, sizeof(v4));
	} else {
		memcpy(&v6.sin6_addr, addr, sizeof(*addr));
		err = setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int)) ||
		      bind(fd, (struct sockaddr *)&v6, sizeof(v6));
	}
	return err || listen(fd, BACKLOG) ? -errno : take_fd(&fd);
}

int listener_open(struct listener **out, struct event_base *base, const char *address,
		  void (*handle)(const char *path, struct listener_reply *reply, void *context),
		  void *context)
{
	AUTO(listener_close) struct listener *listener = NULL;
	AUTO(close) int fd = -1;
	struct ip_addr addr;
	uint16_t port;

	if (parse_address(address, &addr, &port))
		return -EINVAL;

	fd = bind_socket(&addr, port);
	if (fd == -EAFNOSUPPORT && address[0] == ':') {
		addr = addr_wildcard(FAMILY_V4);
		fd = bind_socket(&addr, port);
	}
	if (fd < 0)
		return fd;

	listener = calloc(1, sizeof(*listener));
	if (!listener)
		return -ENOMEM;
	listener->handle = handle;
	listener->context = context;
	listener->resume = evtimer_new(base, on_resume, listener);
	if (!listener->resume)
		return -ENOMEM;

	listener->socket = evconnlistener_new(base, on_accept, listener,
					      LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
	if (!listener->socket)
		return -ENOMEM;
	take_fd(&fd);
	evconnlistener_set_error_cb(listener->socket, on_accept_error);

	*out = take(listener);
	return 0;
}

void listener_close(struct listener *listener)
{
	struct client *client, *next;

	if (!listener)
		return;

	DL_FOREACH_SAFE(clients, client, next)
		if (client->listener == listener)
			client_free(client);
	if (listener->socket)
		evconnlistener_free(listener->socket);
	if (listener->resume)
		event_free(listener->resume);
	free(listener);
}
