/*
 * The fields that Weft reads of each kind, in the form of lib/base/json_fields.h. Lists and watches
 * are cut down to these before they are decoded, whether they come from an API server or a relay.
 * So a decoder can read no other, and test/unit/kube/test_fields.c fails if one tries.
 */
#pragma once

#include "lib/kube/objects/objects.h"

const char *kube_fields(enum kube_kind kind);

/* The same for a watch's events, whose object may be a Status. */
const char *kube_event_fields(enum kube_kind kind);

bool kube_annotation_is_read(const char *key);
