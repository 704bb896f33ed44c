#include "lib/policy/rule_set.h"

#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/intern.h"
#include "lib/policy/digest.h"
#include "lib/policy/forwarded.h"

static bool policies_name_port(const struct applied_policies *policies, const char *name)
{
	for (size_t i = 0; i < policies->count; i++) {
		const struct kube_rules *rules = &policies->items[i].rules;

		for (size_t j = 0; j < rules->count; j++) {
			for (size_t k = 0; k < rules->items[j].port_count; k++) {
				if (rules->items[j].ports[k].name == name)
					return true;
			}
		}
	}
	return false;
}

struct rule_set rule_set_select(const struct store *store, const struct policy_settings *settings,
				const struct ip_owner *subject, enum direction direction)
{
	const struct kube_pod *pod = subject->pod;
	struct rule_set set = { .direction = direction };

	set.pods_look_outside = settings->shared_pod_ranges || !settings->pod_range_count;
	set.has_tunnel_clients = direction == INGRESS && !settings->shared_pod_ranges;
	set.enforcement = policies_select(store, settings, subject, direction, &set.policies);
	for (size_t i = 0; direction == INGRESS && pod && i < pod->port_count; i++) {
		if (pod->ports[i].name[0] && policies_name_port(&set.policies, pod->ports[i].name))
			must_push(&set.own_ports, pod->ports[i]);
	}
	return set;
}

/* Names and rules are interned. An edit that leaves this direction alone keeps the set. */
static bool applied_equal(const struct applied_policy *a, const struct applied_policy *b)
{
	const struct kube_object *one = &a->policy->meta, *other = &b->policy->meta;

	return a->rules.items == b->rules.items && a->isolates == b->isolates &&
	       a->dry_run == b->dry_run && a->has_references == b->has_references &&
	       a->policy->tier == b->policy->tier && one->kind == other->kind &&
	       one->namespace == other->namespace && one->name == other->name;
}

bool rule_set_equal(const struct rule_set *a, const struct rule_set *b)
{
	if (a->direction != b->direction || a->enforcement != b->enforcement ||
	    a->policies.count != b->policies.count || a->own_ports.count != b->own_ports.count)
		return false;
	for (size_t i = 0; i < a->policies.count; i++) {
		if (!applied_equal(&a->policies.items[i], &b->policies.items[i]))
			return false;
	}
	for (size_t i = 0; i < a->own_ports.count; i++) {
		const struct kube_pod_port *one = &a->own_ports.items[i];
		const struct kube_pod_port *other = &b->own_ports.items[i];

		if (one->name != other->name || one->port != other->port ||
		    one->protocol != other->protocol)
			return false;
	}
	return true;
}

static struct peer_selector *add_selector(struct rule_set *set, struct hash_index *selectors,
					  const struct kube_rule *rule,
					  struct peer_selector_key key)
{
	struct peer_selector *selector = peer_selector_get(selectors, &key);

	if (rule->action != KUBE_ACCEPT)
		set->restricts = selector->restricts = true;
	must_push(&set->selectors, selector);
	return selector;
}

/* Returns the selector of the rule's peers, or NULL if it names none. */
static struct peer_selector *add_rule_selectors(struct rule_set *set, struct hash_index *selectors,
						const struct kube_rule *rule, const char *home)
{
	struct peer_selector_key key = { .peers = rule->peers, .peer_count = rule->peer_count };
	struct peer_selector *peers = NULL;
	bool selects_pods, outside;

	for (size_t i = 0; i < rule->peer_count; i++) {
		if (rule->peers[i].same_namespace)
			key.name = home;
	}
	if (rule->peer_count)
		peers = add_selector(set, selectors, rule, key);
	selects_pods = peers && peers->has_pods;

	for (size_t i = 0; set->direction == EGRESS && i < rule->port_count; i++) {
		key = (struct peer_selector_key){ .kind = SELECT_NAMED_PORT,
						  .name = rule->ports[i].name };
		if (key.name[0]) {
			add_selector(set, selectors, rule, key);
			selects_pods = true;
		}
	}
	/* The selector of unknown pods gives every pod and node an entry, which the world lacks. */
	outside = peers && peers->has_outside;
	set->selects_pods |= selects_pods || (outside && set->pods_look_outside);
	if (outside || (selects_pods && rule->action != KUBE_ACCEPT))
		add_selector(set, selectors, rule,
			     (struct peer_selector_key){ .kind = SELECT_UNKNOWN_POD });
	return peers;
}

/* The selector of every address outside the cluster, to which Cilium's names are confined. */
static void add_outside_selector(struct rule_set *set, struct hash_index *selectors)
{
	struct kube_rule world = { .action = KUBE_ACCEPT, .peer_count = FAMILY_COUNT };
	struct kube_peer peers[FAMILY_COUNT];

	memset(peers, 0, sizeof(peers));
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		struct ip_addr any = addr_wildcard(family);

		peers[family].kind = KUBE_PEER_NETWORK;
		peers[family].outside = true;
		peers[family].cidr = prefix_make(&any, 0);
	}
	world.peers = must(intern_block(peers, sizeof(peers), NULL, 0));
	set->outside = add_rule_selectors(set, selectors, &world, NULL);
	intern_unref(world.peers);
}

static struct policy_ref ref_to(const struct applied_policy *applied, int rule)
{
	const struct kube_object *object = &applied->policy->meta;

	return (struct policy_ref){ kube_kinds[object->kind].name, object->namespace, object->name,
				    rule };
}

static void add_rules(struct rule_set *set, struct hash_index *selectors,
		      struct decisions *decisions, const struct applied_policy *applied)
{
	for (size_t i = 0; i < applied->rules.count; i++) {
		const struct kube_rule *rule = &applied->rules.items[i];
		struct policy_ref ref = ref_to(applied, kube_rule_index(&applied->rules, i));
		struct set_rule added = { rule, .tier = applied->policy->tier,
					  .action = rule->action, .dry_run = applied->dry_run,
					  .cluster_wide = !ref.namespace[0] };

		if (!rule_is_unsupported(rule)) {
			added.all_traffic = rule->port_count == 0;
			added.peers = add_rule_selectors(set, selectors, rule, ref.namespace);
		} else if (rule->action != KUBE_ACCEPT) {
			added.action = KUBE_DENY;
			added.all_traffic = true;
		} else {
			continue;
		}
		if (rule->peer_count && names_are_outside(rule->peers) && !set->outside)
			add_outside_selector(set, selectors);
		if (set->has_tunnel_clients && added.peers && forwarded_is_world_to(rule))
			set->tells_forwarded |= added.peers->has_nodes || added.peers->has_networks;
		added.decision = decisions_get(decisions, &ref, 1);
		must_push(&set->rules, added);
	}
}

static int pointer_compare(const void *left, const void *right)
{
	return ORDER(*(const uintptr_t *)left, *(const uintptr_t *)right);
}

/* Keeps one reference to each. */
static void sort_selectors(struct rule_set *set, struct hash_index *selectors)
{
	array_sort(set->selectors.items, set->selectors.count, pointer_compare);
	for (size_t i = 1; i < set->selectors.count; i++) {
		if (set->selectors.items[i] == set->selectors.items[i - 1])
			peer_selector_put(selectors, set->selectors.items[i]);
	}
	array_sort_unique(set->selectors.items, set->selectors.count, pointer_compare);
}

static uint64_t digest_rule(uint64_t digest, const struct set_rule *rule)
{
	digest = digest_number(digest, rule->peers ? rule->peers->digest : 0);
	digest = digest_number(digest_number(digest, rule->tier), rule->action);
	digest = digest_number(digest, rule->rule->binds_host << 2 | rule->dry_run << 1 |
					       rule->all_traffic);
	digest = digest_number(digest, rule->decision);
	digest = digest_number(digest, rule->rule->port_count);
	for (size_t i = 0; i < rule->rule->port_count; i++) {
		const struct kube_rule_port *port = &rule->rule->ports[i];

		digest = digest_number(digest_text(digest, port->name), port->last);
		digest = digest_number(digest, PORT_MATCH(port->protocol, port->first));
	}
	return digest;
}

static uint64_t digest_set(const struct rule_set *set)
{
	uint64_t digest = digest_number(
		DIGEST_START, set->tells_forwarded << 16 | set->direction << 8 | set->enforcement);

	digest = digest_number(digest, (uint64_t)set->trial_isolation << 32 | set->isolation);
	for (size_t i = 0; i < set->rules.count; i++)
		digest = digest_rule(digest, &set->rules.items[i]);
	for (size_t i = 0; i < set->own_ports.count; i++) {
		const struct kube_pod_port *port = &set->own_ports.items[i];

		digest = digest_number(digest_text(digest, port->name),
				       PORT_MATCH(port->protocol, port->port));
	}
	return digest;
}

/* Names each policy that isolates the pod once. Returns 0 if there is none. */
static uint32_t name_isolation(const struct rule_set *set, struct decisions *decisions,
			       bool with_dry_runs)
{
	ARRAY(, struct policy_ref) isolating = {};
	const struct kube_policy *last = NULL;
	uint32_t decision = 0;

	for (size_t i = 0; i < set->policies.count; i++) {
		const struct applied_policy *applied = &set->policies.items[i];

		if (!applied->isolates || (applied->dry_run && !with_dry_runs) ||
		    applied->policy == last)
			continue;
		must_push(&isolating, ref_to(applied, POLICY_NO_RULE));
		last = applied->policy;
	}
	if (isolating.count)
		decision = decisions_get(decisions, isolating.items, isolating.count);
	free(isolating.items);
	return decision;
}

void rule_set_build(struct rule_set *set, struct hash_index *selectors, struct decisions *decisions)
{
	for (size_t i = 0; i < set->policies.count; i++) {
		const struct applied_policy *applied = &set->policies.items[i];

		kube_object_ref(&applied->policy->meta);
		add_rules(set, selectors, decisions, applied);
		set->has_references |= applied->has_references;
	}
	set->isolation = name_isolation(set, decisions, false);
	if (set->enforcement == DRY_RUN)
		set->trial_isolation = name_isolation(set, decisions, true);
	sort_selectors(set, selectors);
	set->digest = digest_set(set);
	set->built = true;
}

void rule_set_clear(struct rule_set *set, struct hash_index *selectors, struct decisions *decisions)
{
	for (size_t i = 0; i < set->rules.count; i++)
		decisions_put(decisions, set->rules.items[i].decision);
	decisions_put(decisions, set->isolation);
	decisions_put(decisions, set->trial_isolation);
	for (size_t i = 0; i < set->selectors.count; i++)
		peer_selector_put(selectors, set->selectors.items[i]);
	for (size_t i = 0; set->built && i < set->policies.count; i++)
		kube_object_unref(&set->policies.items[i].policy->meta);
	applied_policies_clear(&set->policies);
	free(set->own_ports.items);
	free(set->rules.items);
	free(set->selectors.items);
}

bool rule_set_uses(const struct rule_set *set, const struct peer_selector *selector)
{
	return set->selectors.count &&
	       bsearch(&selector, set->selectors.items, set->selectors.count, sizeof(selector),
		       pointer_compare);
}

bool rule_set_tells_apart(const struct rule_set *set, const struct matches *a,
			  const struct matches *b)
{
	const struct peer_selector *selector;
	size_t at[2] = {};

	while ((selector = matches_next_difference(a, b, at))) {
		if (rule_set_uses(set, selector))
			return true;
	}
	return false;
}
