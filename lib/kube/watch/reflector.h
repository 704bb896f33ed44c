/*
 * Keeps one kind in the store equal to what an API server says, from the bytes of lists and
 * watches. It does no I/O. Versions of one kind are compared as numbers.
 */
#pragma once

#include "lib/kube/manifest/manifest.h"
#include "lib/kube/store/store.h"
#include "lib/kube/watch/splitter.h"

/* Set the first two members, and zero the rest. */
struct mirror {
	struct store *store;
	enum kube_kind kind;

	uint64_t version; /* the store holds every change up to this one; 0 before a list */
	uint64_t changes; /* events of watches, bookmarks included */
	uint64_t unreadable;

	struct splitter splitter;
	bool paused;		  /* a first list is decoded, but kept out of the store */
	uint64_t held_version;	  /* of a list that ended while paused, else 0 */
	struct manifest held;	  /* from such a list, or the policies of one that has not ended */
	struct parse_error error; /* why the last call failed */
	int status;		  /* with -EREMOTEIO: the code of a watch's ERROR event */
	unsigned int retry_after_s;
};

/* A list is one beginning, then any number of pages. A watch is a stream alone. */
void mirror_begin_list(struct mirror *mirror);
void mirror_begin_page(struct mirror *mirror);
void mirror_begin_watch(struct mirror *mirror);
int mirror_feed(struct mirror *mirror, const char *data, size_t size);

/*
 * Gives the token of the next page, which the caller frees. After the last page it gives NULL,
 * removes what the list did not have, and marks the kind as synced.
 */
int mirror_end_page(struct mirror *mirror, char **next_page);

/* Ends the pause, and gives the store what it has missed. A list may be under way. */
int mirror_resume(struct mirror *mirror);

/* The server does not serve this kind, so there are none. */
void mirror_set_empty(struct mirror *mirror);

/* Takes an object from the reply to a request, unless the watch already knows better. */
int mirror_offer(struct mirror *mirror, const struct kube_object *object);

void mirror_clear(struct mirror *mirror);
