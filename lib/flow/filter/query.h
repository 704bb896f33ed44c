/* A request for flows: a range and a filter. The CLI validates it, and the agent answers it. */
#pragma once

#include "lib/flow/filter/filter.h"

/* X(name, letter, value, help) */
#define QUERY_RANGES(X)                                                              \
	X("last", 0, "N", "The newest N records that match")                         \
	X("first", 0, "N", "The oldest N records that match")                        \
	X("all", 0, NULL, "Every record that is still held")                         \
	X("since", 0, "TIME", "From this time on: 5m (ago) or 2026-01-31T09:00:00Z") \
	X("until", 0, "TIME", "Up to this time")                                     \
	X("follow", 'f', NULL, "Go on with new records until interrupted")           \
	X("for", 0, "DURATION", "Go on with new records for this long")

struct query {
	struct filter *filter;
	int64_t last; /* -1 if not given */
	int64_t first;
	uint64_t since_ns;
	uint64_t until_ns;
	bool all;
	bool follow;
	bool totals; /* the day's come first; an agent that has none ignores this */
};

/* Returns 0 or -ENOMEM. */
int query_init(struct query *query);
void query_destroy(struct query *query);

/* Takes a range or a filter by its flag's name. Returns 0, or a negative errno and the reason. */
int query_set(struct query *query, const char *name, const char *value, struct parse_error *error);

/* Refuses ranges that contradict each other. */
int query_check(const struct query *query, struct parse_error *error);

/* Whether any range was given. */
bool query_has_range(const struct query *query);

/* Tests the times and the filter. */
bool query_matches(const struct query *query, const struct flow *flow, const char *node);

/* One choice of flows in two forms: to test records here, and to ask an agent. */
struct selection {
	struct query query;
	char *path;	  /* "/v1/flows?last=20&pod=x" */
	char *filters;	  /* "&pod=x", or NULL */
	uint64_t span_ns; /* how long to follow, if that was given as a duration */
};
