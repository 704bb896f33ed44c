/* One node of the fleet: its visits, and what they lead to. Only fleet.c uses this. */
#pragma once

#include <uthash.h>

#include "controller/nodes.h"
#include "controller/nic_sync.h"
#include "lib/azure/pod_network.h"

struct member {
	struct fleet *fleet;
	const struct kube_node *node;
	const struct kube_node *visited; /* keeps the visit's strings */
	const struct pod_network *network;
	struct visit *visit;
	unsigned int pods;

	bool known; /* the next two are */
	unsigned int secondaries;
	unsigned int capacity;
	unsigned int step_max;
	unsigned int unassigned;
	enum arm_fault fault;
	char problem[320];

	uint64_t due_ms;
	uint64_t not_before_ms;
	uint64_t published_ms;
	unsigned int backoff_ms;
	bool surveyed;
	UT_hash_handle hh;
};

struct fleet {
	struct fleet_options options;
	struct pod_networks networks;
	struct nic_goal goal;
	unsigned int spare;
	uint64_t resync_ms;
	struct member *members;
	unsigned int visiting;
	uint64_t paused_until_ms;
	uint64_t visits[ARM_FAULT_COUNT];
	uint64_t writes;
	bool cannot_publish;
};

/* The reason of an Event, and the metrics' label. */
const char *fault_reason(enum arm_fault fault);

/* "" for a node that is not in Azure. */
const char *node_resource_id(const struct kube_node *node);

/* Forgets what is known of the NIC, and cancels any visit. */
void member_start_over(struct member *member);

bool member_is_short(const struct member *member);
bool member_wants_visit(const struct member *member, uint64_t now);
void member_visit(struct member *member);
void member_end_visit(struct member *member);

/* Logs and raises an Event, if the fault is of another kind than the last. */
void member_set_problem(struct member *member, enum arm_fault fault, const char *why);

/* Brings the Node's annotations up to date. */
void member_publish(struct member *member, uint64_t now);
