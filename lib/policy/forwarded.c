#include "lib/policy/forwarded.h"

#include "lib/base/addr.h"

/* What a rule makes of a forwarded client. */
struct view {
	bool as_world;
	bool as_some_node, as_any_node;
};

static struct view view_of(const struct kube_rule *rule)
{
	struct view view = { !rule->peer_count, !rule->peer_count, !rule->peer_count };

	for (size_t i = 0; i < rule->peer_count; i++) {
		const struct kube_peer *peer = &rule->peers[i];
		bool whole = peer->kind == KUBE_PEER_NETWORK && prefix_length(&peer->cidr) == 0;
		bool nodes = peer->kind == KUBE_PEER_REMOTE_NODES ||
			     (whole && !peer->outside && !peer->except_count);

		view.as_world |= whole;
		view.as_some_node |= nodes;
		view.as_any_node |= nodes && !peer->selector.count;
	}
	return view;
}

/* Whether some rule does the same to the other of the two identities. Ports are interned. */
static bool is_mirrored(const struct kube_rules *rules, const struct kube_rule *rule)
{
	struct view view = view_of(rule);
	bool lacks_nodes = view.as_world, lacks_world = view.as_some_node;

	for (size_t i = 0; i < rules->count && (lacks_nodes || lacks_world); i++) {
		const struct kube_rule *other = &rules->items[i];

		if (other->action != rule->action ||
		    (other->port_count && other->ports != rule->ports))
			continue;
		view = view_of(other);
		lacks_nodes &= !view.as_any_node;
		lacks_world &= !view.as_world;
	}
	return !lacks_nodes && !lacks_world;
}

const struct kube_rule *forwarded_differing_rule(const struct kube_policy_spec *spec)
{
	for (size_t i = 0; i < spec->ingress.count; i++) {
		if (!is_mirrored(&spec->ingress, &spec->ingress.items[i]))
			return &spec->ingress.items[i];
	}
	return NULL;
}

bool forwarded_may_reach(const struct kube_service *service, const struct kube_policy *policy,
			 const struct kube_policy_spec *spec)
{
	const struct selector *pods = &spec->subject.pods;

	if (service->external_local ||
	    (service->type != KUBE_NODE_PORT && service->type != KUBE_LOAD_BALANCER &&
	     !service->external_ip_count))
		return false;
	if (!service->selector.count)
		return true;
	if (policy->meta.namespace[0] && policy->meta.namespace != service->meta.namespace)
		return false;
	for (size_t i = 0; i < pods->count; i++) {
		if (labels_get(&service->selector, pods->terms[i].key) &&
		    !selector_matches(&(struct selector){ &pods->terms[i], 1 }, &service->selector))
			return false;
	}
	return true;
}
