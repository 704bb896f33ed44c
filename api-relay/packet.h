/*
 * Replies are gzip streams that are put together from packets: runs of deflate blocks that end on
 * a byte. So text is compressed once, however many agents it is sent to.
 */
#pragma once

#include <event2/buffer.h>
#include <stdbool.h>
#include <zlib.h>

#include "lib/base/util.h"

/* How far back a packet can refer to earlier text. */
#define PACKET_WINDOW (1u << MAX_WBITS)

/* All zeroes is an empty one. */
struct packet {
	unsigned char *data;
	size_t size;
	size_t text_size;
	uint32_t crc; /* of the text */
	bool failed;  /* memory ran out */
};

void packet_clear(struct packet *packet);

static inline void auto_packet_clear(struct packet *packet)
{
	packet_clear(packet);
}

/* A packet refers to the text of earlier ones from the same deflater, until deflateReset(). */
int deflater_open(z_stream *deflater);

void packet_add(struct packet *packet, z_stream *deflater, const char *text, size_t size);
void packet_end(struct packet *packet, z_stream *deflater);

/* Makes a packet of this text, which refers to no other. */
void packet_make_alone(struct packet *packet, z_stream *deflater, const char *text, size_t size);

/* One reply's stream. Starts as zeroes. */
struct gzip_stream {
	uint32_t crc;
	uint32_t text_size;
};

void gzip_begin(struct evbuffer *out);
/* For a packet whose data the caller has put into the reply. */
void gzip_count(struct gzip_stream *stream, const struct packet *packet);
int gzip_add(struct gzip_stream *stream, struct evbuffer *out, const struct packet *packet);
void gzip_end(const struct gzip_stream *stream, struct evbuffer *out);
