/* Resolves the names in a query to pods and addresses, and a Service to its backends. */
#pragma once

#include "lib/policy/evaluate.h"
#include "lib/policy/explain.h"

struct target {
	struct flow_end end;
	uint16_t port;
	const struct kube_pod *host_pod; /* the hostNetwork pod that was named */
	bool stale;			 /* a local pod that is on its last good rules */
};

ARRAY(targets, struct target);

/* A query with its names resolved. */
struct scenario {
	struct target from;
	size_t source_count; /* one, unless it is a workload */
	struct targets to;   /* one, unless it is a Service or a workload */
	enum family family;
	uint8_t protocol;
	uint16_t port;

	char name[NAME_TEXT_MAX + 1]; /* if the destination is a DNS name */
	struct learned_names names;   /* the source's, or else that name without an address */

	const struct kube_service *service;
	const struct kube_node *entry_node; /* whose NodePort it is */
	bool external;			    /* by any address but the ClusterIP */
	bool by_load_balancer;
};

/*
 * Resolves the query for one of the source's pods, counted from 0. The caller frees out->to.items
 * and out->names.items, after a failure too.
 */
int scenario_resolve(const struct explain_query *query, size_t source, struct scenario *out,
		     struct parse_error *error);

/* The name of the node that a target is, or runs on; "" if it is not known. */
const char *target_node(const struct target *target);
