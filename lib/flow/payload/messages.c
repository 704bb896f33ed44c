#include "lib/flow/payload/messages.h"

#include "lib/base/util.h"

#define SSL_3 0x0300

const char *const http_methods[] = { "GET",   "POST",	 "PUT",	    "HEAD",  "DELETE",
				     "PATCH", "OPTIONS", "CONNECT", "TRACE", NULL };

const char *http_version_name(unsigned int minor_version)
{
	return minor_version ? "HTTP/1.1" : "HTTP/1.0";
}

const char *tls_version_name(unsigned int version)
{
	static const char *const names[] = { "SSLv3", "TLSv1.0", "TLSv1.1", "TLSv1.2", "TLSv1.3" };

	if (version - SSL_3 < ARRAY_SIZE(names))
		return names[version - SSL_3];
	return version ? "other" : "";
}

const char *const unread_names[UNREAD_COUNT] = {
	[UNREAD_HTTP2] = "http2",
	[UNREAD_UPGRADE] = "upgrade",
	[UNREAD_OTHER_PROTOCOL] = "other_protocol",
	[UNREAD_MALFORMED] = "malformed",
	[UNREAD_GAP] = "gap",
	[UNREAD_MIDSTREAM] = "midstream",
	[UNREAD_LIMIT] = "limit",
};

bool host_name_copy(char out[SERVER_NAME_MAX + 1], const char *text, size_t size)
{
	size_t i;

	for (i = 0; i < size && i < SERVER_NAME_MAX; i++) {
		char c = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] | ' ' : text[i]);

		if ((c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '.' && c != '-' &&
		    c != '_')
			break;
		out[i] = c;
	}
	out[i == size ? i : 0] = '\0';
	return i == size;
}
