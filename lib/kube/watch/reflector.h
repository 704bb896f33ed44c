/*
 * Keeps one kind in the store equal to what an API server says, from the bytes of lists and
 * watches. It does no I/O. Versions of one kind are compared as numbers.
 */
#pragma once

#include <errno.h>

#include "lib/kube/manifest/manifest.h"
#include "lib/kube/store/store.h"
#include "lib/kube/watch/splitter.h"

enum reflector_change {
	REFLECTOR_LISTED,
	REFLECTOR_PUT,
	REFLECTOR_DELETED,
};

/* Takes the objects undecoded, in place of the store, which then stays empty. */
struct reflector_sink {
	void (*on_list_begin)(void *context);
	/* It may change `json`. A negative errno fails the request. */
	int (*on_object)(void *context, enum reflector_change change, cJSON *json);
	void *context;
};

/* Set the first two members, and zero the rest. */
struct reflector {
	struct store *store;
	enum kube_kind kind;
	const struct reflector_sink *sink; /* usually NULL */

	uint64_t version; /* the store holds every change up to this one; 0 before a list */
	uint64_t changes; /* events of watches, bookmarks included */
	uint64_t unreadable;

	struct splitter splitter;
	bool in_list;
	uint64_t list_version;	 /* of its first page, or of the end of a streamed list */
	bool paused;		 /* a first list is decoded, but kept out of the store */
	uint64_t held_version;	 /* of a list that ended while paused, else 0 */
	struct manifest held;	 /* from such a list, or the policies of one that has not ended */
	uint64_t sweep_version;	 /* of a list whose sweep is under way, else 0 */
	uint64_t replay_version; /* the least that a replayed list may have, else 0 */
	struct manifest deleted; /* known to be gone, though lists and events may still have them */
	struct parse_error error; /* why the last call failed */
	int status;		  /* with -EPROTO: the code of a watch's ERROR event */
	unsigned int retry_after_s;
};

/* A list is _begin_list(), then _begin_page(), _feed() and _end_page() for each page. */
void reflector_begin_list(struct reflector *reflector);
void reflector_begin_page(struct reflector *reflector);
void reflector_begin_watch(struct reflector *reflector);

/*
 * In place of _begin_page(), for a list that comes as the first events of a watch. After the last
 * of them _feed() returns REFLECTOR_STREAM_ENDED, and _end_page() may follow.
 */
void reflector_begin_streamed_list(struct reflector *reflector);
#define REFLECTOR_STREAM_ENDED (-ECANCELED)

/*
 * The same for a watch from version 0, which every server begins with the objects in its cache.
 * Nothing marks their end, so the list lasts until a bookmark, a change or a deletion. It fails
 * if that shows it to be older than `version`.
 */
void reflector_begin_replayed_list(struct reflector *reflector, uint64_t version);

/* The caller ends the batch of changes, with store_flush(). */
int reflector_feed(struct reflector *reflector, const char *data, size_t size);

/*
 * Gives the token of the next page, which the caller frees. After the last page it gives NULL,
 * and makes the first call of reflector_sweep().
 */
int reflector_end_page(struct reflector *reflector, char **next_page);

/*
 * Removes a slice of the objects that the last list did not have, and returns whether it must be
 * called again. After the last slice the kind is synced, and a watch can begin.
 */
bool reflector_sweep(struct reflector *reflector);

/* Ends the pause, and gives the store what it has missed. A list may be under way. */
int reflector_resume(struct reflector *reflector);

/* The server does not serve this kind, so there are none. */
void reflector_set_empty(struct reflector *reflector);

/* Takes an object from the reply to a request, unless the watch already knows better. */
int reflector_offer(struct reflector *reflector, const struct kube_object *object);

/* Likewise takes a deletion from another watch. `object` has the version of the deletion. */
int reflector_offer_deletion(struct reflector *reflector, const struct kube_object *object);

void reflector_clear(struct reflector *reflector);
