/*
 * Real clients: each flow is a new socket that makes one exchange.
 *
 * Flows in progress are kept in a ring of `window` places, and a new one waits for its place. So a
 * server that gets no CPU slows its clients down, and its queues cannot overflow.
 */
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#include "traffic.h"

/* Long enough for a third SYN. */
#define PATIENCE_MS 5000

enum stage {
	STAGE_FREE,
	STAGE_CONNECTING,
	STAGE_AWAITING_REPLY,
	STAGE_AWAITING_CLOSE
};

struct flow {
	enum stage stage;
	int fd;
	struct message request;
	uint64_t start_ms;
};

struct client {
	const struct options *options;
	struct pace pace;
	struct flow *ring;
	int epoll;
	pid_t pid;
	int64_t oldest; /* Every flow before this one has ended. */
	long first_syn, answered, wrong, failed, timed_out;
	int last_error;
};

static void flow_end(struct flow *flow, long *count)
{
	if (count)
		(*count)++;
	close(flow->fd);
	flow->stage = STAGE_FREE;
}

static void flow_fail(struct client *client, struct flow *flow, int error)
{
	client->last_error = error;
	flow_end(flow, &client->failed);
}

static void flow_watch(struct client *client, struct flow *flow, int operation, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.ptr = flow };

	if (epoll_ctl(client->epoll, operation, flow->fd, &event))
		err(1, "epoll_ctl");
}

static bool syn_was_repeated(int fd)
{
	struct tcp_info info;
	socklen_t size = sizeof(info);

	if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size))
		err(1, "TCP_INFO");
	return info.tcpi_total_retrans;
}

static void flow_send(struct client *client, struct flow *flow)
{
	bool is_tcp = client->options->type == SOCK_STREAM;
	bool first_syn = is_tcp && !syn_was_repeated(flow->fd);

	if (send(flow->fd, &flow->request, sizeof(flow->request), MSG_NOSIGNAL) < 0) {
		flow_fail(client, flow, errno);
	} else if (client->options->unanswered) {
		flow_end(flow, NULL);
	} else {
		client->first_syn += first_syn;
		flow->stage = STAGE_AWAITING_REPLY;
		flow_watch(client, flow, is_tcp ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, EPOLLIN);
	}
}

static void flow_start(struct client *client, struct flow *flow)
{
	const struct options *options = client->options;
	struct tuple tuple = tuple_of_flow(options, client->pace.sent);
	union endpoint local = endpoint_make(&tuple.source, tuple.source_port);
	union endpoint peer = endpoint_make(&options->address, tuple.port);

	flow->request = (struct message){ .sender = client->pid, .flow = client->pace.sent };
	pace_count(&client->pace);
	flow->start_ms = client->pace.last_ms;
	flow->fd = socket(peer.any.sa_family, options->type | SOCK_NONBLOCK, 0);
	if (flow->fd < 0)
		err(1, "socket");
	option_set(flow->fd, SOL_SOCKET, SO_REUSEADDR, 1);
	option_set(flow->fd, IPPROTO_IP, IP_FREEBIND, 1);
	if (bind(flow->fd, &local.any, sizeof(local)))
		err(1, "bind to %s", addr_port_text(&tuple.source, htons(tuple.source_port)));

	if (connect(flow->fd, &peer.any, sizeof(peer)) && errno != EINPROGRESS) {
		flow_fail(client, flow, errno);
	} else if (options->type == SOCK_DGRAM) {
		flow_send(client, flow);
	} else {
		flow->stage = STAGE_CONNECTING;
		flow_watch(client, flow, EPOLL_CTL_ADD, EPOLLOUT);
	}
}

static void flow_receive(struct client *client, struct flow *flow)
{
	const struct options *options = client->options;
	struct message reply;
	ssize_t size = recv(flow->fd, &reply, sizeof(reply), 0);

	if (size < 0) {
		flow_fail(client, flow, errno);
	} else if (flow->stage == STAGE_AWAITING_CLOSE) {
		flow_end(flow, size ? &client->wrong : &client->answered);
	} else if (size != sizeof(reply) || memcmp(&reply, &flow->request, sizeof(reply)) != 0) {
		flow_end(flow, &client->wrong);
	} else if (options->closer == CLOSER_SERVER) {
		flow->stage = STAGE_AWAITING_CLOSE;
	} else if (options->closer == CLOSER_CLIENT) {
		flow_end(flow, &client->answered);
	} else {
		/* The socket stays open until the process ends. */
		flow_watch(client, flow, EPOLL_CTL_DEL, 0);
		flow->stage = STAGE_FREE;
		client->answered++;
	}
}

static void client_poll(struct client *client)
{
	struct epoll_event events[BATCH_SIZE];
	int count;

	while ((count = epoll_wait(client->epoll, events, BATCH_SIZE, 0)) > 0) {
		for (int i = 0; i < count; i++) {
			struct flow *flow = events[i].data.ptr;

			if (flow->stage == STAGE_CONNECTING)
				flow_send(client, flow);
			else
				flow_receive(client, flow);
		}
	}
}

static void client_expire(struct client *client, uint64_t now_ms)
{
	for (; client->oldest < client->pace.sent; client->oldest++) {
		struct flow *flow = &client->ring[client->oldest % client->options->window];

		if (flow->stage == STAGE_FREE)
			continue;
		if (now_ms < flow->start_ms + PATIENCE_MS)
			return;
		flow_end(flow, &client->timed_out);
	}
}

/* A client that holds its connections stops at its first loss, and others after a window of them.
 */
static bool client_is_done(const struct client *client)
{
	long enough = client->options->closer == CLOSER_NONE ? 1 : client->options->window;

	return pace_is_done(&client->pace) || client->failed + client->timed_out >= enough;
}

void client_run(const struct options *options)
{
	AUTO(free) struct flow *ring = calloc(options->window, sizeof(*ring));
	AUTO(close) int epoll = epoll_create1(0);
	struct client client = {
		.options = options,
		.pace = pace_start(options),
		.ring = ring,
		.epoll = epoll,
		.pid = getpid(),
	};

	if (!ring || epoll < 0)
		err(1, "start the client");
	while (!client_is_done(&client) || client.oldest < client.pace.sent) {
		int64_t due = client_is_done(&client) ? 0 : pace_due(&client.pace);
		uint64_t now_ms;

		while (due-- > 0 && client.pace.sent - client.oldest < options->window)
			flow_start(&client, &ring[client.pace.sent % options->window]);
		pace_sleep();

		/* The clock is read first, so that no flow expires with its reply unread. */
		now_ms = monotonic_ms();
		client_poll(&client);
		client_expire(&client, now_ms);
	}
	printf("{\"firstSyn\": %ld, \"answered\": %ld, \"wrong\": %ld, \"timedOut\": %ld, "
	       "\"failed\": %ld, \"lastError\": \"%s\", ",
	       client.first_syn, client.answered, client.wrong, client.timed_out, client.failed,
	       client.last_error ? strerror(client.last_error) : "");
	pace_print(&client.pace);
	if (options->closer == CLOSER_NONE)
		input_ended(options->seconds * 1000);
}
