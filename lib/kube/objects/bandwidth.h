/* The value of a Pod's kubernetes.io/ingress-bandwidth or egress-bandwidth annotation. */
#pragma once

#include <stdint.h>

#define KUBE_BANDWIDTH_MIN 1000ULL
#define KUBE_BANDWIDTH_MAX 1000000000000000ULL

/*
 * Reads a quantity, such as 10M, 1.5Gi or 1e6, as bits a second. Returns 0, -EINVAL, or -ERANGE
 * outside the kubelet's range of 1k to 1P.
 */
int kube_bandwidth_parse(const char *text, uint64_t *out);
