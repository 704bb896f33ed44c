/*
 * The items of a list, compressed. A large one takes a second or two, and is made in a thread. It
 * serves every agent that asked before it was begun, and later ones until something changes.
 */
#pragma once

#include <event2/event.h>
#include <pthread.h>

#include "api-relay/cache.h"
#include "api-relay/packet.h"
#include "lib/base/array.h"

struct snapshot {
	uint64_t next_change; /* the number of the first that it lacks */
	uint64_t version;
	struct packet packet; /* the JSON of a list, up to the end of its last item */

	unsigned int references;
	enum kube_kind kind;
	ARRAY(, struct record *) records; /* until it is made */
	pthread_t thread;
	int signal;	    /* an eventfd that the thread writes to at its end */
	struct event *made; /* NULL unless the thread runs */
	void (*on_made)(void *context);
	void *context;
};

/* Takes note of the present objects: all of them, or the pods of `node` if that is not NULL. */
int snapshot_new(struct snapshot **out, const struct cache *cache, const char *node,
		 uint64_t version);

void snapshot_make(struct snapshot *snapshot);

/* The same in a thread. The loop calls `on_made` afterwards. */
int snapshot_make_in_thread(struct snapshot *snapshot, struct event_base *base,
			    void (*on_made)(void *context), void *context);

struct snapshot *snapshot_ref(struct snapshot *snapshot);
/* Accepts NULL. The last reference waits for the thread. */
void snapshot_unref(struct snapshot *snapshot);
DEFINE_AUTO(struct snapshot *, snapshot_unref)

/* The bytes of all snapshots that are kept or being sent. */
size_t snapshots_size(void);
