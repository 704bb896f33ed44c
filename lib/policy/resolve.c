/* The peers are sorted by content, because the ids in the kernel's tables are made from them. */
#include "lib/policy/resolve.h"

#include <string.h>

#include "lib/kube/decode/decoder.h"
#include "lib/policy/must.h"

#define NAME_LABEL "kubernetes.io/metadata.name"

/* A decoder serves here only to build interned arrays. */
struct resolver {
	const struct store *store;
	struct decoder d;
	struct decode_list peers;
	ARRAY(, struct ip_prefix) cidrs; /* of the reference that is being resolved */
};

static bool is_reference(const struct kube_peer *peer)
{
	return peer->kind == KUBE_PEER_SERVICES || peer->kind == KUBE_PEER_CIDR_GROUPS ||
	       peer->kind == KUBE_PEER_API_SERVER;
}

static bool rule_has_references(const struct kube_rule *rule)
{
	for (size_t i = 0; i < rule->peer_count; i++) {
		if (is_reference(&rule->peers[i]))
			return true;
	}
	return false;
}

bool rules_have_references(const struct kube_rules *rules)
{
	for (size_t i = 0; i < rules->count; i++) {
		if (rule_has_references(&rules->items[i]))
			return true;
	}
	return false;
}

static bool refers_to(const struct kube_peer *peer, const struct kube_object *object)
{
	return (!peer->name || peer->name == object->name) &&
	       selector_matches(&peer->selector, &object->labels);
}

static struct selector selector_of(struct decoder *d, const struct labels *labels)
{
	struct decode_list terms = decode_list_start(d, sizeof(struct selector_term));

	for (size_t i = 0; i < labels->count; i++) {
		struct selector_term term = { decode_intern(d, labels->items[i].key),
					      .value_count = 1, .op = SELECTOR_IN };
		size_t mark = d->held_count;
		const char *value = decode_intern(d, labels->items[i].value);

		term.values = decode_seal(d, mark, &value, sizeof(value));
		decode_list_push(d, &terms, &term);
	}
	return decode_selector_end(d, &terms);
}

static void add_selected_pods(struct resolver *resolver, const struct kube_service *service)
{
	struct label namespace = { NAME_LABEL, service->meta.namespace };
	struct kube_peer peer;

	memset(&peer, 0, sizeof(peer));
	peer.kind = KUBE_PEER_PODS;
	peer.namespaces = selector_of(&resolver->d, &(struct labels){ &namespace, 1 });
	peer.selector = selector_of(&resolver->d, &service->selector);
	decode_list_push(&resolver->d, &resolver->peers, &peer);
}

static void find_endpoints(struct resolver *resolver, const char *namespace, const char *name)
{
	for (const struct kube_slice *slice = store_first_slice(resolver->store, namespace, name);
	     slice; slice = store_next_slice(slice)) {
		for (size_t i = 0; i < slice->endpoint_count; i++)
			must_push(&resolver->cidrs, prefix_of_addr(&slice->endpoints[i].addr));
	}
}

static int service_compare(const void *left, const void *right)
{
	const struct kube_object *a = *(const struct kube_object *const *)left;
	const struct kube_object *b = *(const struct kube_object *const *)right;

	return strcmp(a->namespace, b->namespace) ?: strcmp(a->name, b->name);
}

/* A Service stands for the pods that it selects, or without a selector for its endpoints. */
static void resolve_services(struct resolver *resolver, const struct kube_peer *peer)
{
	const struct store *store = resolver->store;
	const struct kube_object *object =
		peer->namespace ? store_first_in(store, KUBE_SERVICE, peer->namespace)
				: store_first(store, KUBE_SERVICE);
	ARRAY(, const struct kube_object *) found = {};

	for (; object; object = peer->namespace ? store_next_in(object) : store_next(object)) {
		if (refers_to(peer, object))
			must_push(&found, object);
	}
	array_sort(found.items, found.count, service_compare);
	for (size_t i = 0; i < found.count; i++) {
		const struct kube_service *service = kube_as_service(found.items[i]);

		if (service->selector.count)
			add_selected_pods(resolver, service);
		else
			find_endpoints(resolver, service->meta.namespace, service->meta.name);
	}
	free(found.items);
}

static void find_groups(struct resolver *resolver, const struct kube_peer *peer)
{
	for (const struct kube_object *object = store_first(resolver->store, KUBE_CIDR_GROUP);
	     object; object = store_next(object)) {
		const struct kube_cidr_group *group = kube_as_cidr_group(object);
		size_t count = refers_to(peer, object) ? group->cidr_count : 0;

		for (size_t i = 0; i < count; i++)
			must_push(&resolver->cidrs, group->cidrs[i]);
	}
}

static int cidr_compare(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct ip_prefix));
}

/* Each CIDR keeps only the exceptions within it, and one that an exception covers is left out. */
static void add_cidr(struct resolver *resolver, const struct kube_peer *reference,
		     const struct ip_prefix *cidr)
{
	struct decode_list except = decode_list_start(&resolver->d, sizeof(*cidr));
	bool covered = false;
	struct kube_peer peer;

	for (size_t i = 0; i < reference->except_count; i++) {
		covered |= prefix_covers(&reference->except[i], cidr);
		if (prefix_covers(cidr, &reference->except[i]))
			decode_list_push(&resolver->d, &except, &reference->except[i]);
	}
	memset(&peer, 0, sizeof(peer));
	peer.kind = KUBE_PEER_NETWORK;
	peer.outside = reference->kind != KUBE_PEER_API_SERVER;
	peer.cidr = *cidr;
	peer.except = decode_list_end(&resolver->d, &except, &peer.except_count);
	if (!covered)
		decode_list_push(&resolver->d, &resolver->peers, &peer);
}

static void resolve_peer(struct resolver *resolver, const struct kube_peer *peer)
{
	resolver->cidrs.count = 0;
	if (peer->kind == KUBE_PEER_SERVICES)
		resolve_services(resolver, peer);
	else if (peer->kind == KUBE_PEER_CIDR_GROUPS)
		find_groups(resolver, peer);
	else if (peer->kind == KUBE_PEER_API_SERVER)
		find_endpoints(resolver, "default", "kubernetes");
	else
		decode_list_push(&resolver->d, &resolver->peers, peer);
	array_sort_unique(resolver->cidrs.items, resolver->cidrs.count, cidr_compare);
	for (size_t i = 0; i < resolver->cidrs.count; i++)
		add_cidr(resolver, peer, &resolver->cidrs.items[i]);
}

/* A rule without peers would match everyone, so one whose references are empty gets NOBODY. */
static void resolve_rule(struct resolver *resolver, struct kube_rule *rule)
{
	struct kube_peer nobody;

	resolver->peers = decode_list_start(&resolver->d, sizeof(*rule->peers));
	decode_keep(&resolver->d, rule->peers);
	for (size_t i = 0; i < rule->peer_count; i++)
		resolve_peer(resolver, &rule->peers[i]);
	memset(&nobody, 0, sizeof(nobody));
	nobody.kind = KUBE_PEER_NOBODY;
	if (!resolver->peers.count)
		decode_list_push(&resolver->d, &resolver->peers, &nobody);
	rule->peers = decode_list_end(&resolver->d, &resolver->peers, &rule->peer_count);
}

struct kube_rules rules_resolve(const struct store *store, const struct kube_rules *rules)
{
	struct resolver resolver = { .store = store };
	struct decode_list list = decode_list_start(&resolver.d, sizeof(*rules->items));
	struct kube_rules resolved;

	decode_keep(&resolver.d, rules->items);
	for (size_t i = 0; i < rules->count; i++) {
		struct kube_rule rule;

		memcpy(&rule, &rules->items[i], sizeof(rule));
		if (rule_has_references(&rule))
			resolve_rule(&resolver, &rule);
		decode_list_push(&resolver.d, &list, &rule);
	}
	resolved.items = decode_list_end(&resolver.d, &list, &resolved.count);
	must(resolver.d.out_of_memory ? NULL : &resolved);
	free(resolver.d.held);
	free(resolver.cidrs.items);
	return resolved;
}

/* Slices change all the time, but only those of a Service without a selector are read. */
static bool slice_is_read(const struct store *store, const struct kube_slice *slice)
{
	const struct kube_service *service;

	if (!slice)
		return false;
	service = store_service(store, slice->meta.namespace, slice->service);
	return service ? !service->selector.count : strcmp(slice->service, "kubernetes") == 0;
}

bool change_affects_references(const struct store *store, const struct kube_object *old,
			       const struct kube_object *new)
{
	const struct kube_service *before = kube_as_service(old), *after = kube_as_service(new);

	if (kube_as_slice(old) || kube_as_slice(new))
		return slice_is_read(store, kube_as_slice(old)) ||
		       slice_is_read(store, kube_as_slice(new));
	return !before || !after || old->labels.items != new->labels.items ||
	       before->selector.items != after->selector.items;
}
