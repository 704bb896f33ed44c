/* The policy reconciler's interface for its module, explain and tests. state.h has the design. */
#pragma once

#include "agent/datapath/policy_tables.h"
#include "agent/policy/policy.h"
#include "lib/policy/resolve.h"
#include "lib/policy/select.h"

#define POLICY_KINDS                                                                               \
	(KUBE_BIT(KUBE_NODE) | KUBE_BIT(KUBE_NAMESPACE) | KUBE_BIT(KUBE_POD) | KUBE_POLICY_KINDS | \
	 KUBE_BIT(KUBE_LEASE) | RESOLVED_KINDS)

/* How the reconciler asks for a step. */
struct policy_waker {
	void (*wake)(void *context);
	void *context;
};

/* Follows the store from now on. Writes nothing until the store has synced. */
int policies_new(struct policies **out, struct store *store, const struct policy_settings *settings,
		 const struct policy_tables *tables, struct policy_waker waker);

/* Leaves the tables as they are. */
void policies_free(struct policies *policies);
DEFINE_AUTO(struct policies *, policies_free)

/* See struct reconciler_ops. A finished pass sets a bit in *repaired for each table it fixed. */
int policies_step(struct policies *policies, uint64_t deadline_ns);
int policies_verify(struct policies *policies, bool restart, uint64_t deadline_ns,
		    unsigned int *repaired);

/* Says which addresses the node holds, which are copied. The settings then point to the copy. */
void policies_set_host_addrs(struct policies *policies, const struct ip_addr *addrs, size_t count);

/* Clears audit_cilium, while the store has no such policy. */
void policies_enforce_cilium(struct policies *policies);
const struct policy_settings *policies_settings(const struct policies *policies);

/* Call about once a second: has unused entries deleted, and what did not fit tried again. */
void policies_tick(struct policies *policies);

/* Whether every change so far is in force, as far as the tables have room for it. */
bool policies_are_applied(const struct policies *policies);

/* Whether the pods that were there at the start have had their rules applied. */
bool policies_are_in_force(const struct policies *policies);

struct policy_stats {
	size_t members, selected_members, sets, classes;
	size_t stale_members;	/* on their last good rules */
	size_t waiting_members; /* on their old rules, until the store has other nodes' pods */
	size_t stuck_peers;
	const char *stale_namespace, *stale_name; /* one of the stale members */
	char problem[POLICY_ERROR_MAX];		  /* "" unless some are stale or stuck */
	bool making_room;			  /* so the problem may be over in a moment */
};

void policies_stats(const struct policies *policies, struct policy_stats *out);

/* The caller frees the items, which last until control returns to the event loop. */
struct local_pods policies_local_pods(const struct policies *policies);
