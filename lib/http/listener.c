#include "lib/http/listener.h"

#include <errno.h>
#include <event2/keyvalq_struct.h>
#include <netinet/in.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/http/server.h"

struct http_listener {
	struct http_server *server;
	http_listener_fn *handle;
	void *context;
};

/* All listeners share one pool, because the limit on descriptors is the process's. */
static struct http_pool pool = { .limit = 256, .drops_oldest = true };

DEFINE_AUTO(struct evbuffer *, evbuffer_free)

static void respond(struct http_connection *connection, int refusal, void *context)
{
	AUTO(evbuffer_free) struct evbuffer *body = evbuffer_new();
	struct evkeyvalq headers = { .tqh_last = &headers.tqh_first };
	struct http_listener_reply reply = { HTTP_OK, "text/plain; charset=utf-8", body, &headers,
					     &connection->head };
	const char *method = refusal ? "" : connection->head.method;
	const struct http_listener *listener = context;
	struct evbuffer *out;

	if (!body) {
		http_reply_end(connection);
		return;
	}
	if (refusal) {
		reply.code = refusal == 431 ? HTTP_BADREQUEST : refusal;
	} else if (strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0) {
		listener->handle(connection->head.path, &reply, listener->context);
	} else {
		reply.code = HTTP_BADMETHOD;
		evhttp_add_header(&headers, "Allow", "GET, HEAD");
	}

	out = http_reply_begin(connection, reply.code, reply.content_type);
	evbuffer_add_printf(out, "Content-Length: %zu\r\n", evbuffer_get_length(body));
	for (struct evkeyval *header = headers.tqh_first; header; header = header->next.tqe_next)
		evbuffer_add_printf(out, "%s: %s\r\n", header->key, header->value);
	evbuffer_add(out, "\r\n", 2);
	if (strcmp(method, "HEAD") != 0)
		evbuffer_add_buffer(out, body);
	evhttp_clear_headers(&headers);
	http_reply_end(connection);
}

/* These ports face the network, so the limits are tight. */
static const struct http_service service = {
	.connection_size = sizeof(struct http_connection),
	.head_max = 8192,
	.backlog = 256,
	.lifetime_s = 15,
	.on_head = respond,
};

/* `host` is put before the text, to complete an address like ":80". Returns the size. */
static int parse_address(const char *host, const char *text, struct sockaddr_storage *out)
{
	AUTO(free) char *joined = text_printf("%s%s", host, text);
	int size = sizeof(*out);

	if (!joined || evutil_parse_sockaddr_port(joined, (struct sockaddr *)out, &size))
		return -EINVAL;
	return size;
}

/* libevent would take an address with no port, and ignore text after a port. */
int http_listener_port(const char *address)
{
	const char *colon = strchr(strstr(address, "]:") ?: address, ':');
	struct sockaddr_storage parsed;
	int64_t port;

	if (!colon || text_parse_int(colon + 1, 1, UINT16_MAX, &port) ||
	    parse_address(address[0] == ':' ? "[::]" : "", address, &parsed) < 0)
		return -EINVAL;
	return (int)port;
}

/* Returns a bound socket. */
static int bind_socket(const char *host, const char *text, bool shared)
{
	struct sockaddr_storage address;
	int size = parse_address(host, text, &address);
	AUTO(evutil_closesocket) int fd = -1;

	if (size < 0)
		return size;
	fd = socket(address.ss_family, SOCK_STREAM, 0);
	if (fd < 0 || evutil_make_listen_socket_reuseable(fd) ||
	    (shared && evutil_make_listen_socket_reuseable_port(fd)) ||
	    (address.ss_family == AF_INET6 &&
	     setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int))) ||
	    bind(fd, (struct sockaddr *)&address, size))
		return -errno;
	return take_fd(&fd);
}

int http_bind(const char *address, bool shared)
{
	bool any = address[0] == ':';
	int fd;

	if (http_listener_port(address) < 0)
		return -EINVAL;
	fd = bind_socket(any ? "[::]" : "", address, shared);
	return fd == -EAFNOSUPPORT && any ? bind_socket("0.0.0.0", address, shared) : fd;
}

static int start_listener(struct http_listener **out, struct event_base *base, const char *address,
			  bool shared, http_listener_fn *handle, void *context)
{
	AUTO(http_listener_close) struct http_listener *listener = calloc(1, sizeof(*listener));
	int fd, err;

	if (!listener)
		return -ENOMEM;
	fd = http_bind(address, shared);
	if (fd < 0)
		return fd;

	listener->handle = handle;
	listener->context = context;
	err = http_server_open(&listener->server, base, fd, &service, &pool, listener);
	if (!err)
		*out = take(listener);
	return err;
}

int http_listener_open(struct http_listener **out, struct event_base *base, const char *address,
		       http_listener_fn *handle, void *context)
{
	return start_listener(out, base, address, false, handle, context);
}

int http_listener_share(struct http_listener **out, struct event_base *base, const char *address,
			http_listener_fn *handle, void *context)
{
	return start_listener(out, base, address, true, handle, context);
}

void http_listener_close(struct http_listener *listener)
{
	if (listener)
		http_server_close(listener->server);
	free(listener);
}
