/*
 * Load for policy by DNS name. The name nNUMBER.anything has the address 198.18.0.0 plus NUMBER, so
 * each lookup can yield an address that the pod has never had. Every command ends by itself.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "lib/base/text.h"
#include "lib/base/util.h"

#define FIRST_ADDRESS 0xc6120000
#define ADDRESSES (1 << 17)
#define DNS_PORT 53
#define HEADER_SIZE 12
#define MESSAGE_MAX 512
#define ANSWER_WAIT_MS 20000

/* Longer than TCP waits before it sends a SYN again, which the socket then tells. */
#define CONNECT_WAIT_MS 1500

static const char usage[] = "Usage: weft-lookups resolve|accept PORT SECONDS\n"
			    "       weft-lookups lookups RESOLVER MS RESOLVERS_PID\n"
			    "       weft-lookups race RESOLVER PORT FIRST COUNT";

static int64_t number(const char *text, int64_t max)
{
	int64_t value;

	if (text_parse_int(text, 1, max, &value))
		errx(2, "%s: expected a number from 1 to %lld", text, (long long)max);
	return value;
}

static int open_socket(int type, in_addr_t addr, uint16_t port,
		       int (*attach)(int, __CONST_SOCKADDR_ARG, socklen_t))
{
	struct sockaddr_in where = { AF_INET, htons(port), .sin_addr.s_addr = addr };
	int fd = socket(AF_INET, type, 0);

	if (fd < 0 ||
	    (attach(fd, (struct sockaddr *)&where, sizeof(where)) && errno != EINPROGRESS))
		err(1, "socket for port %u", port);
	return fd;
}

static void answer(int fd)
{
	static const uint8_t record[] = { 0xc0, HEADER_SIZE, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4 };
	uint8_t message[MESSAGE_MAX + sizeof(record) + sizeof(in_addr_t)] = {};
	struct sockaddr_in client;
	socklen_t length = sizeof(client);
	ssize_t size = recvfrom(fd, message, MESSAGE_MAX, 0, (struct sockaddr *)&client, &length);
	in_addr_t addr = htonl(FIRST_ADDRESS +
			       strtoul((char *)message + HEADER_SIZE + 2, NULL, 10) % ADDRESSES);

	if (size <= HEADER_SIZE)
		return;
	message[2] |= 0x80;
	message[7] = 1;
	memcpy(mempcpy(message + size, record, sizeof(record)), &addr, sizeof(addr));
	sendto(fd, message, size + sizeof(record) + sizeof(addr), 0, (struct sockaddr *)&client,
	       length);
}

static int serve(int type, uint16_t port, unsigned int seconds)
{
	int fd = open_socket(type, INADDR_ANY, port, bind);

	alarm(seconds);
	if (type == SOCK_STREAM && listen(fd, SOMAXCONN))
		err(1, "listen");
	puts("serving");
	fflush(stdout);
	for (;;) {
		if (type == SOCK_STREAM)
			close(accept(fd, NULL, NULL));
		else
			answer(fd);
	}
}

/* With a new socket for each query, as the C libraries have. Returns the last address. */
static in_addr_t look_up(in_addr_t resolver, unsigned int name)
{
	static const char rest[] = "\7example\3com\0\0\1\0\1";
	static uint8_t id;
	uint8_t message[MESSAGE_MAX] = { 0, ++id, 1, 0, 0, 1 };
	AUTO(close) int fd = open_socket(SOCK_DGRAM, resolver, DNS_PORT, connect);
	ssize_t size = sprintf((char *)message + HEADER_SIZE + 1, "n%u", name);
	in_addr_t addr;

	message[HEADER_SIZE] = size;
	size += HEADER_SIZE + 1;
	memcpy(message + size, rest, sizeof(rest) - 1);
	if (send(fd, message, size + sizeof(rest) - 1, 0) < 0 ||
	    poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, ANSWER_WAIT_MS) != 1 ||
	    (size = recv(fd, message, sizeof(message), 0)) < HEADER_SIZE || !message[7])
		errx(1, "no address for n%u.example.com", name);
	memcpy(&addr, message + size - sizeof(addr), sizeof(addr));
	return addr;
}

static int lookups(in_addr_t resolver, uint64_t duration_ms, pid_t server)
{
	uint64_t end_ms = monotonic_ms() + duration_ms, work = 0, cpu_ns;
	clockid_t server_clock;

	if (clock_getcpuclockid(server, &server_clock))
		errx(1, "there is no process %d", server);
	cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID) + clock_ns(server_clock);
	for (; !work || monotonic_ms() < end_ms; work++)
		look_up(resolver, 1);
	cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID) + clock_ns(server_clock) - cpu_ns;
	printf("{\"work\": %lu, \"cpuNs\": %lu}\n", work, cpu_ns);
	return 0;
}

/* A lost SYN shows as a retransmission, however long the machine takes over the handshake. */
static bool connects_at_once(in_addr_t addr, uint16_t port)
{
	AUTO(close) int fd = open_socket(SOCK_STREAM | SOCK_NONBLOCK, addr, port, connect);
	struct pollfd wait = { .fd = fd, .events = POLLOUT };
	struct tcp_info info;
	socklen_t size = sizeof(info);

	setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger));
	return poll(&wait, 1, CONNECT_WAIT_MS) == 1 && !(wait.revents & POLLERR) &&
	       !getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) && !info.tcpi_total_retrans;
}

static int race(in_addr_t resolver, uint16_t port, unsigned int first, unsigned int count)
{
	unsigned int tried = 0, lost = 0;

	for (; tried < count && lost < 3; tried++)
		lost += !connects_at_once(look_up(resolver, first + tried), port);
	printf("{\"tried\": %u, \"lost\": %u}\n", tried, lost);
	return 0;
}

int main(int argc, char **argv)
{
	struct in_addr resolver;

	if (argc == 4 && (strcmp(argv[1], "resolve") == 0 || strcmp(argv[1], "accept") == 0))
		return serve(argv[1][0] == 'r' ? SOCK_DGRAM : SOCK_STREAM,
			     number(argv[2], UINT16_MAX), number(argv[3], 3600));
	if (argc < 5 || inet_pton(AF_INET, argv[2], &resolver) != 1)
		errx(2, "%s", usage);
	if (argc == 5 && strcmp(argv[1], "lookups") == 0)
		return lookups(resolver.s_addr, number(argv[3], 60000), number(argv[4], INT32_MAX));
	if (argc == 6 && strcmp(argv[1], "race") == 0)
		return race(resolver.s_addr, number(argv[3], UINT16_MAX),
			    number(argv[4], ADDRESSES), number(argv[5], ADDRESSES));
	errx(2, "%s", usage);
}
