/* Collects the kernel's netlink notifications about links, addresses, routes and neighbours. */
#pragma once

#include "agent/host/snapshot.h"
#include "lib/base/array.h"

struct event_base;
struct monitor;

/* All that has happened since the last batch was taken. */
struct monitor_batch {
	bool snapshot_stale;	/* an uplink, an address or someone else's route changed */
	bool routes_changed;	/* a rule, or someone else's route, which may have replaced ours */
	bool next_hops_moved;	/* what connections have cached may be wrong */
	bool lost;		/* notifications were lost, so anything may have happened */
	ARRAY(, int) disturbed; /* links that still exist, but changed or lost something */
};

struct monitor_handler {
	void (*link_gone)(int ifindex, void *context);
	void (*batch_waiting)(void *context);
	void *context;
};

/* The snapshot says which links are uplinks, and must outlive the monitor. Does not log. */
int monitor_open(struct monitor **out, struct event_base *base, const struct snapshot *snapshot,
		 const struct monitor_handler *handler);
void monitor_close(struct monitor *monitor);
DEFINE_AUTO(struct monitor *, monitor_close)

/* The caller frees disturbed.items. */
struct monitor_batch monitor_take_batch(struct monitor *monitor);

/* Learns the uplinks' present neighbours, so that a change to one is seen as a change. */
int monitor_learn_neighbours(struct monitor *monitor, struct netlink *netlink);
