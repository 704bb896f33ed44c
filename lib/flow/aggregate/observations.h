/*
 * Turns flow records into the rules that would allow just that traffic, for weft policy suggest.
 *
 * Pods with the same stable labels, those that survive a rollout, form one peer. A peer is a
 * subject, and gets rules, only if some record comes from the node of one of its pods: the traffic
 * of the other peers is known only in part.
 */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/flow/record/flow.h"

struct observed_peer {
	/* The pods' namespace, workload and stable labels; or an address's name, or NULL. */
	struct flow_name *name;
	struct ip_addr addr; /* unset for pods */
	bool is_subject;
	struct hash_node node;
	struct observed_peer *next;
	char key[]; /* sorts pods before addresses */
};

struct observed_rule {
	const struct observed_peer *subject;
	const struct observed_peer *peer;
	bool egress;
	uint8_t proto;
	uint16_t port;
};

/* All zeroes is an empty one. */
struct observations {
	struct observed_peer *peers; /* a list, which observations_make_rules() sorts by key */
	struct observed_connection *connections;
	struct hash_index peer_index;
	struct hash_index by_tuple; /* the newest connection with each */
	uint64_t begin_ns;
	uint64_t end_ns;

	/* Set by observations_make_rules(), sorted by subject, direction, peer and port. */
	struct observed_rule *rules;
	size_t rule_count;
	size_t portless_count; /* connections of protocols that a NetworkPolicy cannot name */
};

static inline bool peer_is_pods(const struct observed_peer *peer)
{
	return addr_is_unset(&peer->addr);
}

/* These two log their failures. */
int observations_add(struct observations *observations, const struct flow *flow);
int observations_make_rules(struct observations *observations);
void observations_destroy(struct observations *observations);
