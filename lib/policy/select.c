#include "lib/policy/select.h"

#include <string.h>

#include "lib/base/addr.h"
#include "lib/base/intern.h"

#define NAME_LABEL "kubernetes.io/metadata.name"

struct party party_of_pod(const struct store *store, const char *namespace,
			  const struct kube_pod *pod)
{
	return (struct party){
		.namespace = namespace,
		.pod = pod,
		.namespace_object = store_namespace(store, namespace),
	};
}

struct party party_at(const struct store *store, const struct ip_addr *addr)
{
	const struct kube_pod *pod = store_pod_by_addr(store, addr);
	struct party party = {};

	if (pod) {
		party = party_of_pod(store, pod->meta.namespace, pod);
		party.unknown = !party.namespace_object;
	}
	party.node = store_node_by_addr(store, addr);
	return party;
}

const struct local_pod *local_pod_at(const struct local_pods *pods, const struct ip_addr *addr)
{
	for (size_t i = pods && !addr_is_unset(addr) ? pods->count : 0; i-- > 0;) {
		if (addr_equal(&pods->items[i].addr[addr_family(addr)], addr))
			return &pods->items[i];
	}
	return NULL;
}

static bool namespace_matches(const struct selector *selector, const struct party *party)
{
	struct label name = { .value = party->namespace };

	if (party->namespace_object)
		return selector_matches(selector, &party->namespace_object->meta.labels);

	name.key = intern_find(NAME_LABEL);
	for (size_t i = 0; party->unknown && i < selector->count; i++) {
		if (selector->terms[i].key != name.key)
			return false;
	}
	return selector_matches(selector, &(struct labels){ &name, name.key ? 1 : 0 });
}

static bool pod_matches(const struct selector *selector, const struct party *party)
{
	return selector_matches(selector,
				party->pod ? &party->pod->meta.labels : &(struct labels){});
}

bool peer_selects_namespace(const struct kube_peer *peer, const char *home,
			    const struct party *party)
{
	if (peer->kind != KUBE_PEER_PODS || !party->namespace)
		return false;
	return peer->same_namespace ? party->namespace == home
				    : namespace_matches(&peer->namespaces, party);
}

bool peer_selects(const struct kube_peer *peer, const char *home, const struct party *party)
{
	if (peer->kind == KUBE_PEER_NODES)
		return party->node && selector_matches(&peer->selector, &party->node->meta.labels);
	return peer_selects_namespace(peer, home, party) && pod_matches(&peer->selector, party);
}

bool rule_is_unsupported(const struct kube_rule *rule)
{
	for (size_t i = 0; i < rule->peer_count; i++) {
		if (rule->peers[i].kind == KUBE_PEER_DOMAINS ||
		    rule->peers[i].kind == KUBE_PEER_UNKNOWN)
			return true;
	}
	return false;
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

/* The API leaves ties open. Names break them, so that every node decides alike. */
static int source_compare(const void *left, const void *right)
{
	const struct source *a = left, *b = right;

	if (a->layer != b->layer)
		return ORDER(a->layer, b->layer);
	if (a->priority != b->priority)
		return ORDER(a->priority, b->priority);
	return strcmp(a->object->name, b->object->name);
}

bool policy_applies(const struct kube_policy *policy, const struct party *subject,
		    enum direction direction)
{
	bool has_effect = direction == INGRESS ? policy->isolates_ingress || policy->ingress.count
					       : policy->isolates_egress || policy->egress.count;

	if (policy->meta.namespace[0] && policy->meta.namespace != subject->namespace)
		return false;
	return has_effect && namespace_matches(&policy->namespaces, subject) &&
	       pod_matches(&policy->pods, subject);
}

/* Adds those that ask for a dry run, or those that do not. Returns whether any of them isolates. */
static bool add_policies(const struct store *store, const struct party *subject,
			 enum direction direction, bool dry_runs, struct sources *out)
{
	bool isolated = false;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		if (!(KUBE_BIT(kind) & KUBE_POLICY_KINDS))
			continue;
		for (const struct kube_object *object =
			     store_first_in(store, kind, subject->namespace);
		     object; object = store_next_in(object)) {
			const struct kube_policy *policy = kube_as_policy(object);
			bool is_dry_run =
				policy->tier == KUBE_TIER_NAMESPACE && object_asks_audit(object);
			struct source source = {
				.object = object,
				.rules = direction == INGRESS ? policy->ingress : policy->egress,
				.layer = (enum layer)policy->tier,
				.priority = policy->priority,
			};

			if (is_dry_run != dry_runs || !policy_applies(policy, subject, direction))
				continue;
			vector_push(out, source);
			isolated |= source.layer == LAYER_NAMESPACE;
		}
	}
	return isolated;
}

enum enforcement sources_select(const struct store *store, const struct policy_settings *settings,
				const struct party *subject, enum direction direction,
				struct sources *out)
{
	const struct kube_namespace *namespace = subject->namespace_object;
	enum enforcement enforcement = ENFORCED;
	bool isolated;

	out->count = 0;
	isolated = add_policies(store, subject, direction, false, out);

	if (settings->audit_all ||
	    (settings->audit_annotations && namespace && object_asks_audit(&namespace->meta)))
		enforcement = AUDITED;

	/*
	 * Beside an enforced policy, a dry run could only add to what is allowed. It must change
	 * nothing, so there it is left out.
	 */
	if (enforcement == AUDITED || !settings->audit_annotations)
		add_policies(store, subject, direction, true, out);
	else if (!isolated && add_policies(store, subject, direction, true, out))
		enforcement = DRY_RUN;

	vector_sort(out, source_compare);
	return enforcement;
}
