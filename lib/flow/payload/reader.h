/*
 * Reads one TCP connection from pieces of its two streams. They may come twice, overlap or come out
 * of order, and bodies may be missing. The two ends control every byte.
 */
#pragma once

#include "lib/flow/payload/http.h"
#include "lib/flow/payload/tls.h"

/* How much may wait for a piece that is late. */
#define HELD_BYTES_MAX (512 << 10)
#define HELD_PIECES_MAX 512

struct payload_piece {
	bool from_server;
	uint64_t offset; /* in its side's stream; below SKIP_ALL */
	uint64_t acked;	 /* how much of the other side's the sender had received */
	uint64_t time_ns;
	const uint8_t *data;
	size_t size;
};

enum payload_protocol {
	PAYLOAD_UNKNOWN,
	PAYLOAD_HTTP,
	PAYLOAD_TLS,
	PAYLOAD_DONE, /* nothing more will be read, and it holds no memory */
};

/* Zero it, and set the listener and its context. */
struct payload_reader {
	const struct payload_listener *listener;
	void *context;
	enum payload_protocol protocol;
	uint32_t held_bytes, held_pieces;
	struct {
		uint64_t wanted;	 /* the offset of the next byte that the parser needs */
		struct held_piece *held; /* those after it, in order */
	} sides[2];
	union {
		struct http_parser http;
		struct tls_parser tls;
	};
};

void payload_read(struct payload_reader *reader, const struct payload_piece *piece);

/* The connection has ended, after the two sides sent this much. */
void payload_close(struct payload_reader *reader, uint64_t client_sent, uint64_t server_sent);

/* Frees what it holds. Unless it was done, the listener hears any reason but UNREAD_NONE. */
void payload_stop(struct payload_reader *reader, enum unread why);

/* The bytes that it has allocated. */
size_t payload_memory(const struct payload_reader *reader);
