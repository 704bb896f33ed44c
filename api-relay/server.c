#include "api-relay/server.h"

#include <event2/bufferevent_ssl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "api-relay/listers.h"
#include "api-relay/watchers.h"
#include "lib/http/listener.h"

#define BEARER "Bearer "
#define CONNECTIONS_MAX 100000
#define STRANGERS_MAX 512 /* for each address */
#define SPARE_DESCRIPTORS 512

static uint32_t hash_peer(int fd)
{
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	} peer = { .v6 = {} };

	getpeername(fd, &peer.any, &(socklen_t){ sizeof(peer) });
	if (peer.any.sa_family == AF_INET)
		return hash_bytes(&peer.v4.sin_addr, sizeof(peer.v4.sin_addr));
	return hash_bytes(&peer.v6.sin6_addr, sizeof(peer.v6.sin6_addr));
}

/* Any pod can reach the port, and must not be able to take all the connections or the memory. */
static struct bufferevent *start_tls(struct event_base *base, int fd, void *context)
{
	struct server *server = context;
	uint16_t *strangers = &server->strangers[hash_peer(fd) % ARRAY_SIZE(server->strangers)];
	SSL *tls = *strangers < STRANGERS_MAX ? SSL_new(server->identity->tls) : NULL;
	struct bufferevent *stream;

	if (!tls)
		return NULL;
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	stream = bufferevent_openssl_socket_new(base, fd, tls, BUFFEREVENT_SSL_ACCEPTING,
						BEV_OPT_CLOSE_ON_FREE);
	if (stream && SSL_set_app_data(tls, strangers))
		++*strangers;
	return stream;
}

static void forget_stranger(const struct http_connection *connection)
{
	SSL *tls = bufferevent_openssl_get_ssl(connection->stream);
	uint16_t *strangers = SSL_get_app_data(tls);

	if (strangers)
		--*strangers;
	SSL_set_app_data(tls, NULL);
}

static void serve(struct server *server, struct exchange *exchange)
{
	struct feed *feed = &server->feeds[exchange->request.kind];

	/* The time limit was for strangers. */
	evtimer_del(exchange->connection.deadline);
	forget_stranger(&exchange->connection);
	if (*server->problem.message)
		reply_status(exchange, 503, server->problem.message);
	else if (exchange->request.verb == REQUEST_PROBE)
		reply_status(exchange, 200, "ok");
	else if (exchange->request.verb == REQUEST_LIST)
		listers_add(feed, exchange);
	else
		watchers_add(feed, exchange);
}

static void check_access(struct access_waiter *waiter)
{
	struct exchange *exchange = (void *)((char *)waiter - offsetof(struct exchange, waiter));
	const char *header = exchange->connection.head.authorization;
	struct server *server = exchange->server;
	int code = 401;

	if (header && strncmp(header, BEARER, strlen(BEARER)) == 0 && header[strlen(BEARER)])
		code = access_check(server->access, header + strlen(BEARER), &exchange->request,
				    waiter);
	server->refusals += code == 401 || code == 403;
	if (code == 200)
		serve(server, exchange);
	else if (code == 401)
		reply_status(exchange, code, "expected a token whose audience is " API_RELAY_NAME);
	else if (code == 403)
		reply_status(exchange, code, "the token's owner may not read this");
	else if (code != ACCESS_PENDING)
		reply_status(exchange, code, "the API server cannot be asked about the token now");
}

static void on_head(struct http_connection *connection, int refusal, void *context)
{
	struct parse_error why = { .message = "expected a GET without a body" };
	struct exchange *exchange = (struct exchange *)connection;
	const struct http_head *head = &connection->head;
	struct server *server = exchange->server = context;

	if (!refusal && (strcmp(head->method, "GET") != 0 || head->content_length))
		refusal = 405;
	if (!refusal)
		refusal = request_parse(&exchange->request, head->path, head->query,
					server->namespace, &why);
	if (refusal)
		reply_status(exchange, refusal, why.message);
}

static void on_request(struct http_connection *connection, const char *body, void *context)
{
	struct exchange *exchange = (struct exchange *)connection;

	exchange->waiter.retry = check_access;
	exchange->waiter.peer = hash_peer(bufferevent_getfd(connection->stream));
	check_access(&exchange->waiter);
}

static void on_drained(struct http_connection *connection)
{
	watcher_catch_up((struct exchange *)connection);
}

/* Without TLS's own goodbye, an agent takes the reply to have been cut off. */
static void on_free(struct http_connection *connection)
{
	struct exchange *exchange = (struct exchange *)connection;

	if (connection->state == HTTP_ENDED && !evbuffer_get_length(reply_output(exchange)))
		SSL_shutdown(bufferevent_openssl_get_ssl(connection->stream));
	ERR_clear_error();
	forget_stranger(connection);
	access_cancel(&exchange->waiter);
	exchange_move(exchange, NULL);
}

static const struct http_service service = {
	.connection_size = sizeof(struct exchange),
	.head_max = 16384,
	.backlog = 4096,
	.lifetime_s = 10,
	.new_stream = start_tls,
	.on_head = on_head,
	.on_body = on_request,
	.on_drained = on_drained,
	.on_free = on_free,
};

/* Each agent has a connection for each kind. */
static size_t raise_connection_limit(void)
{
	struct rlimit limit = {};

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
	return MIN(limit.rlim_cur - MIN(limit.rlim_cur / 2, SPARE_DESCRIPTORS), CONNECTIONS_MAX);
}

int server_open(struct server *server, struct event_base *base, const char *address)
{
	int fd = http_bind(address, false);

	if (fd < 0)
		return fd;
	server->pool.limit = raise_connection_limit();
	return http_server_open(&server->http, base, fd, &service, &server->pool, server);
}

void server_close(struct server *server)
{
	http_server_close(take(server->http));
}
