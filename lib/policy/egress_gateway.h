/* What egress gateway policies mean: which of a pod's destinations go by which gateway. */
#pragma once

#include "lib/base/json.h"
#include "lib/kube/objects/egress_policy.h"
#include "lib/policy/select.h"

/* Of the nodes that one entry of a policy selects, only the first few by name can be its gateway.
 */
#define EGRESS_STANDBYS_MAX 8

/* The number that stands for a policy between nodes: see weft/egress_gateway.h. */
uint32_t egress_policy_id(const struct kube_egress_policy *policy);

/* The older policy that happens to have the same id, or NULL. This one then has no gateways. */
const struct kube_egress_policy *egress_policy_rival(const struct store *store,
						     const struct kube_egress_policy *policy);

/* ---- Destinations ---- */

struct egress_range {
	struct ip_prefix prefix;
	const struct kube_egress_policy *policy; /* NULL for a range that is excluded */
};

/* By family, and then in the order of prefix_compare(). The longest match applies. */
ARRAY(egress_ranges, struct egress_range);

/*
 * Fills an empty `out` for a pod on a node, which may be NULL. Among policies, the narrowest
 * destination wins, and then the first by name. An exclusion hides only its own policy's
 * destinations that hold it, and the cluster's pod ranges count as exclusions of every policy.
 */
void egress_ranges_compile(const struct store *store, const struct policy_settings *settings,
			   const struct ip_owner *pod, const struct kube_node *node,
			   struct egress_ranges *out);

/* ---- Gateways ---- */

/* From worst to best. */
enum egress_health {
	EGRESS_SILENT,
	EGRESS_UNPROBED,
	EGRESS_ANSWERS,
};

struct egress_candidate {
	const struct kube_node *node; /* it has an IPv4 InternalIP */
	size_t entry;		      /* in the policy's gateways */
	enum egress_health health;
};

/* By entry, and then by name. A node that several entries select is there for each. */
ARRAY(egress_candidates, struct egress_candidate);

/* Fills an empty `out`, with every candidate unprobed. */
void egress_candidates_find(const struct store *store, const struct kube_egress_policy *policy,
			    struct egress_candidates *out);

/*
 * Each entry stands for its first healthy node, and pods are spread over those by rendezvous
 * hashing, so that a gateway's coming or going moves only its own pods. NULL if all are silent.
 */
const struct egress_candidate *egress_choose(const struct egress_candidates *candidates,
					     const char *pod_namespace, const char *pod_name);

/* ---- weft explain ---- */

/* What a running agent knows. */
struct egress_view {
	bool disabled;
	/* The policy's candidates, with their health. NULL if the agent has yet to see it. */
	const struct egress_candidates *(*candidates)(const struct egress_view *view,
						      const struct kube_egress_policy *policy);
};

/*
 * Adds "egressGateway" to a path's JSON if a policy takes the pod's traffic to that address.
 * Returns the name of the drop if no gateway can carry it, or else NULL. The view may be NULL.
 */
const char *egress_explain(const struct store *store, const struct policy_settings *settings,
			   const struct egress_view *view, const struct ip_owner *pod,
			   const struct ip_addr *to, cJSON *path);
