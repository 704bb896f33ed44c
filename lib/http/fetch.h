/*
 * An HTTP(S) client on a libevent loop. TLS is always verified unless a request says otherwise,
 * and redirects are never followed. Callbacks run from the loop, never inside fetch_start(), and
 * a streamed body is handed over in bounded pieces, one for each turn of the loop.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/util.h"

#define FETCH_MAX_BODY (16u << 20)

struct event_base;
struct fetcher;
struct fetch;

/* PEM text. NULL members use the system's defaults. */
struct fetch_tls {
	const char *ca;
	const char *certificate;
	const char *key;
	const char *server_name; /* verified, and sent, in place of the URL's host */
	bool insecure;
};

/* Valid during the callback. */
struct fetch_result {
	int error;		    /* 0 if a whole reply came, whatever its status */
	const char *message;	    /* the cause of `error`, else "" */
	int status;		    /* 0 if no reply came */
	unsigned int retry_after_s; /* 0 without that header */
	const char *body;	    /* ends in NUL; empty if it went to on_data */
	size_t body_size;
};

/* Everything is copied by fetch_start(). */
struct fetch_request {
	const char *method; /* NULL means GET */
	const char *url;
	const char *const *headers; /* "Name: value", up to a NULL */
	const char *body;
	const struct fetch_tls *tls;
	const char *proxy;	 /* NULL obeys HTTPS_PROXY and NO_PROXY; "" uses none */
	unsigned int timeout_ms; /* for the whole exchange; 0 for none */
	unsigned int silence_ms; /* longest wait for the next byte; 0 for none */
	bool upgrade; /* on a connection of its own, with what follows a 101 reply as the body */
	bool gzip; /* lets the server compress the body; only with on_data, which gets it plain */
	uint64_t *received; /* if set, counts the body's bytes as they were sent */

	/* If set, called when the headers of a 2xx reply have come. */
	void (*on_open)(void *context);
	/* If set, takes the body of a 2xx reply as it comes. A negative errno ends the fetch. */
	int (*on_data)(void *context, const char *data, size_t size);
	/* Called once, unless cancelled. The fetch is freed afterwards. */
	void (*on_done)(void *context, const struct fetch_result *result);
	void *context;
};

int fetcher_new(struct fetcher **out, struct event_base *base);
/* Cancels what is running. Not to be called from a callback. */
void fetcher_free(struct fetcher *fetcher);
DEFINE_AUTO(struct fetcher *, fetcher_free)

/* `out` may be NULL. */
int fetch_start(struct fetcher *fetcher, const struct fetch_request *request, struct fetch **out);
/* No callback follows. Accepts NULL, and may be called from any callback. */
void fetch_cancel(struct fetch *fetch);

/* For how long on_data has been behind what has arrived. Accepts NULL. */
uint64_t fetch_backlog_ms(const struct fetch *fetch);

/* A reply header's value, or NULL. For use inside the fetch's callbacks. */
const char *fetch_header(struct fetch *fetch, const char *name);

/* How many replies had status 401, so that the owner of a credential can tell it was refused. */
unsigned int fetcher_refusals(const struct fetcher *fetcher);
