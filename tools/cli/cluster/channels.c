/* Frames are as in RFC 6455, section 5.2. A server never masks them. */
#include "tools/cli/cluster/channels.h"

#include <errno.h>

#define OPCODE_MASK 0x0f
#define OPCODE_CONTINUATION 0x0
#define OPCODE_CLOSE 0x8 /* and the first of the control frames */
#define RESERVED_BITS 0x70
#define MASKED 0x80
#define LENGTH_16 126
#define LENGTH_64 127

static int add_header_byte(struct channels *channels, uint8_t byte)
{
	const uint8_t *header = channels->header;
	size_t size;
	int opcode;

	channels->header[channels->header_size++] = byte;
	if (channels->header_size < 2)
		return 0;
	if (header[0] & RESERVED_BITS || header[1] & MASKED)
		return -EPROTO;
	size = header[1] == LENGTH_64 ? 10 : header[1] == LENGTH_16 ? 4 : 2;
	if (channels->header_size < size)
		return 0;

	channels->remaining = size == 2 ? header[1] : 0;
	for (size_t i = 2; i < size; i++)
		channels->remaining = channels->remaining << 8 | header[i];
	opcode = header[0] & OPCODE_MASK;
	channels->header_size = 0;
	channels->is_control = opcode >= OPCODE_CLOSE;
	channels->closed = opcode == OPCODE_CLOSE;
	if (!channels->is_control && opcode != OPCODE_CONTINUATION)
		channels->wants_channel = true;
	return 0;
}

int channels_parse(struct channels *channels, const uint8_t *data, size_t size,
		   int (*receive)(enum channel channel, const void *data, size_t size,
				  void *context),
		   void *context)
{
	int result = 0;

	while (size && !result && !channels->closed) {
		size_t used = 1;

		if (!channels->remaining) {
			result = add_header_byte(channels, *data);
		} else if (channels->wants_channel && !channels->is_control) {
			channels->channel = *data;
			channels->wants_channel = false;
			channels->remaining--;
		} else {
			used = size < channels->remaining ? size : channels->remaining;
			channels->remaining -= used;
			if (!channels->is_control)
				result = receive(channels->channel, data, used, context);
		}
		data += used;
		size -= used;
	}
	return result;
}
