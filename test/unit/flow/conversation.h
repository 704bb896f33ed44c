/* Random HTTP connections, and a listener that writes down what a reader makes of one. */
#pragma once

#include "lib/flow/payload/reader.h"

#define TRANSCRIPT_SIZE 16384

/* Lines such as "GET http://web/a", "200 GET http://web/a", "TLSv1.3 web" and "gap". */
struct transcript {
	char requests[TRANSCRIPT_SIZE];
	char rest[TRANSCRIPT_SIZE];
};

extern const struct payload_listener transcriber;

struct conversation {
	struct {
		char *bytes;
		size_t size;
	} sides[2];

	/* How much each side has sent after each round of pipelined requests and their answers. */
	size_t rounds[8][2];
	size_t round_count;
	struct transcript expected;
};

/* Uses random(). The bodies are full of text that looks like messages. */
void conversation_make(struct conversation *out);
void conversation_destroy(struct conversation *conversation);

/*
 * Cuts it into pieces of at most `size_max` bytes. With `disorder`, some are swapped, repeated or
 * overlap.
 */
void conversation_play(const struct conversation *conversation, size_t size_max, bool disorder,
		       void (*send)(const struct payload_piece *piece, void *context),
		       void *context);
