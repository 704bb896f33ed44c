/*
 * Each agent's stream is sorted and, when followed, has heartbeats that say how far it has got. A
 * line is passed on once no node can still send an older one. A node that is silent, or whose clock
 * is behind, delays the others by at most LAG_MAX_MS. So the records with which a node catches up
 * after a break come later than their time.
 */
#include "tools/cli/cluster/stream.h"

#include <signal.h>
#include <string.h>

#include "lib/base/backoff.h"

#define TICK_MS 100
#define LAG_MAX_MS 3000
#define RETRY_MIN_MS 500
#define RETRY_MAX_MS 5000

/* Readers may list pods but not watch them. A node that is found late sends what it still holds. */
#define REFRESH_MIN_MS 5000
#define REFRESH_MS_PER_NODE 50

enum source_state {
	SOURCE_OPEN,
	SOURCE_DOWN,
	SOURCE_ENDED, /* it sent the line that ends a complete answer */
};

struct source {
	struct remote_node *node;
	enum source_state state;
	struct flow_cursor cursor;
	cJSON *head; /* its next record, whose time is the cursor's */
	bool answered;
	bool missing; /* it has been reported as not answering */
	bool left;
	unsigned int delay_ms;
	uint64_t retry_ms;
};

struct merge {
	struct flow_stream *stream;
	struct remote *remote;
	ARRAY(, struct source *) sources;
	struct flow_clock clock;
	bool follow;
	bool answered; /* by any node */

	/* A ring with the newest time that any node had reached at each recent tick. */
	uint64_t newest_ns[LAG_MAX_MS / TICK_MS];
	size_t tick;
	uint64_t sent_ns;
};

static void report(struct merge *merge, const struct source *source, struct stream_event event)
{
	event.node = source->node->name;
	if (event.change != STREAM_GAP || event.gap.cause)
		merge->stream->on_event(&event, merge->stream->context);
}

static void set_missing(struct merge *merge, struct source *source, bool missing)
{
	size_t change = (size_t)missing - source->missing;

	merge->stream->missing += change;
	if (!source->answered && !source->cursor.joined)
		merge->stream->unheard += change;
	source->missing = missing;
}

static void on_break(struct merge *merge, struct source *source)
{
	source->state = SOURCE_DOWN;
	source->retry_ms =
		monotonic_ms() +
		backoff_jitter(backoff_double(&source->delay_ms, RETRY_MIN_MS, RETRY_MAX_MS));

	/* A new node's agent takes a while to start, which is no failure. */
	if (source->missing || source->left || (source->cursor.joined && !source->answered))
		return;
	set_missing(merge, source, true);
	report(merge, source,
	       (struct stream_event){ .change = source->answered ? STREAM_BROKE : STREAM_NO_ANSWER,
				      .reason = remote_failure(source->node) });
}

static void on_answer(struct merge *merge, struct source *source)
{
	bool resumed = source->missing || source->left;
	bool joined = source->cursor.joined && !source->answered;

	set_missing(merge, source, false);
	merge->answered = source->answered = true;
	source->left = false;
	source->delay_ms = 0;
	if (resumed || joined)
		report(merge, source,
		       (struct stream_event){ .change = joined ? STREAM_JOINED : STREAM_RESUMED });
}

/* Reads up to the source's next record. Lines without a time are passed on at once. */
static int advance(struct merge *merge, struct source *source)
{
	int result = 0;

	while (!result && !source->head && source->state == SOURCE_OPEN) {
		AUTO(free) char *text = evbuffer_readln(source->node->out, NULL, EVBUFFER_EOL_LF);
		AUTO(cJSON_Delete) cJSON *line = NULL;
		struct stream_event event = { .change = STREAM_GAP };
		bool is_news;

		if (!text) {
			if (source->node->done)
				on_break(merge, source);
			return 0;
		}
		if (json_parse(&line, text, strlen(text), NULL))
			return fail(-EPROTO, "%s sent a line that is not JSON", source->node->name);
		on_answer(merge, source);
		is_news = flow_cursor_advance(&source->cursor, &merge->clock, line, &event.gap);
		report(merge, source, event);
		if (json_get(line, "end"))
			source->state = SOURCE_ENDED;
		else if (is_news && !json_get(line, "time"))
			result = merge->stream->on_line(line, merge->stream->context);
		else if (is_news && json_get(line, "node_name"))
			source->head = take(line);
	}
	return result;
}

/* Returns the source with the oldest head. No line still to come is older than the watermark. */
static struct source *find_oldest(const struct merge *merge, uint64_t *watermark_ns)
{
	uint64_t overdue_ns = merge->newest_ns[(merge->tick + 1) % ARRAY_SIZE(merge->newest_ns)];
	struct source *oldest = NULL;

	*watermark_ns = UINT64_MAX;
	for (size_t i = 0; i < merge->sources.count; i++) {
		struct source *source = merge->sources.items[i];
		uint64_t time_ns = source->cursor.time_ns;

		if (source->head && (!oldest || time_ns < oldest->cursor.time_ns))
			oldest = source;
		if (!source->head && source->state == SOURCE_OPEN && !source->missing &&
		    time_ns < *watermark_ns)
			*watermark_ns = time_ns;
	}
	if (merge->follow && *watermark_ns < overdue_ns)
		*watermark_ns = overdue_ns;
	return oldest;
}

/* The time goes on while no node answers, so that a live view does not freeze. */
static int send_time(struct merge *merge, uint64_t time_ns)
{
	AUTO(cJSON_Delete) cJSON *line = NULL;
	char text[FLOW_TIME_SIZE];

	if (time_ns == UINT64_MAX)
		time_ns = flow_clock_now(&merge->clock);
	if (!merge->follow || !merge->answered || time_ns <= merge->sent_ns ||
	    time_ns > flow_clock_end(&merge->clock))
		return 0;
	merge->sent_ns = time_ns;
	line = cJSON_CreateObject();
	cJSON_AddStringToObject(line, "time", flow_time_format(text, time_ns));
	return merge->stream->on_line(line, merge->stream->context);
}

static int pass_on_lines(struct merge *merge)
{
	struct source *source;
	uint64_t watermark_ns;

	while ((source = find_oldest(merge, &watermark_ns)) &&
	       source->cursor.time_ns <= watermark_ns) {
		AUTO(cJSON_Delete) cJSON *line = take(source->head);
		int result = merge->stream->on_line(line, merge->stream->context);

		if (!result)
			result = advance(merge, source);
		if (result)
			return result;
	}
	return send_time(merge, watermark_ns);
}

static int on_progress(struct remote_node *node, void *context)
{
	int result = advance(context, node->context);

	return result ? result : pass_on_lines(context);
}

static void resume_if_due(struct merge *merge, struct source *source)
{
	AUTO(free) char *path = NULL;

	if (source->state != SOURCE_DOWN)
		return;
	if (!source->node->listed && source->missing &&
	    (source->answered || merge->remote->knows_nodes)) {
		set_missing(merge, source, false);
		source->left = true;
		report(merge, source, (struct stream_event){ .change = STREAM_LEFT });
	}
	if (monotonic_ms() < source->retry_ms || !remote_can_ask(source->node))
		return;
	path = flow_cursor_resume(&source->cursor, &merge->clock);
	source->state = SOURCE_OPEN;
	remote_start_get(source->node, path);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	struct merge *merge = context;
	uint64_t newest_ns = merge->newest_ns[merge->tick];
	int result;

	for (size_t i = 0; i < merge->sources.count; i++) {
		struct source *source = merge->sources.items[i];

		if (source->cursor.time_ns > newest_ns)
			newest_ns = source->cursor.time_ns;
		if (merge->follow && merge->answered)
			resume_if_due(merge, source);
	}
	merge->tick = (merge->tick + 1) % ARRAY_SIZE(merge->newest_ns);
	merge->newest_ns[merge->tick] = newest_ns;
	result = merge->remote->result ? 0 : pass_on_lines(merge);
	if (result)
		remote_stop(merge->remote, result);
}

static void on_signal(evutil_socket_t number, short what, void *remote)
{
	remote_stop(remote, -EINTR);
}

static int add_sources(struct merge *merge, bool joined)
{
	while (merge->sources.count < merge->remote->count) {
		struct remote_node *node = merge->remote->nodes[merge->sources.count];
		struct source *source = malloc(sizeof(*source));

		if (!source || !array_push(merge->sources.items, merge->sources.count, source)) {
			free(source);
			return fail(-ENOMEM, "out of memory");
		}
		*source = (struct source){ .node = node,
					   .state = joined ? SOURCE_DOWN : SOURCE_OPEN,
					   .cursor.joined = joined };
		node->context = source;
	}
	return 0;
}

static bool is_over(const struct merge *merge)
{
	bool waits = merge->answered && flow_clock_still_waits(&merge->clock);
	bool ended = false;

	for (size_t i = 0; i < merge->sources.count; i++) {
		const struct source *source = merge->sources.items[i];

		if (source->missing ? waits : source->state == SOURCE_OPEN)
			return false;
		ended |= source->state == SOURCE_ENDED;
	}
	return ended || !waits;
}

/* A failed refresh is not reported: if the API server is down, the nodes' streams say so. */
static int follow(struct merge *merge)
{
	struct remote *remote = merge->remote;
	uint64_t refreshed_ms = monotonic_ms();
	struct parse_error ignored;

	for (size_t i = 0; i < remote->count; i++)
		remote_start_get(remote->nodes[i], merge->stream->selection->path);
	while (!remote->result && !is_over(merge)) {
		if (event_base_loop(remote->base, EVLOOP_ONCE))
			return fail(-EIO, "the event loop failed");
		if (monotonic_ms() - refreshed_ms <
		    REFRESH_MIN_MS + REFRESH_MS_PER_NODE * remote->count)
			continue;
		remote_refresh(remote, &ignored);
		refreshed_ms = monotonic_ms();
		if (add_sources(merge, true))
			return -ENOMEM;
	}
	return remote->result;
}

static void report_last_gaps(struct merge *merge)
{
	for (size_t i = 0; i < merge->sources.count; i++) {
		const struct source *source = merge->sources.items[i];
		const char *cause = source->left ? "it left the cluster" : "it did not answer";
		struct flow_gap gap = flow_cursor_last_gap(&source->cursor, &merge->clock, cause);

		if (source->missing || source->left || (!source->answered && source->node->listed))
			report(merge, source,
			       (struct stream_event){ .change = STREAM_GAP, .gap = gap });
	}
}

static int run(struct merge *merge)
{
	struct remote *remote = merge->remote;
	struct event *events[] = {
		event_new(remote->base, -1, EV_PERSIST, on_tick, merge),
		evsignal_new(remote->base, SIGINT, on_signal, remote),
		evsignal_new(remote->base, SIGTERM, on_signal, remote),
	};
	int result = add_sources(merge, false);

	for (size_t i = 0; i < ARRAY_SIZE(events) && !result; i++)
		if (!events[i] ||
		    event_add(events[i], i ? NULL : &(struct timeval){ .tv_usec = TICK_MS * 1000 }))
			result = fail(-ENOMEM, "out of memory");
	if (!result)
		result = merge->follow ? follow(merge)
				       : remote_get(remote, merge->stream->selection->path);
	for (size_t i = 0; i < ARRAY_SIZE(events); i++)
		if (events[i])
			event_free(events[i]);
	return result;
}

int flow_stream_run(struct flow_stream *stream, struct remote *remote)
{
	struct merge merge = { .stream = stream,
			       .remote = remote,
			       .follow = stream->selection->query.follow };
	int result;

	flow_clock_init(&merge.clock, stream->selection);
	remote->on_progress = on_progress;
	remote->context = &merge;
	result = run(&merge);
	remote->on_progress = NULL;
	if (merge.follow && merge.answered && (!result || result == -EINTR))
		report_last_gaps(&merge);
	for (size_t i = 0; i < merge.sources.count; i++) {
		cJSON_Delete(merge.sources.items[i]->head);
		free(merge.sources.items[i]);
	}
	free(merge.sources.items);
	if (!result && (merge.follow ? !merge.answered : stream->missing == remote->count))
		return fail(-EHOSTUNREACH, "no node gave a whole answer");
	return result;
}
