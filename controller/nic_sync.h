/*
 * One sync of a node's NIC with ARM: read it, add or remove addresses, and wait for the
 * operation. A sync never retries. The next one starts from a fresh read, so nothing stale is ever
 * written.
 */
#pragma once

#include "controller/arm.h"
#include "controller/nic_edit.h"

struct nic_sync_result {
	enum arm_fault fault;
	struct parse_error why;
	unsigned int retry_after_s;
	bool throttles_all;	  /* ARM's rate limit applies to the other nodes too */
	bool counted;		  /* the NIC was found, and the next is known */
	unsigned int secondaries; /* before any write */
	bool wrote;
	struct nic_change change;
	bool listed; /* its addresses were read, so the next is valid */
	struct nic_findings found;
	struct addr_list refused; /* those of found.reclaimed that Azure will not give back */
};

/* Strings must outlive the sync. */
struct nic_sync_plan {
	const char *resource_id; /* of an instance or a VM */
	const char *subnet_id;	 /* "" for the primary NIC */
	struct nic_goal goal;
	struct nic_usage usage;
	bool needs_addresses; /* for an instance, they take a request of their own */
	const uint64_t *may_write_until_ms;
	bool dry_run;
	void (*on_done)(void *context, const struct nic_sync_result *result);
	void *context;
};

struct nic_sync;

/* Calls back once, from the loop. The sync is then to be freed, which also cancels one. */
int nic_sync_start(struct nic_sync **out, struct event_base *base, struct arm *arm,
		   const struct nic_sync_plan *plan);
void nic_sync_free(struct nic_sync *sync);
