/* Turns the kernel's network notifications into a few coalesced calls. */
#pragma once

#include "agent/host/snapshot.h"

struct event_base;
struct watch;

/* All that happened since the last batch. */
struct watch_batch {
	bool survey_stale;    /* an uplink, an address or someone else's route changed */
	bool routes_changed;  /* a rule, or someone else's route, which may have replaced ours */
	bool next_hops_moved; /* what connections have cached may be wrong */
	bool lost;	      /* notifications were, so anything may have happened */
	int *disturbed;	      /* links that still exist */
	size_t disturbed_count;
};

struct watch_handler {
	void (*link_gone)(int ifindex, void *context); /* at once */
	void (*batch)(const struct watch_batch *batch, void *context);
	void *context;
};

/* The survey says which links are uplinks, and must outlive the watch. Does not log. */
int watch_open(struct watch **out, struct event_base *base, const struct survey *survey,
	       const struct watch_handler *handler);
void watch_close(struct watch *watch);
DEFINE_AUTO(struct watch *, watch_close)

/* Learns the uplinks' present neighbours, so that a change to one is seen as a change. */
int watch_learn_neighbours(struct watch *watch, struct netlink *netlink);
