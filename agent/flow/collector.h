/* Reads the dataplane's events, names them, and adds them to the history and to the metrics. */
#pragma once

#include "agent/core/agent.h"
#include "lib/flow/aggregate/totals.h"
#include "lib/flow/history/history.h"

struct collector {
	struct agent *agent;
	struct flow_origin origin;
	struct history history;
	struct totals totals; /* its budget is 0 if none are kept */
	struct naming *naming;
	struct stats *stats;
	struct socket_frontend *socket_frontends;
	bool names_remote_pods;
	struct ip_addr probe_addr; /* the last that turned out to be the first of a block */

	/* Optional. As collector_read(), and called only when no other event is waiting. */
	bool (*read_payloads)(void *payloads);
	void *payloads;

	uint64_t opened_ns;
	uint64_t watermark_ns; /* on CLOCK_MONOTONIC: no future record will be older than this */
	uint64_t offset_ns;    /* from CLOCK_MONOTONIC to Unix time */

	uint64_t losses_read_ns;
	uint64_t kernel_counter; /* of lost events, as last read */
	uint64_t lost;		 /* by the kernel, since this agent started */
};

/* Fills a zeroed collector, which must be destroyed whatever the result: 0 or -ENOMEM. */
int collector_init(struct collector *collector, struct agent *agent);
void collector_destroy(struct collector *collector);

/* Reads one small batch of events. Returns whether more may be waiting. */
bool collector_read(struct collector *collector);

/* Adds a record that is dated on CLOCK_MONOTONIC, and takes over its references. */
void collector_add(struct collector *collector, struct flow *flow);

/* Adds a record for the events that the kernel has lost since the last call, if any. */
void collector_record_losses(struct collector *collector);

/* The Unix time up to which the history is complete. */
static inline uint64_t collector_time_ns(const struct collector *collector)
{
	return collector->watermark_ns + collector->offset_ns;
}
