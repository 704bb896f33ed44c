/*
 * Cilium's label selectors. A key may start with a source, such as "k8s:", and some keys stand for
 * a pod's namespace, that namespace's labels, its service account or its cluster.
 */
#pragma once

#include "lib/kube/decode/decoder.h"

#define CILIUM_NAMESPACE_KEY "io.kubernetes.pod.namespace"

struct cilium_selector {
	struct pod_selector pods; /* the terms about pods, each under its Kubernetes key */
	bool no_pod;		  /* another term holds for no pod, so `pods` must not be used */
	bool names_namespace;	  /* a term is about the namespace or its labels */
	bool has_reserved;	  /* a key starts with "reserved:" */
	/*
	 * A term compares the cluster's name with another than Cilium's default. Weft does not know
	 * the name, so the term is left out, and `pods` may select too many.
	 */
	bool names_cluster;
	struct selector written; /* every term, under the key as it was written */
};

/* `value` is a mapping or NULL. Faulty terms are left out, which selects more. */
struct cilium_selector decode_cilium_selector(struct decoder *d, const cJSON *value);

/* The same for terms that have been read, and perhaps edited. */
struct cilium_selector cilium_selector_split(struct decoder *d, struct selector written);

/*
 * For a selector of other objects' labels. Keys lose the prefix `source`, such as "node:", or
 * "any:". A key with another prefix keeps it, and so names a label that nothing has.
 */
struct selector decode_cilium_labels(struct decoder *d, const cJSON *value, const char *source);

/* Whether it selects an identity that has only the label "reserved:NAME". */
bool cilium_selects_reserved(const struct cilium_selector *selector, const char *name);
