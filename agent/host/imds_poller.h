/*
 * Keeps the last good reply of IMDS, in memory and in a file for the next agent. Everything on the
 * machine shares five requests a second, so this takes one at most, and obeys Retry-After.
 */
#pragma once

#include "lib/azure/imds.h"

struct agent;
struct metrics;
struct poller;

struct poller_handler {
	/* Whether a reply lacks something that must be there. It is then ignored. */
	bool (*is_partial)(const struct imds_network *reply, void *context);
	/* A request has ended, well or not. */
	void (*polled)(void *context);
	void *context;
};

/* Logs a failure. */
int poller_open(struct poller **out, struct agent *agent, uint64_t interval_ms,
		const struct poller_handler *handler);
void poller_close(struct poller *poller);
DEFINE_AUTO(struct poller *, poller_close)

/* NULL until there has been a good reply. Valid until the loop next runs. */
const struct imds_network *poller_network(const struct poller *poller);

/* Why the last few requests all failed, or NULL. */
const char *poller_error(const struct poller *poller);

/* Asks as soon as it may, then at growing intervals: IMDS lags behind a change. */
void poller_hurry(struct poller *poller);

void poller_metrics(const struct poller *poller, struct metrics *metrics);
