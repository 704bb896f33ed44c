/* A second watch, which keeps the node's own pods current while the first lists all pods. */
#pragma once

#include "lib/kube/watch/watch.h"

struct own_pods;

/* It starts from the version that `all` has reached, and offers it every change. */
int own_pods_start(struct own_pods **out, struct watch *all, const char *node);
void own_pods_stop(struct own_pods *own);
DEFINE_AUTO(struct own_pods *, own_pods_stop)
