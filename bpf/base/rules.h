/* Lookups in the tables of network policy, which weft/policy.h describes. */
#pragma once

#include "bpf/base/maps.h"

/* Addresses that the policies of this node's pods treat alike share a class. */
WEFT_INLINE __u32 peer_class(const struct ip_addr *peer)
{
	const __u32 *found = bpf_map_lookup_elem(&weft_peers, peer);
	struct ip_prefix key;

	if (found)
		return *found;
	key = (struct ip_prefix){ .bits = ADDR_BITS, .addr = *peer };
	found = bpf_map_lookup_elem(&weft_prefixes, &key);
	return found ? *found : CLASS_ANY;
}

WEFT_INLINE void rule_key_fill(struct rule_key *key, __u32 set, const struct ip_addr *peer,
			       __u8 proto, __be16 port)
{
	*key = (struct rule_key){ .bits = RULE_BITS_PORT, .set = set, .proto = proto };
	__builtin_memcpy(key->port, &port, sizeof(port));
	key->peer_class = peer_class(peer);
}

/* NULL if neither the key's class nor CLASS_ANY has an entry. It may change the key's class. */
WEFT_INLINE const __u32 *rules_lookup(struct rule_key *key)
{
	const __u32 *decision = bpf_map_lookup_elem(&weft_rules, key);

	if (!decision && key->peer_class != CLASS_ANY) {
		key->peer_class = CLASS_ANY;
		decision = bpf_map_lookup_elem(&weft_rules, key);
	}
	return decision;
}

/* Returns a DECISION(). It may change the key's class. */
WEFT_INLINE __u32 rules_find(struct rule_key *key)
{
	const __u32 *decision = rules_lookup(key);

	return decision ? *decision : DECISION(VERDICT_ISOLATED, 0);
}
