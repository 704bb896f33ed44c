/*
 * Parses what the server sends in Kubernetes' v4.channel.k8s.io protocol: WebSocket messages whose
 * first byte says which of a command's streams the rest belongs to.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CHANNELS_PROTOCOL "v4.channel.k8s.io"

enum channel {
	CHANNEL_STDOUT = 1,
	CHANNEL_STDERR,
	CHANNEL_STATUS,
};

/* The state of the parser. All zeroes is the start of a stream. */
struct channels {
	uint8_t header[10];
	size_t header_size;
	uint64_t remaining; /* of the frame's payload */
	bool is_control;
	bool wants_channel;
	uint8_t channel;
	bool closed;
};

/* Takes bytes in pieces of any size. Returns 0, -EPROTO, or receive's result if that is not 0. */
int channels_parse(struct channels *channels, const uint8_t *data, size_t size,
		   int (*receive)(enum channel channel, const void *data, size_t size,
				  void *context),
		   void *context);
