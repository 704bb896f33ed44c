/* Every node's stock of addresses: when to visit its NIC, and what to tell its agent. */
#pragma once

#include "agent/cluster/internal.h"
#include "controller/arm.h"

extern const struct config_key fleet_keys[];

struct fleet;
struct metrics;

struct fleet_options {
	struct cluster *cluster;
	struct store *store;
	struct arm *arm;
	const struct config *config;
	const uint64_t *may_write_until_ms;
	bool dry_run; /* visit each node once, write nothing anywhere, and print what is lacking */
};

/* Logs. The fleet needs closing after a failure too. */
int fleet_open(struct fleet **out, const struct fleet_options *options);
void fleet_close(struct fleet *fleet);

/* Starts the visits that are due, and publishes results. For the leader to call often. */
void fleet_tend(struct fleet *fleet);

/* Drops what is known of the NICs, which another leader is about to change. */
void fleet_forget(struct fleet *fleet);

/* Whether every node has been visited. `failures` counts those with a problem. */
bool fleet_surveyed(const struct fleet *fleet, size_t *failures);

void fleet_metrics(const struct fleet *fleet, struct metrics *metrics);
