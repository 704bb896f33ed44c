/* The command line: a command, then NAME=VALUE words. */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"
#include "traffic.h"

static struct options options = {
	.ports = 1,
	.source_port = 1024,
	.source_ports = 64000,
	.rate = 100,
	.flows = 100,
	.window = 256,
	.seconds = 10,
};

static const struct number {
	const char *name;
	int64_t *value;
	int64_t min, max;
	const char *meaning;
} numbers[] = {
	{ "port", &options.port, 1, 65535, "the server's first port" },
	{ "ports", &options.ports, 1, 1024, "how many ports it has" },
	{ "source-port", &options.source_port, 1, 65535, "the client's first port" },
	{ "source-ports", &options.source_ports, 1, 65535, "how many ports it uses in turn" },
	{ "rate", &options.rate, 1, 50000, "new flows a second" },
	{ "flows", &options.flows, 1, 100000000, "flows in all" },
	{ "window", &options.window, 1, 8192, "the most flows in progress" },
	{ "seconds", &options.seconds, 1, 7200, "the time after which the command stops anyway" },
	{ "unanswered", &options.unanswered, 0, 1, "1 if datagrams get no reply" },
};

static const char *const closers[] = {
	[CLOSER_CLIENT] = "client",
	[CLOSER_SERVER] = "server",
	[CLOSER_NONE] = "none",
};

static const struct command {
	const char *name;
	int type;
	void (*run)(const struct options *options);
} commands[] = {
	{ "udp", SOCK_DGRAM, client_run },	  { "tcp", SOCK_STREAM, client_run },
	{ "syn", SOCK_STREAM, syn_run },	  { "serve-udp", SOCK_DGRAM, server_run },
	{ "serve-tcp", SOCK_STREAM, server_run },
};

static int usage(void)
{
	fputs("weft-traffic udp|tcp|syn address=ADDRESS port=N sources=PREFIX [NAME=VALUE]...\n"
	      "weft-traffic serve-udp|serve-tcp port=N [NAME=VALUE]...\n"
	      "  closer        client, server or none: who closes a TCP connection first\n",
	      stderr);
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		fprintf(stderr, "  %-13s %s\n", numbers[i].name, numbers[i].meaning);
	return 2;
}

static bool parse_option(const char *name, const char *value)
{
	if (!strcmp(name, "address"))
		return !addr_parse(value, &options.address);
	if (!strcmp(name, "sources"))
		return !prefix_parse_or_addr(value, &options.sources);
	for (size_t i = 0; i < ARRAY_SIZE(closers); i++) {
		if (!strcmp(name, "closer") && !strcmp(value, closers[i])) {
			options.closer = i;
			return true;
		}
	}
	for (const struct number *n = numbers; n < numbers + ARRAY_SIZE(numbers); n++) {
		if (!strcmp(name, n->name))
			return !text_parse_int(value, n->min, n->max, n->value);
	}
	return false;
}

static bool options_are_complete(const struct command *command)
{
	bool has_ends = !addr_is_unset(&options.address) && prefix_length(&options.sources);

	return options.port && options.port + options.ports <= 65536 &&
	       options.source_port + options.source_ports <= 65536 &&
	       (has_ends || command->run == server_run);
}

int main(int argc, char **argv)
{
	for (int i = 2; i < argc; i++) {
		char *value = argv[i], *name = strsep(&value, "=");

		if (!value || !parse_option(name, value)) {
			warnx("%s: unknown option or bad value", name);
			return usage();
		}
	}
	for (size_t i = 0; argc > 1 && i < ARRAY_SIZE(commands); i++) {
		if (!strcmp(argv[1], commands[i].name) && options_are_complete(&commands[i])) {
			options.type = commands[i].type;
			commands[i].run(&options);
			return 0;
		}
	}
	return usage();
}
