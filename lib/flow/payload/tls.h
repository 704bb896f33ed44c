/* Reads the server name from a ClientHello and the version from a ServerHello, and nothing else. */
#pragma once

#include "lib/flow/payload/messages.h"

#define TLS_HANDSHAKE 0x16 /* the type of record, and so a connection's first byte */
#define TLS_RECORD_HEADER_SIZE 5

/* All zeroes is a new one. A server speaks only after the ClientHello, so both use the same fields.
 */
struct tls_parser {
	uint8_t *hello;	   /* as far as it has come, without the records' headers */
	char *server_name; /* set from the ClientHello until the server's answer */
	uint32_t hello_size;
	uint16_t record_left;
	uint8_t header[TLS_RECORD_HEADER_SIZE];
	uint8_t header_size;
};

/* As http_parse(). It skips all that follows a side's hello. */
enum unread tls_parse(struct tls_parser *parser, struct payload_input *input);

size_t tls_memory(const struct tls_parser *parser);
void tls_destroy(struct tls_parser *parser);
