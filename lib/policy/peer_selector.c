/* Atoms: the questions that rules ask about peers. Rules that ask the same one share it. */
#include "lib/policy/digest.h"
#include "agent/policy/state.h"
#include "lib/base/intern.h"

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
	digest = digest_number(digest_number(digest, peer->kind), peer->same_namespace);
	digest = digest_selector(digest_selector(digest, &peer->namespaces), &peer->selector);
	digest = digest_number(digest_prefix(digest, &peer->cidr), peer->except_count);
	for (size_t i = 0; i < peer->except_count; i++)
		digest = digest_prefix(digest, &peer->except[i]);
	return digest;
}

static struct atom *atom_new(struct policies *policies, const struct atom_key *key)
{
	struct atom *atom = must(calloc(1, sizeof(*atom)));

	atom->key = *key;
	intern_ref(key->peers);
	intern_ref(key->name);
	atom->digest = digest_text(digest_number(DIGEST_START, key->kind), key->name ?: "");
	for (size_t i = 0; i < key->peer_count; i++) {
		atom->digest = digest_peer(atom->digest, &key->peers[i]);
		atom->has_pods |= key->peers[i].kind == KUBE_PEER_PODS;
		atom->has_nodes |= key->peers[i].kind == KUBE_PEER_NODES;
		atom->has_networks |= key->peers[i].kind == KUBE_PEER_NETWORK;
	}
	HASH_ADD(hh, policies->atoms, key, sizeof(atom->key), atom);
	return atom;
}

struct atom *atom_get(struct policies *policies, const struct atom_key *key)
{
	struct atom *atom;

	HASH_FIND(hh, policies->atoms, key, sizeof(*key), atom);
	if (!atom)
		atom = atom_new(policies, key);
	atom->references++;
	return atom;
}

void atom_put(struct policies *policies, struct atom *atom)
{
	if (--atom->references)
		return;
	HASH_DEL(policies->atoms, atom);
	intern_unref(atom->key.peers);
	intern_unref(atom->key.name);
	free(atom);
}

bool atom_selects(const struct atom *atom, const struct party *party)
{
	if (!(atom->has_pods && party->namespace) && !(atom->has_nodes && party->node))
		return false;
	for (size_t i = 0; i < atom->key.peer_count; i++) {
		if (peer_selects(&atom->key.peers[i], atom->key.name, party))
			return true;
	}
	return false;
}

/* By digest first, so that a class's id does not depend on where its atoms were allocated. */
static int atom_compare(const struct atom *a, const struct atom *b)
{
	return ORDER(a->digest, b->digest) ?: ORDER((uintptr_t)a, (uintptr_t)b);
}

int answer_compare(const void *left, const void *right)
{
	const struct answer *a = left, *b = right;

	return atom_compare(a->atom, b->atom) ?: ORDER(a->value, b->value);
}

static int answer_find(const void *atom, const void *answer)
{
	return atom_compare(atom, ((const struct answer *)answer)->atom);
}

bool answers_include(const struct answer *answers, size_t count, const struct atom *atom)
{
	return count && bsearch(atom, answers, count, sizeof(*answers), answer_find);
}
