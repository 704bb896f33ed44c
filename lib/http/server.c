#include "lib/http/server.h"

#include <errno.h>
#include <event2/listener.h>
#include <utlist.h>

#include "lib/base/timer.h"

#define WRITE_MAX (1 << 20)
#define ACCEPT_RETRY_MS 100

/* How long a client may stall while it sends its request, or takes a reply that has ended. */
static const struct timeval stall_timeout = { .tv_sec = 30 };

struct http_server {
	const struct http_service *service;
	struct http_pool *pool;
	void *context;
	struct evconnlistener *socket;
	struct event *retry; /* pending after accept() has failed */
	bool paused;
};

static void update_accepting(struct http_server *server)
{
	const struct http_pool *pool = server->pool;

	if (server->paused || evtimer_pending(server->retry, NULL) ||
	    (pool->count >= pool->limit && !pool->drops_oldest))
		evconnlistener_disable(server->socket);
	else
		evconnlistener_enable(server->socket);
}

static void connection_free(struct http_connection *connection)
{
	struct http_server *server = connection->server;

	if (server->service->on_free)
		server->service->on_free(connection);
	DL_DELETE(server->pool->connections, connection);
	server->pool->count--;
	update_accepting(server);

	timer_free(connection->deadline);
	bufferevent_free(connection->stream);
	free(connection->head_text);
	free(connection);
}

struct evbuffer *http_reply_begin(struct http_connection *connection, int code,
				  const char *content_type)
{
	struct evbuffer *out = bufferevent_get_output(connection->stream);

	evbuffer_add_printf(out,
			    "HTTP/1.1 %d %s\r\nContent-Type: %s\r\n"
			    "X-Content-Type-Options: nosniff\r\nConnection: close\r\n",
			    code, http_reason(code), content_type);
	return out;
}

void http_reply_end(struct http_connection *connection)
{
	connection->state = HTTP_ENDED;
	bufferevent_disable(connection->stream, EV_READ);
	bufferevent_set_timeouts(connection->stream, NULL, &stall_timeout);

	/* If nothing is left to send, no write event would come to free the connection. */
	bufferevent_trigger(connection->stream, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
}

static void read_head(struct http_connection *connection, struct evbuffer *input)
{
	const struct http_server *server = connection->server;
	size_t size = http_head_size(input);
	int refusal;

	if ((size ?: evbuffer_get_length(input)) > server->service->head_max) {
		refusal = 431;
	} else if (!size) {
		return;
	} else if ((connection->head_text = calloc(1, size + 1))) {
		evbuffer_remove(input, connection->head_text, size);
		refusal = http_head_parse(connection->head_text, &connection->head);
	} else {
		refusal = 500;
	}
	server->service->on_head(connection, refusal, server->context);
}

static void on_readable(struct bufferevent *stream, void *context)
{
	struct evbuffer *input = bufferevent_get_input(stream);
	struct http_connection *connection = context;
	const struct http_server *server = connection->server;

	if (connection->state == HTTP_READING && !connection->head_text)
		read_head(connection, input);
	if (connection->state == HTTP_READING) {
		size_t size = connection->head.content_length;

		if (!connection->head_text || evbuffer_get_length(input) < size)
			return;
		connection->state = HTTP_HANDLING;
		bufferevent_set_timeouts(stream, NULL, NULL);
		server->service->on_body(connection,
					 (char *)evbuffer_pullup(input, (ev_ssize_t)size),
					 server->context);
	}
	/* From here on, reading serves only to notice that the client has left. */
	evbuffer_drain(input, evbuffer_get_length(input));
}

static void on_sent(struct bufferevent *stream, void *context)
{
	struct http_connection *connection = context;
	const struct http_service *service = connection->server->service;

	if (evbuffer_get_length(bufferevent_get_output(stream)))
		return;
	if (connection->state == HTTP_ENDED)
		connection_free(connection);
	else if (service->on_drained)
		service->on_drained(connection);
}

static void on_closed(struct bufferevent *stream, short what, void *connection)
{
	/* That is the end of a TLS handshake. */
	if (what != BEV_EVENT_CONNECTED)
		connection_free(connection);
}

static void on_deadline(evutil_socket_t fd, short what, void *connection)
{
	connection_free(connection);
}

static void on_accept(struct evconnlistener *socket, evutil_socket_t fd, struct sockaddr *peer,
		      int peer_size, void *context)
{
	struct event_base *base = evconnlistener_get_base(socket);
	struct http_server *server = context;
	struct http_pool *pool = server->pool;
	struct timeval lifetime = { .tv_sec = server->service->lifetime_s };
	struct http_connection *connection = calloc(1, server->service->connection_size);

	if (connection && server->service->new_stream)
		connection->stream = server->service->new_stream(base, fd, server->context);
	else if (connection)
		connection->stream = bufferevent_socket_new(base, fd, BEV_OPT_CLOSE_ON_FREE);
	if (!connection || !connection->stream) {
		free(connection);
		evutil_closesocket(fd);
		return;
	}

	if (pool->drops_oldest && pool->count >= pool->limit)
		connection_free(pool->connections);
	connection->server = server;
	DL_APPEND(pool->connections, connection);
	pool->count++;
	update_accepting(server);

	bufferevent_setcb(connection->stream, on_readable, on_sent, on_closed, connection);
	bufferevent_set_timeouts(connection->stream, &stall_timeout, NULL);
	bufferevent_set_max_single_write(connection->stream, WRITE_MAX);
	bufferevent_enable(connection->stream, EV_READ);
	if (lifetime.tv_sec) {
		connection->deadline = evtimer_new(base, on_deadline, connection);
		if (!connection->deadline || evtimer_add(connection->deadline, &lifetime))
			connection_free(connection);
	}
}

/* When the process is out of descriptors the socket stays readable, so wait instead of spinning. */
static void on_accept_error(struct evconnlistener *socket, void *context)
{
	struct http_server *server = context;

	timer_arm(server->retry, ACCEPT_RETRY_MS);
	update_accepting(server);
}

static void on_retry(evutil_socket_t fd, short what, void *server)
{
	update_accepting(server);
}

void http_server_pause(struct http_server *server, bool paused)
{
	server->paused = paused;
	update_accepting(server);
}

int http_server_open(struct http_server **out, struct event_base *base, int fd,
		     const struct http_service *service, struct http_pool *pool, void *context)
{
	AUTO(http_server_close) struct http_server *server = calloc(1, sizeof(*server));
	AUTO(evutil_closesocket) int owned = fd;

	if (!server)
		return -ENOMEM;
	*server = (struct http_server){ .service = service, .pool = pool, .context = context };
	if (evutil_make_socket_nonblocking(fd) || evutil_make_socket_closeonexec(fd) ||
	    listen(fd, service->backlog))
		return -errno;

	server->retry = evtimer_new(base, on_retry, server);
	if (server->retry)
		server->socket =
			evconnlistener_new(base, on_accept, server,
					   LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
	if (!server->socket)
		return -ENOMEM;
	take_fd(&owned);
	evconnlistener_set_error_cb(server->socket, on_accept_error);
	*out = take(server);
	return 0;
}

/* An unsent reply may report a change that has been made, so it gets one attempt to leave. */
static void flush(struct http_connection *connection)
{
	struct evbuffer *output = bufferevent_get_output(connection->stream);

	evbuffer_unfreeze(output, 1);
	if (connection->state == HTTP_ENDED && evbuffer_get_length(output))
		evbuffer_write(output, bufferevent_getfd(connection->stream));
}

void http_server_close(struct http_server *server)
{
	struct http_connection *connection, *next;

	if (!server)
		return;
	DL_FOREACH_SAFE(server->pool->connections, connection, next) {
		if (connection->server == server) {
			if (!server->service->new_stream)
				flush(connection);
			connection_free(connection);
		}
	}
	if (server->socket)
		evconnlistener_free(server->socket);
	timer_free(server->retry);
	free(server);
}
