/* A CiliumEgressGatewayPolicy. objects.h says how its strings and arrays are held. */
#pragma once

#include "lib/kube/objects/objects.h"

#define KUBE_EGRESS_GATEWAYS_MAX 64

/* At most one of `addr` and `interface` is set. With neither, the node's own address is meant. */
struct kube_egress_gateway {
	struct selector nodes;
	struct ip_addr addr;
	const char *interface;
};

struct kube_egress_policy {
	struct kube_object meta;

	/* As in Cilium, a pod must match one of `pods`, and its node one of `nodes` if there are
	 * any. */
	const struct pod_selector *pods;
	size_t pod_count;
	const struct selector *nodes;
	size_t node_count;

	const struct ip_prefix *destinations;
	size_t destination_count;
	const struct ip_prefix *excluded;
	size_t excluded_count;

	/* None if they could not be read. meta.error then says why, and the traffic is dropped. */
	const struct kube_egress_gateway *gateways;
	size_t gateway_count;
};

KUBE_DEFINE_CAST(egress_policy, KUBE_EGRESS_POLICY)
