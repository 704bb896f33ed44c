/* Signs that another plugin's pods remain in the cluster, which need no list of all Pods. */
#pragma once

#include "lib/kube/store/store.h"

/* Whether a Service has a backend on one node with an address in a block of another. */
bool misplaced_backend_exists(const struct store *store);
