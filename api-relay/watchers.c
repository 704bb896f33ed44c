/*
 * Each watcher has a place in the cache's history. One that is behind, or that wants only one
 * node's pods, is sent packets of its own as its connection takes them, so it holds little memory.
 * All the others are sent the same text. That is compressed against the text before it, for those
 * that were sent that too, and alone for newcomers.
 */
#include "api-relay/watchers.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#define OUTPUT_MAX (64 << 10)
#define OWN_TEXT_MAX (64 << 10)

/* The text of several events. */
struct batch {
	struct evbuffer *text;
	size_t events;
	bool failed;
};

static void auto_batch_clear(struct batch *batch)
{
	if (batch->text)
		evbuffer_free(batch->text);
}

static struct batch batch_new(void)
{
	struct evbuffer *text = evbuffer_new();

	return (struct batch){ .text = text, .failed = !text };
}

static size_t batch_size(const struct batch *batch)
{
	return batch->failed ? 0 : evbuffer_get_length(batch->text);
}

static void add_change(struct batch *batch, const struct change *change)
{
	const struct record *record = change->record;

	batch->events++;
	batch->failed =
		batch->failed ||
		evbuffer_add_printf(batch->text, "{\"type\":\"%s\",\"object\":" RECORD_OPENING,
				    change->type, record->version) < 0 ||
		evbuffer_add(batch->text, record->text, record->size) ||
		evbuffer_add(batch->text, "}\n", 2);
}

/* An absent kind has no version, and its watchers need only a sign of life. */
static void add_beat(struct batch *batch, uint64_t version)
{
	if (!batch->failed && version)
		batch->failed =
			evbuffer_add_printf(batch->text,
					    "{\"type\":\"BOOKMARK\",\"object\":{\"metadata\":"
					    "{\"resourceVersion\":\"%" PRIu64 "\"}}}\n",
					    version) < 0;
	else if (!batch->failed)
		batch->failed = evbuffer_add(batch->text, "\n", 1);
}

static void pack(struct packet *packet, z_stream *deflater, const struct batch *batch)
{
	const char *text = batch->failed ? NULL : (const char *)evbuffer_pullup(batch->text, -1);

	packet->failed = !text;
	if (!text)
		return;
	packet_add(packet, deflater, text, batch_size(batch));
	packet_end(packet, deflater);
}

/* A watcher that would miss something is ended, and resumes from what it has. */
static void send_packet(struct exchange *watcher, const struct packet *packet, size_t events)
{
	if (gzip_add(&watcher->gzip, reply_output(watcher), packet))
		reply_end(watcher);
	else
		watcher->feed->events_sent += events;
}

static bool has_room(const struct exchange *watcher)
{
	return evbuffer_get_length(reply_output(watcher)) < OUTPUT_MAX;
}

/* It may have come from a server that was ahead, and must never be taken back. */
static bool wants(const struct exchange *watcher, const struct record *record)
{
	const char *node = watcher->request.node;

	return record->version > watcher->request.version &&
	       (!*node || strcmp(node, record->node) == 0);
}

static void send_own(struct exchange *watcher, bool beat)
{
	AUTO(packet_clear) struct packet packet = {};
	AUTO(batch_clear) struct batch batch = {};
	struct feed *feed = watcher->feed;
	const struct cache *cache = &feed->cache;

	while (watcher->next_change < feed->flushed_change &&
	       !wants(watcher, cache_change(cache, watcher->next_change)->record))
		watcher->next_change++;
	if (watcher->next_change >= feed->flushed_change && !beat)
		return;

	batch = batch_new();
	while (watcher->next_change < feed->flushed_change && batch_size(&batch) < OWN_TEXT_MAX) {
		const struct change *change = cache_change(cache, watcher->next_change++);

		if (wants(watcher, change->record))
			add_change(&batch, change);
	}
	if (beat && watcher->next_change == cache->next)
		add_beat(&batch, MAX(watcher->request.version, feed_version(feed)));
	deflateReset(&feed->scratch);
	pack(&packet, &feed->scratch, &batch);
	watcher->shared_size = 0;
	send_packet(watcher, &packet, batch.events);
}

static void catch_up(struct exchange *watcher, bool beat)
{
	if (watcher->next_change < watcher->feed->cache.first)
		reply_end(watcher);
	else if (has_room(watcher))
		send_own(watcher, beat);
}

void watcher_catch_up(struct exchange *watcher)
{
	if (watcher->feed && watcher->list == &watcher->feed->watchers)
		catch_up(watcher, false);
}

/* `version` is that of the first thing in the shared text. */
static bool shares(const struct exchange *watcher, uint64_t first_change, uint64_t version)
{
	return watcher->next_change == first_change && !*watcher->request.node &&
	       watcher->request.version < version && has_room(watcher);
}

void watchers_flush(struct feed *feed, bool beat)
{
	AUTO(packet_clear) struct packet continued = {};
	AUTO(packet_clear) struct packet alone = {};
	AUTO(batch_clear) struct batch batch = batch_new();
	const struct cache *cache = &feed->cache;
	uint64_t first = MAX(feed->flushed_change, cache->first);
	uint64_t version = first < cache->next ? cache_change(cache, first)->record->version
					       : feed_version(feed) + 1;
	size_t window = MIN(feed->shared_size, PACKET_WINDOW);
	struct exchange *watcher, *next;

	feed->flushed_change = cache->next;
	if (!feed->watchers || (first == cache->next && !beat))
		return;
	for (uint64_t number = first; number < cache->next; number++)
		add_change(&batch, cache_change(cache, number));
	if (beat)
		add_beat(&batch, feed_version(feed));
	pack(&continued, &feed->shared, &batch);
	feed->shared_size += batch_size(&batch);

	DL_FOREACH_SAFE(feed->watchers, watcher, next) {
		bool is_newcomer = watcher->shared_size < window;

		if (!shares(watcher, first, version)) {
			watcher->shared_size = 0;
			catch_up(watcher, beat);
			continue;
		}
		if (is_newcomer && !alone.data && deflateReset(&feed->scratch) == Z_OK)
			pack(&alone, &feed->scratch, &batch);
		watcher->next_change = cache->next;
		watcher->shared_size += batch_size(&batch);
		send_packet(watcher, is_newcomer ? &alone : &continued, batch.events);
	}
	if (continued.failed) {
		watchers_expire(feed, true);
		deflateReset(&feed->shared);
	}
}

void watchers_add(struct feed *feed, struct exchange *exchange)
{
	const struct request *request = &exchange->request;
	uint64_t oldest = MAX(feed->watch.reflector.list_version, feed->cache.forgotten_version);

	if (request->verb == REQUEST_WHILE_ABSENT && !feed->watch.absent) {
		reply_status(exchange, 412, "the API server has this kind");
		return;
	}
	if (request->verb == REQUEST_WATCH && (!feed_is_whole(feed) || request->version < oldest)) {
		reply_status(exchange, 410, "the relay's history does not go back to that version");
		return;
	}
	exchange->feed = feed;
	exchange->deadline_ms = monotonic_ms() + request->timeout_s * 1000ULL;
	exchange->next_change = cache_find_after(&feed->cache, request->version);
	exchange_move(exchange, &feed->watchers);
	reply_begin(exchange);
	catch_up(exchange, false);
}

void watchers_expire(struct feed *feed, bool all)
{
	uint64_t now = monotonic_ms();
	struct exchange *watcher, *next;

	DL_FOREACH_SAFE(feed->watchers, watcher, next) {
		if (all || now >= watcher->deadline_ms ||
		    (watcher->request.verb == REQUEST_WHILE_ABSENT && !feed->watch.absent))
			reply_end(watcher);
	}
}
