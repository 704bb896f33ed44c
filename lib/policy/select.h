/* What the rule model's selectors mean: which policies apply to a pod, and whom a peer names. */
#pragma once

#include "lib/kube/store/store.h"
#include "lib/policy/must.h"

#define AUDIT_ANNOTATION "weft.io/audit"

enum direction {
	INGRESS,
	EGRESS,
	DIRECTION_COUNT,
};

/* The operator's choices. The lists belong to the caller. */
ARRAY(policy_snapshot, const struct kube_policy *);

struct policy_settings {
	bool audit_annotations;
	bool audit_all;
	bool audit_cilium; /* every policy of Cilium's kinds is a dry run */
	bool block_imds;
	const char *const *imds_exempt;
	size_t imds_exempt_count;
	const struct ip_prefix *pod_ranges;
	size_t pod_range_count;
	bool shared_pod_ranges; /* other machines have addresses in them too, as in a VNet */

	/* The agent's own node, with every address that it holds. NULL and none outside an agent.
	 */
	const char *node_name;
	const struct ip_addr *host_addrs;
	size_t host_addr_count;

	uint64_t name_salt; /* as in struct name_settings */

	/* If it is set, these policies apply in place of the store's. */
	const struct policy_snapshot *snapshot;
};

/* The pod or node that has an IP address; all zeroes for neither. The pointers are the store's. */
struct ip_owner {
	const char *namespace;	    /* interned; NULL unless it is a pod */
	const struct kube_pod *pod; /* NULL for a sandbox that has no Pod object */
	const struct kube_namespace *namespace_object;
	const struct kube_node *node;
	bool unknown; /* a pod whose labels, or whose namespace's, have not arrived */
	bool is_host; /* the node of the pod whose rules are being applied */
};

/* Never `unknown`: without a Namespace object, the namespace has only the label of its name. */
struct ip_owner owner_of_pod(const struct store *store, const char *namespace,
			     const struct kube_pod *pod);

/* The pod or node that the store has at an address, if any. */
struct ip_owner owner_at(const struct store *store, const struct ip_addr *addr);

/* Whether the agent's own node has the address. `owner` is what owner_at() gives for it. */
bool settings_host_has(const struct policy_settings *settings, const struct ip_addr *addr,
		       const struct ip_owner *owner);

/* Whether it is a pod or a node. The host's link-local services count as the world too. */
bool owner_is_inside(const struct ip_owner *owner, const struct ip_addr *addr);

/* A sandbox on the agent's own node. It has its addresses whatever the Pods' statuses say. */
struct local_pod {
	struct ip_owner owner;
	const char *name;
	struct ip_addr addr[FAMILY_COUNT];
	bool stale; /* it is on its last good rules */
};

ARRAY(local_pods, struct local_pod);

/* NULL if there is none, or if `pods` is NULL. */
const struct local_pod *local_pod_at(const struct local_pods *pods, const struct ip_addr *addr);

/* Whether it selects a pod. */
bool pod_selector_matches(const struct pod_selector *selector, const struct ip_owner *owner);

/* How a kind of peer is matched. Each enum kube_peer_kind has a row of these in select.c. */
enum peer_trait {
	PEER_SELECTS_PODS = 1 << 0,  /* peer_selects() tests pods */
	PEER_SELECTS_NODES = 1 << 1, /* peer_selects() tests nodes */
	PEER_HAS_CIDR = 1 << 2, /* it matches the addresses in `cidr` that are not in `except` */
	PEER_NEEDS_NOTHING = 1 << 3, /* it is enforced without any of those */
	PEER_HAS_NAMES = 1 << 4,     /* it matches by DNS name, which no peer class tells */
};

/* None, for a kind that cannot be enforced. */
unsigned int peer_traits(const struct kube_peer *peer);

/* Whether a peer selects the owner by labels. `home` is the namespace of the peer's policy. */
bool peer_selects(const struct kube_peer *peer, const char *home, const struct ip_owner *owner);
bool peer_selects_namespace(const struct kube_peer *peer, const char *home,
			    const struct ip_owner *owner);

/* Whether a rule has a peer that cannot be enforced, and so must fail closed. */
bool rule_is_unsupported(const struct kube_rule *rule);

/* Whether it has DNS names that match no pod and no node. Such a peer is alone in its rule. */
static inline bool names_are_outside(const struct kube_peer *peer)
{
	return peer->domain_count && peer->domains[0].dialect == KUBE_NAMES_CILIUM;
}

/* Whether a port accepts only some DNS queries. */
bool port_filters_queries(const struct kube_rule_port *port);

/* Whether an ingress rule keeps even the pod's own node out, which only Cilium's denies do. */
bool rule_denies_host(const struct kube_rule *rule);

enum enforcement {
	ENFORCED,
	DRY_RUN, /* some policies are dry runs, and only the others drop */
	AUDITED, /* only the Admin tier drops */
};

/* A policy, as it applies in one direction. */
struct applied_policy {
	const struct kube_policy *policy;
	struct kube_rules rules; /* with their references resolved */
	bool isolates;
	bool dry_run;
	bool has_references; /* then it holds a reference to `rules` */
	uint32_t spec;
};

ARRAY(applied_policies, struct applied_policy);

void applied_policies_clear(struct applied_policies *policies);

/* Whether a policy has a say about a pod's traffic in this direction. */
bool policy_applies(const struct kube_policy *policy, const struct ip_owner *subject,
		    enum direction direction);

/* Whether it is a dry run itself, whatever its pods' namespace is. */
bool policy_is_dry_run(const struct policy_settings *settings, const struct kube_policy *policy);

/* Fills an empty `out` with the policies that apply to a pod, in the order of evaluation. */
enum enforcement policies_select(const struct store *store, const struct policy_settings *settings,
				 const struct ip_owner *subject, enum direction direction,
				 struct applied_policies *out);

/* Whether one of the configured pod ranges covers a prefix. */
bool settings_cover(const struct policy_settings *settings, const struct ip_prefix *prefix);

bool object_asks_audit(const struct kube_object *object);
bool namespace_loses_imds(const struct policy_settings *settings, const char *namespace);
