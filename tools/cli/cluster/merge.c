/*
 * Flows from every agent, in order of time. Each stream is in order and, while following, says
 * how far it has got. A line goes out once no node can still send an older one. A node that is
 * silent, or whose clock is behind, holds the others back only for a moment.
 */
#include <errno.h>
#include <signal.h>
#include <string.h>

#include "lib/flow/record/flow.h"
#include "lib/base/log.h"
#include "tools/cli/cluster/forward.h"
#include "tools/cli/cluster/exec.h"

#define TICK_MS 100
#define PATIENCE_MS 3000

struct source {
	struct remote_node *node;
	cJSON *head;	  /* its next line that has a time */
	uint64_t time_ns; /* of the head, or else of the last line */
	bool answered;
	bool ended;
	bool exhausted;
};

struct merge {
	struct remote *remote;
	struct source *sources;
	int (*receive)(const cJSON *line, void *context);
	void *context;
	bool follow;
	size_t failures;

	/* The newest time heard of, at each of the last ticks. */
	uint64_t newest_ns[PATIENCE_MS / TICK_MS];
	size_t tick;
	uint64_t sent_ns;
};

static void exhaust(struct merge *merge, struct source *source)
{
	source->exhausted = true;
	if (source->ended)
		return;
	merge->failures++;
	fflush(stdout);
	log_warn("%s %s: %s", source->node->name,
		 source->answered ? "stopped answering" : "did not answer",
		 remote_failure(source->node));
}

/* Reads up to the source's next record, passing on what has no place in time. */
static int advance(struct merge *merge, struct source *source)
{
	while (!source->head && !source->exhausted) {
		AUTO(free) char *text = evbuffer_readln(source->node->out, NULL, EVBUFFER_EOL_LF);
		AUTO(cJSON_Delete) cJSON *line = NULL;
		int result;

		if (!text) {
			if (source->node->done)
				exhaust(merge, source);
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

/* Returns the source with the oldest head, and the time up to which every source is known. */
static struct source *find_oldest(const struct merge *merge, uint64_t *known_ns)
{
	uint64_t overdue_ns = merge->newest_ns[(merge->tick + 1) % ARRAY_SIZE(merge->newest_ns)];
	struct source *oldest = NULL;

	*known_ns = UINT64_MAX;
	for (size_t i = 0; i < merge->remote->count; i++) {
		struct source *source = &merge->sources[i];

		if (source->head && (!oldest || source->time_ns < oldest->time_ns))
			oldest = source;
		if (!source->head && !source->exhausted && source->time_ns < *known_ns)
			*known_ns = source->time_ns;
	}
	if (merge->follow && *known_ns < overdue_ns)
		*known_ns = overdue_ns;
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

static int release(struct merge *merge)
{
	struct source *source;
	uint64_t known_ns;

	while ((source = find_oldest(merge, &known_ns)) && source->time_ns <= known_ns) {
		AUTO(cJSON_Delete) cJSON *line = take(source->head);
		int result = merge->receive(line, merge->context) ?: advance(merge, source);

		if (result)
			return result;
	}
	return send_time(merge, known_ns);
}

static int on_progress(struct remote_node *node, void *context)
{
	return advance(context, node->context) ?: release(context);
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
	result = merge->remote->result ?: release(merge);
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
		result = remote_exec(remote, (const char *const[]){ "relay", path, NULL });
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
