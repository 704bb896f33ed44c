/*
 * A node that forwards an outside client to a pod on another node gives it its own address. In the
 * overlay, Cilium's rules still take such a client for the world. All others see the node.
 */
#pragma once

#include "lib/kube/objects/objects.h"

/* Whether the rule goes by forwarded_matches(), and not by the node's address and labels. */
bool forwarded_is_world_to(const struct kube_rule *rule);

/* Whether its peers cover all the world. The client's address is lost, so exceptions miss it. */
bool forwarded_matches(const struct kube_rule *rule, enum family family);
