/* Seeded, random manifests over a small vocabulary, so that selectors and ranges often meet. */
#pragma once

#include <stdint.h>
#include <stdio.h>

#define DICE_NAMESPACES 3
#define DICE_POLICIES 3

extern const char *const dice_namespaces[DICE_NAMESPACES];

void dice_seed(uint64_t seed);

/* From 0 to sides - 1. */
unsigned int dice(unsigned int sides);

/* Each writes one document. A pod's `v4` and `v6` may be NULL. */
void dice_namespace(FILE *out, const char *name);
void dice_node(FILE *out, unsigned int index);
void dice_pod(FILE *out, const char *namespace, const char *name, const char *v4, const char *v6);
void dice_policy(FILE *out, const char *namespace, unsigned int index);
void dice_cluster_policy(FILE *out, unsigned int index);

/* It is cluster-wide if `namespace` is NULL. */
void dice_cilium_policy(FILE *out, const char *namespace, unsigned int index);

/* A cluster-wide policy whose ingress and egress both pass some pods and deny others. */
void dice_two_ended_policy(FILE *out);

/* A Service, an EndpointSlice or a CIDR group that those policies may refer to. */
void dice_referenced_object(FILE *out);
