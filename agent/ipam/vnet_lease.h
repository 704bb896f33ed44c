/* The agent's side of lib/azure/release.h: the request in force, and the Lease that answers it. */
#pragma once

#include "agent/core/reconciler.h"
#include "lib/azure/release.h"

/* Set the first two members, and zero the rest. */
struct vnet_lease {
	struct agent *agent;
	struct reconciler *reconciler; /* marked when a write ends */

	int64_t request_id;
	struct addr_list requested; /* no new pod may have these */

	bool writing;
	unsigned int backoff_ms;
	uint64_t not_before_ms;
};

/* Takes up the newest request. */
void vnet_lease_read(struct vnet_lease *lease, const struct kube_node *node);

/* Brings the Lease up to date. After a failure, a later call tries again. */
void vnet_lease_write(struct vnet_lease *lease, const struct kube_node *node, const char *released,
		      const char *missing, const char *missing_from);
