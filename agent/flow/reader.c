/*
 * A reader is a cursor into the history. It advances only while its client keeps up, and reports
 * what it misses. All the readers share one reconciler, and so one time budget in each turn of the
 * loop, however many they are and whatever their filters cost.
 */
#include "agent/flow/reader.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "agent/core/api.h"
#include "agent/core/reconciler.h"
#include "agent/policy/reconcile.h"
#include "lib/base/log.h"
#include "lib/flow/filter/name_check.h"
#include "lib/flow/filter/query.h"
#include "lib/policy/evaluate.h"

#define READERS_MAX 32
#define HEARTBEAT_MS 250

enum reader_phase {
	READER_COLLECTING, /* events from before the request may still be in the kernel's ring */
	READER_CHECKING,   /* the names in the filter */
	READER_SEEKING,	   /* backwards, for the start of `last` */
	READER_SENDING,
	READER_ENDED,
};

struct reader {
	struct readers *readers;
	struct collector *collector;
	struct api_request *request;
	struct query query;
	struct parse_error error;
	struct name_check name_check;
	struct totals_list totals; /* those that are still to be sent */
	bool has_totals;
	enum reader_phase phase;
	bool due;     /* it may have work to do */
	bool blocked; /* until the client has taken all that was written */
	uint64_t asked_ns;
	uint64_t cursor;
	uint64_t end; /* one past the newest record at the time of the request */
	int64_t sent;
	uint64_t heartbeat_ms;
	struct reader *next;
};

static void reader_free(void *context)
{
	struct reader *reader = context;

	LL_DELETE(reader->readers->list, reader);
	name_check_destroy(&reader->name_check);
	totals_list_clear(&reader->totals);
	query_destroy(&reader->query);
	free(reader);
}

static void wake(struct reader *reader)
{
	reader->due = true;
	reconciler_mark(reader->readers->reconciler);
}

/* Frees the line, which may be NULL. */
static bool send_line(struct reader *reader, cJSON *line)
{
	bool sent = line && api_stream_json(reader->request, line) == 0;

	cJSON_Delete(line);
	return sent;
}

static void send_text(struct reader *reader, const char *key, const char *text)
{
	cJSON *line = cJSON_CreateObject();

	cJSON_AddStringToObject(line, key, text);
	send_line(reader, line);
}

/* Lets a follower that has reconnected tell whether it missed anything. */
static void send_held_since(struct reader *reader, const struct flow *oldest)
{
	const struct collector *collector = reader->collector;
	uint64_t started_ns = collector->opened_ns + collector->offset_ns;
	uint64_t held_ns = collector->history.first && oldest ? oldest->time_ns : 0;
	cJSON *line = cJSON_CreateObject();
	char time[FLOW_TIME_SIZE];

	cJSON_AddStringToObject(line, "started", flow_time_format(time, started_ns));
	cJSON_AddStringToObject(
		line, "held_since",
		flow_time_format(time, held_ns > started_ns ? held_ns : started_ns));
	send_line(reader, line);
}

static void begin_sending(struct reader *reader)
{
	const struct history *history = &reader->collector->history;
	const struct flow *oldest = history_get(history, history->first);
	char time[FLOW_TIME_SIZE], text[200];

	reader->phase = READER_SENDING;
	if (reader->query.follow && reader->query.since_ns)
		send_held_since(reader, oldest);
	if (reader->cursor < history->first)
		reader->cursor = history->first;
	if (reader->cursor == history->first && history->first && reader->query.since_ns &&
	    oldest && oldest->time_ns > reader->query.since_ns) {
		snprintf(text, sizeof(text), "the history of %.80s goes back only to %s",
			 reader->collector->origin.node, flow_time_format(time, oldest->time_ns));
		send_text(reader, "notice", text);
	}
}

/* They are copied at the moment that `end` is set, so that each record is counted exactly once. */
static void begin_totals(struct reader *reader)
{
	struct collector *collector = reader->collector;

	if (!reader->query.totals || !collector->totals.budget ||
	    !filter_suits_totals(reader->query.filter))
		return;
	totals_advance(&collector->totals, collector_time_ns(collector));
	reader->has_totals = totals_list(&collector->totals, &reader->totals) == 0 &&
			     send_line(reader, totals_span_to_json(&reader->totals.span,
								   collector->origin.node));
	if (!reader->has_totals)
		totals_list_clear(&reader->totals);
}

/*
 * A pod may send before this node has heard of it. Where pods share their range with other
 * machines, an address that still had no name at a later report is one of those.
 */
static bool has_unnamed_pod(const struct agent *agent, const struct total *total)
{
	const struct policy_settings *settings = policies_settings(agent->policies);
	const struct flow *flow = &total->flow;
	const struct ip_addr *addrs[] = { &flow->tuple.saddr, &flow->tuple.daddr };

	for (size_t end = FLOW_SOURCE; end <= FLOW_DESTINATION; end++) {
		struct ip_owner owner;

		if (flow_name_kind(flow->names[end]) != NAME_WORLD)
			continue;
		owner = flow_end_at(agent->store, settings, addrs[end]).owner;
		if (owner.pod ||
		    (owner.unknown && !(settings->shared_pod_ranges && total->settled)))
			return true;
	}
	return false;
}

static void send_total(struct reader *reader)
{
	const struct collector *collector = reader->collector;
	struct total *total = &reader->totals.items[--reader->totals.count];

	if (filter_matches(reader->query.filter, &total->flow, collector->origin.node)) {
		total->unnamed_pod |= has_unnamed_pod(collector->agent, total);
		if (!send_line(reader, total_to_json(total, &collector->origin)))
			reader->readers->lost++;
	}
	flow_release(&total->flow);
	if (!reader->totals.count)
		totals_list_clear(&reader->totals);
}

static void send_record(struct reader *reader, const struct flow *flow)
{
	bool counted = reader->has_totals && reader->cursor < reader->end;
	cJSON *line;

	if (counted && flow->event == EVENT_LOST)
		return;
	line = flow_to_json(flow, &reader->collector->origin, reader->cursor);
	if (counted)
		cJSON_AddTrueToObject(line, "in_totals");
	if (!send_line(reader, line))
		reader->readers->lost++;
	reader->sent += flow->event != EVENT_LOST;
}

static void collect(struct reader *reader)
{
	struct collector *collector = reader->collector;
	const struct store *store = collector->agent->store;
	const struct kube_node *node = store_node(store, collector->origin.node);

	if (collector_read(collector) && collector->watermark_ns < reader->asked_ns)
		return;
	collector_record_losses(collector);
	reader->cursor = reader->end = collector->history.next;
	filter_set_node(reader->query.filter, node ? flow_name_of_object(&node->meta) : NULL);
	reader->name_check = (struct name_check){
		.filter = reader->query.filter,
		.store = store,
		.history = &collector->history,
		.node = collector->origin.node,
		.local_pods_only = !collector->names_remote_pods,
	};
	begin_totals(reader);
	reader->phase = READER_CHECKING;
}

static void check_names(struct reader *reader)
{
	const struct query *query = &reader->query;
	cJSON *finding;

	if (name_check_step(&reader->name_check, &finding)) {
		send_line(reader, finding);
		return;
	}
	if (query->last >= 0) {
		reader->phase = READER_SEEKING;
		return;
	}
	if (!query->follow || query->all || query->since_ns || query->first >= 0)
		reader->cursor = reader->collector->history.first;
	begin_sending(reader);
}

static void seek(struct reader *reader)
{
	const struct collector *collector = reader->collector;
	const struct flow *flow = history_get(&collector->history, reader->cursor - 1);

	if (!flow || !reader->query.last) {
		begin_sending(reader);
		return;
	}
	reader->cursor--;
	if (flow->event != EVENT_LOST &&
	    query_matches(&reader->query, flow, collector->origin.node))
		reader->query.last--;
}

static bool is_finished(const struct reader *reader, const struct flow *next)
{
	const struct collector *collector = reader->collector;

	if (reader->sent == reader->query.first)
		return true;
	if (!reader->query.follow)
		return reader->cursor >= reader->end;
	if (reader->cursor < collector->history.first)
		return false;
	return (next ? next->time_ns : collector_time_ns(collector)) > reader->query.until_ns;
}

static void skip_forgotten(struct reader *reader)
{
	const struct collector *collector = reader->collector;
	uint64_t resume = collector->history.first;
	uint64_t time_ns = history_get(&collector->history, resume)->time_ns;

	if (!reader->query.follow && resume > reader->end)
		resume = reader->end;

	/* What the totals have counted is not lost. */
	if (reader->has_totals && reader->cursor < reader->end) {
		reader->cursor = resume < reader->end ? resume : reader->end;
		return;
	}
	if (!send_line(reader, flow_loss_to_json("HUBBLE_RING_BUFFER", resume - reader->cursor,
						 collector->origin.node, time_ns)))
		return;
	reader->readers->lost += resume - reader->cursor;
	reader->cursor = resume;
}

/* Deals with one record. Returns false if it must wait for its client or for new records. */
static bool send_next(struct reader *reader)
{
	static const char end[] = "{\"end\":true}\n";
	const struct collector *collector = reader->collector;
	const struct flow *flow = history_get(&collector->history, reader->cursor);

	reader->blocked = api_stream_congested(reader->request);
	if (reader->blocked)
		return false;
	if (reader->totals.count) {
		send_total(reader);
		return true;
	}
	if (is_finished(reader, flow)) {
		api_stream_write(reader->request, end, strlen(end));
		reader->phase = READER_ENDED;
		return false;
	}
	if (reader->cursor == collector->history.next)
		return false;
	if (!flow) {
		skip_forgotten(reader);
		return true;
	}
	if (query_matches(&reader->query, flow, collector->origin.node))
		send_record(reader, flow);
	reader->cursor++;
	return true;
}

/* Says how far a follower has got, unless it is in the middle of sending older records. */
static void send_heartbeat(struct reader *reader)
{
	const struct collector *collector = reader->collector;
	const struct flow *next = history_get(&collector->history, reader->cursor);
	char text[FLOW_TIME_SIZE];

	if (monotonic_ms() - reader->heartbeat_ms < HEARTBEAT_MS ||
	    reader->cursor < collector->history.first ||
	    (next && query_matches(&reader->query, next, collector->origin.node)))
		return;
	reader->heartbeat_ms = monotonic_ms();
	send_text(reader, "time",
		  flow_time_format(text, next ? next->time_ns : collector_time_ns(collector)));
}

/* Each phase's function does one small unit of work. */
static void serve(struct reader *reader, uint64_t deadline_ns)
{
	do {
		if (reader->phase == READER_COLLECTING)
			collect(reader);
		else if (reader->phase == READER_CHECKING)
			check_names(reader);
		else if (reader->phase == READER_SEEKING)
			seek(reader);
		else
			reader->due = send_next(reader);
	} while (reader->due && !deadline_passed(deadline_ns));

	if (reader->phase == READER_SENDING && reader->query.follow && !reader->blocked)
		send_heartbeat(reader);
	if (reader->phase == READER_ENDED) {
		api_stream_end(reader->request);
		reader_free(reader);
	}
}

static int readers_step(void *context, uint64_t deadline_ns)
{
	struct readers *readers = context;
	struct reader *reader;

	do {
		LL_SEARCH_SCALAR(readers->list, reader, due, true);
		if (!reader)
			return RECONCILE_DONE;
		LL_DELETE(readers->list, reader);
		LL_APPEND(readers->list, reader);
		serve(reader, deadline_ns);
	} while (!deadline_passed(deadline_ns));
	return RECONCILE_MORE;
}

void readers_wake(struct readers *readers)
{
	struct reader *reader;

	LL_FOREACH(readers->list, reader)
		if (!reader->blocked)
			wake(reader);
}

static void on_drained(void *context)
{
	struct reader *reader = context;

	if (reader->blocked)
		wake(reader);
}

static int set_parameter(const char *name, const char *value, void *context)
{
	struct reader *reader = context;

	return query_set(&reader->query, name, value, &reader->error);
}

static void on_request(struct api_request *request, void *context)
{
	struct readers *readers = context;
	struct reader *reader;
	int count;

	LL_COUNT(readers->list, reader, count);
	if (count >= READERS_MAX) {
		api_reply_error(request, API_UNAVAILABLE, "%d readers of flows are the limit",
				READERS_MAX);
		return;
	}
	reader = calloc(1, sizeof(*reader));
	if (!reader) {
		api_reply(request, API_INTERNAL, NULL);
		return;
	}
	*reader = (struct reader){ .readers = readers,
				   .collector = readers->collector,
				   .request = request,
				   .asked_ns = clock_ns(CLOCK_MONOTONIC) };
	LL_APPEND(readers->list, reader);

	if (query_init(&reader->query)) {
		api_reply(request, API_INTERNAL, NULL);
		reader_free(reader);
	} else if (api_query_each(request, set_parameter, reader) ||
		   query_check(&reader->query, &reader->error)) {
		api_reply_error(request, API_BAD_REQUEST, "%s", reader->error.message);
		reader_free(reader);
	} else {
		api_stream_start(request, API_JSON_LINES, reader_free, reader);
		api_stream_on_drained(request, on_drained);
		wake(reader);
	}
}

int readers_init(struct readers *readers, struct collector *collector)
{
	static const struct reconciler_ops ops = { .name = "flow readers", .step = readers_step };

	readers->collector = collector;
	if (reconciler_new(&readers->reconciler, collector->agent, &ops, readers))
		return fail_errno(-ENOMEM, "cannot serve flows");
	return api_route(collector->agent->api, API_GET, "/v1/flows", on_request, readers);
}
