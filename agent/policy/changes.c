/* Marks the members and peers that a change in the store concerns. Nothing is written here. */
#include <string.h>

#include "agent/policy/state.h"

/* A plan for the old labels must not meet peers that have the new ones, so it is dropped. */
static void member_relabelled(struct policies *policies, struct policy_member *member)
{
	member_replan(policies, member);
	addresses_mark(policies, member->sandbox.addr);
}

static void pod_addresses_changed(struct policies *policies, const struct kube_pod *pod)
{
	for (int family = 0; pod && kube_pod_holds_addresses(pod) && family < FAMILY_COUNT;
	     family++) {
		if (!addr_is_unset(&pod->ip[family]))
			address_changed(policies, &pod->ip[family]);
	}
}

static bool is_same_peer(const struct kube_pod *old, const struct kube_pod *new)
{
	return pods_look_alike(old, new) &&
	       old->meta.uid == new->meta.uid &&kube_pod_holds_addresses(old) ==
		       kube_pod_holds_addresses(new) &&
	       memcmp(old->ip, new->ip, sizeof(old->ip)) == 0;
}

static void pod_changed(struct policies *policies, const struct kube_pod *old,
			const struct kube_pod *new)
{
	const struct kube_object *either = new ? &new->meta : &old->meta;

	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (member->sandbox.name == either->name &&
		    member->sandbox.namespace == either->namespace &&
		    member_refresh(policies, member))
			member_relabelled(policies, member);
	}
	if (!is_same_peer(old, new)) {
		pod_addresses_changed(policies, old);
		pod_addresses_changed(policies, new);
	} else if (old->meta.deleting != new->meta.deleting) {
		/* A pod that is being deleted yields its address to another that claims it. */
		addresses_mark(policies, new->ip);
	}
}

static void namespace_changed(struct policies *policies, const struct kube_object *old,
			      const struct kube_object *new)
{
	const char *name = (new ?: old)->name;
	bool same_labels = old && new && old->labels.items == new->labels.items;

	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (member->sandbox.namespace != name)
			continue;
		if (same_labels)
			member_mark(policies, member);
		else
			member_relabelled(policies, member);
	}
	if (same_labels)
		return;
	for (const struct kube_object *pod = store_first_in(policies->store, KUBE_POD, name); pod;
	     pod = store_next_in(pod))
		addresses_mark(policies, kube_as_pod(pod)->ip);
}

static void node_addresses_changed(struct policies *policies, const struct kube_node *node)
{
	for (size_t i = 0; node && i < node->address_count; i++)
		address_changed(policies, &node->addresses[i].addr);
}

/* Which addresses a node's Pods can have depends on its blocks. */
static void blocks_changed(struct policies *policies, const char *node)
{
	for (const struct kube_pod *pod = store_first_pod_on(policies->store, node); pod;
	     pod = store_next_pod_on(pod))
		addresses_mark(policies, pod->ip);
}

static void lease_changed(struct policies *policies, const struct kube_lease *old,
			  const struct kube_lease *new)
{
	if (old && new && old->holder == new->holder)
		return;
	if (old)
		blocks_changed(policies, old->holder);
	if (new)
		blocks_changed(policies, new->holder);
}

static void node_changed(struct policies *policies, const struct kube_node *old,
			 const struct kube_node *new)
{
	scan_pod_ranges(policies, old, new);
	if (!old || !new || old->pod_cidrs != new->pod_cidrs)
		blocks_changed(policies, (new ?: old)->meta.name);
	if (old && new && old->addresses == new->addresses &&
	    old->unreachable == new->unreachable && old->meta.deleting == new->meta.deleting &&
	    old->meta.labels.items == new->meta.labels.items)
		return;
	node_addresses_changed(policies, old);
	node_addresses_changed(policies, new);
}

/* Marks the members that one version of a policy applies to. Accepts NULL. */
static void policy_changed(struct policies *policies, const struct kube_policy *policy)
{
	for (size_t i = 0; policy && i < policy->spec_count; i++) {
		const struct kube_policy_spec *spec = &policy->specs[i];

		policies->edited |= (spec->isolates_ingress || spec->ingress.count) << INGRESS |
				    (spec->isolates_egress || spec->egress.count) << EGRESS;
	}
	for (struct policy_member *member = policies->members; policy && member;
	     member = member->next) {
		const char *namespace = policy->meta.namespace;
		struct ip_owner owner;

		if ((policies->has_snapshot ? member->edited_late : member->dirty) ||
		    (namespace[0] && namespace != member->sandbox.namespace))
			continue;
		owner = member_owner(policies, member);
		if (policy_applies(policy, &owner, INGRESS) ||
		    policy_applies(policy, &owner, EGRESS))
			member_edited(policies, member);
	}
}

static void references_changed(struct policies *policies)
{
	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (member->has_references)
			member_mark(policies, member);
	}
}

static void mark_host_addrs(struct policies *policies)
{
	for (size_t i = 0; policies->started && i < policies->settings.host_addr_count; i++)
		address_mark(policies, &policies->settings.host_addrs[i]);
}

void policies_set_host_addrs(struct policies *policies, const struct ip_addr *addrs, size_t count)
{
	struct policy_settings *settings = &policies->settings;
	size_t size = count * sizeof(*addrs);

	if (count == settings->host_addr_count &&
	    (!count || memcmp(addrs, settings->host_addrs, size) == 0))
		return;
	mark_host_addrs(policies);
	free((void *)settings->host_addrs);
	settings->host_addrs = count ? memcpy(must(malloc(size)), addrs, size) : NULL;
	settings->host_addr_count = count;
	mark_host_addrs(policies);
}

void changes_note(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct policies *policies = context;
	const struct kube_object *either = new ?: old;

	if (either->kind == KUBE_NAMESPACE)
		classifier_update_namespace(&policies->classifier, either->name);
	if (either->kind == KUBE_POD && !(old && new))
		classifier_update_namespace(&policies->classifier, either->namespace);
	if (!policies->started)
		return;

	switch (either->kind) {
	case KUBE_POD:
		pod_changed(policies, kube_as_pod(old), kube_as_pod(new));
		break;
	case KUBE_NAMESPACE:
		namespace_changed(policies, old, new);
		break;
	case KUBE_NODE:
		node_changed(policies, kube_as_node(old), kube_as_node(new));
		break;
	case KUBE_LEASE:
		lease_changed(policies, kube_as_lease(old), kube_as_lease(new));
		break;
	case KUBE_SERVICE:
	case KUBE_SLICE:
	case KUBE_CIDR_GROUP:
		if (change_affects_references(policies->store, old, new))
			references_changed(policies);
		break;
	default:
		policy_changed(policies, kube_as_policy(old));
		policy_changed(policies, kube_as_policy(new));
		break;
	}
}
