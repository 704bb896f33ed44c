/* Gateways: local pods, such as a VPN's, that route for ranges which the administrator names. */
#pragma once

#include "bpf/base/maps.h"

WEFT_INLINE const struct gateway_value *gateway_find(const struct ip_addr *addr)
{
	struct ip_prefix key = { .bits = ADDR_BITS, .addr = *addr };

	return bpf_map_lookup_elem(&weft_gateways, &key);
}

/* The gateway pod for an address, whose route must be of kind ROUTE_GATEWAY. */
WEFT_INLINE const struct endpoint_value *gateway_endpoint(const struct ip_addr *addr)
{
	const struct gateway_value *gateway = gateway_find(addr);

	return gateway ? endpoint_find(&gateway->pod) : NULL;
}

/* The local pod that may send from this address: the pod that has it, or else its gateway. */
WEFT_INLINE const struct endpoint_value *source_pod_find(const struct ip_addr *addr)
{
	const struct endpoint_value *pod = endpoint_find(addr);
	const struct gateway_value *gateway;

	if (pod)
		return pod;
	/* This trie is empty on most nodes, and so is cheaper to ask first than the routes. */
	gateway = gateway_find(addr);
	if (!gateway || route_find(addr).kind != ROUTE_GATEWAY)
		return NULL;
	return endpoint_find(&gateway->pod);
}
