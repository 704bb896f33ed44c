/* All that Weft keeps of HTTP and TLS. Every string is printable ASCII. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HTTP_METHOD_MAX 19
#define HTTP_PATH_MAX 200 /* a path that is cut ends with "..." */
#define SERVER_NAME_MAX 253

/* A request, and once it has come, the response. */
struct http_exchange {
	uint64_t latency_ns;
	uint16_t status;       /* 0 until the response */
	uint8_t minor_version; /* of the request */
	uint8_t known_method;  /* its place in http_methods, which is the end for any other */
	bool recorded;	       /* for the listener's own use; false at first */
	char method[HTTP_METHOD_MAX + 1];
	char url[]; /* "http://HOST/PATH", in which either may be empty */
};

/* Ends with NULL. */
extern const char *const http_methods[];

const char *http_version_name(unsigned int minor_version);

#define TLS_VERSION_OTHER 1

/* "TLSv1.3" for 0x0304, "" for 0, and "other" for a version that is not known. */
const char *tls_version_name(unsigned int version);

/* Why a connection, or the rest of it, was not read. */
enum unread {
	UNREAD_NONE,
	UNREAD_HTTP2,
	UNREAD_UPGRADE, /* to WebSocket, or by CONNECT to a tunnel */
	UNREAD_OTHER_PROTOCOL,
	UNREAD_MALFORMED, /* or ambiguous about where a message ends */
	UNREAD_GAP,
	UNREAD_MIDSTREAM,
	UNREAD_LIMIT,
	UNREAD_COUNT,
};

extern const char *const unread_names[UNREAD_COUNT];

/* What they are given is valid only during the call, except that an exchange lasts until both. */
struct payload_listener {
	void (*request)(void *context, struct http_exchange *exchange);
	void (*response)(void *context, struct http_exchange *exchange);

	/* The name may be empty. The version is 0 if the server sent no hello. */
	void (*handshake)(void *context, const char *server_name, uint16_t version);

	/* At most once, and nothing follows it. */
	void (*unread)(void *context, enum unread why);
};

/* The next bytes of one side, as a parser gets them. */
struct payload_input {
	const uint8_t *data;
	size_t size;
	bool from_server;
	uint64_t time_ns;
	const struct payload_listener *listener;
	void *context;

	/* Set by the parser: how many bytes after these it has no use for. */
	uint64_t skipped;
};

#define SKIP_ALL (1ULL << 62)

/* Copies a host name in lower case, if it has only the characters of one. */
bool host_name_copy(char out[SERVER_NAME_MAX + 1], const char *text, size_t size);
