/*
 * The agent's API: HTTP and JSON under /v1/, on a unix socket that only root can use.
 *
 * A handler ends its request exactly once, with api_reply(), api_reply_error() or, after
 * api_stream_start(), api_stream_end(). To do so after it returns, it calls api_defer(). The
 * request is freed when it ends, or after its gone callback returns.
 * An error's body is {"error": "what went wrong"}.
 */
#pragma once

#include <cjson/cJSON.h>
#include <stdbool.h>

#include "lib/base/util.h"

#define API_BODY_MAX (4 << 20)
#define API_HEADERS_MAX (64 << 10)
#define API_OPEN_REQUESTS_MAX 1024

/* A stream with more than this unsent is congested. */
#define API_STREAM_BUFFER_MAX (1 << 20)

struct api;
struct api_request;
struct event_base;

enum api_method {
	API_GET,
	API_POST,
	API_PUT,
	API_DELETE,
};

enum api_code {
	API_OK = 200,
	API_BAD_REQUEST = 400,
	API_FORBIDDEN = 403,
	API_NOT_FOUND = 404,
	API_BAD_METHOD = 405,
	API_CONFLICT = 409,
	API_INTERNAL = 500,
	API_UNAVAILABLE = 503,
	API_FULL = 507,
};

/* Listens again, ending all requests, if the socket's file has gone. Returns 1 if it did. */
int api_repair(struct api *api);

/* These two log their failures. */
int api_open(struct api **out, struct event_base *base, const char *socket_path);

/* The path, such as "/v1/endpoints", must match exactly and outlive the API. */
int api_route(struct api *api, enum api_method method, const char *path,
	      void (*handle)(struct api_request *request, void *context), void *context);

/*
 * Copies a route to a second, read-only socket; -ENOENT if there is none. That socket then
 * serves any user who can reach its file, so it must have no routes but shared ones.
 */
int api_share(struct api *to, const struct api *from, enum api_method method, const char *path);

/* While the API is paused, as during start-up, new clients wait in the socket's backlog. */
void api_pause(struct api *api, bool paused);

/* Open requests get their gone callbacks. The agent does this before it closes the modules. */
void api_close(struct api *api);
DEFINE_AUTO(struct api *, api_close)

/* ---- The request ---- */

/* The parsed body, which the request owns, or NULL. A body that is not JSON never gets here. */
const cJSON *api_body(const struct api_request *request);

/* The first decoded query parameter of this name, or NULL. */
const char *api_query(const struct api_request *request, const char *name);

/* Every parameter in order, repeats included. Stops at, and returns, a result that is not 0. */
int api_query_each(const struct api_request *request,
		   int (*callback)(const char *name, const char *value, void *context),
		   void *context);

/* ---- Replies ---- */

/* Frees the body. NULL, as from a failed allocation, is sent as an internal error. */
void api_reply(struct api_request *request, int code, cJSON *body);
void api_reply_error(struct api_request *request, int code, const char *format, ...) PRINTF(3, 4);
void api_reply_bytes(struct api_request *request, int code, const char *content_type,
		     const void *data, size_t size);

/* Keeps the request open. The loop calls `gone` if the client leaves before the request ends. */
void api_defer(struct api_request *request, void (*gone)(void *context), void *context);

/* ---- Streams: status 200, then a body that ends when the connection closes ---- */

#define API_JSON_LINES "application/x-ndjson"

/* Defers the request too. */
void api_stream_start(struct api_request *request, const char *content_type,
		      void (*gone)(void *context), void *context);

/* All or nothing: -ENOBUFS while the stream is congested. Never calls back. */
int api_stream_write(struct api_request *request, const void *data, size_t size);

/* The same for one object and a newline. */
int api_stream_json(struct api_request *request, const cJSON *object);
bool api_stream_congested(const struct api_request *request);

/* Calls back, with the stream's context, whenever all that was written has been sent. */
void api_stream_on_drained(struct api_request *request, void (*drained)(void *context));

/* What was written is still delivered. */
void api_stream_end(struct api_request *request);
