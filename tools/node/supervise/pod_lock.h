/* Locks in a pod's folder, by which its supervisor tells other processes how far it has come. */
#pragma once

#include <stdbool.h>

#define STARTED_LOCK "started.lock" /* held from its agent's first turn on */
#define SERVING_LOCK "serving.lock" /* held while its agent runs, once that has been ready */

/* Returns a descriptor for flock(), or logs and returns a negative errno. */
int pod_lock_open(const char *pod_dir, const char *name);

bool pod_lock_is_held(const char *pod_dir, const char *name);
