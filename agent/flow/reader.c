/* A reader works in slices, and only while its client keeps up. What it misses, it reports. */
#include "agent/flow/reader.h"

#include <event2/event.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "lib/flow/filter/name_check.h"
#include "lib/flow/filter/query.h"

#define HEARTBEAT_MS 250

enum reader_phase {
	READER_COLLECTING, /* what happened before the request is still in the kernel's ring */
	READER_CHECKING,   /* the filter's names */
	READER_SEEKING,	   /* backwards, for the start of `last` */
	READER_SENDING,
	READER_ENDED,
};

struct reader {
	struct flows *flows;
	struct api_request *request;
	struct event *turn;
	struct query query;
	struct parse_error error;
	struct doubt_search doubts;
	enum reader_phase phase;
	bool blocked; /* until the client has taken all that was written */
	uint64_t asked_ns;
	uint64_t cursor;
	uint64_t end; /* one past the newest record at the time of asking */
	int64_t sent;
	uint64_t heartbeat_ms;
	struct reader *next;
};

static void reader_free(void *context)
{
	struct reader *reader = context;

	LL_DELETE(reader->flows->readers, reader);
	if (reader->turn)
		event_free(reader->turn);
	query_destroy(&reader->query);
	free(reader);
}

/* A timer, unlike event_active(), lets the loop serve its sockets first. */
static void schedule(struct reader *reader)
{
	evtimer_add(reader->turn, &(struct timeval){});
}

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

static void begin_sending(struct reader *reader)
{
	const struct history *history = &reader->flows->history;
	const struct flow *oldest = history_get(history, history->first);
	char time[FLOW_TIME_SIZE], text[200];

	reader->phase = READER_SENDING;
	if (reader->cursor < history->first)
		reader->cursor = history->first;
	if (reader->cursor == history->first && history->first && reader->query.since_ns &&
	    oldest && oldest->time_ns > reader->query.since_ns) {
		snprintf(text, sizeof(text), "the history of %.80s goes back only to %s",
			 reader->flows->origin.node, flow_time_format(time, oldest->time_ns));
		send_text(reader, "notice", text);
	}
}

static void collect(struct reader *reader)
{
	struct flows *flows = reader->flows;

	if (!flows_collect(flows) && flows->floor_ns < reader->asked_ns)
		return;
	flows_note_losses(flows);
	reader->cursor = reader->end = flows->history.next;
	filter_set_node(reader->query.filter, flows_node_labels(flows));
	reader->phase = READER_CHECKING;
}

static void check_names(struct reader *reader)
{
	const struct flows *flows = reader->flows;
	const struct query *query = &reader->query;
	cJSON *finding;

	if (doubt_step(&reader->doubts, flows, query->filter, &finding)) {
		send_line(reader, finding);
		return;
	}
	if (query->last >= 0) {
		reader->phase = READER_SEEKING;
		return;
	}
	if (!query->follow || query->all || query->since_ns || query->first >= 0)
		reader->cursor = flows->history.first;
	begin_sending(reader);
}

static void seek(struct reader *reader)
{
	const struct flows *flows = reader->flows;

	for (size_t scanned = 0; scanned < SLICE_SCANNED; scanned++) {
		const struct flow *flow = history_get(&flows->history, reader->cursor - 1);

		if (!flow || !reader->query.last) {
			begin_sending(reader);
			return;
		}
		reader->cursor--;
		if (flow->event != EVENT_LOST &&
		    query_matches(&reader->query, flow, flows->origin.node))
			reader->query.last--;
	}
}

static bool is_finished(const struct reader *reader)
{
	const struct flows *flows = reader->flows;
	const struct flow *next = history_get(&flows->history, reader->cursor);

	if (reader->sent == reader->query.first)
		return true;
	if (!reader->query.follow)
		return reader->cursor >= reader->end;
	if (reader->cursor < flows->history.first)
		return false;
	return (next ? next->time_ns : flows->floor_ns + flows->offset_ns) > reader->query.until_ns;
}

static void skip_forgotten(struct reader *reader)
{
	struct flows *flows = reader->flows;
	uint64_t resume = flows->history.first;
	uint64_t time_ns = history_get(&flows->history, resume)->time_ns;

	if (!reader->query.follow && resume > reader->end)
		resume = reader->end;
	if (!send_line(reader, flow_loss_to_json("HUBBLE_RING_BUFFER", resume - reader->cursor,
						 flows->origin.node, time_ns)))
		return;
	flows->lost_by_readers += resume - reader->cursor;
	reader->cursor = resume;
}

static void send_heartbeat(struct reader *reader, uint64_t time_ns)
{
	char text[FLOW_TIME_SIZE];

	if (monotonic_ms() - reader->heartbeat_ms < HEARTBEAT_MS)
		return;
	reader->heartbeat_ms = monotonic_ms();
	send_text(reader, "time", flow_time_format(text, time_ns));
}

/* Returns whether there is more to do at once. */
static bool send_slice(struct reader *reader)
{
	static const char end[] = "{\"end\":true}\n";
	struct flows *flows = reader->flows;

	for (size_t scanned = 0, written = 0; scanned < SLICE_SCANNED && written < SLICE_WRITTEN;
	     scanned++) {
		const struct flow *flow = history_get(&flows->history, reader->cursor);

		if ((reader->blocked = api_stream_congested(reader->request)))
			return false;
		if (is_finished(reader)) {
			api_stream_write(reader->request, end, strlen(end));
			reader->phase = READER_ENDED;
			return false;
		}
		if (reader->cursor == flows->history.next) {
			send_heartbeat(reader, flows->floor_ns + flows->offset_ns);
			return false;
		}
		if (!flow) {
			skip_forgotten(reader);
			continue;
		}
		if (query_matches(&reader->query, flow, flows->origin.node)) {
			if (!send_line(reader, flow_to_json(flow, &flows->origin, reader->cursor)))
				flows->lost_by_readers++;
			reader->sent += flow->event != EVENT_LOST;
			written++;
		} else if (!scanned && reader->query.follow) {
			send_heartbeat(reader, flow->time_ns);
		}
		reader->cursor++;
	}
	return true;
}

static void on_turn(evutil_socket_t fd, short what, void *context)
{
	struct reader *reader = context;

	if (reader->phase == READER_COLLECTING)
		collect(reader);
	if (reader->phase == READER_CHECKING)
		check_names(reader);
	if (reader->phase == READER_SEEKING)
		seek(reader);
	if (reader->phase != READER_SENDING || send_slice(reader))
		schedule(reader);
	if (reader->phase == READER_ENDED) {
		api_stream_end(reader->request);
		reader_free(reader);
	}
}

static void on_drained(void *context)
{
	struct reader *reader = context;

	if (reader->blocked)
		schedule(reader);
}

void readers_wake(struct flows *flows)
{
	struct reader *reader;

	LL_FOREACH(flows->readers, reader)
		if (!reader->blocked)
			schedule(reader);
}

static int set_parameter(const char *name, const char *value, void *context)
{
	struct reader *reader = context;

	return query_set(&reader->query, name, value, &reader->error);
}

void reader_start(struct api_request *request, void *context)
{
	struct flows *flows = context;
	struct reader *reader;
	int count;

	LL_COUNT(flows->readers, reader, count);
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
	*reader = (struct reader){ .flows = flows,
				   .request = request,
				   .turn = evtimer_new(flows->agent->base, on_turn, reader),
				   .asked_ns = clock_ns(CLOCK_MONOTONIC) };
	LL_PREPEND(flows->readers, reader);

	if (query_init(&reader->query) || !reader->turn) {
		api_reply(request, API_INTERNAL, NULL);
		reader_free(reader);
	} else if (api_query_each(request, set_parameter, reader) ||
		   query_check(&reader->query, &reader->error)) {
		api_reply_error(request, API_BAD_REQUEST, "%s", reader->error.message);
		reader_free(reader);
	} else {
		api_stream_start(request, API_JSON_LINES, reader_free, reader);
		api_stream_on_drained(request, on_drained);
		schedule(reader);
	}
}
