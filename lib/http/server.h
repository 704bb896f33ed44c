/*
 * The HTTP server under the agent's socket and its TCP ports. It serves one request a connection.
 *
 * This is not evhttp, which can limit neither the number of connections nor the time that a slow
 * request takes, and does not notice a client that leaves while its request is deferred.
 * Connections are freed only from the event loop, so a handler's pointer is good until it returns.
 */
#pragma once

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <stdbool.h>

#include "lib/base/util.h"
#include "lib/http/message.h"

/* For AUTO(), since close() does not take a socket on Windows. */
static inline void auto_evutil_closesocket(const int *fd)
{
	if (*fd >= 0)
		evutil_closesocket(*fd);
}

struct http_server;

enum http_state {
	HTTP_READING,
	HTTP_HANDLING, /* the whole request has been read, and its handler owes a reply */
	HTTP_ENDED,    /* the connection closes when its output has been sent */
};

struct http_connection {
	struct http_server *server;
	struct bufferevent *stream;
	struct event *deadline;
	enum http_state state;
	char *head_text; /* NULL until the head has come */
	struct http_head head;
	struct http_connection *prev, *next;
};

/* Connections that count against one limit, oldest first. */
struct http_pool {
	size_t limit;
	/*
	 * At the limit, a new client replaces the oldest one, so that idle connections cannot lock
	 * others out. Several servers may share such a pool. Otherwise it waits in the backlog.
	 */
	bool drops_oldest;
	size_t count;
	struct http_connection *connections;
};

/* Each callback but on_head may be NULL. */
struct http_service {
	size_t connection_size; /* of a struct that starts with a struct http_connection */
	size_t head_max;
	int backlog;
	unsigned int lifetime_s; /* of a connection, whatever it is doing; 0 for no limit */

	/* Makes a stream that owns the socket, such as one of TLS, in place of a plain one. */
	struct bufferevent *(*new_stream)(struct event_base *base, int fd, void *context);

	/*
	 * `refusal` is 0, or the status code for a head that is malformed or too long. This must
	 * end the connection unless on_body is set and head.content_length is acceptable.
	 */
	void (*on_head)(struct http_connection *connection, int refusal, void *context);
	void (*on_body)(struct http_connection *connection, const char *body, void *context);

	/* All the output of a connection that has not ended has been sent. */
	void (*on_drained)(struct http_connection *connection);
	void (*on_free)(struct http_connection *connection);
};

/* Listens on a bound socket. The server owns the socket from now on, even if this fails. */
int http_server_open(struct http_server **out, struct event_base *base, int fd,
		     const struct http_service *service, struct http_pool *pool, void *context);
void http_server_close(struct http_server *server);
DEFINE_AUTO(struct http_server *, http_server_close)

/* New clients wait in the backlog while the server is paused. */
void http_server_pause(struct http_server *server, bool paused);

/* Queues the status line and the usual headers. The caller adds its own, and the empty line. */
struct evbuffer *http_reply_begin(struct http_connection *connection, int code,
				  const char *content_type);

/* Closes the connection once the queued output has been sent. */
void http_reply_end(struct http_connection *connection);
