/*
 * Merges the flows of every agent in order of time. Each agent's stream is sorted and, with
 * --follow, has heartbeats that say how far it has got. A line is passed on once no node can still
 * send an older one. A node that is silent, or whose clock is behind, delays the others by at most
 * LAG_MAX_MS.
 */
#include <signal.h>
#include <string.h>

#include "lib/flow/record/flow.h"
#include "tools/cli/cluster/cluster.h"
#include "tools/cli/cluster/exec.h"

#define TICK_MS 100
#define LAG_MAX_MS 3000

struct source {
	struct remote_node *node;
	cJSON *head;	  /* its next line that has a time */
	uint64_t time_ns; /* of the head, or else of the last line */
	bool answered;
	bool ended; /* it sent the line that ends a complete answer */
	bool closed;
};

struct merge {
	struct remote *remote;
	struct source *sources;
	int (*receive)(const cJSON *line, void *context);
	void *context;
	bool follow;
	size_t failures;

	/* A ring with the newest time that any node had reached at each recent tick. */
	uint64_t newest_ns[LAG_MAX_MS / TICK_MS];
	size_t tick;
	uint64_t sent_ns;
};

static void close_source(struct merge *merge, struct source *source)
{
	source->closed = true;
	if (source->ended)
		return;
	merge->failures++;
	fflush(stdout);
	log_warn("%s %s: %s", source->node->name,
		 source->answered ? "stopped answering" : "did not answer",
		 remote_failure(source->node));
}

/* Reads up to the source's next record. Lines without a time are passed on at once. */
static int advance(struct merge *merge, struct source *source)
{
	while (!source->head && !source->closed) {
		AUTO(free) char *text = evbuffer_readln(source->node->out, NULL, EVBUFFER_EOL_LF);
		AUTO(cJSON_Delete) cJSON *line = NULL;
		int result;

		if (!text) {
			if (source->node->done)
				close_source(merge, source);
			return 0;
		}
		if (json_parse(&line, text, strlen(text), NULL))
			return fail(-EPROTO, "%s sent a line that is not JSON", source->node->name);
		source->answered = true;
		if (json_get(line, "end"))
			source->ended = true;
		else if (flow_time_parse(json_string(line, "time", ""), &source->time_ns) == 0)
			source->head = json_get(line, "node_name") ? take(line) : NULL;
		else if ((result = merge->receive(line, merge->context)))
			return result;
	}
	return 0;
}

/* Returns the source with the oldest head. No line still to come is older than the watermark. */
static struct source *find_oldest(const struct merge *merge, uint64_t *watermark_ns)
{
	uint64_t overdue_ns = merge->newest_ns[(merge->tick + 1) % ARRAY_SIZE(merge->newest_ns)];
	struct source *oldest = NULL;

	*watermark_ns = UINT64_MAX;
	for (size_t i = 0; i < merge->remote->count; i++) {
		struct source *source = &merge->sources[i];

		if (source->head && (!oldest || source->time_ns < oldest->time_ns))
			oldest = source;
		if (!source->head && !source->closed && source->time_ns < *watermark_ns)
			*watermark_ns = source->time_ns;
	}
	if (merge->follow && *watermark_ns < overdue_ns)
		*watermark_ns = overdue_ns;
	return oldest;
}

static int send_time(struct merge *merge, uint64_t time_ns)
{
	AUTO(cJSON_Delete) cJSON *line = NULL;
	char text[FLOW_TIME_SIZE];

	if (!merge->follow || time_ns <= merge->sent_ns || time_ns == UINT64_MAX)
		return 0;
	merge->sent_ns = time_ns;
	line = cJSON_CreateObject();
	cJSON_AddStringToObject(line, "time", flow_time_format(text, time_ns));
	return merge->receive(line, merge->context);
}

static int pass_on_lines(struct merge *merge)
{
	struct source *source;
	uint64_t watermark_ns;

	while ((source = find_oldest(merge, &watermark_ns)) && source->time_ns <= watermark_ns) {
		AUTO(cJSON_Delete) cJSON *line = take(source->head);
		int result = merge->receive(line, merge->context);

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

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	struct merge *merge = context;
	uint64_t newest_ns = merge->newest_ns[merge->tick];
	int result;

	for (size_t i = 0; i < merge->remote->count; i++)
		if (merge->sources[i].time_ns > newest_ns)
			newest_ns = merge->sources[i].time_ns;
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

static int run(struct merge *merge, const char *path)
{
	struct remote *remote = merge->remote;
	struct event *events[] = {
		event_new(remote->base, -1, EV_PERSIST, on_tick, merge),
		evsignal_new(remote->base, SIGINT, on_signal, remote),
		evsignal_new(remote->base, SIGTERM, on_signal, remote),
	};
	int result = 0;

	for (size_t i = 0; i < ARRAY_SIZE(events) && !result; i++)
		if (!events[i] ||
		    event_add(events[i], i ? NULL : &(struct timeval){ .tv_usec = TICK_MS * 1000 }))
			result = fail(-ENOMEM, "out of memory");
	if (!result)
		result = remote_get(remote, path);
	for (size_t i = 0; i < ARRAY_SIZE(events); i++)
		if (events[i])
			event_free(events[i]);
	return result;
}

int cluster_flows(struct cli *cli, const char *path, bool follow,
		  int (*receive)(const cJSON *line, void *context), void *context, bool *incomplete)
{
	struct merge merge = { .receive = receive, .context = context, .follow = follow };
	AUTO(remote_close) struct remote *remote = NULL;
	AUTO(free) struct source *sources = NULL;
	int result = remote_open(&remote, cli, true);

	if (result)
		return result;
	merge.remote = remote;
	merge.sources = sources = calloc(remote->count, sizeof(*sources));
	if (!sources)
		return fail(-ENOMEM, "out of memory");
	for (size_t i = 0; i < remote->count; i++) {
		sources[i].node = &remote->nodes[i];
		remote->nodes[i].context = &sources[i];
	}
	remote->endless = follow;
	remote->on_progress = on_progress;
	remote->context = &merge;

	result = run(&merge, path);
	for (size_t i = 0; i < remote->count; i++)
		cJSON_Delete(sources[i].head);
	*incomplete = merge.failures;
	if (!result && merge.failures == remote->count)
		return fail(-EHOSTUNREACH, "no node gave a whole answer");
	return result;
}
