/* Turns a request into libcurl's options: headers, TLS, the proxy and time limits. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/system.h"
#include "lib/base/timer.h"
#include "lib/http/fetch_private.h"

#define CONNECT_TIMEOUT_S 10L
#define KEEPALIVE_S 15L
#define NAME_CACHE_S 2L

/* Mbed TLS takes a key for PEM only if the final NUL is counted. */
#define BLOB(text) (&(struct curl_blob){ (void *)(text), strlen(text) + 1, CURL_BLOB_COPY })

static bool list_add(struct curl_slist **list, const char *text)
{
	struct curl_slist *longer = curl_slist_append(*list, text);

	*list = longer ?: *list;
	return longer;
}

DEFINE_AUTO(CURLU *, curl_url_cleanup)
DEFINE_AUTO(char *, curl_free)

/* Puts `name` in the URL, so that TLS verifies it, but still connects to the original host. */
static int set_server_name(struct fetch *fetch, const char *text, const char *name)
{
	AUTO(curl_url_cleanup) CURLU *url = curl_url();
	AUTO(curl_free) char *renamed = NULL;
	AUTO(curl_free) char *host = NULL;
	char route[300];

	if (curl_url_set(url, CURLUPART_URL, text, 0) ||
	    curl_url_get(url, CURLUPART_HOST, &host, 0) ||
	    curl_url_set(url, CURLUPART_HOST, name, 0) ||
	    curl_url_get(url, CURLUPART_URL, &renamed, 0))
		return -EINVAL;
	snprintf(route, sizeof(route), "::%s:", host);
	if (!list_add(&fetch->connect_to, route) || SET(URL, renamed) ||
	    SET(CONNECT_TO, fetch->connect_to))
		return -ENOMEM;
	return 0;
}

/* The libcurl of the portable builds does not know where each system keeps its authorities. */
static int set_system_roots(struct fetch *fetch)
{
	struct fetcher *fetcher = fetch->fetcher;
	const char *chosen = getenv("SSL_CERT_FILE");
	struct curl_blob blob = { .flags = CURL_BLOB_NOCOPY };
	char *known = NULL;

	if (curl_easy_getinfo(fetch->easy, CURLINFO_CAINFO, &known) || known)
		return 0;
	if (chosen && *chosen)
		return SET(CAINFO, chosen) || SET(PROXY_CAINFO, chosen) ? -ENOTSUP : 0;
	/* Without any, only a server whose authority the request names can be trusted. */
	if (!fetcher->roots && system_read_roots(&fetcher->roots))
		return 0;
	blob.data = fetcher->roots;
	blob.len = strlen(fetcher->roots);
	return SET(CAINFO_BLOB, &blob) || SET(PROXY_CAINFO_BLOB, &blob) ? -ENOTSUP : 0;
}

static int set_tls(struct fetch *fetch, const char *url, const struct fetch_tls *tls)
{
	if ((tls->ca &&
	     (SET(CAINFO_BLOB, BLOB(tls->ca)) || SET(CAINFO, NULL) || SET(CAPATH, NULL))) ||
	    (tls->certificate && SET(SSLCERT_BLOB, BLOB(tls->certificate))) ||
	    (tls->key && SET(SSLKEY_BLOB, BLOB(tls->key))) ||
	    (tls->insecure && (SET(SSL_VERIFYPEER, 0L) || SET(SSL_VERIFYHOST, 0L))))
		return -ENOTSUP;
	return tls->server_name ? set_server_name(fetch, url, tls->server_name) : 0;
}

static int set_request(struct fetch *fetch, const struct fetch_request *request)
{
	for (const char *const *header = request->headers; header && *header; header++) {
		if (strpbrk(*header, "\r\n"))
			return -EINVAL;
		if (!list_add(&fetch->headers, *header))
			return -ENOMEM;
	}
	if (request->gzip && !list_add(&fetch->headers, "Accept-Encoding: gzip"))
		return -ENOMEM;
	if (!list_add(&fetch->headers, "Expect:") || SET(HTTPHEADER, fetch->headers) ||
	    SET(URL, request->url) || (request->body && SET(COPYPOSTFIELDS, request->body)) ||
	    SET(CUSTOMREQUEST, request->method) || SET(PROXY, request->proxy) ||
	    SET(NOPROXY, request->proxy ? "" : NULL) || SET(TIMEOUT_MS, (long)request->timeout_ms))
		return -ENOMEM;
	return request->tls ? set_tls(fetch, request->url, request->tls) : 0;
}

static int set_transport(struct fetch *fetch)
{
	long upgrade = fetch->request.upgrade;
	long fresh = upgrade || monotonic_ms() < fetch->fetcher->no_reuse_until_ms;

	/* QUICK_EXIT keeps a cancellation from waiting for the resolver's thread. */
	if (SET(NOSIGNAL, 1L) || SET(SUPPRESS_CONNECT_HEADERS, 1L) ||
	    SET(PROTOCOLS_STR, "http,https") || SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) ||
	    SET(SSLVERSION, (long)CURL_SSLVERSION_TLSv1_2) ||
	    SET(USERAGENT, "weft/" WEFT_VERSION) || SET(CONNECTTIMEOUT, CONNECT_TIMEOUT_S) ||
	    SET(MAXAGE_CONN, IDLE_CONNECTION_S) || SET(FRESH_CONNECT, fresh) ||
	    SET(FORBID_REUSE, upgrade) || SET(DNS_CACHE_TIMEOUT, NAME_CACHE_S) ||
	    SET(TCP_KEEPALIVE, 1L) || SET(TCP_KEEPIDLE, KEEPALIVE_S) ||
	    SET(TCP_KEEPINTVL, KEEPALIVE_S) || SET(QUICK_EXIT, 1L))
		return -ENOTSUP;
	return 0;
}

int fetch_set_options(struct fetch *fetch, const struct fetch_request *request)
{
	int err = set_transport(fetch);

	if (!err)
		err = set_system_roots(fetch);
	return err ?: set_request(fetch, request);
}
