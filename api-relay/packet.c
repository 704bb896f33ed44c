#include "api-relay/packet.h"

#include <endian.h>
#include <errno.h>

#include "lib/base/array.h"

#define OUTPUT_STEP 4096
#define MEMORY_LEVEL 8

void packet_clear(struct packet *packet)
{
	free(packet->data);
	*packet = (struct packet){};
}

int deflater_open(z_stream *deflater)
{
	/* A negative window size asks for bare blocks, without a header. */
	int result = deflateInit2(deflater, Z_DEFAULT_COMPRESSION, Z_DEFLATED, -MAX_WBITS,
				  MEMORY_LEVEL, Z_DEFAULT_STRATEGY);

	return result == Z_OK ? 0 : -ENOMEM;
}

static void run_deflater(struct packet *packet, z_stream *deflater, int flush)
{
	do {
		deflater->next_out = array_reserve(&packet->data, packet->size, OUTPUT_STEP, 1);
		packet->failed |= !deflater->next_out;
		if (packet->failed)
			return;
		deflater->avail_out = OUTPUT_STEP;
		deflate(deflater, flush);
		packet->size += OUTPUT_STEP - deflater->avail_out;
	} while (!deflater->avail_out);
}

void packet_add(struct packet *packet, z_stream *deflater, const char *text, size_t size)
{
	packet->crc = crc32_z(packet->crc, (const Bytef *)text, size);
	packet->text_size += size;
	deflater->next_in = (Bytef *)text;
	deflater->avail_in = size;
	run_deflater(packet, deflater, Z_NO_FLUSH);
}

void packet_end(struct packet *packet, z_stream *deflater)
{
	run_deflater(packet, deflater, Z_SYNC_FLUSH);
}

void packet_make_alone(struct packet *packet, z_stream *deflater, const char *text, size_t size)
{
	deflateReset(deflater);
	packet_add(packet, deflater, text, size);
	packet_end(packet, deflater);
}

void gzip_begin(struct evbuffer *out)
{
	static const unsigned char header[] = { 0x1f, 0x8b, Z_DEFLATED, 0, 0, 0, 0, 0, 0, 0xff };

	evbuffer_add(out, header, sizeof(header));
}

void gzip_count(struct gzip_stream *stream, const struct packet *packet)
{
	stream->crc = crc32_combine(stream->crc, packet->crc, (z_off_t)packet->text_size);
	stream->text_size += packet->text_size;
}

int gzip_add(struct gzip_stream *stream, struct evbuffer *out, const struct packet *packet)
{
	if (packet->failed || evbuffer_add(out, packet->data, packet->size))
		return -ENOMEM;
	gzip_count(stream, packet);
	return 0;
}

void gzip_end(const struct gzip_stream *stream, struct evbuffer *out)
{
	static const unsigned char empty_last_block[] = { 3, 0 };
	const uint32_t trailer[] = { htole32(stream->crc), htole32(stream->text_size) };

	evbuffer_add(out, empty_last_block, sizeof(empty_last_block));
	evbuffer_add(out, trailer, sizeof(trailer));
}
