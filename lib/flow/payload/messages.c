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
