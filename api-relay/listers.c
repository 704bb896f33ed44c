#include "api-relay/listers.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#define NOT_REACHED UINT64_MAX
#define VERSION_PATIENCE_MS 3000
#define SNAPSHOTS_SIZE_MAX (256u << 20)
#define CLOSING_SIZE 80

static void release_snapshot(const void *data, size_t size, void *snapshot)
{
	snapshot_unref(snapshot);
}

/* The version comes last, so that a snapshot can be sent under a later one if nothing has changed.
 */
static void send_list(struct exchange *lister, struct snapshot *snapshot)
{
	AUTO(packet_clear) struct packet packet = {};
	struct evbuffer *out = reply_output(lister);
	char closing[CLOSING_SIZE];

	snprintf(closing, sizeof(closing),
		 "],\"metadata\":{\"resourceVersion\":\"%" PRIu64 "\"}}\n",
		 MAX(lister->request.version, snapshot->version));
	packet_make_alone(&packet, &lister->feed->scratch, closing, strlen(closing));
	if (snapshot->packet.failed || packet.failed) {
		reply_status(lister, 503, "out of memory");
		return;
	}
	reply_begin(lister);
	if (evbuffer_add_reference(out, snapshot->packet.data, snapshot->packet.size,
				   release_snapshot, snapshot) == 0) {
		snapshot_ref(snapshot);
		gzip_count(&lister->gzip, &snapshot->packet);
		gzip_add(&lister->gzip, out, &packet);
		lister->feed->lists_sent++;
	}
	reply_end(lister);
}

static void send_pods_of_node(struct feed *feed, struct exchange *lister)
{
	AUTO(snapshot_unref) struct snapshot *snapshot = NULL;

	if (snapshot_new(&snapshot, &feed->cache, lister->request.node, feed_version(feed))) {
		reply_status(lister, 503, "out of memory");
		return;
	}
	snapshot_make(snapshot);
	send_list(lister, snapshot);
}

static void on_made(void *context)
{
	struct feed *feed = context;

	snapshot_unref(feed->snapshot);
	feed->snapshot = take(feed->making);
	listers_serve(feed);
	if (feed->snapshot->packet.failed)
		snapshot_unref(take(feed->snapshot));
}

/* Agents on slow links keep old snapshots alive, so there is a limit. The others wait meanwhile. */
static void start_snapshot(struct feed *feed)
{
	AUTO(snapshot_unref) struct snapshot *snapshot = NULL;

	if (feed->making || snapshots_size() > SNAPSHOTS_SIZE_MAX)
		return;
	if (snapshot_new(&snapshot, &feed->cache, NULL, feed_version(feed)) ||
	    snapshot_make_in_thread(snapshot, feed->watch.options.base, on_made, feed))
		listers_refuse(feed, 503, "out of memory");
	else
		feed->making = take(snapshot);
}

/* Returns whether it needs a new snapshot. */
static bool serve(struct feed *feed, struct exchange *lister)
{
	if (lister->next_change == NOT_REACHED) {
		/* The agent has come from a server that was ahead, usually by a moment. */
		if (feed_version(feed) < lister->request.version) {
			if (monotonic_ms() >= lister->deadline_ms)
				reply_status(lister, 504, "the relay has not reached that version");
			return false;
		}
		lister->next_change = feed->cache.next;
		lister->request.version = feed_version(feed);
	}
	if (*lister->request.node)
		send_pods_of_node(feed, lister);
	else if (feed->snapshot && feed->snapshot->next_change >= lister->next_change)
		send_list(lister, feed->snapshot);
	else
		return true;
	return false;
}

void listers_serve(struct feed *feed)
{
	struct exchange *lister, *next;
	bool needs_snapshot = false;

	if (!feed_is_whole(feed)) {
		listers_refuse(feed, 429, "the relay is listing these itself");
		return;
	}
	DL_FOREACH_SAFE(feed->listers, lister, next)
		needs_snapshot |= serve(feed, lister);
	if (needs_snapshot)
		start_snapshot(feed);
}

void listers_add(struct feed *feed, struct exchange *exchange)
{
	if (feed->watch.absent) {
		reply_status(exchange, 412, "the API server did not have this kind");
		return;
	}
	exchange->feed = feed;
	exchange->next_change = NOT_REACHED;
	exchange->deadline_ms = monotonic_ms() + VERSION_PATIENCE_MS;
	exchange_move(exchange, &feed->listers);
	if (!feed_is_whole(feed) || serve(feed, exchange))
		listers_serve(feed);
}

void listers_refuse(struct feed *feed, int code, const char *message)
{
	while (feed->listers)
		reply_status(feed->listers, code, message);
}
