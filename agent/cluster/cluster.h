/*
 * The agent's link to its cluster, which fills the store from the API server or from a manifest
 * folder. The module sets agent->store and agent->cluster, and leaves the store empty until
 * every module has opened.
 */
#pragma once

#include "lib/kube/store/store.h"

struct cluster;

/* False with a manifest folder, where every request below returns -ENOTSUP. */
bool cluster_has_api(const struct cluster *cluster);

/* Where the agent runs and keeps its Leases. */
const char *cluster_namespace(const struct cluster *cluster);

/* Brings the store up to date with a manifest folder now. Does nothing with an API server. */
void cluster_refresh(struct cluster *cluster);

/* Valid during the callback. */
struct cluster_reply {
	/*
	 * 0; -ENOENT; -EEXIST for a name that is taken or a version that is stale; -EACCES; or
	 * another errno when the server could not say, and a write may or may not have happened.
	 */
	int error;
	const char *message;
	const struct kube_object *object; /* NULL on error, and after a deletion */
};

/*
 * A request that returns 0 calls `done` once, from the loop, within 10 seconds. The object in the
 * reply has been offered to the store by then. `done` may be NULL.
 */
typedef void cluster_done_fn(void *context, const struct cluster_reply *reply);

int cluster_get(struct cluster *cluster, enum kube_kind kind, const char *namespace,
		const char *name, cluster_done_fn *done, void *context);

/* Forgets the callbacks of every request made with this context. */
void cluster_cancel(struct cluster *cluster, const void *context);

/* A Lease in the agent's namespace. It is given KUBE_LEASE_LABEL. No string need be interned. */
struct lease_spec {
	const char *name;
	const char *holder;
	const char *owner_name; /* a Node */
	const char *owner_uid;
	struct labels annotations;
	uint64_t version; /* for an update: meta.version of the Lease that it replaces */
};

int cluster_lease_create(struct cluster *cluster, const struct lease_spec *spec,
			 cluster_done_fn *done, void *context);
int cluster_lease_update(struct cluster *cluster, const struct lease_spec *spec,
			 cluster_done_fn *done, void *context);
/* Deletes this very Lease, and not a later version or another of its name. */
int cluster_lease_delete(struct cluster *cluster, const struct kube_lease *lease,
			 cluster_done_fn *done, void *context);

enum kube_event_type {
	KUBE_NORMAL,
	KUBE_WARNING,
};

/*
 * Records a Kubernetes Event about `object`, or about this node if that is NULL. `reason` is one
 * CamelCase word. Repeats are counted into one Event, and the rate is limited. Nothing is logged,
 * and nothing happens with a manifest folder or a NULL cluster.
 */
void cluster_event(struct cluster *cluster, const struct kube_object *object,
		   enum kube_event_type type, const char *reason, const char *format, ...)
	PRINTF(5, 6);
