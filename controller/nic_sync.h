/*
 * One visit to a node's NIC: read it, write it if it falls short, and wait for the operation. A
 * visit never retries. The next one starts from a fresh read, so nothing stale is ever written.
 */
#pragma once

#include "controller/arm.h"
#include "controller/nic.h"

struct visit_result {
	enum arm_fault fault;
	struct parse_error why;
	unsigned int retry_after_s;
	bool throttles_all;	  /* the limit that it met is not this node's own */
	bool counted;		  /* the NIC was found, and the next two are known */
	unsigned int secondaries; /* before any write */
	unsigned int pods;	  /* that these are enough for */
	bool wrote;
	struct nic_change change;
};

/* Strings must outlive the visit. */
struct visit_plan {
	const char *resource_id; /* of an instance or a VM */
	const char *subnet_id;	 /* "" for the primary NIC */
	struct nic_goal goal;
	unsigned int unassigned; /* ipconfigs that a full subnet may have left without addresses */
	const uint64_t *may_write_until_ms;
	bool dry_run;
	void (*on_done)(void *context, const struct visit_result *result);
	void *context;
};

struct visit;

/* Calls back once, from the loop. The visit is then to be freed, which also cancels one. */
int visit_start(struct visit **out, struct event_base *base, struct arm *arm,
		const struct visit_plan *plan);
void visit_free(struct visit *visit);
