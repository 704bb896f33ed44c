/* Counters over records, under the names and labels of Hubble's metrics. */
#pragma once

#include "lib/http/metrics.h"
#include "lib/flow/payload/messages.h"
#include "lib/flow/record/flow.h"

/*
 * A metric may have this many series with a context (namespaces or workloads), and as many without.
 * Past the first limit a record is counted without its context, and past the second as "other".
 */
#define STATS_SERIES_MAX 500

/* A series with a context is removed after this long without a record. */
#define STATS_EXPIRY_S 600

/* The choices of flows.metricsContext. */
enum stats_context {
	STATS_CONTEXT_NONE,
	STATS_CONTEXT_NAMESPACE,
	STATS_CONTEXT_WORKLOAD,
};

struct stats;

/* NULL without memory. */
struct stats *stats_new(enum stats_context context);
void stats_free(struct stats *stats);
DEFINE_AUTO(struct stats *, stats_free)

void stats_count(struct stats *stats, const struct flow *flow);

/*
 * These count every response and handshake, of which only some become records. `flow` goes
 * from the client to the server.
 */
void stats_count_http(struct stats *stats, const struct flow *flow,
		      const struct http_exchange *exchange);
void stats_count_tls(struct stats *stats, const struct flow *flow, uint16_t version);

/* The record's health must be only what is new since the connection's last record. */
void stats_count_health(struct stats *stats, const struct flow *flow);

void stats_expire(struct stats *stats, uint64_t now_ns);
void stats_write(const struct stats *stats, struct metrics *metrics);
