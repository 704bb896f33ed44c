/*
 * A node that forwards an outside client to a backend on another node gives it its own address, so
 * to Weft's policy the client is that node. Cilium's tunnel still labels it as the world.
 */
#pragma once

#include "lib/kube/objects/objects.h"

/* The first ingress rule that therefore judges such a client otherwise than Cilium, or NULL. */
const struct kube_rule *forwarded_differing_rule(const struct kube_policy_spec *spec);

/* False if the Service forwards no outside client, or cannot select a subject of that spec. */
bool forwarded_may_reach(const struct kube_service *service, const struct kube_policy *policy,
			 const struct kube_policy_spec *spec);
