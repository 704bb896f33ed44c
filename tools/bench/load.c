/*
 * The benchmarks' load generator. Everything blocks and nothing is threaded, so that with both ends
 * on one core the CPU time is the network stack's and little else.
 *
 * A client's first byte tells the server what to do. A reply's first byte is the server's tag.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "lib/base/text.h"
#include "lib/base/util.h"

#define MESSAGE_SIZE 64
#define WRITE_SIZE (128 * 1024)
#define WARM_UP_NS 10000000
#define STALL_US 10000000
#define AWAIT_ATTEMPT_US 4000
#define AWAIT_PAUSE_US 200

enum request {
	REQUEST_ECHO = 'E',
	REQUEST_ONCE = 'O',
	REQUEST_SINK = 'S',
};

static char buffer[WRITE_SIZE];

static int64_t number(const char *text, int64_t max)
{
	int64_t value;

	if (text_parse_int(text, 1, max, &value))
		errx(2, "%s: expected a number from 1 to %lld", text, (long long)max);
	return value;
}

static struct sockaddr_in endpoint(const char *address, const char *port)
{
	struct sockaddr_in out = { .sin_family = AF_INET, .sin_port = htons(number(port, 65535)) };

	if (inet_pton(AF_INET, address, &out.sin_addr) != 1)
		errx(2, "%s: expected an IPv4 address", address);
	return out;
}

static int tcp_socket(void)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", strlen("cubic")) ||
	    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)))
		err(1, "TCP socket");
	return fd;
}

/* Returns a socket on which every call gives up after the time-out, or -1. */
static int dial(const struct sockaddr_in *peer, long timeout_us)
{
	struct timeval timeout = { timeout_us / 1000000, timeout_us % 1000000 };
	AUTO(close) int fd = tcp_socket();

	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) ||
	    connect(fd, (const struct sockaddr *)peer, sizeof(*peer)))
		return -1;
	return take_fd(&fd);
}

static bool send_all(int fd, char first, size_t size)
{
	buffer[0] = first;
	return send(fd, buffer, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static bool receive_message(int fd)
{
	return recv(fd, buffer, MESSAGE_SIZE, MSG_WAITALL) == MESSAGE_SIZE;
}

static void answer(int fd, char tag)
{
	while (receive_message(fd)) {
		char request = buffer[0];

		if (request == REQUEST_SINK) {
			while (recv(fd, buffer, sizeof(buffer), 0) > 0)
				;
			return;
		}
		if (!send_all(fd, tag, MESSAGE_SIZE) || request == REQUEST_ONCE)
			return;
	}
}

static void serve(char **args)
{
	struct sockaddr_in local = endpoint("0.0.0.0", args[0]);
	struct timeval patience = { .tv_sec = 2 };
	int listener = tcp_socket();

	/* Accepted sockets inherit the time-out, so a client that vanishes holds up no other. */
	if (setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) ||
	    bind(listener, (struct sockaddr *)&local, sizeof(local)) || listen(listener, 1024))
		err(1, "listen on port %s", args[0]);
	for (;;) {
		AUTO(close) int fd = accept(listener, NULL, NULL);

		if (fd >= 0)
			answer(fd, args[1][0]);
	}
}

/* The server's tag, or 0. The server closes first, so the client never runs out of ports. */
static char call_once(const struct sockaddr_in *peer, long timeout_us)
{
	AUTO(close) int fd = dial(peer, timeout_us);

	if (fd < 0 || !send_all(fd, REQUEST_ONCE, MESSAGE_SIZE) || !receive_message(fd) ||
	    recv(fd, buffer + 1, 1, 0))
		return 0;
	return buffer[0];
}

struct load {
	struct sockaddr_in peer;
	int fd;

	/* Returns the units of work done, or 0 after a failure. */
	uint64_t (*step)(const struct load *load);
};

static uint64_t step_request(const struct load *load)
{
	return send_all(load->fd, REQUEST_ECHO, MESSAGE_SIZE) && receive_message(load->fd);
}

static uint64_t step_connection(const struct load *load)
{
	return call_once(&load->peer, STALL_US) != 0;
}

static uint64_t step_stream(const struct load *load)
{
	return send_all(load->fd, REQUEST_SINK, WRITE_SIZE) ? WRITE_SIZE : 0;
}

static uint64_t run_for(const struct load *load, uint64_t duration_ns)
{
	uint64_t end = clock_ns(CLOCK_MONOTONIC) + duration_ns, work = 0;

	do {
		uint64_t done = load->step(load);

		if (!done)
			err(1, "the load failed after %llu units", (unsigned long long)work);
		work += done;
	} while (clock_ns(CLOCK_MONOTONIC) < end);
	return work;
}

static uint64_t cpu_ns(pid_t server)
{
	clockid_t clock;

	if (clock_getcpuclockid(server, &clock))
		errx(1, "no process %d", server);
	return clock_ns(CLOCK_PROCESS_CPUTIME_ID) + clock_ns(clock);
}

static void measure(const struct load *load, const char *duration_ms, pid_t server)
{
	uint64_t warm_up = run_for(load, WARM_UP_NS);
	uint64_t before = cpu_ns(server);
	uint64_t work = run_for(load, number(duration_ms, 3600000) * 1000000);

	printf("{\"work\": %llu, \"warmUp\": %llu, \"cpuNs\": %llu}\n", (unsigned long long)work,
	       (unsigned long long)warm_up, (unsigned long long)(cpu_ns(server) - before));
}

static void run_client(char **args, uint64_t (*step)(const struct load *load))
{
	struct load load = { .peer = endpoint(args[0], args[1]), .fd = -1, .step = step };

	if (step != step_connection && (load.fd = dial(&load.peer, STALL_US)) < 0)
		err(1, "connect to %s:%s", args[0], args[1]);
	measure(&load, args[2], number(args[3], INT32_MAX));
}

static void requests(char **args)
{
	run_client(args, step_request);
}

static void connections(char **args)
{
	run_client(args, step_connection);
}

static void stream(char **args)
{
	run_client(args, step_stream);
}

static void await(char **args)
{
	struct sockaddr_in peer = endpoint(args[0], args[1]);
	uint64_t deadline = monotonic_ms() + number(args[3], 3600) * 1000;

	puts("waiting");
	fflush(stdout);
	while (call_once(&peer, AWAIT_ATTEMPT_US) != args[2][0]) {
		if (monotonic_ms() > deadline)
			errx(1, "%s:%s never led to server %s", args[0], args[1], args[2]);
		usleep(AWAIT_PAUSE_US);
	}
	printf("%llu\n", (unsigned long long)clock_ns(CLOCK_MONOTONIC));
}

static const struct command {
	const char *name;
	int arguments;
	void (*run)(char **args);
	const char *usage;
} commands[] = {
	{ "serve", 2, serve, "PORT TAG" },
	{ "requests", 4, requests, "ADDRESS PORT MS SERVER_PID: 64 bytes each way, one at a time" },
	{ "connections", 4, connections, "ADDRESS PORT MS SERVER_PID: connect, request, close" },
	{ "stream", 4, stream, "ADDRESS PORT MS SERVER_PID: writes of 128 KiB" },
	{ "await", 4, await,
	  "ADDRESS PORT TAG SECONDS: print the time at which TAG first answers" },
};

int main(int argc, char **argv)
{
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		if (argc == commands[i].arguments + 2 && !strcmp(argv[1], commands[i].name)) {
			commands[i].run(argv + 2);
			return 0;
		}
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(stderr, "weft-load %s %s\n", commands[i].name, commands[i].usage);
	return 2;
}
