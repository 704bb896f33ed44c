/*
 * Evaluates one connection at one pod straight from the policies, and keeps the reasons. It shares
 * select.h with the compiler but uses no peer classes, so the tests can check each by the other.
 */
#pragma once

#include "lib/policy/names/learned.h"
#include "lib/policy/select.h"
#include "weft/maps.h"

/* One end of a connection. */
struct flow_end {
	struct ip_owner owner;
	struct ip_addr addr; /* unset for a pod that has none yet */
};

struct connection {
	struct flow_end from, to;
	enum family family;
	uint8_t protocol;
	uint16_t port;		    /* ICMP's type, and 0 for another protocol without ports */
	bool from_own_node;	    /* on ingress: only a deny that names the host can stop it */
	struct learned_names names; /* what the client has looked up */
	const char *query; /* the name that it asks a resolver for; NULL to judge just the flow */
	bool forwarded; /* `from` is a node that tunnels for an outside client: see forwarded.h */
};

enum outcome {
	OUTCOME_NOT_REACHED,
	OUTCOME_NOT_SELECTED, /* no policy of the tier applies to the pod */
	OUTCOME_NO_MATCH,
	OUTCOME_ACCEPT,
	OUTCOME_DENY,
	OUTCOME_PASS,
	OUTCOME_ISOLATED,
};

struct tier_result {
	enum outcome outcome;
	const struct applied_policy *applied; /* with `rule`, what matched; else NULL */
	size_t rule;
};

struct evaluation {
	enum verdict verdict;
	enum kube_tier decider; /* KUBE_TIER_COUNT if nothing had a say */
	enum enforcement enforcement;
	struct tier_result tiers[KUBE_TIER_COUNT];
	struct applied_policies policies;
	bool lacked_address; /* a block was tried on a pod that has no address */
};

/* For a pod's end: `from` on egress, `to` on ingress. The caller clears out->policies. */
void evaluate(const struct store *store, const struct policy_settings *settings,
	      const struct connection *connection, enum direction direction,
	      struct evaluation *out);

/* False if the pod is isolated, and no rule accepts a query for the name, to whichever resolver. */
bool may_look_up(const struct store *store, const struct policy_settings *settings,
		 const struct ip_owner *pod, const char *name);

/* An address in a pod range that the store knows nothing about counts as an unknown pod. */
struct flow_end flow_end_at(const struct store *store, const struct policy_settings *settings,
			    const struct ip_addr *addr);
