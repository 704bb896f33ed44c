/* The little of HTTP/1.1 that the agent's servers speak: one request a connection. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct evbuffer;

/* Its strings point into the parsed text. */
struct http_head {
	const char *method;
	const char *path;
	char *query; /* still encoded; NULL if there is none */
	uint64_t content_length;
};

/* The size of the head at the start of the buffer, its empty line included, or 0 if incomplete. */
size_t http_head_size(struct evbuffer *input);

/* Cuts the text up. Returns 0, or the status code that refuses the request. */
int http_head_parse(char *text, struct http_head *out);

/* The status line and the usual headers. The caller adds its own, and the empty line. */
void http_reply_begin(struct evbuffer *out, int code, const char *content_type);

const char *http_reason(int code);
