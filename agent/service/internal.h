/* The Service module's state, which services.c keeps and report.c shows. */
#pragma once

#include "agent/core/reconciler.h"
#include "agent/service/health.h"
#include "agent/service/proxy.h"
#include "lib/http/metrics.h"

struct services {
	struct agent *agent;
	struct service_tables *tables;
	struct proxy *proxy;
	struct health health;
	struct endpoint_observer observer;
	struct reconciler *reconciler;
	struct reconciler *collector;
	unsigned int repaired; /* by the current verification: a bit for each enum table */
	struct histogram update_seconds;
	int loopback_error; /* of attaching the programs to lo */
	bool save_due;
	bool serving; /* the tables are an earlier agent's, or up to date */
};

static inline const char *owner_kind(const struct owner *owner)
{
	return owner->key.endpoint ? "Pod" : "Service";
}

void services_status(struct agent *agent, struct status *status);
void services_metrics(struct agent *agent, struct metrics *metrics);
