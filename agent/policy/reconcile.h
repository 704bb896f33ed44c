/* The policy engine, without the agent around it: for its module, for explain, and for tests. */
#pragma once

#include "agent/datapath/policy_tables.h"
#include "agent/policy/policy.h"
#include "lib/policy/select.h"

#define POLICY_KINDS                                                           \
	(KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_NAMESPACE) | KUBE_BIT(KUBE_POD) | \
	 KUBE_BIT(KUBE_POLICY) | KUBE_BIT(KUBE_CLUSTER_POLICY))

struct failure {
	int error;	  /* 0 if all is well */
	enum table table; /* that refused */
};

/* Follows the store from now on. Writes nothing until the store has synced. */
int policies_new(struct policies **out, struct store *store, const struct policy_settings *settings,
		 const struct policy_tables *tables);

/* Leaves the tables as they are. */
void policies_free(struct policies *policies);
DEFINE_AUTO(struct policies *, policies_free)

/* Call about once a second: deletes what has lain unused since the last call, and tries again. */
void policies_tick(struct policies *policies);

/* Undoes what others did to the tables. Returns a bit for each enum table that needed it. */
unsigned int policies_repair(struct policies *policies);

struct policy_stats {
	bool synced;
	size_t members, selected_members, sets, classes;
	size_t stale_members;	/* on their last good rules */
	size_t waiting_members; /* on their old rules, until the store has other nodes' pods */
	size_t stuck_peers;
	const char *stale_namespace, *stale_name; /* one of the stale members */
	char problem[POLICY_ERROR_MAX];		  /* "" unless some are stale or stuck */
};

void policies_stats(const struct policies *policies, struct policy_stats *out);

/* The caller frees the items, which last until control returns to the event loop. */
struct local_pods policies_local_pods(const struct policies *policies);
