/*
 * From flows to NetworkPolicies. Pods whose lasting labels are the same form one peer. A peer gets
 * a policy only if some record comes from the node of one of its pods: others' traffic is known
 * only in part.
 */
#pragma once

#include <uthash.h>

#include "tools/cli/flow/input.h"

struct peer {
	/* Of pods: namespace, workload and lasting labels. Of an address: what it is called, if
	 * known. */
	struct flow_name *name;
	struct ip_addr addr; /* unset for pods */
	bool is_subject;
	UT_hash_handle hh;
	char key[]; /* sorts pods before addresses */
};

struct allowance {
	const struct peer *subject;
	const struct peer *peer;
	bool egress;
	uint8_t proto;
	uint16_t port;
};

/* All zeroes is an empty one. */
struct observations {
	struct peer *peers; /* in order of key, once concluded */
	struct sighting *sightings;
	struct sighting *by_tuple;
	uint64_t begin_ns;
	uint64_t end_ns;

	/* Set by observations_conclude(): distinct, by subject, direction, peer and port. */
	struct allowance *allowances;
	size_t allowance_count;
	size_t inexpressible; /* connections of protocols that a NetworkPolicy cannot name */
};

static inline bool peer_is_pods(const struct peer *peer)
{
	return addr_is_unset(&peer->addr);
}

/* Fits struct feed's on_record. These two log their failures. */
int observations_add(const struct feed_record *record, void *context);
int observations_conclude(struct observations *observations);
void observations_destroy(struct observations *observations);
