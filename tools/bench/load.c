/*
 * The benchmarks' load generator. Everything blocks and nothing is threaded, so that with both ends
 * on one core the CPU time is the network stack's and little else.
 *
 * A client's first byte tells the server what to do. A reply's first byte is the server's tag.
 */
#include <arpa/inet.h>
#include <bpf/bpf.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "lib/base/text.h"
#include "lib/base/util.h"
#include "tools/bench/wire.h"

#define MESSAGE_SIZE 64
#define WRITE_SIZE (128 * 1024)
#define WARM_UP_NS 10000000
#define STALL_US 10000000
#define AWAIT_ATTEMPT_US 4000
#define AWAIT_PAUSE_US 200
#define FLOWS 1000
#define STEPS_TIMED_MAX (1 << 16)
#define PROCESSES_MAX 8

enum request {
	REQUEST_ECHO = 'E',
	REQUEST_FLOWS = 'F',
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

/* Accepts the client's other connections, and answers all in turn for as long as it keeps them. */
static void answer_flows(int listener, int first, char tag)
{
	struct timeval forever = {};
	int fds[FLOWS] = { first }, count = 1;

	while (count < FLOWS && (fds[count] = accept(listener, NULL, NULL)) >= 0)
		count++;
	for (int i = 0; i < count; i++)
		setsockopt(fds[i], SOL_SOCKET, SO_RCVTIMEO, &forever, sizeof(forever));
	for (int i = 0; receive_message(fds[i]) && send_all(fds[i], tag, MESSAGE_SIZE);)
		i = (i + 1) % count;
	while (--count)
		close(fds[count]);
}

static void answer(int listener, int fd, char tag)
{
	while (receive_message(fd)) {
		char request = buffer[0];

		if (request == REQUEST_FLOWS) {
			answer_flows(listener, fd, tag);
			return;
		}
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
			answer(listener, fd, args[1][0]);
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
	int fds[FLOWS];
	uint64_t duration_ns;
	clockid_t clocks[PROCESSES_MAX]; /* of the other processes whose time counts */
	size_t clock_count;
	const volatile struct wire_time *wire;

	/* Returns the units of work done, or 0 after a failure. */
	uint64_t (*step)(const struct load *load);
};

static uint64_t step_request(const struct load *load)
{
	return send_all(load->fds[0], REQUEST_ECHO, MESSAGE_SIZE) && receive_message(load->fds[0]);
}

static uint64_t step_flows(const struct load *load)
{
	for (size_t i = 0; i < FLOWS; i++)
		if (!send_all(load->fds[i], REQUEST_ECHO, MESSAGE_SIZE))
			return 0;
	for (size_t i = 0; i < FLOWS; i++)
		if (!receive_message(load->fds[i]))
			return 0;
	return FLOWS;
}

static uint64_t step_connection(const struct load *load)
{
	return call_once(&load->peer, STALL_US) != 0;
}

static uint64_t step_stream(const struct load *load)
{
	return send_all(load->fds[0], REQUEST_SINK, WRITE_SIZE) ? WRITE_SIZE : 0;
}

struct run {
	uint64_t work;
	size_t steps;
	uint64_t step_ns[STEPS_TIMED_MAX];
};

static void run_for(const struct load *load, uint64_t duration_ns, struct run *run)
{
	uint64_t now = clock_ns(CLOCK_MONOTONIC), end = now + duration_ns;

	run->work = run->steps = 0;
	do {
		uint64_t began = now - load->wire->ns, done = load->step(load);

		if (!done)
			err(1, "the load failed after %llu units", (unsigned long long)run->work);
		run->work += done;
		now = clock_ns(CLOCK_MONOTONIC);
		if (run->steps < STEPS_TIMED_MAX)
			run->step_ns[run->steps++] = now - load->wire->ns - began;
	} while (now < end);
}

static uint64_t cpu_ns(const struct load *load)
{
	uint64_t total = clock_ns(CLOCK_PROCESS_CPUTIME_ID);

	for (size_t i = 0; i < load->clock_count; i++)
		total += clock_ns(load->clocks[i]);
	return total - load->wire->ns;
}

static int compare_times(const void *one, const void *other)
{
	uint64_t a = *(const uint64_t *)one, b = *(const uint64_t *)other;

	return (a > b) - (a < b);
}

static void measure(const struct load *load)
{
	static struct run run;
	unsigned long long warm_up, spent_ns;

	run_for(load, WARM_UP_NS, &run);
	warm_up = run.work;
	spent_ns = cpu_ns(load);
	run_for(load, load->duration_ns, &run);
	spent_ns = cpu_ns(load) - spent_ns;
	qsort(run.step_ns, run.steps, sizeof(*run.step_ns), compare_times);
	printf("{\"work\": %llu, \"warmUp\": %llu, \"cpuNs\": %llu, \"p99Ns\": %llu}\n",
	       (unsigned long long)run.work, warm_up, spent_ns,
	       (unsigned long long)run.step_ns[run.steps * 99 / 100]);
	fflush(stdout);
}

static const struct wire_time *map_wire(const char *id)
{
	static const struct wire_time none;
	AUTO(close) int fd = -1;
	const void *time;

	if (strcmp(id, "-") == 0)
		return &none;
	fd = bpf_map_get_fd_by_id(number(id, UINT32_MAX));
	time = mmap(NULL, sizeof(none), PROT_READ, MAP_SHARED, fd, 0);
	if (time == MAP_FAILED)
		err(1, "map %s", id);
	return time;
}

static void prepare(struct load *load, char **args, size_t connections)
{
	load->peer = endpoint(args[0], args[1]);
	load->duration_ns = number(args[2], 3600000) * 1000000;
	for (char *pid; load->clock_count < PROCESSES_MAX && (pid = strsep(&args[3], ","));)
		if (clock_getcpuclockid(number(pid, INT32_MAX), &load->clocks[load->clock_count++]))
			errx(1, "no process %s", pid);
	load->wire = map_wire(args[4]);
	for (size_t i = 0; i < connections; i++) {
		load->fds[i] = dial(&load->peer, STALL_US);
		if (load->fds[i] < 0 ||
		    (!i && connections > 1 && !send_all(load->fds[0], REQUEST_FLOWS, MESSAGE_SIZE)))
			err(1, "connect to %s:%s", args[0], args[1]);
	}
}

static void run_client(char **args, uint64_t (*step)(const struct load *load))
{
	struct load load = { .step = step };

	prepare(&load, args, step != step_connection);
	measure(&load);
}

/* The connections last from one sample to the next, so that none pays for opening them. */
static void flows(char **args)
{
	struct load load = { .step = step_flows };

	prepare(&load, args, FLOWS);
	while (getchar() == '\n')
		measure(&load);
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
	{ "requests", 5, requests, "LOAD: 64 bytes each way, one at a time" },
	{ "connections", 5, connections, "LOAD: connect, request, close" },
	{ "stream", 5, stream, "LOAD: writes of 128 KiB" },
	{ "flows", 5, flows, "LOAD: requests on 1,000 connections; a sample for each empty line" },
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
	fputs("LOAD is ADDRESS PORT MS PID[,PID]... WIRE_MAP|-\n", stderr);
	return 2;
}
