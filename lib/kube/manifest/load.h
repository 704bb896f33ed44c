/* Manifests into a store in one call, with no event loop: for offline commands and tests. */
#pragma once

#include "lib/kube/store/store.h"
#include "lib/base/json.h"

/*
 * Each path is a file, a folder of .yaml, .yml and .json files, or "-" for standard input. Stops
 * at the first fault, with "FILE:LINE: cause" in the message. On success the store holds these
 * objects alone, synced and flushed. A Namespace that objects name but none defines is implied.
 * A workload, such as a Deployment, stands for one Pod of its name, unless that Pod is defined.
 */
int store_load_paths(struct store *store, const char *const *paths, size_t count,
		     struct parse_error *error);

/* Adds or replaces the objects in `text`, then flushes. Implies nothing and syncs nothing. */
int store_load_text(struct store *store, const char *text, struct parse_error *error);
