/*
 * A blocking HTTP/1.1 client for the agent's socket, with one request a connection. It uses only
 * libc, because the plugin runs on the host, without libcurl. The agent never sends chunks: a body
 * has a length, or ends when the connection closes.
 *
 * Functions return 0 or a negative errno and never log: -ENOENT or -ECONNREFUSED if nobody listens,
 * -ETIMEDOUT, -ECONNRESET for a reply that was cut short, -EPROTO for one that is not HTTP,
 * -EMSGSIZE past the limit, and -EINTR if a signal handler ran.
 */
#pragma once

#include "lib/base/util.h"

#define RUN_DIR_DEFAULT "/run/weft"
#define SOCKET_NAME "weftd.sock"
#define AGENT_SOCKET_DEFAULT RUN_DIR_DEFAULT "/" SOCKET_NAME

/* The most that is ever held in memory. A streamed body has no limit. */
#define HTTP_BODY_MAX (256 << 20)

struct http_request {
	const char *socket_path;
	const char *method; /* NULL for GET */
	const char *target; /* path and query, already escaped */
	const char *body;   /* JSON text, or NULL */

	/* For the whole exchange; with `receive` set, only until the reply's head has come. */
	unsigned int timeout_ms;

	/*
	 * If set, takes the body of a 2xx reply as it arrives, in pieces of any size and for as
	 * long as the server sends. Any result but 0 ends the call and is returned.
	 */
	int (*receive)(const char *data, size_t size, void *context);
	void *context;
};

struct http_reply {
	int status;
	size_t size;
	char body[]; /* ends with a NUL; empty if it went to receive */
};

/* Succeeds for any status. The caller frees the reply: AUTO(free) struct http_reply *reply. */
int http_call(const struct http_request *request, struct http_reply **out);
