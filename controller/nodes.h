/* Keeps enough secondary addresses on every node's NIC, and tells each agent by annotations. */
#pragma once

#include "controller/arm.h"
#include "lib/kube/session/session.h"

extern const struct config_key nodes_keys[];

struct nodes;
struct metrics;

struct nodes_options {
	struct event_base *base;
	struct kube_session *session;
	struct store *store;
	struct arm *arm;
	const struct config *config;
	const uint64_t *may_write_until_ms; /* when this process stops being the leader */
	bool dry_run; /* sync each node once, write nothing anywhere, and print what is lacking */
};

/* The options must last, and need a session only once the loop runs. Close it after a failure too.
 */
int nodes_open(struct nodes **out, const struct nodes_options *options);
void nodes_close(struct nodes *nodes);

/* Starts the syncs that are due, and publishes results. For the leader to call often. */
void nodes_reconcile(struct nodes *nodes);

/* Drops what is known of the NICs, which another leader is about to change. */
void nodes_forget(struct nodes *nodes);

/* Whether every node has been synced once. `failures` counts those with a problem. */
bool nodes_all_checked(const struct nodes *nodes, size_t *failures);

void nodes_metrics(const struct nodes *nodes, struct metrics *metrics);
