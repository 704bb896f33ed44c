/* One node: when its NIC is synced, and what follows from the result. Only nodes.c uses this. */
#pragma once

#include "controller/nodes.h"
#include "controller/nic_sync.h"
#include "lib/azure/pod_network.h"
#include "lib/azure/release.h"
#include "lib/base/hash_index.h"

struct node {
	struct hash_node by_name;
	const char *name;
	struct node *prev, *next;
	struct nodes *nodes;
	const struct kube_node *object;
	const struct kube_node
		*syncing_object; /* the version whose strings the running sync uses */
	const struct pod_network *network;
	struct nic_sync *sync;
	unsigned int pods;

	bool known; /* the NIC has been read, so the next is valid */
	unsigned int secondaries;
	unsigned int step_max; /* halved while the subnet is too full for a whole batch */
	enum arm_fault fault;
	char problem[320];

	int64_t request_id; /* of this leader's newest request to release addresses, or 0 */
	char *requested;
	unsigned int set_aside;	  /* how many of those are still on the NIC */
	uint64_t release_ms;	  /* when the surplus has lasted long enough; 0 without one */
	uint64_t unsure_until_ms; /* a removal whose end was not seen may land until then */
	char *refused;		  /* lost addresses that Azure will not give back */
	uint64_t lost_since_ms;
	bool agent_wrote; /* its Lease has changed since the last sync started */

	uint64_t started_ms;	/* of the last sync */
	uint64_t due_ms;	/* of the next routine sync */
	uint64_t not_before_ms; /* the end of a back-off */
	uint64_t published_ms;
	unsigned int backoff_ms;
	bool checked; /* a sync has given an answer, which is what a dry run waits for */
};

struct nodes {
	const struct nodes_options *options;
	struct pod_networks networks;
	struct nic_goal goal;
	unsigned int spare;
	uint64_t resync_ms;
	uint64_t release_delay_ms;
	struct node *list; /* oldest first, which is the order of a dry run's output */
	struct hash_index by_name;
	unsigned int running_syncs;
	uint64_t paused_until_ms;
	uint64_t syncs[ARM_FAULT_COUNT];
	uint64_t writes;
	bool cannot_publish;
};

/* The reason of an Event, and the metrics' label. */
const char *fault_reason(enum arm_fault fault);

/* "" for a node that is not in Azure. */
const char *node_resource_id(const struct kube_node *node);

/* Forgets what is known of the NIC, and cancels any sync. */
void node_reset(struct node *node);

/* Whether the NIC has too few addresses, or has not been read. */
bool node_is_short(const struct node *node);

/* Starts or stops the wait before a surplus is given back. */
void node_time_surplus(struct node *node, uint64_t now);
bool node_needs_sync(const struct node *node, uint64_t now);
void node_start_sync(struct node *node);
void node_end_sync(struct node *node);

/* Logs and raises an Event, if the fault is of another kind than the last. */
void node_set_problem(struct node *node, enum arm_fault fault, const char *why);

/* Brings the Node's annotations up to date. */
void node_publish(struct node *node, uint64_t now);

/* ---- node_addresses.c ---- */

/* This leader's newest request to release addresses, or else the one that binds the agent. */
struct release node_request(const struct node *node);
bool node_reports_missing(const struct node *node);

/* `usage` starts as zeroes. */
void node_describe_usage(const struct node *node, struct nic_usage *usage);
void node_update_request(struct node *node, const struct nic_findings *found);
void node_note_refused(struct node *node, const char *addrs);

/* Has pods recreated whose addresses are not `held`. `settled` says that no write is to follow. */
void node_handle_losses(struct node *node, const char *held, bool settled);
