/* Works out which pods and addresses a change in the store concerns. Nothing is written here. */
#include <string.h>

#include "agent/policy/state.h"

#define MIRROR_ANNOTATION "kubernetes.io/config.mirror"

/* A static pod's sandbox has the UID that its mirror carries in an annotation. */
static bool pod_is_sandbox(const struct kube_pod *pod, const struct policy_sandbox *sandbox)
{
	return !sandbox->uid[0] || !pod->meta.uid[0] || pod->meta.uid == sandbox->uid ||
	       labels_get(&pod->meta.annotations, MIRROR_ANNOTATION) == sandbox->uid;
}

static bool pods_look_alike(const struct kube_pod *a, const struct kube_pod *b)
{
	return a && b && a->meta.labels.items == b->meta.labels.items && a->ports == b->ports;
}

bool member_refresh(const struct policies *policies, struct policy_member *member)
{
	const struct policy_sandbox *sandbox = &member->sandbox;
	const struct kube_pod *pod = store_pod(policies->store, sandbox->namespace, sandbox->name);
	bool news = !pods_look_alike(pod, member->pod);

	if (!pod || !pod_is_sandbox(pod, sandbox))
		return false;
	kube_object_ref(&pod->meta);
	if (member->pod)
		kube_object_unref(&member->pod->meta);
	member->pod = pod;
	return news;
}

void addresses_touch(struct policies *policies, const struct ip_addr addr[FAMILY_COUNT])
{
	for (int family = 0; family < FAMILY_COUNT; family++) {
		if (!addr_is_unset(&addr[family]))
			address_touch(policies, &addr[family]);
	}
}

void member_touch(struct policies *policies, struct policy_member *member)
{
	member->dirty = true;
	addresses_touch(policies, member->sandbox.addr);
}

/* NULL stands for every namespace. */
static void touch_members(struct policies *policies, const char *namespace)
{
	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (!namespace || member->sandbox.namespace == namespace)
			member_touch(policies, member);
	}
}

/* What the previous agent knew about an address holds only until it changes hands or labels. */
static void touch_changed(struct policies *policies, const struct ip_addr *addr)
{
	if (!addr_is_unset(addr))
		address_touch(policies, addr)->has_old_class = false;
}

static void pod_changed(struct policies *policies, const struct kube_pod *old,
			const struct kube_pod *new)
{
	const struct kube_object *either = new ? &new->meta : &old->meta;
	bool same = old && new &&pods_look_alike(old, new) &&
		    old->meta.uid == new->meta.uid &&kube_pod_holds_addresses(old) ==
			    kube_pod_holds_addresses(new) &&
		    memcmp(old->ip, new->ip, sizeof(old->ip)) == 0;

	if (!old || !new)
		namespace_note_pods(policies, either->namespace);
	for (struct policy_member *member = policies->members; member; member = member->next) {
		if (member->sandbox.name == either->name &&
		    member->sandbox.namespace == either->namespace &&
		    member_refresh(policies, member))
			member_touch(policies, member);
	}
	if (same) {
		/* A pod that is being deleted yields its address to another that claims it. */
		if (old->meta.deleting != new->meta.deleting)
			addresses_touch(policies, new->ip);
		return;
	}
	for (int family = 0; family < FAMILY_COUNT; family++) {
		if (old && kube_pod_holds_addresses(old))
			touch_changed(policies, &old->ip[family]);
		if (new &&kube_pod_holds_addresses(new))
			touch_changed(policies, &new->ip[family]);
	}
}

static void namespace_changed(struct policies *policies, const struct kube_object *old,
			      const struct kube_object *new)
{
	const char *name = (new ?: old)->name;

	namespace_note_object(policies, name);
	touch_members(policies, name);
	if (old && new && old->labels.items == new->labels.items)
		return;
	for (const struct kube_pod *pod =
		     kube_as_pod(store_first_in(policies->store, KUBE_POD, name));
	     pod; pod = kube_as_pod(store_next_in(&pod->meta)))
		addresses_touch(policies, pod->ip);
}

static bool has_own_ranges(const struct policies *policies, const struct kube_node *node)
{
	for (size_t i = 0; node && i < node->pod_cidr_count; i++) {
		if (!settings_cover(&policies->settings, &node->pod_cidrs[i]))
			return true;
	}
	return false;
}

static void node_changed(struct policies *policies, const struct kube_node *old,
			 const struct kube_node *new)
{
	bool same_ranges = old && new && old->pod_cidrs == new->pod_cidrs;

	if (!same_ranges && policies->unknown->users &&
	    (has_own_ranges(policies, old) || has_own_ranges(policies, new))) {
		regions_unclaim(policies, policies->unknown);
		regions_claim(policies, policies->unknown);
		holders_touch_covered(policies, policies->unknown);
	}
	if (old && new && old->addresses == new->addresses &&
	    old->meta.labels.items == new->meta.labels.items)
		return;
	for (size_t i = 0; old && i < old->address_count; i++)
		touch_changed(policies, &old->addresses[i].addr);
	for (size_t i = 0; new &&i < new->address_count; i++)
		touch_changed(policies, &new->addresses[i].addr);
}

void changes_note(void *context, const struct kube_object *old, const struct kube_object *new)
{
	struct policies *policies = context;
	const struct kube_object *either = new ?: old;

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
	case KUBE_POLICY:
		touch_members(policies, either->namespace);
		break;
	default:
		touch_members(policies, NULL);
		break;
	}
}
