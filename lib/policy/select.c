#include "lib/policy/select.h"

#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/intern.h"
#include "lib/policy/resolve.h"

#define NAME_LABEL "kubernetes.io/metadata.name"

/*
 * A new kind of peer starts here. The compiler and the evaluator go by its traits, and by
 * peer_selects() below. A rule with a kind that has no traits fails closed.
 */
static const unsigned int peer_kinds[KUBE_PEER_UNKNOWN + 1] = {
	[KUBE_PEER_PODS] = PEER_SELECTS_PODS,	       [KUBE_PEER_NETWORK] = PEER_HAS_CIDR,
	[KUBE_PEER_NODES] = PEER_SELECTS_NODES,	       [KUBE_PEER_HOST] = PEER_SELECTS_NODES,
	[KUBE_PEER_REMOTE_NODES] = PEER_SELECTS_NODES, [KUBE_PEER_NOBODY] = PEER_NEEDS_NOTHING,
	[KUBE_PEER_API_SERVER] = PEER_NEEDS_NOTHING,   [KUBE_PEER_SERVICES] = PEER_NEEDS_NOTHING,
	[KUBE_PEER_CIDR_GROUPS] = PEER_NEEDS_NOTHING,  [KUBE_PEER_DOMAINS] = PEER_HAS_NAMES,
};

unsigned int peer_traits(const struct kube_peer *peer)
{
	return peer_kinds[peer->kind];
}

struct ip_owner owner_of_pod(const struct store *store, const char *namespace,
			     const struct kube_pod *pod)
{
	return (struct ip_owner){
		.namespace = namespace,
		.pod = pod,
		.namespace_object = store_namespace(store, namespace),
	};
}

struct ip_owner owner_at(const struct store *store, const struct ip_addr *addr)
{
	const struct kube_pod *pod = store_pod_by_addr(store, addr);
	struct ip_owner owner = {};

	if (pod) {
		owner = owner_of_pod(store, pod->meta.namespace, pod);
		owner.unknown = !owner.namespace_object;
	}
	owner.node = store_node_by_addr(store, addr);
	return owner;
}

bool settings_host_has(const struct policy_settings *settings, const struct ip_addr *addr,
		       const struct ip_owner *owner)
{
	if (owner->node && settings->node_name &&
	    strcmp(owner->node->meta.name, settings->node_name) == 0)
		return true;
	for (size_t i = 0; !owner->namespace && !owner->node && i < settings->host_addr_count;
	     i++) {
		if (addr_equal(&settings->host_addrs[i], addr))
			return true;
	}
	return false;
}

bool owner_is_inside(const struct ip_owner *owner, const struct ip_addr *addr)
{
	return owner->namespace || owner->node || (owner->is_host && !addr_is_link_local(addr));
}

const struct local_pod *local_pod_at(const struct local_pods *pods, const struct ip_addr *addr)
{
	for (size_t i = pods && !addr_is_unset(addr) ? pods->count : 0; i-- > 0;) {
		if (addr_equal(&pods->items[i].addr[addr_family(addr)], addr))
			return &pods->items[i];
	}
	return NULL;
}

static bool namespace_matches(const struct selector *selector, const struct ip_owner *owner)
{
	struct label name = { .value = owner->namespace };

	if (owner->namespace_object)
		return selector_matches(selector, &owner->namespace_object->meta.labels);

	/* Without its object, only the label that repeats its name is certain. */
	name.key = intern_find(NAME_LABEL);
	for (size_t i = 0; owner->unknown && i < selector->count; i++) {
		if (selector->terms[i].key != name.key)
			return false;
	}
	return selector_matches(selector, &(struct labels){ &name, name.key ? 1 : 0 });
}

static bool pod_matches(const struct selector *pods, const struct selector *accounts,
			const struct ip_owner *owner)
{
	const struct kube_pod *pod = owner->pod;

	return selector_matches(pods, pod ? &pod->meta.labels : &(struct labels){}) &&
	       selector_matches_account(accounts, pod ? pod->service_account : NULL);
}

bool pod_selector_matches(const struct pod_selector *selector, const struct ip_owner *owner)
{
	return namespace_matches(&selector->namespaces, owner) &&
	       pod_matches(&selector->pods, &selector->accounts, owner);
}

bool peer_selects_namespace(const struct kube_peer *peer, const char *home,
			    const struct ip_owner *owner)
{
	if (!(peer_traits(peer) & PEER_SELECTS_PODS) || !owner->namespace)
		return false;
	return peer->same_namespace ? owner->namespace == home
				    : namespace_matches(&peer->namespaces, owner);
}

bool peer_selects(const struct kube_peer *peer, const char *home, const struct ip_owner *owner)
{
	switch (peer->kind) {
	case KUBE_PEER_PODS:
		return peer_selects_namespace(peer, home, owner) &&
		       pod_matches(&peer->selector, &peer->accounts, owner);
	case KUBE_PEER_NODES:
	case KUBE_PEER_REMOTE_NODES:
		return owner->node && (peer->kind == KUBE_PEER_NODES || !owner->is_host) &&
		       selector_matches(&peer->selector, &owner->node->meta.labels);
	case KUBE_PEER_HOST:
		return owner->is_host;
	default:
		return false;
	}
}

bool rule_is_unsupported(const struct kube_rule *rule)
{
	for (size_t i = 0; i < rule->peer_count; i++) {
		unsigned int traits = peer_traits(&rule->peers[i]);

		/* A pod that never looks a name up would escape a rule that denies it. */
		if (!traits || (traits & PEER_HAS_NAMES && rule->action != KUBE_ACCEPT))
			return true;
		/* The dataplane finds a rule about queries by the resolver's class. */
		for (size_t j = 0; traits & PEER_HAS_NAMES && j < rule->port_count; j++) {
			if (port_filters_queries(&rule->ports[j]))
				return true;
		}
	}
	return false;
}

bool port_filters_queries(const struct kube_rule_port *port)
{
	for (size_t i = 0; i < port->query_count; i++) {
		if (!port->queries[i].text[strspn(port->queries[i].text, "*")])
			return false;
	}
	return port->query_count;
}

bool rule_denies_host(const struct kube_rule *rule)
{
	bool has_host = !rule->peer_count;

	for (size_t i = 0; i < rule->peer_count; i++)
		has_host |= rule->peers[i].kind == KUBE_PEER_HOST;
	return rule->binds_host && has_host;
}

bool settings_cover(const struct policy_settings *settings, const struct ip_prefix *prefix)
{
	for (size_t i = 0; i < settings->pod_range_count; i++) {
		if (prefix_covers(&settings->pod_ranges[i], prefix))
			return true;
	}
	return false;
}

bool object_asks_audit(const struct kube_object *object)
{
	const char *value = labels_get(&object->annotations, AUDIT_ANNOTATION);

	return value && strcmp(value, "true") == 0;
}

bool namespace_loses_imds(const struct policy_settings *settings, const char *namespace)
{
	for (size_t i = 0; i < settings->imds_exempt_count; i++) {
		if (strcmp(settings->imds_exempt[i], namespace) == 0)
			return false;
	}
	return settings->block_imds;
}

static struct applied_policy apply(const struct kube_policy *policy, size_t index,
				   enum direction direction)
{
	const struct kube_policy_spec *spec = &policy->specs[index];

	if (direction == INGRESS)
		return (struct applied_policy){ policy, spec->ingress, spec->isolates_ingress,
						.spec = index };
	return (struct applied_policy){ policy, spec->egress, spec->isolates_egress,
					.spec = index };
}

static bool spec_applies(const struct kube_policy *policy, size_t index,
			 const struct ip_owner *subject, enum direction direction)
{
	struct applied_policy applied = apply(policy, index, direction);

	if (policy->meta.namespace[0] && policy->meta.namespace != subject->namespace)
		return false;
	return (applied.isolates || applied.rules.count) &&
	       pod_selector_matches(&policy->specs[index].subject, subject);
}

bool policy_applies(const struct kube_policy *policy, const struct ip_owner *subject,
		    enum direction direction)
{
	for (size_t i = 0; i < policy->spec_count; i++) {
		if (spec_applies(policy, i, subject, direction))
			return true;
	}
	return false;
}

bool policy_is_dry_run(const struct policy_settings *settings, const struct kube_policy *policy)
{
	if (settings->audit_cilium && KUBE_BIT(policy->meta.kind) & KUBE_CILIUM_POLICY_KINDS)
		return true;
	return settings->audit_annotations && policy->tier == KUBE_TIER_NAMESPACE &&
	       object_asks_audit(&policy->meta);
}

static void add_specs(const struct kube_policy *policy, const struct ip_owner *subject,
		      enum direction direction, struct applied_policies *out)
{
	for (size_t i = 0; i < policy->spec_count; i++) {
		if (spec_applies(policy, i, subject, direction))
			must_push(out, apply(policy, i, direction));
	}
}

static void add_policies(const struct store *store, const struct policy_snapshot *snapshot,
			 const struct ip_owner *subject, enum direction direction,
			 struct applied_policies *out)
{
	for (size_t i = 0; snapshot && i < snapshot->count; i++)
		add_specs(snapshot->items[i], subject, direction, out);
	for (enum kube_kind kind = 0; !snapshot && kind < KUBE_KIND_COUNT; kind++) {
		if (!(KUBE_BIT(kind) & KUBE_POLICY_KINDS))
			continue;
		for (const struct kube_object *object =
			     store_first_in(store, kind, subject->namespace);
		     object; object = store_next_in(object))
			add_specs(kube_as_policy(object), subject, direction, out);
	}
}

static bool has_deny(const struct kube_rules *rules)
{
	for (size_t i = 0; i < rules->count; i++) {
		if (rules->items[i].action == KUBE_DENY)
			return true;
	}
	return false;
}

/*
 * Marks the dry runs, and returns whether there are any. On a pod that an enforced policy isolates,
 * one that denies nothing would report nothing, so there it is left out.
 */
static bool mark_dry_runs(const struct policy_settings *settings, struct applied_policies *policies)
{
	bool isolated = false, any = false;
	size_t kept = 0;

	for (size_t i = 0; i < policies->count; i++) {
		struct applied_policy *applied = &policies->items[i];

		applied->dry_run = policy_is_dry_run(settings, applied->policy);
		isolated |= applied->isolates && !applied->dry_run;
	}
	for (size_t i = 0; i < policies->count; i++) {
		const struct applied_policy *applied = &policies->items[i];

		if (applied->dry_run && isolated && !has_deny(&applied->rules))
			continue;
		any |= applied->dry_run;
		policies->items[kept++] = *applied;
	}
	policies->count = kept;
	return any;
}

/* The API leaves ties open. Names break them, so that every node decides alike. */
static int applied_compare(const void *left, const void *right)
{
	const struct applied_policy *one = left, *other = right;
	const struct kube_policy *a = one->policy, *b = other->policy;

	if (a->tier != b->tier)
		return ORDER(a->tier, b->tier);
	if (a->priority != b->priority)
		return ORDER(a->priority, b->priority);
	return strcmp(a->meta.name, b->meta.name) ?: ORDER(a->meta.kind, b->meta.kind) ?: ORDER(one->spec, other->spec);
}

enum enforcement policies_select(const struct store *store, const struct policy_settings *settings,
				 const struct ip_owner *subject, enum direction direction,
				 struct applied_policies *out)
{
	const struct kube_namespace *namespace = subject->namespace_object;
	enum enforcement enforcement = ENFORCED;

	add_policies(store, settings->snapshot, subject, direction, out);
	if (settings->audit_all ||
	    (settings->audit_annotations && namespace && object_asks_audit(&namespace->meta)))
		enforcement = AUDITED;
	else if (mark_dry_runs(settings, out))
		enforcement = DRY_RUN;

	for (size_t i = 0; i < out->count; i++) {
		struct applied_policy *applied = &out->items[i];

		applied->has_references = rules_have_references(&applied->rules);
		if (applied->has_references)
			applied->rules = rules_resolve(store, &applied->rules);
	}
	array_sort(out->items, out->count, applied_compare);
	return enforcement;
}

void applied_policies_clear(struct applied_policies *policies)
{
	for (size_t i = 0; i < policies->count; i++) {
		if (policies->items[i].has_references)
			intern_unref(policies->items[i].rules.items);
	}
	free(policies->items);
	*policies = (struct applied_policies){};
}
