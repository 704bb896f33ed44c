/*
 * A sandbox's veth pair. The plugin makes it and sets up the pod's end. The host's end stays down
 * until the agent has attached the dataplane, so no packet passes unchecked.
 */
#pragma once

#include "lib/base/addr.h"
#include "lib/linux/netlink.h"
#include "plugin/call.h"

/* Start with VETH_INIT. */
struct veth {
	int netns_fd;
	struct netlink *host;
	struct netlink *pod;
	struct link_info host_link;
	struct link_info pod_link;
};

#define VETH_INIT              \
	{                      \
		.netns_fd = -1 \
	}

/* What the pod's end is given. */
struct pod_network {
	struct ip_addr addr[FAMILY_COUNT]; /* unset for a family that it lacks */
	uint32_t mtu;
	uint32_t gso_max_size; /* 0 for the kernel's default */

	/* Set by veth_configure(). It is 0 unless the sandbox already has a default route. */
	uint32_t metric[FAMILY_COUNT];
};

/* Opens a socket in each namespace, and leaves the process in the sandbox's. */
int veth_open(struct call *call, struct veth *veth);
void veth_close(struct veth *veth);

static inline void auto_veth_close(struct veth *veth)
{
	veth_close(veth);
}

/* Leaves nothing if it fails. */
int veth_create(struct call *call, struct veth *veth);

/* On return the pair carries packets. */
int veth_configure(struct call *call, struct veth *veth, struct pod_network *network);

struct ip_addr veth_gateway(enum family family);
