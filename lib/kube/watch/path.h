/* Where the API server keeps each kind. Unused names are NULL. The caller frees the path. */
#pragma once

#include "lib/kube/objects/objects.h"

/* A kind's collection, or an object in it. */
char *kube_path(enum kube_kind kind, const char *namespace, const char *name);

/* The collection that Weft watches: the whole cluster's, or for Leases that of `namespace`. */
char *kube_watched_path(enum kube_kind kind, const char *namespace, bool other_version);

/* The label selector of that watch, or "". */
const char *kube_watched_labels(enum kube_kind kind);
