/*
 * The node's place in the VNet, with `ipam: vnet`: its NICs as IMDS lists them, matched to the
 * host's links by MAC. agent->vnet is NULL in overlay mode. Results last until the loop next runs.
 */
#pragma once

#include "agent/host/host.h"
#include "lib/azure/imds.h"
#include "lib/azure/pod_network.h"
#include "lib/base/listener.h"

struct agent;
struct vnet;

/* A NIC that pods can have addresses from. */
struct vnet_nic {
	const struct imds_nic *listed;	  /* NULL if IMDS has none */
	const struct host_uplink *uplink; /* NULL if the host has none */
};

/* The NIC in a pod network's subnet, or the primary one for NULL. */
struct vnet_nic vnet_nic_for(const struct vnet *vnet, const struct pod_network *network);

/*
 * Whether the NIC's secondary addresses of a family can be told from its primary one. IMDS does not
 * mark that, so the host must hold one of the addresses that it lists.
 */
bool vnet_nic_is_settled(struct vnet_nic nic, enum family family);

const struct pod_networks *vnet_pod_networks(const struct vnet *vnet);

/* Whether IMDS has ever answered. */
bool vnet_is_known(const struct vnet *vnet);

/* Why IMDS cannot be read, or why the pod subnets cannot be routed; or NULL. */
const char *vnet_imds_error(const struct vnet *vnet);
const char *vnet_routing_error(const struct vnet *vnet);

/* Reads IMDS again as soon as its rate limit allows. */
void vnet_hurry(struct vnet *vnet);

/* The listener hears when anything in this header may have changed. */
void vnet_listen(struct vnet *vnet, struct listener *listener);

/* These return the count. Destinations that see a pod's own address: */
size_t vnet_native_ranges(const struct vnet *vnet, const struct ip_prefix **out);

/* The addresses of the NICs that pods can use, the host's own included. */
size_t vnet_nic_addrs(const struct vnet *vnet, const struct ip_addr **out);

/*
 * With encryption, no pod may get an address before other nodes can know it for a pod's. The text
 * lists those that are published, as an addr_list does. Until the first call all count as such.
 */
void vnet_set_published(struct vnet *vnet, const char *addresses);
bool vnet_is_published(const struct vnet *vnet, const struct ip_addr *addr);

/* Where the cluster's pods have their addresses, in either mode: podCIDRs, and the pod subnets. */
size_t vnet_pod_ranges(const struct agent *agent, const struct ip_prefix **out);
