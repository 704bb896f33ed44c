/*
 * The desired entries of weft_peers and weft_prefixes: which active selectors an address or a
 * prefix matches. Those that match the same ones form a peer class.
 *
 * Every IP block (a CIDR or an exception to one) of an active selector needs an entry in
 * weft_prefixes. Each prefix matches for all the blocks that cover it, so the dataplane's longest
 * match is enough. An address needs an entry in weft_peers only if its labels matter.
 */
#pragma once

#include "lib/policy/rule_set.h"

/* A namespace that has pods, whether or not its object has arrived. */
struct pod_namespace {
	struct hash_node node;
	struct pod_namespace *prev, *next;
	struct ip_owner owner; /* what all its pods have in common */

	/* A cache of the active selectors that reach it, so that its pods skip the others. */
	ARRAY(, struct peer_selector *) selectors;
	uint64_t version;
};

enum block_role {
	BLOCK_NETWORK,
	BLOCK_EXCEPTION,
	BLOCK_BOUNDARY, /* all of IPv4, which keeps an IPv6 prefix from matching it in the trie */
};

/* A prefix that a selector names. */
struct ip_block {
	struct ip_prefix prefix;
	enum block_role role;
	struct peer_selector *selector;
	const struct kube_peer *peer; /* NULL for a pod range */
};

ARRAY(ip_blocks, struct ip_block);

struct classifier {
	const struct store *store;
	const struct policy_settings *settings;
	struct hash_index selectors;
	struct peer_selector *unknown_pod;
	uint32_t node_selectors; /* that are active */
	uint64_t version;	 /* rises whenever a selector becomes active or inactive */

	struct pod_namespace *namespaces, any_namespace;
	struct hash_index namespaces_by_name;
	struct hash_index blocks_by_prefix;
	uint32_t prefixes_of_length[ADDR_BITS + 1];
};

void classifier_init(struct classifier *classifier, const struct store *store,
		     const struct policy_settings *settings);
void classifier_clear(struct classifier *classifier);

/* Call this when a namespace has gained or lost a pod, and when its object has changed. */
void classifier_update_namespace(struct classifier *classifier, const char *name);

/* Only active selectors are matched. Their blocks count once they have been indexed. */
void classifier_set_active(struct classifier *classifier, struct peer_selector *selector,
			   bool active);

/* A selector's blocks come in parts, so that one with very many can be indexed little by little. */
uint32_t classifier_part_count(const struct peer_selector *selector);
void classifier_list_blocks(const struct classifier *classifier, struct peer_selector *selector,
			    uint32_t part, struct ip_blocks *out);

/* The blocks that one Node's pod ranges add to `unknown_pod`. Accepts NULL. */
void classifier_list_node_blocks(const struct classifier *classifier, const struct kube_node *node,
				 struct ip_blocks *out);

void classifier_add_block(struct classifier *classifier, const struct ip_block *block);
void classifier_remove_block(struct classifier *classifier, const struct ip_block *block);

/* Appends the blocks of active selectors that cover a prefix, shortest first. */
void classifier_find_blocks(const struct classifier *classifier, const struct ip_prefix *prefix,
			    struct ip_blocks *out);

/* Both fill an empty `out`, and return whether the address or prefix needs an entry. */
bool classify_address(struct classifier *classifier, const struct ip_addr *addr,
		      const struct ip_owner *owner, struct matches *out);
bool classify_prefix(const struct classifier *classifier, const struct ip_prefix *prefix,
		     struct matches *out);

/* What a pod's address matches of one set's selectors, which need not be active. */
void classify_for_set(const struct rule_set *set, const struct ip_addr *addr,
		      const struct ip_owner *pod, struct matches *out);
