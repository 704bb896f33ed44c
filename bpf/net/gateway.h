/* Gateways: local pods that route for ranges which the administrator has named. */
#pragma once

#include "bpf/base/maps.h"

WEFT_INLINE const struct gateway_value *gateway_find(const struct ip_addr *addr)
{
	struct ip_prefix key = { .bits = ADDR_BITS, .addr = *addr };

	return bpf_map_lookup_elem(&weft_gateways, &key);
}

/* The address must be of ROUTE_GATEWAY, which no address of the cluster ever is. */
WEFT_INLINE const struct endpoint_value *gateway_endpoint(const struct ip_addr *addr)
{
	const struct gateway_value *gateway = gateway_find(addr);

	return gateway ? endpoint_find(&gateway->pod) : NULL;
}

/* The local pod that may send from this address: its holder, or else its gateway. */
WEFT_INLINE const struct endpoint_value *sender_find(const struct ip_addr *addr)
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
