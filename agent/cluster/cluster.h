/*
 * The cluster module fills agent->store, from the API server or from a folder of manifests. The
 * store stays empty until every module has opened.
 */
#pragma once

#include "lib/kube/session/session.h"

struct cluster;

/* The connection to the API server. NULL with a manifest folder. */
struct kube_session *cluster_session(const struct cluster *cluster);

static inline bool cluster_has_api(const struct cluster *cluster)
{
	return cluster_session(cluster);
}

/* Brings the store up to date with a manifest folder now. Does nothing with an API server. */
void cluster_refresh(struct cluster *cluster);

/* As kube_requests_get() and _cancel(). With a manifest folder the first returns -ENOTSUP. */
int cluster_get(struct cluster *cluster, enum kube_kind kind, const char *namespace,
		const char *name, kube_done_fn *done, void *context);
void cluster_cancel(struct cluster *cluster, const void *context);

/* As kube_record_event(). It does nothing with a manifest folder or a NULL cluster. */
void cluster_event(struct cluster *cluster, const struct kube_object *object,
		   enum kube_event_type type, const char *reason, const char *format, ...)
	PRINTF(5, 6);

/* Logs a warning, and records the same text as an Event about this Node. */
void cluster_warn(struct cluster *cluster, const char *reason, const char *format, ...)
	PRINTF(3, 4);
