/* What fetch.c, which runs transfers, shares with fetch_options.c, which sets them up. */
#pragma once

#include <curl/curl.h>
#include <zlib.h>

#include "lib/http/fetch.h"

#define IDLE_CONNECTION_S 30L

/* Sets one of libcurl's options on the variable `fetch`, and is true if that fails. */
#define SET(option, value) (curl_easy_setopt(fetch->easy, CURLOPT_##option, value) != CURLE_OK)

struct fetcher {
	struct event_base *base;
	CURLM *multi;
	struct event *timer;
	struct fetch *fetches;
	struct socket_watch *sockets;
	uint64_t no_reuse_until_ms; /* after a timeout, idle connections may be dead too */
	unsigned int refusals;
	char *roots; /* see set_system_roots() */
};

struct fetch {
	struct fetcher *fetcher;
	struct fetch_request request; /* its pointers to text are not kept */
	CURL *easy;
	struct curl_slist *headers;
	struct curl_slist *connect_to;
	struct evbuffer *queue;
	uint64_t queued_ms;  /* when the queue was last empty */
	z_stream *inflater;  /* of a streamed body that is gzipped */
	bool inflater_holds; /* more output, even if the queue is empty */
	struct event *deliver;
	struct event *silence;
	int status;
	int error;
	char message[CURL_ERROR_SIZE];
	bool announced; /* on_open has been called */
	bool paused;
	bool finished;
	bool calling; /* a callback is running, so freeing must wait */
	bool cancelled;
	struct fetch *prev, *next;
};

int fetch_set_options(struct fetch *fetch, const struct fetch_request *request);
