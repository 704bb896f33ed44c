/* What an object in the cluster keeps when kubectl applies a manifest over it. */
#pragma once

#include "lib/base/json.h"
#include "lib/kube/objects/objects.h"

/*
 * Adds to `applied` the labels that others put on the live object, and the addresses and the node
 * that the cluster gave it. Returns false without memory.
 */
bool merge_live_fields(cJSON *applied, const cJSON *live, enum kube_kind kind);
