/*
 * Gives addresses and regions their classes. An address has an entry, and a record here, only while
 * its region's class will not do: labels that no rule of this node reads cost nothing.
 */
#include <assert.h>
#include <string.h>

#include "agent/policy/state.h"
#include "lib/base/addr.h"

static struct holder **queue_of(struct policies *policies, enum holder_queue queue)
{
	return queue == QUEUE_DIRTY ? &policies->dirty : &policies->stuck;
}

/* Regions go first, because an address that loses its entry falls back on one. */
static void holder_queue(struct policies *policies, struct holder *holder, enum holder_queue queue)
{
	struct holder **from = queue_of(policies, holder->queue), **to = queue_of(policies, queue);

	if (holder->queue == queue)
		return;
	if (holder->queue != QUEUE_NONE)
		DL_DELETE(*from, holder);
	holder->queue = queue;
	if (queue != QUEUE_NONE && holder->claims)
		DL_PREPEND(*to, holder);
	else if (queue != QUEUE_NONE)
		DL_APPEND(*to, holder);
}

void holder_touch(struct policies *policies, struct holder *holder)
{
	holder_queue(policies, holder, QUEUE_DIRTY);
}

void holders_touch_stuck(struct policies *policies)
{
	while (policies->stuck)
		holder_touch(policies, policies->stuck);
}

struct holder *address_find(const struct policies *policies, const struct ip_addr *addr)
{
	struct holder *holder;

	HASH_FIND(hh, policies->addresses, addr, sizeof(*addr), holder);
	return holder;
}

struct holder *address_touch(struct policies *policies, const struct ip_addr *addr)
{
	struct holder *holder = address_find(policies, addr);

	if (!holder) {
		holder = must(calloc(1, sizeof(*holder)));
		holder->prefix = prefix_of_addr(addr);
		HASH_ADD(hh, policies->addresses, prefix.addr, sizeof(*addr), holder);
	}
	holder_touch(policies, holder);
	return holder;
}

struct holder *region_touch(struct policies *policies, const struct ip_prefix *prefix)
{
	struct holder *holder;

	HASH_FIND(hh, policies->regions, prefix, sizeof(*prefix), holder);
	if (!holder) {
		holder = must(calloc(1, sizeof(*holder)));
		holder->prefix = *prefix;
		holder->claims = must(calloc(1, sizeof(*holder->claims)));
		HASH_ADD(hh, policies->regions, prefix, sizeof(*prefix), holder);
		policies->regions_of_length[prefix->bits]++;
	}
	holder_touch(policies, holder);
	return holder;
}

static void holder_free(struct policies *policies, struct holder *holder)
{
	struct holder **table = holder->claims ? &policies->regions : &policies->addresses;

	holder_queue(policies, holder, QUEUE_NONE);
	assert(*table);
	HASH_DEL(*table, holder);
	if (holder->claims) {
		policies->regions_of_length[holder->prefix.bits]--;
		free(holder->claims->items);
		free(holder->claims);
	}
	free(holder);
}

void holders_clear(struct policies *policies)
{
	while (policies->addresses)
		holder_free(policies, policies->addresses);
	while (policies->regions)
		holder_free(policies, policies->regions);
}

static void party_answer(struct policies *policies, const struct party *party)
{
	const struct atoms *atoms = atoms_for(policies, party);

	for (size_t asked = 0; asked < atoms->count; asked++) {
		struct atom *atom = atoms->items[asked];

		if (atom_selects(atom, party) || (atom == policies->unknown && party->unknown))
			vector_push(&policies->answers, { .atom = atom });
		if (atom->key.kind != ATOM_PORT || !party->pod)
			continue;
		for (size_t i = 0; i < party->pod->port_count; i++) {
			const struct kube_pod_port *port = &party->pod->ports[i];

			if (port->name == atom->key.name)
				vector_push(&policies->answers,
					    { atom, PORT_ANSWER(port->protocol, port->port) });
		}
	}
}

bool holder_answer(struct policies *policies, const struct holder *holder)
{
	bool needed = holder->previous || (holder->has_old_class && policies->inherited->users);
	bool anonymous = true;

	policies->answers.count = 0;
	if (holder->claims) {
		needed |= holder->claims->count > 0;
	} else {
		struct party party = holder->member
					     ? member_party(policies, holder->member)
					     : party_at(policies->store, &holder->prefix.addr);

		anonymous = !party.namespace && !party.node;
		if (!anonymous)
			party_answer(policies, &party);
		needed |= policies->answers.count || (!anonymous && policies->unknown->users);
	}
	if (!needed)
		return false;
	regions_answer(policies, holder, anonymous);
	if (holder->previous)
		vector_push(&policies->answers, { policies->previous, holder->previous->id });
	vector_sort_unique(&policies->answers, answer_compare);
	return true;
}

/* One write. A NULL class removes the entry. */
static int holder_move(struct policies *policies, struct holder *holder, struct peer_class *class)
{
	const struct policy_tables *tables = &policies->tables;
	enum table table = holder->claims ? TABLE_PREFIXES : TABLE_PEERS;
	const void *key = holder->claims ? (const void *)&holder->prefix : &holder->prefix.addr;
	int error = 0;

	if (class == holder->class && !holder->has_old_entry)
		return 0;
	if (!class || !holder->has_old_entry || class->id != holder->old_class) {
		error = class ? tables->put(tables->self, table, key, class->id)
			      : tables->remove(tables->self, table, key);
		if (error)
			return tables_refused(policies, table, error);
		policies->changed = true;
	}

	if (class)
		class->users++;
	if (holder->class) {
		holder->class->users--;
		holder->class->idle_epoch = policies->epoch;
	}
	holder->class = class;
	if (holder->has_old_entry) {
		policies->old_entry_count--;
		policies->old_entry_epoch = policies->epoch;
	}
	holder->has_old_entry = false;
	return 0;
}

static size_t skip_unless(const struct answer *answers, size_t count, size_t at, bool only_fresh)
{
	while (at < count && !(only_fresh ? answers[at].atom->fresh : answers[at].atom->users > 0))
		at++;
	return at;
}

/* Whether a holder's class agrees with policies->answers about the active, or the fresh, atoms. */
static bool class_agrees(const struct policies *policies, const struct peer_class *class,
			 bool only_fresh)
{
	const struct answers *wanted = &policies->answers;

	for (size_t i = 0, j = 0;; i++, j++) {
		i = skip_unless(class->answers, class->count, i, only_fresh);
		j = skip_unless(wanted->items, wanted->count, j, only_fresh);
		if (i == class->count || j == wanted->count)
			return i == class->count && j == wanted->count;
		if (answer_compare(&class->answers[i], &wanted->items[j]) != 0)
			return false;
	}
}

/* Whether a set that asks the fresh atoms would misjudge a holder that could not move. */
static bool blocks_fresh(const struct policies *policies, const struct holder *holder)
{
	if (holder->class == policies->quarantine)
		return false;
	if (holder->class)
		return !class_agrees(policies, holder->class, true);
	return holder->claims || holder->has_old_entry || policies->unknown->fresh ||
	       !class_agrees(policies, policies->any, true);
}

static int holder_settle(struct policies *policies, struct holder *holder, enum settle_mode mode)
{
	struct peer_class *class = NULL;
	int error = 0;

	if (holder_answer(policies, holder))
		error = class_for(policies, &policies->answers, &class);
	if (!error)
		error = holder_move(policies, holder, class);
	if (!error) {
		holder_queue(policies, holder, QUEUE_NONE);
		if (!class && !holder->member)
			holder_free(policies, holder);
		return 0;
	}

	policies->peer_failure = policies->failure;
	holder_queue(policies, holder, QUEUE_STUCK);
	if (mode == SETTLE_FRESH && blocks_fresh(policies, holder))
		return error;
	if (mode == SETTLE_LAST_RESORT &&
	    !(holder->class && class_agrees(policies, holder->class, false)))
		holder_move(policies, holder, policies->quarantine);
	return 0;
}

int holders_settle(struct policies *policies, enum settle_mode mode)
{
	int error = 0;

	while (policies->dirty && !error)
		error = holder_settle(policies, policies->dirty, mode);
	return error;
}
