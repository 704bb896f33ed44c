/* What the files of the egress gateway module share. Functions return 0 or a negative errno. */
#pragma once

#include "agent/core/reconciler.h"
#include "agent/datapath/datapath.h"
#include "agent/endpoint/endpoint.h"
#include "lib/policy/egress_gateway.h"

/* A policy is probed until no local pod has used it for this many verifications. */
#define IDLE_PASSES_MAX 2

#define FAULT_SIZE 160

/* What the probes have shown of one candidate. */
struct probe_state {
	bool awaited; /* the latest probe has no answer yet */
	unsigned int missed;
	unsigned int
		missed_alone; /* in rounds in which another of the policy's gateways answered */
};

/* A policy as this node applies it. It holds references to the object and the candidates' Nodes. */
struct egress_plan {
	const struct kube_egress_policy *policy;
	uint32_t id;
	struct egress_candidates candidates;
	struct probe_state *probes; /* one for each candidate */
	unsigned int idle_passes;

	bool serves; /* this node is one of its gateways, and has an address for it */
	struct egress_exit exit;
	char fault[FAULT_SIZE]; /* why this node, though selected, cannot send all of it */
};

struct egress_rule {
	struct egress_key key;
	struct egress_choice choice;
};

/* What weft_egress holds for one pod, in the order of struct egress_ranges. */
struct pod_rules {
	uint32_t ifindex;
	bool closed; /* the table lacks some of what the pod should have */
	ARRAY(, struct egress_rule) rules;
};

struct egress {
	struct egress_view view; /* first: its callback converts between the two */
	struct agent *agent;
	struct reconciler *reconciler;
	struct endpoint_observer observer;

	ARRAY(, struct egress_plan) plans; /* by name */
	bool synced;
	bool held; /* the policies predate an upgrade, so view.disabled is set until they have gone
		    */
	bool plans_stale;
	bool choices_stale; /* a gateway's health has changed */
	int error;	    /* of the last write to weft_exits */
	int load_error;	    /* of the programs for gateways; -EINPROGRESS while they load */
	struct event *load_timer;

	ARRAY(, struct pod_rules) pods;
	ARRAY(, uint32_t) marked; /* the ifindexes of pods to apply */
	bool checking;		  /* they are compared with the kernel, and not with `pods` */

	struct event *probe_timer;
	struct event *probe_reader; /* owns the socket; NULL while nothing is probed */
	uint64_t gateways_lost;
};

/* ---- plans.c ---- */

/* Makes the plans anew from the store and the host. Gateways keep their health. */
void plans_rebuild(struct egress *egress);
void plans_clear(struct egress *egress);
struct egress_plan *plan_find(const struct egress *egress, const char *policy_name);

bool candidate_is_local(const struct egress *egress, const struct egress_candidate *candidate);
__be32 candidate_address(const struct egress *egress, const struct egress_candidate *candidate);

/* Makes weft_exits match the plans. */
int exits_write(struct egress *egress);

/* ---- rules.c ---- */

/* Reads what an earlier agent wrote. */
int rules_restore(struct egress *egress);

/* Brings one pod's entries up to date, or removes them if it has gone. A failure closes the pod. */
void rules_apply(struct egress *egress, uint32_t ifindex);

/* ---- probes.c ---- */

/* A gateway that has missed this many probes in a row is silent. */
#define PROBES_MISSED_MAX 4

/* Probes the policy's gateways now if they were not being probed, and keeps doing so. */
void probes_use(struct egress *egress, struct egress_plan *plan);

/* Probes the gateways that are new. */
void probes_refresh(struct egress *egress);
void probes_stop(struct egress *egress);
