/* weft probe: the server and the client that `helm test` runs in ordinary pods. */
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "tools/cli/core/cli.h"

#define PORT_DEFAULT 8080
#define NODE_NAME_SIZE 254
#define ANSWER_TIMEOUT_S 2
#define WAIT_DEFAULT_S 120
#define RETRY_US 500000

DEFINE_AUTO(struct addrinfo *, freeaddrinfo)

/* The kernel ignores a signal to a container's first process unless it has a handler. */
static void exit_on_signal(int number)
{
	_exit(CLI_OK);
}

static int listen_on(int family, uint16_t port)
{
	/* Both families keep the port at the same offset, and a zero address means any. */
	struct sockaddr_in6 address = { .sin6_family = family, .sin6_port = htons(port) };
	AUTO(close) int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0);
	const int on = 1;

	if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, SOMAXCONN))
		return -errno;
	return take_fd(&fd);
}

static int serve_run(struct cli *cli)
{
	const char *node = cli_value(cli, "node") ?: "unknown";
	int64_t port = PORT_DEFAULT;
	AUTO(close) int fd = -1;

	if (cli_int(cli, "port", 1, UINT16_MAX, &port))
		return CLI_USAGE;
	fd = listen_on(AF_INET6, port);
	if (fd == -EAFNOSUPPORT)
		fd = listen_on(AF_INET, port);
	if (fd < 0)
		return fail_errno(fd, "cannot listen on port %d", (int)port);

	signal(SIGTERM, exit_on_signal);
	for (;;) {
		AUTO(close) int client = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

		if (client >= 0)
			send(client, node, strlen(node), MSG_NOSIGNAL);
		else
			usleep(RETRY_US);
	}
}

/* Returns 0 with the server's node, or a negative errno. */
static int ask(const struct addrinfo *server, char node[NODE_NAME_SIZE])
{
	const struct timeval timeout = { .tv_sec = ANSWER_TIMEOUT_S };
	AUTO(close) int fd = socket(server->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
	ssize_t size = -1;

	if (fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) &&
	    !setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) &&
	    !connect(fd, server->ai_addr, server->ai_addrlen))
		size = recv(fd, node, NODE_NAME_SIZE - 1, MSG_WAITALL);
	if (size < 0)
		return errno == EINPROGRESS || errno == EAGAIN ? -ETIMEDOUT : -errno;
	node[size] = '\0';
	return size ? 0 : -ENODATA;
}

struct round {
	char port[8];
	const char *own_node; /* NULL if any node will do */
	bool expect_denied;
	bool reached_other_node;
	char problem[512]; /* empty if there is none */
};

static void try_address(struct round *round, const char *host, const struct addrinfo *server)
{
	char address[NI_MAXHOST] = "", node[NODE_NAME_SIZE] = "";
	int err = ask(server, node);

	getnameinfo(server->ai_addr, server->ai_addrlen, address, sizeof(address), NULL, 0,
		    NI_NUMERICHOST);
	cli_print_line("%s at %s: %s%s", host, address, err ? strerror(-err) : "answered from ",
		       node);
	if (!err && round->own_node && strcmp(node, round->own_node) != 0)
		round->reached_other_node = true;
	if (round->expect_denied == !err)
		snprintf(round->problem, sizeof(round->problem), "%.255s at %.64s: %s", host,
			 address, err ? strerror(-err) : "answered, although policy denies it");
}

static void try_host(struct round *round, const char *host)
{
	const struct addrinfo hints = { .ai_socktype = SOCK_STREAM };
	AUTO(freeaddrinfo) struct addrinfo *servers = NULL;
	int err = getaddrinfo(host, round->port, &hints, &servers);

	if (err)
		snprintf(round->problem, sizeof(round->problem), "DNS cannot resolve %.255s: %s",
			 host, gai_strerror(err));
	for (const struct addrinfo *server = servers; server; server = server->ai_next)
		try_address(round, host, server);
}

static int connect_run(struct cli *cli)
{
	int64_t port = PORT_DEFAULT, wait_s = WAIT_DEFAULT_S;
	uint64_t start_ms = monotonic_ms();

	if (cli_int(cli, "port", 1, UINT16_MAX, &port) || cli_int(cli, "wait", 0, 3600, &wait_s))
		return CLI_USAGE;
	for (;; usleep(RETRY_US)) {
		struct round round = { .own_node = cli_value(cli, "beyond-node"),
				       .expect_denied = cli_flag(cli, "denied") };

		snprintf(round.port, sizeof(round.port), "%d", (int)port);
		for (size_t i = 0; i < cli->arg_count; i++)
			try_host(&round, cli->args[i]);
		fflush(stdout);
		if (!round.problem[0] && round.own_node && !round.reached_other_node)
			snprintf(round.problem, sizeof(round.problem),
				 "no server answered from a node other than %s", round.own_node);
		if (!round.problem[0])
			return CLI_OK;
		if (monotonic_ms() - start_ms >= (uint64_t)wait_s * 1000)
			return fail(CLI_FAILED, "%s", round.problem);
	}
}

static const struct cli_option serve_options[] = {
	{ "port", 0, "PORT", "The TCP port (default 8080)" },
	{ "node", 0, "NAME", "The answer to every connection" },
	{},
};

static const struct cli_option connect_options[] = {
	{ "port", 0, "PORT", "The TCP port (default 8080)" },
	{ "beyond-node", 0, "NAME", "Require an answer from a node other than this" },
	{ "denied", 0, NULL, "Require that names resolve and nothing answers" },
	{ "wait", 0, "SECONDS", "How long to keep trying (default 120)" },
	{},
};

const struct command probe_serve_command = {
	.name = "probe serve",
	.summary = "Answer connectivity probes",
	.options = serve_options,
	.run = serve_run,
};

const struct command probe_connect_command = {
	.name = "probe connect",
	.summary = "Check that every address of each host answers a probe",
	.usage = "HOST...",
	.options = connect_options,
	.min_args = 1,
	.max_args = SIZE_MAX,
	.run = connect_run,
};
