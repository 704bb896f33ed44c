/* The server: it counts requests on a range of ports, in both families, and sends each one back. */
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <sys/epoll.h>

#include "traffic.h"

/* Nothing slows the senders of unanswered datagrams, so a socket must hold seconds of them. */
#define RECEIVE_BUFFER_SIZE (256 << 20)
#define LISTEN_BACKLOG 8192
#define IS_LISTENER (1ULL << 32)

struct server {
	const struct options *options;
	int epoll;
	long arrived;
};

static void server_watch(struct server *server, int fd, uint64_t flags)
{
	struct epoll_event event = { .events = EPOLLIN, .data.u64 = fd | flags };

	if (epoll_ctl(server->epoll, EPOLL_CTL_ADD, fd, &event))
		err(1, "epoll_ctl");
}

static void server_listen(struct server *server, uint16_t port)
{
	union endpoint local = { .v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) } };
	bool is_tcp = server->options->type == SOCK_STREAM;
	int fd = socket(AF_INET6, server->options->type | SOCK_NONBLOCK, 0);

	if (fd < 0)
		err(1, "socket");
	option_set(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	if (is_tcp)
		option_set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	else
		option_set(fd, SOL_SOCKET, SO_RCVBUFFORCE, RECEIVE_BUFFER_SIZE);
	if (bind(fd, &local.any, sizeof(local)) || (is_tcp && listen(fd, LISTEN_BACKLOG)))
		err(1, "listen on port %u", port);
	server_watch(server, fd, is_tcp ? IS_LISTENER : 0);
}

static void server_accept(struct server *server, int listener)
{
	int fd;

	while ((fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0)
		server_watch(server, fd, 0);
	if (errno != EAGAIN && errno != ECONNABORTED)
		err(1, "accept");
}

static void server_read_stream(struct server *server, int fd)
{
	struct message request;
	bool is_request = recv(fd, &request, sizeof(request), 0) == sizeof(request);

	server->arrived += is_request;
	if (!is_request || send(fd, &request, sizeof(request), MSG_NOSIGNAL) < 0 ||
	    server->options->closer == CLOSER_SERVER)
		close(fd);
}

static void server_read_datagram(struct server *server, int fd)
{
	struct message request;
	union endpoint peer;
	socklen_t size = sizeof(peer);

	if (recvfrom(fd, &request, sizeof(request), 0, &peer.any, &size) != sizeof(request))
		return;
	server->arrived++;
	if (!server->options->unanswered &&
	    sendto(fd, &request, sizeof(request), 0, &peer.any, size) < 0)
		err(1, "send a reply");
}

static void server_poll(struct server *server)
{
	struct epoll_event events[BATCH_SIZE];
	int count;

	while ((count = epoll_wait(server->epoll, events, BATCH_SIZE, 0)) > 0) {
		for (int i = 0; i < count; i++) {
			int fd = (int)(events[i].data.u64 & ~IS_LISTENER);

			if (events[i].data.u64 & IS_LISTENER)
				server_accept(server, fd);
			else if (server->options->type == SOCK_STREAM)
				server_read_stream(server, fd);
			else
				server_read_datagram(server, fd);
		}
	}
}

void server_run(const struct options *options)
{
	uint64_t end_ms = monotonic_ms() + options->seconds * 1000;
	AUTO(close) int epoll = epoll_create1(0);
	struct server server = { .options = options, .epoll = epoll };

	if (epoll < 0)
		err(1, "epoll_create1");
	for (int64_t i = 0; i < options->ports; i++)
		server_listen(&server, options->port + i);
	puts("{\"listening\": true}");
	fflush(stdout);

	for (bool ending = false; !ending;) {
		ending = input_ended(0) || monotonic_ms() > end_ms;
		pace_sleep();
		server_poll(&server);
	}
	printf("{\"arrived\": %ld, ", server.arrived);
	report_end();
}
