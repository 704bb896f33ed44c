/* Which endpoints of a Service port get a node's traffic, by kube-proxy's rules. */
#pragma once

#include "lib/base/array.h"
#include "lib/kube/store/store.h"

struct backend_query {
	const struct store *store;
	const struct kube_service *service;
	const struct kube_service_port *port;
	enum family family;

	/* The node that chooses, and its zone. Both are interned, or NULL if unknown. */
	const char *node;
	const char *zone;
};

/* Where no ready endpoint can play one of the first two roles, terminating ones that serve do. */
enum backend_role {
	BACKEND_CLUSTER = 1 << 0, /* gets new flows under the Cluster policy, which obeys hints */
	BACKEND_LOCAL = 1 << 1,	  /* gets new flows under the Local policy */
	BACKEND_LOCAL_READY = 1 << 2, /* counts for the healthCheckNodePort */
	BACKEND_KEEPS_FLOWS = 1 << 3, /* still serves, but terminates or is hinted elsewhere */
};

struct backend {
	const struct kube_endpoint *endpoint;
	uint16_t port;	    /* the number that its slice gives the Service's port */
	unsigned int roles; /* enum backend_role; 0 if it gets no traffic */
};

ARRAY(backends, struct backend);

/*
 * Lists the port's endpoints, once for each slice that has them, in an empty array. The caller
 * frees out->items, whether this returns 0 or -ENOMEM.
 */
int service_backends(struct backends *out, const struct backend_query *query);
