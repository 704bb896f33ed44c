// SPDX-License-Identifier: (GPL-2.0-only OR BSD-2-Clause)
/*
 * The dataplane. It is one object, so that all programs share their maps and functions. Each folder
 * uses only those above it:
 *
 *   base/       the maps, the state of the current packet, and reports to the agent
 *   net/        parsing, rewriting, VXLAN, and sending a packet on or rejecting it
 *   service/    Service frontends, the choice of a backend, and destination NAT
 *   dns/        reading DNS messages, and the names that pods have learned
 *   policy/     network policy
 *   conntrack/  connection entries, TCP state, quotas, eviction and source ports
 *   flow/       the fast path, and the slow path that creates and updates connections
 *   hooks/      the programs' entry points
 *
 * A packet from a pod to a Service whose backend is on another node goes like this:
 *
 * 1. from_pod() in hooks/pod.h parses it and looks for its connection (flow/pipeline.h).
 * 2. A first packet has none, so flow/create.h checks its source, picks a backend, routes to that
 *    backend, checks egress policy, and inserts an entry for each direction.
 * 3. forward_packet() in net/forward.h rewrites the destination as the entry says, adds the VXLAN
 *    header, and redirects the packet to the NIC. With VNet addresses there is no VXLAN.
 * 4. On the backend's node, from_uplink() in hooks/uplink.h runs the same steps on the inner
 *    packet. The destination is now a local pod, so they check ingress policy.
 * 5. forward_to_pod() redirects the packet into the backend's network namespace.
 *
 * The answer matches the reply entries on both nodes, and the client's node changes its source back
 * to the Service's address. From then on each packet costs one lookup on each node.
 */

#include "bpf/hooks/bandwidth.h"
#include "bpf/hooks/socket.h"
#include "bpf/hooks/sweep.h"
#include "bpf/hooks/tc.h"
#include "bpf/hooks/xdp.h"

char weft_licence[] SEC("license") = "Dual BSD/GPL";
