#include "lib/flow/filter/query.h"

#include <errno.h>
#include <string.h>

#include "lib/base/text.h"

#define DURATION_MAX_MS (3650ULL * 24 * 3600 * 1000)

int query_init(struct query *query)
{
	*query = (struct query){
		.filter = filter_new(), .last = -1, .first = -1, .until_ns = UINT64_MAX
	};
	return query->filter ? 0 : -ENOMEM;
}

void query_destroy(struct query *query)
{
	filter_free(take(query->filter));
}

static int set_count(int64_t *out, const char *name, const char *value, struct parse_error *error)
{
	if (text_parse_int(value, 0, INT32_MAX, out) == 0)
		return 0;
	return parse_fail(error, -EINVAL, 0, "%s \"%.100s\": expected a count", name, value);
}

static int parse_duration_ns(const char *value, uint64_t *out)
{
	uint64_t ms;

	if (text_parse_duration(value, &ms) < 0 || ms > DURATION_MAX_MS)
		return -EINVAL;
	*out = ms * NS_PER_MS;
	return 0;
}

static int set_time(uint64_t *out, const char *name, const char *value, struct parse_error *error)
{
	if (parse_duration_ns(value, out) == 0)
		*out = clock_ns(CLOCK_REALTIME) - *out;
	else if (flow_time_parse(value, out) < 0)
		return parse_fail(
			error, -EINVAL, 0,
			"%s \"%.100s\": expected an age such as 5m, or a time such as 2026-01-31T09:00:00Z",
			name, value);
	return 0;
}

static int set_span(struct query *query, const char *value, struct parse_error *error)
{
	uint64_t span_ns;

	if (parse_duration_ns(value, &span_ns) < 0)
		return parse_fail(error, -EINVAL, 0,
				  "for \"%.100s\": expected a duration such as 5m", value);
	query->follow = true;
	query->until_ns = clock_ns(CLOCK_REALTIME) + span_ns;
	return 0;
}

int query_set(struct query *query, const char *name, const char *value, struct parse_error *error)
{
	if (strcmp(name, "last") == 0)
		return set_count(&query->last, name, value, error);
	if (strcmp(name, "first") == 0)
		return set_count(&query->first, name, value, error);
	if (strcmp(name, "since") == 0)
		return set_time(&query->since_ns, name, value, error);
	if (strcmp(name, "until") == 0)
		return set_time(&query->until_ns, name, value, error);
	if (strcmp(name, "for") == 0)
		return set_span(query, value, error);
	if (strcmp(name, "all") == 0)
		query->all = true;
	else if (strcmp(name, "follow") == 0)
		query->follow = true;
	else
		return filter_add(query->filter, name, value, error);
	query->totals |= strcmp(value, "totals") == 0;
	return 0;
}

int query_check(const struct query *query, struct parse_error *error)
{
	if ((query->last >= 0) + (query->first >= 0) + query->all > 1)
		return parse_fail(error, -EINVAL, 0, "give only one of last, first and all");
	if (query->since_ns > query->until_ns)
		return parse_fail(error, -EINVAL, 0, "since is later than until");
	return 0;
}

bool query_has_range(const struct query *query)
{
	return query->last >= 0 || query->first >= 0 || query->all || query->follow ||
	       query->since_ns || query->until_ns != UINT64_MAX;
}

bool query_matches(const struct query *query, const struct flow *flow, const char *node)
{
	return flow->time_ns >= query->since_ns && flow->time_ns <= query->until_ns &&
	       filter_matches(query->filter, flow, node);
}
