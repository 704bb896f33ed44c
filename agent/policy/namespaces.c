/*
 * An index between atoms and the namespaces that have pods, whether or not their objects have
 * arrived. Most rules concern a few namespaces, so a new atom visits only their pods, and a pod is
 * asked only the atoms that concern its own.
 */
#include "agent/policy/state.h"
#include "lib/base/intern.h"

static struct namespace_entry *entry_find(const struct policies *policies, const char *name)
{
	struct namespace_entry *entry;

	HASH_FIND_PTR(policies->namespaces, &name, entry);
	return entry;
}

static void entry_free(struct policies *policies, struct namespace_entry *entry)
{
	HASH_DEL(policies->namespaces, entry);
	intern_unref(entry->name);
	free(entry->atoms.items);
	free(entry);
}

void namespace_note_pods(struct policies *policies, const char *name)
{
	struct namespace_entry *entry = entry_find(policies, name);
	bool has_pods = store_first_in(policies->store, KUBE_POD, name);

	if (entry && !has_pods)
		entry_free(policies, entry);
	if (entry || !has_pods)
		return;
	entry = must(calloc(1, sizeof(*entry)));
	entry->name = intern_ref(name);
	entry->object = store_namespace(policies->store, name);
	HASH_ADD_PTR(policies->namespaces, name, entry);
}

void namespace_note_object(struct policies *policies, const char *name)
{
	struct namespace_entry *entry = entry_find(policies, name);

	if (!entry)
		return;
	entry->object = store_namespace(policies->store, name);
	entry->atoms_version = 0;
}

void namespaces_clear(struct policies *policies)
{
	while (policies->namespaces)
		entry_free(policies, policies->namespaces);
}

bool atom_concerns(const struct atom *atom, const struct namespace_entry *entry)
{
	struct party party = { .namespace = entry->name, .namespace_object = entry->object };

	for (size_t i = 0; atom->has_pods && i < atom->key.peer_count; i++) {
		if (peer_selects_namespace(&atom->key.peers[i], atom->key.name, &party))
			return true;
	}
	return atom->key.kind == ATOM_PORT || atom->key.kind == ATOM_UNKNOWN;
}

const struct atoms *atoms_for(struct policies *policies, const struct party *party)
{
	struct namespace_entry *entry = party->node ? NULL : entry_find(policies, party->namespace);

	if (!entry)
		entry = &policies->any_namespace;
	if (entry->atoms_version == policies->atoms_version)
		return &entry->atoms;

	entry->atoms_version = policies->atoms_version;
	entry->atoms.count = 0;
	for (struct atom *atom = policies->atoms; atom; atom = atom->hh.next) {
		if (atom->users && (!entry->name || atom_concerns(atom, entry)))
			vector_push(&entry->atoms, atom);
	}
	return &entry->atoms;
}
