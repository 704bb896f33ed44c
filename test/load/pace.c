/* What the commands share: the schedule of flows, their tuples, and socket helpers. */
#include <err.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "traffic.h"

#define SLEEP_US 8000

union endpoint endpoint_make(const struct ip_addr *addr, uint16_t port)
{
	union endpoint out = { .v6 = { .sin6_family = addr_af(addr), .sin6_port = htons(port) } };

	if (addr_af(addr) == AF_INET)
		memcpy(&out.v4.sin_addr, addr_bytes(addr), sizeof(out.v4.sin_addr));
	else
		memcpy(&out.v6.sin6_addr, addr_bytes(addr), sizeof(out.v6.sin6_addr));
	return out;
}

void option_set(int fd, int level, int name, int value)
{
	if (setsockopt(fd, level, name, &value, sizeof(value)))
		err(1, "socket option %d at level %d", name, level);
}

struct tuple tuple_of_flow(const struct options *options, int64_t flow)
{
	uint64_t sources = prefix_size(&options->sources), rest = flow / sources;
	struct tuple tuple = {
		.port = options->port + rest % options->ports,
		.source_port = options->source_port + rest / options->ports % options->source_ports,
	};

	prefix_addr_at(&options->sources, flow % sources, &tuple.source);
	return tuple;
}

struct pace pace_start(const struct options *options)
{
	return (struct pace){ .options = options, .start_ms = monotonic_ms() };
}

int64_t pace_due(const struct pace *pace)
{
	int64_t elapsed_ms = monotonic_ms() - pace->start_ms;
	int64_t wanted = MIN(elapsed_ms * pace->options->rate / 1000 + 1, pace->options->flows);

	return MIN(wanted - pace->sent, BATCH_SIZE);
}

void pace_count(struct pace *pace)
{
	pace->sent++;
	pace->last_ms = monotonic_ms();
}

bool pace_is_done(const struct pace *pace)
{
	return pace->sent == pace->options->flows || input_ended(0) ||
	       monotonic_ms() > pace->start_ms + pace->options->seconds * 1000;
}

void report_end(void)
{
	printf("\"cpuMs\": %llu}\n",
	       (unsigned long long)clock_ns(CLOCK_PROCESS_CPUTIME_ID) / 1000000);
	fflush(stdout);
}

void pace_print(const struct pace *pace)
{
	double seconds = (double)(pace->last_ms - pace->start_ms + 1) / 1000;

	printf("\"sent\": %lld, \"rate\": %.1f, ", (long long)pace->sent,
	       (double)pace->sent / seconds);
	report_end();
}

void pace_sleep(void)
{
	usleep(SLEEP_US);
}

bool input_ended(int timeout_ms)
{
	struct pollfd input = { .fd = STDIN_FILENO, .events = POLLIN };

	return poll(&input, 1, timeout_ms) > 0;
}
