/* An agent's connection, and the replies that it can get. */
#pragma once

#include "api-relay/access.h"
#include "api-relay/packet.h"
#include "api-relay/request.h"
#include "lib/http/server.h"

struct exchange {
	struct http_connection connection;
	struct server *server;
	struct request request;
	struct access_waiter waiter;
	struct gzip_stream gzip;

	struct feed *feed; /* that has it in a list, or NULL */
	struct exchange **list;
	struct exchange *prev, *next;
	uint64_t deadline_ms;
	uint64_t
		next_change; /* the first that a watch has not been sent, or that a list may lack */
	size_t shared_size;  /* of the shared text that a watch has been sent without a gap */
};

/* Ends the exchange with a Status. */
void reply_status(struct exchange *exchange, int code, const char *message);

/* Starts a reply with status 200, whose body is gzipped. */
void reply_begin(struct exchange *exchange);
void reply_end(struct exchange *exchange);

static inline struct evbuffer *reply_output(const struct exchange *exchange)
{
	return bufferevent_get_output(exchange->connection.stream);
}

/* Moves the exchange to a list, or with NULL out of any. */
void exchange_move(struct exchange *exchange, struct exchange **list);
