/* All that Weft keeps of HTTP and TLS. Every string is printable ASCII. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define HTTP_METHOD_MAX 19
#define HTTP_PATH_MAX 200 /* a longer path is cut, and ends with "..." */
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
