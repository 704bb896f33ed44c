/*
 * weft-traffic, the load tests' source of new flows and their server.
 * See docs/internals/load.md.
 *
 * Each command works in short batches with a sleep between them, so that it needs few wake-ups.
 * Each ends by itself, or sooner if its standard input does, and prints its counts as one line of
 * JSON.
 */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/addr.h"
#include "lib/base/util.h"

#define BATCH_SIZE 512

/* Which end of a TCP connection closes it after its one exchange. */
enum closer {
	CLOSER_CLIENT,
	CLOSER_SERVER,
	CLOSER_NONE
};

struct options {
	int type; /* SOCK_STREAM or SOCK_DGRAM */
	struct ip_addr address;
	int64_t port, ports;
	struct ip_prefix sources;
	int64_t source_port, source_ports;
	int64_t rate, flows, window, seconds;
	int64_t unanswered;
	enum closer closer;
};

union endpoint {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

struct tuple {
	struct ip_addr source;
	uint16_t source_port, port;
};

/* A request, which the server sends back as it is. */
struct message {
	uint64_t sender;
	uint64_t flow;
};

struct pace {
	const struct options *options;
	uint64_t start_ms, last_ms;
	int64_t sent;
};

union endpoint endpoint_make(const struct ip_addr *addr, uint16_t port);
void option_set(int fd, int level, int name, int value);

/* No tuple comes again until every source address, port and source port has been used. */
struct tuple tuple_of_flow(const struct options *options, int64_t flow);

struct pace pace_start(const struct options *options);
/* How many flows may start now. A sender that fell behind catches up a batch at a time. */
int64_t pace_due(const struct pace *pace);
void pace_count(struct pace *pace);
bool pace_is_done(const struct pace *pace);
void pace_sleep(void);

/* These end the line of JSON: with the flows sent and their rate, and with the CPU time used. */
void pace_print(const struct pace *pace);
void report_end(void);

/* Waits for the end of standard input, by which a test says that it has finished. */
bool input_ended(int timeout_ms);

void client_run(const struct options *options);
void syn_run(const struct options *options);
void server_run(const struct options *options);
