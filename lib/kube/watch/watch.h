/* Lists and then watches one kind for ever, whatever the API server and the network do. */
#pragma once

#include "lib/kube/watch/path.h"
#include "lib/kube/watch/reflector.h"
#include "lib/kube/watch/api_relay.h"

struct watch_options {
	struct event_base *base;
	struct kube_client *client;
	struct api_relay *relay; /* NULL if there is none to look for */
	struct store *store;
	const struct reflector_sink *sink; /* usually NULL */
	const char *namespace;		   /* of Leases */
	unsigned int silence_ms;
	unsigned int backoff_max_ms; /* 0 for the default */
	/* Until watch_resume(), at most a first list is read, and the store is left alone. */
	bool paused;
	void (*on_failure)(void *context);
	void *context;
};

/* A list is asked for in the first of these ways that can finish. */
enum list_method {
	LIST_WHOLE,    /* the cheapest for the server, which cuts any reply off after a minute */
	LIST_PAGES,    /* ever smaller ones, while they are cut off */
	LIST_STREAMED, /* has no time limit, but is not compressed, and not every server has it */
	LIST_REPLAYED, /* likewise, on any server, but its end may be known only a minute later */
};

struct watch {
	struct watch_options options;
	struct reflector reflector;

	/* For status and metrics. */
	uint64_t heard_ms; /* when the store was last known to be current */
	uint64_t lists;
	uint64_t errors;
	uint64_t received_bytes;
	bool via_relay;		    /* the present or last request */
	bool absent;		    /* the server does not have the CRD */
	struct parse_error failure; /* "" while all is well */

	const char *node; /* whose pods, or whose Node, alone are asked for; or NULL */
	struct event *timer;
	struct event *burst_over; /* pending while chunks keep coming */
	uint64_t flushed_ms;
	struct fetch *fetch;
	char *next_page;
	uint64_t opened_ms;	 /* of the present reply; 0 until it has begun */
	uint64_t changes_before; /* these two as they were when the present request began */
	uint64_t heard_before_ms;
	uint64_t list_began_ms;
	uint64_t listed_ms;
	enum list_method method;
	uint64_t outlasted_version; /* of the last pages that took too long */
	unsigned int page_size;
	uint64_t logged_ms;
	unsigned int misses; /* lists in a row that found no CRD */
	bool other_version;  /* the kind's other_api_version is in use */
	unsigned int backoff_ms;
	int feed_error;
	bool listing;
	bool needs_latest; /* a cache cannot answer the next list */

	struct listener relay_listener;
	bool awaits_relay;   /* the next request waits for the search for a replica to end */
	bool searches_first; /* for a replica, before it burdens the API server with a list */
	bool detour;	     /* the next request goes to the API server in any case */
	bool catching_up;    /* there, because the relay's history did not reach back far enough */
};

/* `watch` starts as zeroes. The first request is made from the loop. */
int watch_start(struct watch *watch, enum kube_kind kind, const struct watch_options *options);
void watch_resume(struct watch *watch);
void watch_stop(struct watch *watch);

/* Gives up the present request, whose connection may be dead, and makes another. */
void watch_reconnect(struct watch *watch);

/*
 * Confines a watch of Pods to one node, and leaves the other pods in the store. NULL lifts that,
 * which takes a list. Not for the store's subscribers, which may run within the watch's request.
 */
void watch_select_node(struct watch *watch, const char *node);

/* Stores an object from the reply to a request, if this watch will keep it current. */
int watch_offer(struct watch *watch, const struct kube_object *object);

/* How long the present watch request has been answered; 0 during a list or a wait. */
uint64_t watch_open_for_ms(const struct watch *watch);

/* A random wait before a list of so many pods that every agent may want at the same moment. */
unsigned int watch_spread_ms(size_t pods);
