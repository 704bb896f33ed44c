/*
 * Follows both sides of an HTTP/1 connection from its first byte, by the framing rules of RFC 9112.
 * It never searches for a message, so a body is never taken for one.
 */
#pragma once

#include "lib/flow/payload/messages.h"

#define HTTP_PIPELINE_MAX 256

struct http_side {
	uint64_t length; /* of the body */
	char *line;	 /* the start of a line whose end is yet to come */
	uint16_t line_size;
	uint16_t status;
	uint8_t state;
	uint8_t seen; /* which headers */
};

/* All zeroes is a new one. */
struct http_parser {
	struct http_side sides[2];
	struct http_request *reading;	   /* whose head has not ended */
	struct http_request *first, *last; /* that wait for a response */
	uint16_t waiting;
	bool has_begun;
	bool may_upgrade; /* the last request has asked to, and is not yet answered */
};

/* Reads all of the input. After any result but UNREAD_NONE, it can only be destroyed. */
enum unread http_parse(struct http_parser *parser, struct payload_input *input);

/* The bytes that it has allocated. */
size_t http_memory(const struct http_parser *parser);
void http_destroy(struct http_parser *parser);
