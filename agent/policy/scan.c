/* Brings rule sets into force and out of it, and finds the addresses that this concerns. */
#include "agent/policy/state.h"
#include "lib/base/addr.h"

/* Beyond this many peers in a rule, testing each holder against them costs more than asking it. */
#define FEW_PEERS 32

static bool pod_has_port(const struct kube_pod *pod, const char *name)
{
	for (size_t i = 0; i < pod->port_count; i++) {
		if (pod->ports[i].name == name)
			return true;
	}
	return false;
}

static bool may_answer(const struct atom *atom, const struct party *party)
{
	if (atom->key.kind == ATOM_PORT)
		return party->pod && pod_has_port(party->pod, atom->key.name);
	return atom->key.kind == ATOM_UNKNOWN || atom_selects(atom, party);
}

static void touch_pods_in(struct policies *policies, const struct atom *atom,
			  const struct namespace_entry *entry)
{
	struct party party = { .namespace = entry->name, .namespace_object = entry->object };

	for (const struct kube_object *object =
		     store_first_in(policies->store, KUBE_POD, entry->name);
	     object; object = store_next_in(object)) {
		party.pod = kube_as_pod(object);
		if (may_answer(atom, &party))
			addresses_touch(policies, party.pod->ip);
	}
}

static void touch_pods(struct policies *policies, const struct atom *atom)
{
	for (const struct namespace_entry *entry = policies->namespaces; entry;
	     entry = entry->hh.next) {
		if (atom_concerns(atom, entry))
			touch_pods_in(policies, atom, entry);
	}
	for (struct policy_member *member = policies->members; member; member = member->next) {
		struct party party = member_party(policies, member);

		if (may_answer(atom, &party))
			addresses_touch(policies, member->sandbox.addr);
	}
}

static void touch_nodes(struct policies *policies)
{
	for (const struct kube_object *object = store_first(policies->store, KUBE_NODE); object;
	     object = store_next(object)) {
		const struct kube_node *node = kube_as_node(object);

		for (size_t i = 0; i < node->address_count; i++)
			address_touch(policies, &node->addresses[i].addr);
	}
}

static bool may_cover(const struct atom *atom, const struct ip_prefix *prefix)
{
	if (atom->key.kind != ATOM_PEERS || atom->key.peer_count > FEW_PEERS)
		return true;
	for (size_t i = 0; i < atom->key.peer_count; i++) {
		const struct kube_peer *peer = &atom->key.peers[i];

		if (peer->kind == KUBE_PEER_NETWORK && prefix_covers(&peer->cidr, prefix))
			return true;
	}
	return false;
}

void holders_touch_covered(struct policies *policies, const struct atom *atom)
{
	struct holder *tables[] = { policies->regions, policies->addresses };

	for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
		for (struct holder *holder = tables[i]; holder; holder = holder->hh.next) {
			if (may_cover(atom, &holder->prefix))
				holder_touch(policies, holder);
		}
	}
}

static void atom_start(struct policies *policies, struct atom *atom)
{
	bool everyone = atom == policies->unknown;

	atom->fresh = true;
	policies->atoms_version++;
	regions_claim(policies, atom);
	/* Before the first pass, every holder is queued already. */
	if (policies->started && (atom->has_networks || everyone))
		holders_touch_covered(policies, atom);
	if (atom->has_pods || atom->key.kind == ATOM_PORT || everyone)
		touch_pods(policies, atom);
	if (atom->has_nodes || everyone)
		touch_nodes(policies);
}

void set_ask(struct policies *policies, const struct rule_set *set)
{
	for (size_t i = 0; i < set->atoms.count; i++) {
		if (set->atoms.items[i]->users++ == 0)
			atom_start(policies, set->atoms.items[i]);
	}
}

static bool class_is_too_fine(const struct peer_class *class)
{
	for (size_t i = 0; class && i < class->count; i++) {
		if (!class->answers[i].atom->users)
			return true;
	}
	return false;
}

static void set_stop_asking(struct policies *policies, const struct rule_set *set)
{
	struct holder *tables[] = { policies->regions, policies->addresses };
	bool any = false, everyone = false;

	for (size_t i = 0; i < set->atoms.count; i++) {
		struct atom *atom = set->atoms.items[i];

		if (--atom->users)
			continue;
		any = true;
		policies->atoms_version++;
		everyone |= atom == policies->unknown || atom == policies->inherited;
		if (atom->has_networks || atom == policies->unknown)
			regions_unclaim(policies, atom);
	}
	for (size_t i = 0; any && i < ARRAY_SIZE(tables); i++) {
		for (struct holder *holder = tables[i]; holder; holder = holder->hh.next) {
			if (everyone || holder->queue == QUEUE_STUCK ||
			    class_is_too_fine(holder->class))
				holder_touch(policies, holder);
		}
	}
}

int set_activate(struct policies *policies, struct rule_set *set)
{
	int error = 0;

	if (set->active || set->failure.error)
		return set->failure.error;

	set_ask(policies, set);
	if (policies->dirty) {
		holders_touch_stuck(policies);
		error = holders_settle(policies, SETTLE_FRESH);
	}
	for (size_t i = 0; i < set->atoms.count; i++)
		set->atoms.items[i]->fresh = false;
	if (!error)
		error = set_write(policies, set);
	if (!error) {
		set->active = true;
		set->idle_epoch = policies->epoch;
		return 0;
	}

	set->failure = policies->failure;
	set_stop_asking(policies, set);
	holders_settle(policies, SETTLE_TRY);
	return error;
}

bool garbage_exists(const struct policies *policies)
{
	for (const struct rule_set *set = policies->sets_by_id; set; set = set->by_id.next) {
		if (set->active && !set->users)
			return true;
	}
	for (const struct peer_class *class = policies->classes; class; class = class->hh.next) {
		if (!class->users)
			return true;
	}
	return takeover_can_sweep(policies);
}

void garbage_collect(struct policies *policies)
{
	struct peer_class *class, *next_class;
	struct rule_set *set, *next_set;

	HASH_ITER(by_id, policies->sets_by_id, set, next_set) {
		if (!set->active || set->users || set->idle_epoch >= policies->epoch)
			continue;
		set_erase(policies, set);
		if (set->original)
			bridge_release(policies, set);
		set_stop_asking(policies, set);
		set_free(policies, set);
	}
	HASH_ITER(hh, policies->classes, class, next_class) {
		if (class->users || class->idle_epoch >= policies->epoch)
			continue;
		class_erase(policies, class);
		class_free(policies, class);
	}
	if (takeover_can_sweep(policies) && policies->old_entry_epoch < policies->epoch &&
	    rules_read(policies) == 0) {
		rules_sweep(policies);
		policies->changed = true;
	}
	holders_settle(policies, SETTLE_TRY);
}
