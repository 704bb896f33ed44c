/* What api.c, which reads requests, shares with reply.c, which ends them. */
#pragma once

#include <event2/bufferevent.h>

#include "agent/core/api.h"
#include "lib/http/message.h"

enum request_state {
	REQUEST_READING,
	REQUEST_OPEN,  /* its handler holds it */
	REQUEST_ENDED, /* only the reply is left to send */
};

struct api_parameter {
	char *name;
	char *value;
};

struct api_request {
	struct api *api;
	struct bufferevent *stream;
	enum request_state state;
	bool trusted;

	char *head_text; /* NULL until the head has come */
	struct http_head head;
	struct api_parameter *parameters;
	size_t parameter_count;
	cJSON *body;

	void (*gone)(void *context);
	void (*drained)(void *context);
	void *context;

	struct api_request *prev, *next;
};

/* How long a client may stall while it sends its request, or takes a reply that has ended. */
#define API_STALL_TIMEOUT (&(struct timeval){ .tv_sec = 30 })
