/*
 * Regions: the prefixes in weft_prefixes. There is one for every block and exception that an active
 * atom names, so all addresses whose longest match is a region give that region's answers. Regions
 * can be written in any order, since each answers for every block that covers it.
 */
#include "agent/policy/state.h"
#include "lib/base/addr.h"

static void claim_prefix(struct policies *policies, const struct ip_prefix *prefix,
			 struct claim claim)
{
	struct ip_prefix all_v4 = { ADDR_V4_OFFSET_BITS, addr_wildcard(FAMILY_V4) };
	struct claims *claims = region_touch(policies, prefix)->claims;

	vector_push(claims, claim);
	if (prefix_family(prefix) == FAMILY_V6 && prefix->bits < ADDR_V4_OFFSET_BITS &&
	    !prefix->addr.word[0] && !prefix->addr.word[1]) {
		claims = region_touch(policies, &all_v4)->claims;
		claim.kind = CLAIM_BOUNDARY;
		vector_push(claims, claim);
	}
}

static void claim_pod_ranges(struct policies *policies)
{
	const struct policy_settings *settings = &policies->settings;
	struct claim claim = { policies->unknown, NULL, CLAIM_NETWORK };

	for (size_t i = 0; i < settings->pod_range_count; i++)
		claim_prefix(policies, &settings->pod_ranges[i], claim);

	for (const struct kube_object *object = store_first(policies->store, KUBE_NODE); object;
	     object = store_next(object)) {
		const struct kube_node *node = kube_as_node(object);

		for (size_t i = 0; i < node->pod_cidr_count; i++) {
			if (!settings_cover(settings, &node->pod_cidrs[i]))
				claim_prefix(policies, &node->pod_cidrs[i], claim);
		}
	}
}

void regions_claim(struct policies *policies, struct atom *atom)
{
	if (atom == policies->unknown)
		claim_pod_ranges(policies);

	for (size_t i = 0; i < atom->key.peer_count; i++) {
		const struct kube_peer *peer = &atom->key.peers[i];

		if (peer->kind != KUBE_PEER_NETWORK)
			continue;
		claim_prefix(policies, &peer->cidr, (struct claim){ atom, peer, CLAIM_NETWORK });
		for (size_t j = 0; j < peer->except_count; j++)
			claim_prefix(policies, &peer->except[j],
				     (struct claim){ atom, peer, CLAIM_EXCEPTION });
	}
}

void regions_unclaim(struct policies *policies, const struct atom *atom)
{
	for (struct holder *region = policies->regions; region; region = region->hh.next) {
		struct claims *claims = region->claims;
		size_t kept = 0;

		for (size_t i = 0; i < claims->count; i++) {
			if (claims->items[i].atom != atom)
				claims->items[kept++] = claims->items[i];
		}
		if (kept < claims->count)
			holder_touch(policies, region);
		claims->count = kept;
	}
}

static bool is_excepted(const struct claims *covering, const struct claim *network)
{
	for (size_t i = 0; network->peer && network->peer->except_count && i < covering->count;
	     i++) {
		const struct claim *claim = &covering->items[i];

		if (claim->kind == CLAIM_EXCEPTION && claim->peer == network->peer)
			return true;
	}
	return false;
}

/* Collects the claims of every region over a holder. Returns the nearest class left from before. */
static uint32_t collect_covering(struct policies *policies, const struct holder *holder)
{
	const struct ip_prefix *prefix = &holder->prefix;
	unsigned int shortest = prefix_family(prefix) == FAMILY_V4 ? ADDR_V4_OFFSET_BITS : 0;
	uint32_t old_class = CLASS_ANY;

	policies->covering.count = 0;
	for (unsigned int bits = shortest; bits <= prefix->bits; bits++) {
		const struct holder *region;
		struct ip_prefix outer;

		if (!policies->regions_of_length[bits])
			continue;
		outer = prefix_make(&prefix->addr, bits - shortest);
		HASH_FIND(hh, policies->regions, &outer, sizeof(outer), region);
		if (!region)
			continue;
		for (size_t i = 0; i < region->claims->count; i++)
			vector_push(&policies->covering, region->claims->items[i]);
		if (region->has_old_class)
			old_class = region->old_class;
	}
	return holder->has_old_class ? holder->old_class : old_class;
}

void regions_answer(struct policies *policies, const struct holder *holder, bool anonymous)
{
	uint32_t old_class = collect_covering(policies, holder);
	struct answers *answers = &policies->answers;

	for (size_t i = 0; i < policies->covering.count; i++) {
		const struct claim *claim = &policies->covering.items[i];

		if (claim->kind == CLAIM_NETWORK && !is_excepted(&policies->covering, claim) &&
		    (anonymous || claim->atom != policies->unknown))
			vector_push(answers, { .atom = claim->atom });
	}
	/* With this answer, no class but CLASS_ANY shares an id with one of the previous agent's.
	 */
	if (policies->inherited->users && (answers->count || old_class != CLASS_ANY))
		vector_push(answers, { policies->inherited, old_class });
}
