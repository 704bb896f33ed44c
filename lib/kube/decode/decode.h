/* JSON trees to objects. */
#pragma once

#include "lib/kube/objects/objects.h"
#include "lib/base/json.h"

enum decode_source {
	/* A faulty policy is returned in a form that fails closed, with meta.error set. */
	DECODE_API,
	/* The tree is from the YAML reader, so faults have lines. Mistyped keys are faults too. */
	DECODE_FILE,
};

int kube_decode(const struct kube_object **out, enum kube_kind kind, const cJSON *json,
		enum decode_source source, struct parse_error *error);

/*
 * For the whole process: pods of other nodes than this all get the UID "remote". An agent needs
 * UIDs only to match its sandboxes, and they would be a sixth of its memory. The name must last.
 */
void kube_decode_for_node(const char *node);

/* A resourceVersion as a number, or 0. */
uint64_t kube_parse_version(const char *text);
