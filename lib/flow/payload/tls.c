/* The layouts are those of RFC 8446, sections 4.1.2, 4.1.3 and 5.1, and of RFC 6066, section 3. */
#include "lib/flow/payload/tls.h"

#include <string.h>

#include "lib/base/util.h"

#define HELLO_MAX 16384
#define RANDOM_SIZE 32
#define MAJOR_VERSION 3
#define CLIENT_HELLO 1
#define SERVER_HELLO 2
#define EXTENSION_SERVER_NAME 0
#define EXTENSION_VERSIONS 43

/* Reading past the end sets *failed, and gives nothing. */
struct bytes {
	const uint8_t *data;
	size_t size;
	bool *failed;
};

static struct bytes read_bytes(struct bytes *from, size_t size)
{
	struct bytes part = { from->data, size <= from->size ? size : 0, from->failed };

	*from->failed |= size > from->size;
	from->data += part.size;
	from->size -= part.size;
	return part;
}

static uint32_t read_number(struct bytes *from, size_t size)
{
	struct bytes part = read_bytes(from, size);
	uint32_t number = 0;

	for (size_t i = 0; i < part.size; i++)
		number = number << 8 | part.data[i];
	return number;
}

static struct bytes read_vector(struct bytes *from, size_t length_size)
{
	return read_bytes(from, read_number(from, length_size));
}

/* Takes what follows a hello's fixed fields. The result is empty without such an extension. */
static struct bytes find_extension(struct bytes rest, uint32_t wanted)
{
	struct bytes all = rest.size ? read_vector(&rest, 2) : rest;

	while (all.size && !*all.failed) {
		uint32_t type = read_number(&all, 2);
		struct bytes extension = read_vector(&all, 2);

		if (type == wanted)
			return extension;
	}
	return read_bytes(&all, 0);
}

static enum unread read_client_hello(struct tls_parser *parser, struct bytes hello)
{
	char name[SERVER_NAME_MAX + 1] = "";
	struct bytes names;

	read_bytes(&hello, 2 + RANDOM_SIZE);
	read_vector(&hello, 1); /* session */
	read_vector(&hello, 2); /* cipher suites */
	read_vector(&hello, 1); /* compression */
	names = find_extension(hello, EXTENSION_SERVER_NAME);
	if (names.size) {
		names = read_vector(&names, 2);
		if (read_number(&names, 1) == 0) {
			names = read_vector(&names, 2);
			host_name_copy(name, (const char *)names.data, names.size);
		}
	}
	if (*hello.failed)
		return UNREAD_MALFORMED;
	parser->server_name = strdup(name);
	return parser->server_name ? UNREAD_NONE : UNREAD_LIMIT;
}

static enum unread report(struct tls_parser *parser, struct payload_input *input, uint16_t version)
{
	input->listener->handshake(input->context, parser->server_name, version);
	free(take(parser->server_name));
	input->skipped = SKIP_ALL;
	return UNREAD_NONE;
}

/* TLS 1.3 says 1.2 in the fixed field. A HelloRetryRequest already has the final version. */
static enum unread read_server_hello(struct tls_parser *parser, struct payload_input *input,
				     struct bytes hello)
{
	uint32_t version = read_number(&hello, 2);
	struct bytes chosen;

	read_bytes(&hello, RANDOM_SIZE);
	read_vector(&hello, 1); /* session */
	read_bytes(&hello, 3);	/* cipher suite and compression */
	chosen = find_extension(hello, EXTENSION_VERSIONS);
	if (chosen.size)
		version = read_number(&chosen, 2);
	if (*hello.failed)
		return UNREAD_MALFORMED;
	return report(parser, input,
		      *tls_version_name(version) >= 'a' || !version ? TLS_VERSION_OTHER : version);
}

/* Does nothing until the hello is whole. */
static enum unread read_hello(struct tls_parser *parser, struct payload_input *input)
{
	bool failed = false;
	struct bytes message = { parser->hello, parser->hello_size, &failed };
	uint32_t type = read_number(&message, 1), size = read_number(&message, 3);
	enum unread why;

	if (failed)
		return UNREAD_NONE;
	if (type != (input->from_server ? SERVER_HELLO : CLIENT_HELLO))
		return UNREAD_MALFORMED;
	if (size > HELLO_MAX)
		return UNREAD_LIMIT;
	if (size > message.size)
		return UNREAD_NONE;
	message.size = size;
	why = input->from_server ? read_server_hello(parser, input, message)
				 : read_client_hello(parser, message);
	free(parser->hello);
	*parser = (struct tls_parser){ .server_name = parser->server_name };
	input->skipped = SKIP_ALL;
	return why;
}

static enum unread begin_record(struct tls_parser *parser, struct payload_input *input)
{
	const uint8_t *header = parser->header;

	parser->header_size = 0;
	parser->record_left = header[3] << 8 | header[4];
	if (header[1] != MAJOR_VERSION && !parser->hello && !input->from_server)
		return UNREAD_OTHER_PROTOCOL;
	if (header[0] == TLS_HANDSHAKE && parser->record_left)
		return UNREAD_NONE;

	/* The server has refused, perhaps in plain HTTP. */
	return input->from_server && !parser->hello ? report(parser, input, 0) : UNREAD_MALFORMED;
}

enum unread tls_parse(struct tls_parser *parser, struct payload_input *input)
{
	const uint8_t *next = input->data, *const end = next + input->size;
	enum unread why = UNREAD_NONE;

	if (input->from_server && !parser->server_name)
		return UNREAD_MALFORMED;
	while (!why && !input->skipped && next < end) {
		size_t size = end - next < parser->record_left ? end - next : parser->record_left;
		uint8_t *grown;

		if (!size) {
			parser->header[parser->header_size++] = *next++;
			if (parser->header_size == TLS_RECORD_HEADER_SIZE)
				why = begin_record(parser, input);
			continue;
		}
		grown = realloc(parser->hello, parser->hello_size + size);
		if (!grown)
			return UNREAD_LIMIT;
		parser->hello = grown;
		memcpy(grown + parser->hello_size, next, size);
		parser->hello_size += size;
		parser->record_left -= size;
		next += size;
		why = read_hello(parser, input);
	}
	return why;
}

size_t tls_memory(const struct tls_parser *parser)
{
	return parser->hello_size + (parser->server_name ? SERVER_NAME_MAX : 0);
}

void tls_destroy(struct tls_parser *parser)
{
	free(parser->hello);
	free(parser->server_name);
}
