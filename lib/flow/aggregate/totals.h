/*
 * A day of traffic in little memory: one total for each pair of workloads, port, verdict and point
 * of view. The agent keeps its own node's, and the CLI adds up those of all nodes.
 *
 * Nothing is allocated until there is traffic. At the budget, the totals of scans, drops and the
 * outside world push out only each other, as long as they are the majority.
 */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/flow/record/health.h"

/* The oldest period is forgotten as a whole, so totals cover 24 to 36 hours. */
#define TOTALS_PERIODS 3
#define TOTALS_PERIOD_NS (NS_PER_S * 12 * 3600)

/* By default a connection is reported this often, so totals lag behind by as much. */
#define TOTALS_REPORT_LAG_NS (10 * NS_PER_S)

enum total_count {
	TOTAL_CONNECTIONS,
	TOTAL_DROPS,
	TOTAL_BYTES, /* from here on, a connection's records carry running sums */
	TOTAL_REPLY_BYTES,
	TOTAL_HEALTH, /* plus an enum health_count */
	TOTAL_COUNTS = TOTAL_HEALTH + HEALTH_COUNTS,
};

/* Whether it builds up over a connection's life, so that part of the life has part of it. */
static inline bool health_accrues(enum health_count count)
{
	return count <= HEALTH_REPLY_ZERO_WINDOWS;
}

struct total {
	struct flow flow; /* the newest record, which stands for them all */
	uint64_t counts[TOTAL_COUNTS];
	uint64_t bytes_per_second; /* of the last half minute */
	uint64_t packet_ns;	   /* the time of the newest packet */
	uint64_t answered_ns;	   /* the same among connections that were answered, or 0 */
	bool settled;		   /* some connection was reported again after its start */
	bool unnamed_pod;	   /* an end without a name is a pod all the same */
};

/* What a node's totals cover. */
struct totals_span {
	uint64_t from_ns;
	uint64_t complete_ns; /* no connection since then was forgotten to make room */
	uint64_t to_ns;
	uint64_t lost; /* events */
};

/* Zero it, then set the budget, and the start if that is known. */
struct totals {
	size_t budget; /* in bytes, names included */
	uint64_t begin_ns;

	uint64_t now_ns;
	uint64_t earlier_ns; /* where the merged totals begin, or 0 */
	uint64_t evicted_ns;
	uint64_t lost[TOTALS_PERIODS];
	size_t size;
	struct hash_index entries;
	struct hash_index connections;
	struct total_entry *queues[2]; /* the least recently used first */
	size_t queue_lengths[2];
};

void totals_destroy(struct totals *totals);

/* The node is the one that made the record. Without memory, the record counts as evicted. */
void totals_add(struct totals *totals, const struct flow *flow, const char *node);

/* These add what another set of totals holds. */
void totals_merge_span(struct totals *totals, const struct totals_span *span);
void totals_merge(struct totals *totals, const struct total *total);

/* Tells it that time has passed. */
void totals_advance(struct totals *totals, uint64_t time_ns);

/* A copy, which later changes leave alone. */
struct totals_list {
	struct totals_span span;
	struct total *items;
	size_t count;
};

/* Returns 0 or -ENOMEM. */
int totals_list(const struct totals *totals, struct totals_list *out);
void totals_list_clear(struct totals_list *list);

static inline void auto_totals_list_clear(struct totals_list *list)
{
	totals_list_clear(list);
}

/* ---- totals_json.c: lines of /v1/flows. Writers return NULL without memory. ---- */

cJSON *totals_span_to_json(const struct totals_span *span, const char *node);
cJSON *total_to_json(const struct total *total, const struct flow_origin *origin);

/* These return 0 or -EINVAL. The caller releases the total's flow. */
int totals_span_from_json(struct totals_span *out, const cJSON *line);
int total_from_json(struct total *out, const cJSON *line);
