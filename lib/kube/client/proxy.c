#include "lib/kube/client/proxy.h"

#include <string.h>
#include <strings.h>

#include "lib/base/addr.h"
#include "lib/base/text.h"

struct host_port {
	char host[256]; /* without brackets */
	char port[8];	/* "" if none was given */
};

/* Takes HOST, HOST:PORT, a bare IPv6 address, or one in brackets with or without a port. */
static struct host_port split_host_port(const char *text, size_t length)
{
	struct host_port out = {};
	char *end;

	text_append(out.host, sizeof(out.host), "%.*s", (int)length, text);
	end = strrchr(out.host, ':');
	if (end && (end == strchr(out.host, ':') || end[-1] == ']')) {
		text_append(out.port, sizeof(out.port), "%s", end + 1);
		*end = '\0';
	}
	end = strchr(out.host, ']');
	if (end && out.host[0] == '[') {
		*end = '\0';
		memmove(out.host, out.host + 1, end - out.host);
	}
	return out;
}

static const char *read_variable(const char *upper_case, const char *lower_case)
{
	const char *value = getenv(upper_case);

	if (!value || !*value)
		value = getenv(lower_case);
	return value ?: "";
}

/* "a.test" matches itself and its subdomains. ".a.test" and "*.a.test" match only subdomains. */
static bool domain_matches(const char *domain, const char *host)
{
	const char *tail;

	if (strncmp(domain, "*.", 2) == 0)
		domain++;
	if (!*domain || strlen(domain) > strlen(host))
		return false;
	tail = host + strlen(host) - strlen(domain);
	return strcasecmp(tail, domain) == 0 && (*domain == '.' || tail == host || tail[-1] == '.');
}

static bool entry_matches(const char *text, size_t length, const struct host_port *server)
{
	struct host_port entry = split_host_port(text, length);
	struct ip_prefix prefix;
	struct ip_addr addr;

	if (length == 1 && *text == '*')
		return true;
	if (*entry.port && strcmp(entry.port, server->port) != 0)
		return false;
	if (addr_parse(server->host, &addr))
		return domain_matches(entry.host, server->host);
	return prefix_parse_or_addr(entry.host, &prefix) == 0 && prefix_contains(&prefix, &addr);
}

static bool is_listed(const char *list, const struct host_port *server)
{
	while (*list) {
		size_t length = strcspn(list, ", \t");

		if (length && entry_matches(list, length, server))
			return true;
		list += length ?: 1;
	}
	return false;
}

static const char *proxy_from_environment(const char *url)
{
	bool secure = strncmp(url, "https:", strlen("https:")) == 0;
	const char *authority = strstr(url, "://") + strlen("://");
	struct host_port server = split_host_port(authority, strcspn(authority, "/"));

	if (!*server.port)
		text_append(server.port, sizeof(server.port), "%d", secure ? 443 : 80);
	if (strcmp(server.host, "localhost") == 0 || is_listed("127.0.0.0/8,::1", &server) ||
	    is_listed(read_variable("NO_PROXY", "no_proxy"), &server))
		return "";
	return secure ? read_variable("HTTPS_PROXY", "https_proxy")
		      : read_variable("HTTP_PROXY", "http_proxy");
}

char *kube_proxy_choose(const char *server, const char *configured)
{
	const char *proxy = configured ?: proxy_from_environment(server);
	const char *separator = strstr(proxy, "://");
	const char *authority = separator ? separator + strlen("://") : proxy;
	const char *at = strrchr(authority, '@');
	const char *host = at ? at + 1 : authority;
	size_t length = strcspn(host, "/");
	struct host_port address = split_host_port(host, length);

	if (!*proxy)
		return strdup("");
	/* Go leaves it to a SOCKS proxy to resolve the name, which curl calls socks5h. */
	if (strncasecmp(proxy, "socks5://", strlen("socks5://")) == 0)
		return text_printf("socks5h://%s", authority);
	if (separator && strncasecmp(proxy, "http://", strlen("http://")) != 0)
		return strdup(proxy);
	/* An HTTP proxy's port is 80 by default, where curl would take 1080. */
	return text_printf("http://%.*s%s", (int)(host + length - authority), authority,
			   *address.port ? "" : ":80");
}
