#include "lib/policy/forwarded.h"

#include "lib/base/addr.h"

bool forwarded_is_world_to(const struct kube_rule *rule)
{
	return rule->place && rule->peer_count;
}

bool forwarded_matches(const struct kube_rule *rule, enum family family)
{
	for (size_t i = 0; i < rule->peer_count; i++) {
		const struct kube_peer *peer = &rule->peers[i];

		if (peer->kind == KUBE_PEER_NETWORK && prefix_length(&peer->cidr) == 0 &&
		    prefix_family(&peer->cidr) == family)
			return true;
	}
	return false;
}
