/* Makes the URL that is recorded. It has no user, query, fragment or path parameters. */
#pragma once

#include "lib/flow/payload/messages.h"

#define URL_SIZE (sizeof("http://:65535...") + SERVER_NAME_MAX + HTTP_PATH_MAX)

/* Starts a URL from a request's target. Returns whether that settles the host too. */
bool url_from_target(char url[URL_SIZE], const char *target, size_t size, bool is_connect);

/* Adds "HOST[:PORT]" to a URL that has none. Returns false, and adds nothing, for other text. */
bool url_add_host(char url[URL_SIZE], const char *text, size_t size);
