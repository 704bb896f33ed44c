/*
 * Jumbo frames between nodes. The agent raises the uplinks' MTU, but a node_uplink keeps the size
 * from before, and the dataplane holds every packet to that unless weft_jumbo has its destination.
 *
 * weft_jumbo is a trie of struct ip_prefix, with values of struct route_value that say nothing. It
 * has the addresses of the nodes that have answered a probe of the full size, and with `ipam: vnet`
 * those of their pods.
 */
#pragma once

/* Only an `mtu` above this raises an uplink's. */
#define ORDINARY_MTU 1500

/* The UDP port between whose two ends agents send their probes. */
#define JUMBO_PROBE_PORT 9764
