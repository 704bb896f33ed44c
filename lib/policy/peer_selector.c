#include "lib/policy/peer_selector.h"

#include "lib/base/intern.h"
#include "lib/policy/digest.h"

static uint64_t digest_selector(uint64_t digest, const struct selector *selector)
{
	digest = digest_number(digest, selector->count);
	for (size_t i = 0; i < selector->count; i++) {
		const struct selector_term *term = &selector->terms[i];

		digest = digest_number(digest_text(digest, term->key), term->op);
		digest = digest_number(digest, term->value_count);
		for (size_t j = 0; j < term->value_count; j++)
			digest = digest_text(digest, term->values[j]);
	}
	return digest;
}

static uint64_t digest_prefix(uint64_t digest, const struct ip_prefix *prefix)
{
	for (size_t i = 0; i < ARRAY_SIZE(prefix->addr.word); i++)
		digest = digest_number(digest, prefix->addr.word[i]);
	return digest_number(digest, prefix->bits);
}

static uint64_t digest_peer(uint64_t digest, const struct kube_peer *peer)
{
	digest = digest_number(digest_number(digest, peer->kind),
			       peer->outside << 1 | peer->same_namespace);
	digest = digest_selector(digest_selector(digest, &peer->namespaces), &peer->selector);
	if (peer->accounts.count)
		digest = digest_selector(digest, &peer->accounts);
	digest = digest_number(digest_prefix(digest, &peer->cidr), peer->except_count);
	for (size_t i = 0; i < peer->except_count; i++)
		digest = digest_prefix(digest, &peer->except[i]);
	return digest;
}

static struct peer_selector *selector_new(const struct peer_selector_key *key)
{
	struct peer_selector *selector = must(calloc(1, sizeof(*selector)));

	selector->key = *key;
	intern_ref(key->peers);
	intern_ref(key->name);
	selector->digest = digest_text(digest_number(DIGEST_START, key->kind), key->name ?: "");
	if (key->kind == SELECT_PINNED)
		selector->digest = digest_number(selector->digest, key->pin);
	for (size_t i = 0; i < key->peer_count; i++) {
		selector->digest = digest_peer(selector->digest, &key->peers[i]);
		selector->has_pods |= peer_traits(&key->peers[i]) & PEER_SELECTS_PODS;
		selector->has_nodes |= peer_traits(&key->peers[i]) & PEER_SELECTS_NODES;
		selector->has_networks |= peer_traits(&key->peers[i]) & PEER_HAS_CIDR;
		selector->has_outside |= key->peers[i].outside;
	}
	return selector;
}

struct peer_selector *peer_selector_get(struct hash_index *table,
					const struct peer_selector_key *key)
{
	struct peer_selector *selector = hash_find(table, key, sizeof(*key));

	if (!selector) {
		selector = selector_new(key);
		hash_add(table, selector, node, key);
	}
	selector->references++;
	return selector;
}

void peer_selector_put(struct hash_index *table, struct peer_selector *selector)
{
	if (--selector->references)
		return;
	hash_remove(table, selector);
	intern_unref(selector->key.peers);
	intern_unref(selector->key.name);
	free(selector);
}

static bool selects(const struct peer_selector *selector, const struct ip_owner *owner)
{
	if (selector->key.kind == SELECT_UNKNOWN_POD)
		return owner->unknown;
	if (!(selector->has_pods && owner->namespace) &&
	    !(selector->has_nodes && (owner->node || owner->is_host)))
		return false;
	for (size_t i = 0; i < selector->key.peer_count; i++) {
		if (peer_selects(&selector->key.peers[i], selector->key.name, owner))
			return true;
	}
	return false;
}

void peer_selector_test(struct peer_selector *selector, const struct ip_owner *owner,
			struct matches *out)
{
	if (selects(selector, owner))
		must_push(out, { .selector = selector });
	if (selector->key.kind != SELECT_NAMED_PORT || !owner->pod)
		return;
	for (size_t i = 0; i < owner->pod->port_count; i++) {
		const struct kube_pod_port *port = &owner->pod->ports[i];

		if (port->name == selector->key.name)
			must_push(out, { selector, PORT_MATCH(port->protocol, port->port) });
	}
}

bool peer_selector_reaches(const struct peer_selector *selector, const struct ip_owner *owner)
{
	for (size_t i = 0; selector->has_pods && i < selector->key.peer_count; i++) {
		if (peer_selects_namespace(&selector->key.peers[i], selector->key.name, owner))
			return true;
	}
	return selector->key.kind == SELECT_NAMED_PORT || selector->key.kind == SELECT_UNKNOWN_POD;
}

/* By digest first, so that a class's id does not depend on where its selectors were allocated. */
static int selector_compare(const struct peer_selector *a, const struct peer_selector *b)
{
	return ORDER(a->digest, b->digest) ?: ORDER((uintptr_t)a, (uintptr_t)b);
}

int match_compare(const void *left, const void *right)
{
	const struct match *a = left, *b = right;

	return selector_compare(a->selector, b->selector) ?: ORDER(a->value, b->value);
}

static int find_match(const void *selector, const void *match)
{
	return selector_compare(selector, ((const struct match *)match)->selector);
}

void matches_add(struct matches *matches, struct peer_selector *selector, uint64_t value)
{
	must_push(matches, { selector, value });
	array_sort(matches->items, matches->count, match_compare);
}

const struct match *matches_find(const struct matches *matches,
				 const struct peer_selector *selector)
{
	if (!matches->count)
		return NULL;
	return bsearch(selector, matches->items, matches->count, sizeof(struct match), find_match);
}

uint64_t matches_digest(const struct matches *matches)
{
	uint64_t digest = DIGEST_START;

	for (size_t i = 0; i < matches->count; i++) {
		digest = digest_number(digest, matches->items[i].selector->digest);
		digest = digest_number(digest, matches->items[i].value);
	}
	return digest;
}

struct peer_selector *matches_next_difference(const struct matches *a, const struct matches *b,
					      size_t at[2])
{
	for (; at[0] < a->count && at[1] < b->count; at[0]++, at[1]++) {
		int order = match_compare(&a->items[at[0]], &b->items[at[1]]);

		if (order)
			return order < 0 ? a->items[at[0]++].selector : b->items[at[1]++].selector;
	}
	if (at[0] < a->count)
		return a->items[at[0]++].selector;
	return at[1] < b->count ? b->items[at[1]++].selector : NULL;
}
