#include "api-relay/upstream.h"

#include <errno.h>

#include "api-relay/listers.h"
#include "api-relay/watchers.h"

/* A relay must be back before the agents, or they would all list from the API server. */
#define BACKOFF_MAX_MS 1000

#define FAILURE_PATIENCE_MS 3000
#define BACKLOG_MAX_MS 10000
#define LIST_PATIENCE_MS 300000

void feed_dismiss(struct feed *feed, const char *why)
{
	watchers_expire(feed, true);
	listers_refuse(feed, 503, why);
}

/* A new list does not say what happened before it, so nobody can watch across one. */
static void on_list_begin(void *context)
{
	struct feed *feed = context;

	if (feed->watch.absent && !feed->cache.history)
		return;
	watchers_expire(feed, true);
	cache_clear(&feed->cache);
	feed->flushed_change = feed->cache.next;
	listers_serve(feed);
}

static int on_object(void *context, enum reflector_change change, cJSON *json)
{
	struct feed *feed = context;
	int err = cache_take(&feed->cache, change, json);

	if (feed->flushed_change < feed->cache.next)
		pacer_note_change(feed->pacer);
	return err;
}

/* The watch has logged it, and feed_tick() sees whether it lasts. */
static void on_failure(void *context)
{
}

static const char *judge(struct feed *feed, uint64_t now)
{
	const struct watch *watch = &feed->watch;
	bool is_open = watch->fetch && watch->opened_ms;

	if (is_open || (watch->listing && !*watch->failure.message))
		feed->well_ms = now;
	if (feed_is_whole(feed) || watch->absent)
		feed->whole_ms = now;

	if (now - feed->well_ms > FAILURE_PATIENCE_MS)
		return *watch->failure.message ? watch->failure.message : "the watch does not open";
	if (!feed->whole_ms || now - feed->whole_ms > LIST_PATIENCE_MS)
		return "they have not been read yet";
	if (!watch->listing && fetch_backlog_ms(watch->fetch) > BACKLOG_MAX_MS)
		return "the relay cannot keep up with their changes";
	return NULL;
}

const char *feed_tick(struct feed *feed)
{
	uint64_t now = monotonic_ms();

	watchers_expire(feed, false);
	listers_serve(feed);
	if (now - feed->beat_ms >= api_relay_beat_ms(feed->cache.kind)) {
		feed->beat_ms = now;
		watchers_flush(feed, true);
	}
	return judge(feed, now);
}

int feed_open(struct feed *feed, enum kube_kind kind, const struct watch_options *options,
	      struct pacer *pacer)
{
	struct watch_options own = *options;

	feed->cache.kind = kind;
	feed->well_ms = monotonic_ms();
	feed->sink = (struct reflector_sink){ on_list_begin, on_object, feed };
	feed->pacer = pacer;
	/* The kinds take turns, since a beat is a write to every agent. */
	feed->beat_ms = feed->well_ms - kind * api_relay_beat_ms(kind) / KUBE_KIND_COUNT;
	if (deflater_open(&feed->shared) || deflater_open(&feed->scratch))
		return -ENOMEM;
	own.sink = &feed->sink;
	own.backoff_max_ms = BACKOFF_MAX_MS;
	own.on_failure = on_failure;
	return watch_start(&feed->watch, kind, &own);
}

void feed_close(struct feed *feed)
{
	watch_stop(&feed->watch);
	snapshot_unref(feed->making);
	snapshot_unref(feed->snapshot);
	cache_clear(&feed->cache);
	deflateEnd(&feed->shared);
	deflateEnd(&feed->scratch);
}
