/* What the files of the cluster module share, with each other and with weft-azure. */
#pragma once

#include "agent/cluster/cluster.h"
#include "agent/cluster/pod_scope.h"
#include "lib/kube/watch/watch.h"

struct cluster {
	struct agent *agent; /* NULL in weft-azure, which uses the requests and Events alone */
	struct event_base *base;
	const char *component;
	const char *node_name;
	const char *namespace;

	struct folder *folder; /* or all of the rest */
	struct kube_client *client;
	struct watch watches[KUBE_KIND_COUNT];
	struct pod_scope scope;
	struct request *requests;
	size_t request_count;
	struct recorder *recorder;
};

/* With KUBE_KIND_COUNT as `reply_kind`, the reply's body is ignored. */
int request_send(struct cluster *cluster, const char *method, const char *path, const cJSON *body,
		 enum kube_kind reply_kind, cluster_done_fn *done, void *context);
void requests_close(struct cluster *cluster);

int recorder_open(struct cluster *cluster);
void recorder_close(struct cluster *cluster);
