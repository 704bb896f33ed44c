/* One kind: the relay's watch of the API server, its copy, and the agents that follow it. */
#pragma once

#include "api-relay/pacer.h"
#include "api-relay/reply.h"
#include "api-relay/snapshot.h"
#include "lib/kube/watch/watch.h"

/* Starts as zeroes. */
struct feed {
	struct watch watch;
	struct cache cache;
	struct reflector_sink sink;
	uint64_t well_ms;  /* when the watch was last seen to work */
	uint64_t whole_ms; /* when the cache last held a whole list */

	struct exchange *listers;  /* waiting for a snapshot */
	struct snapshot *snapshot; /* the latest */
	struct snapshot *making;

	struct exchange *watchers;
	struct pacer *pacer;
	uint64_t flushed_change; /* the first that has not been sent */
	uint64_t beat_ms;
	z_stream shared; /* has compressed all that went to the watchers of every node's objects */
	size_t shared_size;
	z_stream scratch;

	/* For metrics. */
	uint64_t events_sent;
	uint64_t lists_sent;
};

/* Whether the cache holds a whole list, and not a part of one or nothing. */
static inline bool feed_is_whole(const struct feed *feed)
{
	return !feed->watch.listing && feed->watch.lists;
}

/* The cache has every change up to this. */
static inline uint64_t feed_version(const struct feed *feed)
{
	return feed->watch.reflector.version;
}
