/* A rule set is all the rules that apply to a pod in one direction, in the order of evaluation. */
#pragma once

#include "lib/policy/decisions.h"
#include "lib/policy/peer_selector.h"

struct set_rule {
	const struct kube_rule *rule;
	struct peer_selector *peers; /* NULL for every peer */
	enum kube_tier tier;
	enum kube_action action;
	bool dry_run;
	bool cluster_wide; /* its policy has no namespace */
	bool all_traffic;  /* whatever its ports are */
	uint32_t decision;
};

struct rule_set {
	/* What rule_set_select() finds. Pods for which this is equal share a set. */
	enum direction direction;
	enum enforcement enforcement;
	struct applied_policies policies;
	ARRAY(, struct kube_pod_port) own_ports; /* the pod's ports that ingress rules name */
	bool pods_look_outside;	 /* no range of addresses tells pods from the world */
	bool has_tunnel_clients; /* it is for ingress in the overlay */

	/* What rule_set_build() derives from it. */
	bool built;
	ARRAY(, struct set_rule) rules;
	ARRAY(, struct peer_selector *) selectors;
	struct peer_selector *outside; /* one of those, if a rule has Cilium's DNS names */
	bool selects_pods;
	bool tells_forwarded; /* a rule may tell a forwarded client from its node */
	bool omits_filters;   /* only in a copy, for VARIANT_UNFILTERED */
	bool restricts;	      /* a Deny or Pass rule has a selector */
	uint32_t isolation;   /* the decision when no rule accepts; 0 if the pod is not isolated */
	uint32_t trial_isolation; /* the same if the dry runs were enforced */
	bool has_references;	  /* it depends on objects that lib/policy/resolve.h reads */
	uint64_t digest;	  /* of all that the compiler reads */
};

/* Finds what applies to a pod. Until it is built, the set lasts only until the store changes. */
struct rule_set rule_set_select(const struct store *store, const struct policy_settings *settings,
				const struct ip_owner *subject, enum direction direction);
bool rule_set_equal(const struct rule_set *a, const struct rule_set *b);

/* The set takes references to its policies, and to entries that it adds to the two tables. */
void rule_set_build(struct rule_set *set, struct hash_index *selectors,
		    struct decisions *decisions);
void rule_set_clear(struct rule_set *set, struct hash_index *selectors,
		    struct decisions *decisions);

bool rule_set_uses(const struct rule_set *set, const struct peer_selector *selector);

/* Whether the set may treat two addresses differently, given what each matches. */
bool rule_set_tells_apart(const struct rule_set *set, const struct matches *a,
			  const struct matches *b);
