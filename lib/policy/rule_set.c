/* Rule sets: the policies of a pod in one direction. Pods with the same ones share a set. */
#include "lib/policy/digest.h"
#include "agent/policy/state.h"
#include "lib/base/intern.h"

static int pointer_compare(const void *left, const void *right)
{
	return ORDER(*(const uintptr_t *)left, *(const uintptr_t *)right);
}

bool set_asks(const struct rule_set *set, const struct atom *atom)
{
	return set->atoms.count &&
	       bsearch(&atom, set->atoms.items, set->atoms.count, sizeof(atom), pointer_compare);
}

struct rule_set *set_by_id(const struct policies *policies, uint32_t id)
{
	struct rule_set *set;

	HASH_FIND(by_id, policies->sets_by_id, &id, sizeof(id), set);
	return set;
}

static bool sources_name_port(const struct sources *sources, const char *name)
{
	for (size_t i = 0; i < sources->count; i++) {
		const struct kube_rules *rules = &sources->items[i].rules;

		for (size_t j = 0; j < rules->count; j++) {
			for (size_t k = 0; k < rules->items[j].port_count; k++) {
				if (rules->items[j].ports[k].name == name)
					return true;
			}
		}
	}
	return false;
}

/* The parts are a heading, the sources, and then the pod's own ports that they name. */
static void list_parts(const struct sources *sources, const struct party *subject,
		       enum direction direction, enum enforcement enforcement,
		       struct set_parts *parts)
{
	vector_push(parts, { .detail = (uint64_t)direction << 8 | enforcement });
	for (size_t i = 0; i < sources->count; i++) {
		const struct source *source = &sources->items[i];

		vector_push(parts, { { source->object->namespace, source->object->name,
				       source->rules.items },
				     source->layer });
	}
	for (size_t i = 0; direction == INGRESS && subject->pod && i < subject->pod->port_count;
	     i++) {
		const struct kube_pod_port *port = &subject->pod->ports[i];

		if (port->name[0] && sources_name_port(sources, port->name))
			vector_push(parts,
				    { { port->name }, PORT_ANSWER(port->protocol, port->port) });
	}
}

static struct atom *add_atom(struct policies *policies, struct rule_set *set,
			     const struct atom_key *key)
{
	struct atom *atom = atom_get(policies, key);

	vector_push(&set->atoms, atom);
	return atom;
}

/* Keeps one reference to each atom. */
static void sort_atoms(struct policies *policies, struct rule_set *set)
{
	vector_sort(&set->atoms, pointer_compare);
	for (size_t i = 1; i < set->atoms.count; i++) {
		if (set->atoms.items[i] == set->atoms.items[i - 1])
			atom_put(policies, set->atoms.items[i]);
	}
	vector_sort_unique(&set->atoms, pointer_compare);
}

static void add_rule_atoms(struct policies *policies, struct rule_set *set,
			   const struct source *source, struct set_rule *added)
{
	const struct kube_rule *rule = added->rule;
	struct atom_key key = { rule->peers, NULL, rule->peer_count, ATOM_PEERS };
	bool asks_about_pods = false;

	for (size_t i = 0; i < rule->peer_count; i++) {
		if (rule->peers[i].same_namespace)
			key.name = source->object->namespace;
	}
	if (rule->peer_count) {
		added->peers = add_atom(policies, set, &key);
		asks_about_pods = added->peers->has_pods;
	}
	for (size_t i = 0; set->direction == EGRESS && i < rule->port_count; i++) {
		if (!rule->ports[i].name[0])
			continue;
		add_atom(policies, set,
			 &(struct atom_key){ .kind = ATOM_PORT, .name = rule->ports[i].name });
		asks_about_pods = true;
	}
	set->asks_about_pods |= asks_about_pods;
	if (asks_about_pods && rule->action != KUBE_ACCEPT)
		add_atom(policies, set, &policies->unknown->key);
}

static struct policy_ref source_ref(const struct source *source, int rule)
{
	const struct kube_object *object = source->object;

	return (struct policy_ref){ kube_kinds[object->kind].name, object->namespace, object->name,
				    rule };
}

static void add_rules(struct policies *policies, struct rule_set *set, const struct source *source)
{
	for (size_t i = 0; i < source->rules.count; i++) {
		const struct kube_rule *rule = &source->rules.items[i];
		struct policy_ref ref = source_ref(source, (int)i);
		struct set_rule added = { .rule = rule,
					  .layer = source->layer,
					  .action = rule->action };

		if (!rule_is_unsupported(rule)) {
			added.all_traffic = rule->port_count == 0;
			add_rule_atoms(policies, set, source, &added);
		} else if (rule->action != KUBE_ACCEPT) {
			added.action = KUBE_DENY;
			added.all_traffic = true;
		} else {
			continue;
		}
		added.decision = decisions_get(&policies->decisions, &ref, 1);
		vector_push(&set->rules, added);
	}
}

static void add_sources(struct policies *policies, struct rule_set *set,
			const struct sources *sources)
{
	VECTOR(, struct policy_ref) isolating = {};

	for (size_t i = 0; i < sources->count; i++) {
		const struct source *source = &sources->items[i];

		kube_object_ref(source->object);
		vector_push(&set->sources, *source);
		add_rules(policies, set, source);
		if (source->layer == LAYER_NAMESPACE)
			vector_push(&isolating, source_ref(source, POLICY_NO_RULE));
	}
	if (isolating.count)
		set->isolation =
			decisions_get(&policies->decisions, isolating.items, isolating.count);
	free(isolating.items);
	sort_atoms(policies, set);
}

static uint64_t digest_rule(uint64_t digest, const struct set_rule *rule)
{
	digest = digest_number(digest, rule->peers ? rule->peers->digest : 0);
	digest = digest_number(digest_number(digest, rule->layer), rule->action);
	digest = digest_number(digest_number(digest, rule->all_traffic), rule->decision);
	digest = digest_number(digest, rule->rule->port_count);
	for (size_t i = 0; i < rule->rule->port_count; i++) {
		const struct kube_rule_port *port = &rule->rule->ports[i];

		digest = digest_number(digest_text(digest, port->name), port->last);
		digest = digest_number(digest, PORT_ANSWER(port->protocol, port->first));
	}
	return digest;
}

/* Covers all that cell_compile() reads, so an earlier agent's cells under this id are its own. */
static uint32_t choose_id(const struct policies *policies, const struct rule_set *set)
{
	uint64_t digest = digest_number(DIGEST_START, set->parts.items[0].detail);

	digest = digest_number(digest, set->isolation);
	for (size_t i = 0; i < set->rules.count; i++)
		digest = digest_rule(digest, &set->rules.items[i]);
	for (size_t i = 0; i < set->own_ports.count; i++) {
		const struct kube_pod_port *port = &set->own_ports.items[i];

		digest = digest_number(digest_text(digest, port->name),
				       PORT_ANSWER(port->protocol, port->port));
	}
	while ((uint32_t)digest == RULE_SET_NONE || set_by_id(policies, (uint32_t)digest))
		digest = digest_number(digest, 0);
	return (uint32_t)digest;
}

struct rule_set *set_for(struct policies *policies, const struct party *subject,
			 enum direction direction)
{
	struct sources *sources = &policies->sources;
	enum enforcement enforcement =
		sources_select(policies->store, &policies->settings, subject, direction, sources);
	struct set_parts parts = {};
	struct rule_set *set;

	if (!sources->count)
		return NULL;
	list_parts(sources, subject, direction, enforcement, &parts);
	HASH_FIND(hh, policies->sets, parts.items, parts.count * sizeof(*parts.items), set);
	if (set) {
		free(parts.items);
		return set;
	}

	set = must(calloc(1, sizeof(*set)));
	set->parts = parts;
	set->direction = direction;
	set->enforcement = enforcement;
	add_sources(policies, set, sources);
	for (size_t i = 1 + sources->count; i < parts.count; i++)
		vector_push(&set->own_ports, { .name = parts.items[i].what[0],
					       .protocol = parts.items[i].detail >> 16,
					       .port = parts.items[i].detail });
	set->id = choose_id(policies, set);
	HASH_ADD_KEYPTR(hh, policies->sets, parts.items, parts.count * sizeof(*parts.items), set);
	HASH_ADD(by_id, policies->sets_by_id, id, sizeof(set->id), set);
	return set;
}

static bool id_is_taken(const struct policies *policies, uint32_t id)
{
	for (size_t i = 0; i < policies->old_rules.count; i++) {
		if (policies->old_rules.items[i].key.set == id)
			return true;
	}
	return id == RULE_SET_NONE || set_by_id(policies, id);
}

uint32_t set_spare_id(const struct policies *policies, uint32_t original)
{
	uint64_t digest = digest_number(digest_text(DIGEST_START, "copy"), original);

	while (id_is_taken(policies, (uint32_t)digest))
		digest = digest_number(digest, 0);
	return (uint32_t)digest;
}

struct rule_set *set_new_bare(struct policies *policies, uint32_t id)
{
	struct rule_set *set = must(calloc(1, sizeof(*set)));

	set->id = id;
	HASH_ADD(by_id, policies->sets_by_id, id, sizeof(set->id), set);
	return set;
}

struct rule_set *set_inherit(struct policies *policies, uint32_t id)
{
	struct rule_set *set = set_new_bare(policies, id);

	set->inherited = true;
	add_atom(policies, set, &policies->inherited->key);
	for (size_t i = 0; i < policies->old_rules.count; i++) {
		if (policies->old_rules.items[i].key.set == id)
			vector_push(&set->old_cells, policies->old_rules.items[i]);
	}
	return set;
}

void set_free(struct policies *policies, struct rule_set *set)
{
	if (set->parts.count)
		HASH_DELETE(hh, policies->sets, set);
	HASH_DELETE(by_id, policies->sets_by_id, set);
	for (size_t i = 0; i < set->rules.count; i++)
		decisions_put(&policies->decisions, set->rules.items[i].decision);
	decisions_put(&policies->decisions, set->isolation);
	for (size_t i = 0; i < set->atoms.count; i++)
		atom_put(policies, set->atoms.items[i]);
	for (size_t i = 0; i < set->sources.count; i++)
		kube_object_unref(set->sources.items[i].object);
	free(set->parts.items);
	free(set->sources.items);
	free(set->rules.items);
	free(set->atoms.items);
	free(set->own_ports.items);
	free(set->old_cells.items);
	free(set);
}

void sets_free_inactive(struct policies *policies)
{
	struct rule_set *set, *next;

	HASH_ITER(hh, policies->sets, set, next) {
		if (!set->active)
			set_free(policies, set);
	}
}
