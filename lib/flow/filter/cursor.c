#include "lib/flow/filter/cursor.h"

#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

/* A record's UUID is its agent's random instance, and then its number in this many characters. */
#define UUID_LENGTH 36
#define UUID_NUMBER_LENGTH 16

#define GRACE_NS (10 * NS_PER_S)

void flow_clock_init(struct flow_clock *clock, const struct selection *selection)
{
	*clock =
		(struct flow_clock){ .selection = selection, .start_ns = clock_ns(CLOCK_REALTIME) };
}

uint64_t flow_clock_now(const struct flow_clock *clock)
{
	return clock_ns(CLOCK_REALTIME) + (uint64_t)clock->offset_ns;
}

uint64_t flow_clock_begin(const struct flow_clock *clock)
{
	return clock->start_ns + (uint64_t)clock->offset_ns;
}

uint64_t flow_clock_end(const struct flow_clock *clock)
{
	const struct selection *selection = clock->selection;

	return selection->span_ns ? flow_clock_begin(clock) + selection->span_ns
				  : selection->query.until_ns;
}

bool flow_clock_still_waits(const struct flow_clock *clock)
{
	uint64_t now_ns = flow_clock_now(clock), end_ns = flow_clock_end(clock);

	return now_ns < end_ns || now_ns - end_ns < GRACE_NS;
}

/* A heartbeat may be late but never early, so the one that is furthest ahead is the best. */
static void set_clock(struct flow_clock *clock, uint64_t time_ns)
{
	int64_t offset_ns = (int64_t)(time_ns - clock_ns(CLOCK_REALTIME));

	if (!clock->is_set || offset_ns > clock->offset_ns)
		clock->offset_ns = offset_ns;
	clock->is_set = true;
}

/* Where a stream that has sent nothing should have begun. 1 stands for all that is held. */
static uint64_t position_of(const struct flow_cursor *cursor, const struct flow_clock *clock)
{
	const struct query *query = &clock->selection->query;

	if (cursor->counted_ns > cursor->time_ns)
		return cursor->counted_ns;
	if (cursor->time_ns)
		return cursor->time_ns;
	if (query->since_ns)
		return query->since_ns;
	return query->all || query->first >= 0 ? 1 : flow_clock_begin(clock);
}

/* Records from before the following began were never promised. */
static struct flow_gap make_gap(const struct flow_clock *clock, uint64_t from_ns, uint64_t to_ns,
				const char *cause)
{
	if (from_ns == 1)
		from_ns = flow_clock_begin(clock);
	if (to_ns > flow_clock_end(clock))
		to_ns = flow_clock_end(clock);
	return (struct flow_gap){ from_ns, to_ns, from_ns < to_ns ? cause : NULL };
}

char *flow_cursor_resume(struct flow_cursor *cursor, const struct flow_clock *clock)
{
	char since[FLOW_TIME_SIZE], until[FLOW_TIME_SIZE];
	uint64_t end_ns = flow_clock_end(clock);
	bool ends = end_ns != UINT64_MAX;

	/* An agent that has sent nothing still owes its totals, which leave no gap. */
	if (clock->selection->query.totals && !cursor->time_ns && !cursor->counted_ns)
		return strdup(clock->selection->path);
	cursor->resumed_ns = position_of(cursor, clock);
	if (cursor->resumed_ns > end_ns)
		cursor->resumed_ns = end_ns;
	cursor->gap_unknown = true;
	return text_printf("/v1/flows?follow=&since=%s%s%s%s",
			   flow_time_format(since, cursor->resumed_ns), ends ? "&until=" : "",
			   ends ? flow_time_format(until, end_ns) : "",
			   clock->selection->filters ?: "");
}

static struct flow_gap read_held(struct flow_cursor *cursor, const struct flow_clock *clock,
				 const cJSON *line)
{
	uint64_t started_ns = 0, held_ns = 0, from_ns = cursor->resumed_ns;

	flow_time_parse(json_string(line, "started", ""), &started_ns);
	flow_time_parse(json_string(line, "held_since", ""), &held_ns);
	if (cursor->joined && !cursor->time_ns && started_ns > from_ns)
		from_ns = started_ns;
	return make_gap(clock, from_ns, held_ns,
			started_ns > from_ns ? "its agent restarted"
					     : "its agent no longer held them");
}

static bool was_seen(const struct flow_cursor *cursor, const char *uuid)
{
	return strlen(uuid) == UUID_LENGTH &&
	       strncmp(uuid, cursor->uuid, UUID_LENGTH - UUID_NUMBER_LENGTH) == 0 &&
	       strcmp(uuid, cursor->uuid) <= 0;
}

bool flow_cursor_advance(struct flow_cursor *cursor, struct flow_clock *clock, const cJSON *line,
			 struct flow_gap *gap)
{
	const char *uuid = json_string(line, "flow.uuid", "");
	uint64_t time_ns;

	*gap = (struct flow_gap){};
	if (flow_time_parse(json_string(line, "totals.to", ""), &time_ns) == 0)
		cursor->counted_ns = time_ns;
	if (json_get(line, "held_since")) {
		if (cursor->gap_unknown)
			*gap = read_held(cursor, clock, line);
		cursor->gap_unknown = false;
		return false;
	}
	/* The user has had the remarks on the question itself. */
	if (flow_time_parse(json_string(line, "time", ""), &time_ns))
		return !cursor->resumed_ns || json_get(line, "end");

	/* An agent of 0.1.0 does not say what it holds. */
	if (cursor->gap_unknown && !cursor->joined)
		*gap = make_gap(clock, cursor->resumed_ns, time_ns, "the connection was broken");
	cursor->gap_unknown = false;

	if (!json_get(line, "node_name"))
		set_clock(clock, time_ns);
	if (was_seen(cursor, uuid) ||
	    (json_get(line, "lost_events") && time_ns == cursor->resumed_ns))
		return false;
	if (*uuid)
		snprintf(cursor->uuid, sizeof(cursor->uuid), "%s", uuid);
	if (time_ns > cursor->time_ns)
		cursor->time_ns = time_ns;
	return true;
}

struct flow_gap flow_cursor_last_gap(const struct flow_cursor *cursor,
				     const struct flow_clock *clock, const char *cause)
{
	return make_gap(clock, position_of(cursor, clock), flow_clock_now(clock), cause);
}
