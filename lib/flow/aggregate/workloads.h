/*
 * Groups pods into workloads, for weft policy suggest. It holds both the pods that flows named and
 * the cluster's own objects, which give each workload's selector and show whom else that matches.
 */
#pragma once

#include "lib/base/array.h"
#include "lib/base/hash_index.h"
#include "lib/flow/record/name.h"
#include "lib/kube/manifest/manifest.h"

struct workload {
	char *namespace, *kind, *name;	  /* pods without a controller are of the kind "Pod" */
	ARRAY(, struct flow_name *) pods; /* one for each set of labels, with its template's */
	cJSON *own_selector;		  /* its spec.selector, if that is known and lasts */
	bool declared;			  /* the cluster's objects have it, and not only flows */
	struct workload *owner;		  /* has taken this one's pods */
	struct hash_node node;
	char key[];
};

/* All zeroes is an empty one. */
struct workloads {
	struct hash_index index;
};

/* A manifest_visitor. It takes Pods and the kinds that make them, and skips the others. */
int workloads_add_object(void *workloads, const struct manifest_document *object,
			 struct parse_error *error);

/* A pod's workload, which is not `declared` if no object has it. NULL without memory. */
struct workload *workloads_find(struct workloads *workloads, const struct flow_name *pod);

/* Adds a pod, after all the objects, and returns its workload. NULL without memory. */
struct workload *workloads_add_pod(struct workloads *workloads, struct flow_name *pod);

void workloads_destroy(struct workloads *workloads);

/* Whether a label looks as if every pod of the workload's next release will have it too. */
bool label_is_lasting(const char *key, const char *value);
