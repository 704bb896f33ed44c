/* Small read-only HTTP servers on TCP ports, for probes and scrapes. */
#pragma once

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <stdbool.h>

#include "lib/base/util.h"

struct http_head;
struct http_listener;

struct http_listener_reply {
	int code;		  /* starts as 200 */
	const char *content_type; /* starts as plain text */
	struct evbuffer *body;
	struct evkeyvalq *headers; /* for evhttp_add_header() */
	const struct http_head *request;
};

typedef void http_listener_fn(const char *path, struct http_listener_reply *reply, void *context);

/*
 * The address is "ADDRESS:PORT", "[ADDRESS]:PORT", or ":PORT" for every address of both families.
 * The handler sees GET and HEAD only, and the path without its query. Requests are small and must
 * come promptly, and a listener holds a bounded number of connections, so a client cannot use up
 * the agent's memory or descriptors. Does not log: -EINVAL is a bad address, and -EADDRINUSE is
 * worth trying again.
 */
int http_listener_open(struct http_listener **out, struct event_base *base, const char *address,
		       http_listener_fn *handle, void *context);

/* The same, but the user's other processes that do this too each get some of the connections. */
int http_listener_share(struct http_listener **out, struct event_base *base, const char *address,
			http_listener_fn *handle, void *context);

/* The port of such an address, or -EINVAL. */
int http_listener_port(const char *address);

void http_listener_close(struct http_listener *listener);
DEFINE_AUTO(struct http_listener *, http_listener_close)

/* For other servers: returns a socket that is bound to such an address, or a negative errno. */
int http_bind(const char *address, bool shared);
