/* The port that agents connect to: TLS, then who is asking, then the feed. */
#pragma once

#include "api-relay/feed.h"
#include "api-relay/identity.h"

/* Set the members up to `namespace`, and zero the rest. */
struct server {
	struct identity *identity;
	struct access *access;
	struct feed *feeds; /* one for each kind */
	const char *namespace;

	struct parse_error problem; /* why every request is refused, or "" */
	struct http_server *http;
	struct http_pool pool;
	uint64_t refusals;	  /* for want of a good token, or of rights */
	uint16_t strangers[4096]; /* connections not yet admitted, by a hash of their address */
};

/* The address is as for http_listener_open(). */
int server_open(struct server *server, struct event_base *base, const char *address);
void server_close(struct server *server);
