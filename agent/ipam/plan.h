/*
 * The overlay's decisions, with no effects: which blocks are this node's, and which one write to a
 * Lease should come next. A Node's podCIDRs outrank any Lease.
 */
#pragma once

#include "agent/ipam/pool.h"
#include "agent/ipam/supply.h"
#include "lib/kube/store/store.h"

/* Only so many blocks of a larger range are used. */
#define PLAN_INDEXES_MAX (1u << 20)

struct plan_input {
	const struct store *store;
	const struct pool *pool;
	const char *node_name;
	const char *lease_namespace; /* NULL without an API server */
	bool (*is_host_addr)(const struct ip_addr *addr, void *context);
	void *context;
	struct {
		bool configured;
		bool wants_more;
		struct ip_prefix range;
		unsigned int block_length;
	} family[FAMILY_COUNT];
};

enum plan_action {
	PLAN_NOTHING,
	PLAN_CREATE,
	PLAN_ADOPT,  /* the Lease is owned by an earlier Node of this name */
	PLAN_DELETE, /* the Node has podCIDRs now, and the Lease's block is empty */
};

struct plan {
	struct supply supply;
	enum plan_action action;
	enum family family;
	uint32_t index;
	const struct kube_lease *lease; /* to adopt or delete */
};

/*
 * A pod_address_check over a plan_input. A kubelet can report any address for its Pods, so another
 * node's Pod has only one that is in that node's blocks.
 */
bool plan_pod_may_have(const struct kube_pod *pod, const struct ip_addr *addr, const void *input);

/* The store must have synced its Nodes and Leases. */
void plan_make(const struct plan_input *input, struct plan *out);
