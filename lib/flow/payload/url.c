#include "lib/flow/payload/url.h"

#include <string.h>

#define SCHEME "http://"
#define SCHEME_SIZE (sizeof(SCHEME) - 1)
#define PORT_SIZE_MAX (sizeof(":65535") - 1)
#define IPV6_SIZE_MAX 45

/* How many of the first bytes are in the set, or with `inside` false are not. */
static size_t span(const char *text, size_t size, const char *set, bool inside)
{
	size_t i = 0;

	while (i < size && (text[i] && strchr(set, text[i])) == inside)
		i++;
	return i;
}

/* Clients and proxies often escape a URL once too often, so that its "?" becomes "%3F". */
static bool is_escaped_end(const char *text, size_t size)
{
	if (size < 3 || *text != '%')
		return false;
	return strncasecmp(text, "%3F", 3) == 0 || strncasecmp(text, "%3B", 3) == 0 ||
	       memcmp(text, "%23", 3) == 0;
}

/* A path may hold a whole URL, as in /fetch/http://USER:PASSWORD@HOST/. */
static bool is_user(const char *start, const char *text, size_t size)
{
	return text - start >= 2 && memcmp(text - 2, "//", 2) == 0 &&
	       memchr(text, '@', span(text, size, "/?#", false));
}

/*
 * A semicolon starts parameters such as jsessionid, which are credentials. What follows a space or
 * a CR is not the target's, and may be headers.
 */
static void append_path(char *out, const char *path, size_t size)
{
	const char *const full = out + HTTP_PATH_MAX, *const start = path;

	for (; size && *path != '?' && *path != '#' && *path != ';'; path++, size--) {
		unsigned char byte = *path;
		bool plain = byte > ' ' && byte <= '~';

		if (out + (plain ? 1 : 3) > full || byte == ' ' || byte == '\r' ||
		    is_escaped_end(path, size) || is_user(start, path, size)) {
			memcpy(out, "...", sizeof("..."));
			return;
		}
		*out++ = (char)(plain ? byte : '%');
		if (!plain) {
			*out++ = "0123456789ABCDEF"[byte >> 4];
			*out++ = "0123456789ABCDEF"[byte & 15];
		}
	}
	*out = '\0';
}

bool url_add_host(char url[URL_SIZE], const char *text, size_t size)
{
	const char *colon = memchr(text, ':', size);
	char host[SERVER_NAME_MAX + PORT_SIZE_MAX + 1], *path = url + SCHEME_SIZE;
	size_t name = colon ? (size_t)(colon - text) : size, port;

	if (size && *text == '[') {
		name = 2 + span(text + 1, size - 1, "0123456789abcdefABCDEF:.", true);
		if (name > size || name > IPV6_SIZE_MAX + 2 || text[name - 1] != ']')
			return false;
		memcpy(host, text, name);
	} else if (!host_name_copy(host, text, name)) {
		return false;
	}
	port = size - name;
	if (port && (port > PORT_SIZE_MAX || text[name] != ':' ||
		     span(text + name + 1, port - 1, "0123456789", true) != port - 1))
		return false;
	memcpy(host + name, text + name, port);
	memmove(path + size, path, strlen(path) + 1);
	memcpy(path, host, size);
	return true;
}

bool url_from_target(char url[URL_SIZE], const char *target, size_t size, bool is_connect)
{
	const char *const end = target + size, *host = target, *path;

	memcpy(url, SCHEME, sizeof(SCHEME));
	if (!is_connect && size && *target == '/') {
		append_path(url + SCHEME_SIZE, target, size);
		return false;
	}
	if (!is_connect) {
		host += span(target, size, ":/?#", false);
		if (end - host < 3 || memcmp(host, "://", 3) != 0)
			return false;
		host += 3;
	}
	path = host + span(host, end - host, "/?#", false);

	/* A password may have a "/", "?" or "#" in it that should have been escaped. */
	if (path < end && memchr(host, ':', path - host) &&
	    memchr(path, '@', 1 + span(path + 1, end - path - 1, "?#", false)))
		return true;
	for (const char *at; (at = memchr(host, '@', path - host));)
		host = at + 1;
	if (url_add_host(url, host, path - host))
		append_path(url + strlen(url), path, end - path);
	return true;
}
