/* Parses the head of an HTTP/1.1 request. Of its headers, only a few are kept. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct evbuffer;

/* Its strings point into the parsed text. */
struct http_head {
	const char *method;
	const char *path;
	char *query;		   /* still encoded; NULL if there is none */
	const char *authorization; /* NULL if there is none */
	const char *host, *origin; /* likewise */
	uint64_t content_length;
};

/* The size of the head at the start of the buffer, its empty line included, or 0 if incomplete. */
size_t http_head_size(struct evbuffer *input);

/* Splits the text in place. Returns 0, or the status code that refuses the request. */
int http_head_parse(char *text, struct http_head *out);

/* The words that follow a status code, such as "Not Found". */
const char *http_reason(int code);
