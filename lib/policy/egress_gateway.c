#include "lib/policy/egress_gateway.h"

#include <arpa/inet.h>
#include <string.h>

#include "lib/azure/imds.h"
#include "lib/base/addr.h"
#include "weft/egress_gateway.h"

#define FNV_OFFSET 0xcbf29ce484222325
#define FNV_PRIME 0x100000001b3

/* Nodes of different releases must agree on this: FNV-1a, and then splitmix64's last steps. */
static uint64_t stable_hash(const char *const *texts)
{
	uint64_t hash = FNV_OFFSET;

	for (; *texts; texts++)
		for (size_t i = 0, length = strlen(*texts); i <= length; i++)
			hash = (hash ^ (uint8_t)(*texts)[i]) * FNV_PRIME;
	hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
	hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
	return hash ^ hash >> 31;
}

uint32_t egress_policy_id(const struct kube_egress_policy *policy)
{
	uint64_t hash = stable_hash((const char *const[]){ policy->meta.name, NULL });

	return EGRESS_ID_REPLY + 1 + hash % (EGRESS_ID_MAX - EGRESS_ID_REPLY);
}

const struct kube_egress_policy *egress_policy_rival(const struct store *store,
						     const struct kube_egress_policy *policy)
{
	const struct kube_object *other = store_first(store, KUBE_EGRESS_POLICY);
	uint32_t id = egress_policy_id(policy);

	for (; other; other = store_next(other)) {
		int order = ORDER(other->created_s, policy->meta.created_s);

		if (!order)
			order = strcmp(other->name, policy->meta.name);
		if (order < 0 && egress_policy_id(kube_as_egress_policy(other)) == id)
			return kube_as_egress_policy(other);
	}
	return NULL;
}

/* ---- Destinations ---- */

/* A destination or an exclusion. An exclusion without a policy is every policy's. */
struct boundary {
	struct ip_prefix prefix;
	const struct kube_egress_policy *policy;
	bool excludes;
};

ARRAY(boundaries, struct boundary);

static bool selects(const struct kube_egress_policy *policy, const struct ip_owner *pod,
		    const struct kube_node *node)
{
	bool on_node = !policy->node_count;

	for (size_t i = 0; node && i < policy->node_count; i++)
		on_node |= selector_matches(&policy->nodes[i], &node->meta.labels);
	for (size_t i = 0; on_node && i < policy->pod_count; i++)
		if (pod_selector_matches(&policy->pods[i], pod))
			return true;
	return false;
}

static void add_boundaries(struct boundaries *all, const struct ip_prefix *prefixes, size_t count,
			   const struct kube_egress_policy *policy, bool excludes)
{
	for (size_t i = 0; i < count; i++)
		must(array_push(all->items, all->count, { prefixes[i], policy, excludes }));
}

/* Of those with one prefix, the one that takes precedence comes last. */
static int compare_boundaries(const void *left, const void *right)
{
	const struct boundary *a = left, *b = right;
	int order = ORDER(prefix_family(&a->prefix), prefix_family(&b->prefix));

	if (!order)
		order = prefix_compare(&a->prefix, &b->prefix);
	if (!order)
		order = ORDER(a->excludes, b->excludes);
	if (!order)
		order = strcmp(b->policy ? b->policy->meta.name : "",
			       a->policy ? a->policy->meta.name : "");
	return order;
}

/* `nested` are the boundaries that hold a prefix, from the widest to its own. */
static const struct kube_egress_policy *winner(const struct boundaries *nested)
{
	for (size_t i = nested->count; i-- && nested->items[i].policy;) {
		bool hidden = false;

		for (size_t j = i; !hidden && j < nested->count; j++)
			hidden = nested->items[j].excludes &&
				 nested->items[j].policy == nested->items[i].policy;
		if (!hidden)
			return nested->items[i].policy;
	}
	return NULL;
}

void egress_ranges_compile(const struct store *store, const struct policy_settings *settings,
			   const struct ip_owner *pod, const struct kube_node *node,
			   struct egress_ranges *out)
{
	const struct kube_object *object = store_first(store, KUBE_EGRESS_POLICY);
	struct boundaries all = {}, nested = {};

	for (; object; object = store_next(object)) {
		const struct kube_egress_policy *policy = kube_as_egress_policy(object);

		if (!selects(policy, pod, node))
			continue;
		add_boundaries(&all, policy->destinations, policy->destination_count, policy,
			       false);
		add_boundaries(&all, policy->excluded, policy->excluded_count, policy, true);
	}
	if (!all.items)
		return;
	add_boundaries(&all, settings->pod_ranges, settings->pod_range_count, NULL, true);
	array_sort_unique(all.items, all.count, compare_boundaries);

	for (size_t i = 0; i < all.count; i++) {
		const struct ip_prefix *prefix = &all.items[i].prefix;

		while (nested.count &&
		       !prefix_covers(&nested.items[nested.count - 1].prefix, prefix))
			nested.count--;
		must(array_push(nested.items, nested.count, all.items[i]));
		if (i + 1 == all.count || !prefix_equal(prefix, &all.items[i + 1].prefix))
			must(array_push(out->items, out->count, { *prefix, winner(&nested) }));
	}
	free(all.items);
	free(nested.items);
}

/* ---- Gateways ---- */

static int compare_candidates(const void *left, const void *right)
{
	const struct egress_candidate *a = left, *b = right;

	return a->entry != b->entry ? ORDER(a->entry, b->entry)
				    : strcmp(a->node->meta.name, b->node->meta.name);
}

void egress_candidates_find(const struct store *store, const struct kube_egress_policy *policy,
			    struct egress_candidates *out)
{
	if (egress_policy_rival(store, policy))
		return;
	for (size_t entry = 0; entry < policy->gateway_count; entry++) {
		const struct kube_object *object = store_first(store, KUBE_NODE);
		size_t first = out->count;

		for (; object; object = store_next(object)) {
			const struct kube_node *node = kube_as_node(object);

			if (!addr_is_unset(&node->internal_ip[FAMILY_V4]) &&
			    selector_matches(&policy->gateways[entry].nodes, &object->labels))
				must(array_push(out->items, out->count,
						{ node, entry, EGRESS_UNPROBED }));
		}
		array_sort(out->items, out->count, compare_candidates);
		if (out->count > first + EGRESS_STANDBYS_MAX)
			out->count = first + EGRESS_STANDBYS_MAX;
	}
}

const struct egress_candidate *egress_choose(const struct egress_candidates *candidates,
					     const char *pod_namespace, const char *pod_name)
{
	const struct egress_candidate *active[KUBE_EGRESS_GATEWAYS_MAX], *chosen = NULL;
	enum egress_health wanted = EGRESS_UNPROBED;
	uint64_t highest = 0;
	size_t count = 0;

	for (size_t i = 0; i < candidates->count; i++)
		if (candidates->items[i].health == EGRESS_ANSWERS)
			wanted = EGRESS_ANSWERS;
	for (size_t i = 0; i < candidates->count; i++) {
		const struct egress_candidate *each = &candidates->items[i];
		bool passed_over = each->health != wanted;

		for (size_t j = 0; j < count; j++)
			passed_over |=
				active[j]->entry == each->entry || active[j]->node == each->node;
		if (!passed_over)
			active[count++] = each;
	}
	for (size_t i = 0; i < count; i++) {
		uint64_t weight = stable_hash((const char *const[]){
			pod_namespace, pod_name, active[i]->node->meta.name, NULL });

		if (!chosen || weight > highest) {
			chosen = active[i];
			highest = weight;
		}
	}
	return chosen;
}

/* ---- weft explain ---- */

/* The dataplane sends these directly, whatever the ranges say. */
static bool is_exempt(const struct store *store, const struct ip_addr *addr)
{
	const struct ip_addr wireserver = addr_from_v4(htonl(WIRESERVER_ADDRESS));
	const struct kube_node *node = store_node_by_addr(store, addr);

	for (size_t i = 0; node && i < node->address_count; i++)
		if (node->addresses[i].internal && addr_equal(&node->addresses[i].addr, addr))
			return true;
	return addr_is_link_local(addr) || addr_equal(addr, &wireserver);
}

static const struct kube_egress_policy *policy_for(const struct store *store,
						   const struct policy_settings *settings,
						   const struct ip_owner *pod,
						   const struct ip_addr *to)
{
	const struct kube_egress_policy *policy = NULL;
	struct egress_ranges ranges = {};

	egress_ranges_compile(store, settings, pod, store_node(store, pod->pod->node), &ranges);
	for (size_t i = 0; i < ranges.count; i++)
		if (prefix_contains(&ranges.items[i].prefix, to))
			policy = ranges.items[i].policy;
	free(ranges.items);
	return policy;
}

/* Returns whether the gateway may have an address of the family. Only it knows an interface's. */
static bool describe_gateway(const struct kube_egress_policy *policy,
			     const struct egress_candidate *chosen, enum family family, cJSON *json)
{
	const struct kube_egress_gateway *gateway = &policy->gateways[chosen->entry];
	const struct ip_addr *addr =
		addr_is_unset(&gateway->addr) ? &chosen->node->internal_ip[family] : &gateway->addr;

	cJSON_AddStringToObject(json, "node", chosen->node->meta.name);
	if (gateway->interface[0])
		return cJSON_AddStringToObject(json, "interface", gateway->interface);
	if (addr_is_unset(addr) || addr_family(addr) != family)
		return false;
	return cJSON_AddStringToObject(json, "address", addr_text(addr));
}

const char *egress_explain(const struct store *store, const struct policy_settings *settings,
			   const struct egress_view *view, const struct ip_owner *pod,
			   const struct ip_addr *to, cJSON *path)
{
	const struct egress_candidates *known;
	const struct kube_egress_policy *policy;
	const struct egress_candidate *chosen;
	struct egress_candidates found = {};
	cJSON *json;
	bool carried;

	if ((view && view->disabled) || !pod->pod || addr_is_unset(to) || is_exempt(store, to))
		return NULL;
	policy = policy_for(store, settings, pod, to);
	if (!policy)
		return NULL;
	known = view ? view->candidates(view, policy) : NULL;
	if (!known)
		egress_candidates_find(store, policy, &found);
	chosen = egress_choose(known ? known : &found, pod->namespace, pod->pod->meta.name);
	json = cJSON_AddObjectToObject(path, "egressGateway");
	cJSON_AddStringToObject(json, "policy", policy->meta.name);
	carried = chosen && describe_gateway(policy, chosen, addr_family(to), json);
	free(found.items);
	return carried ? NULL : "NO_EGRESS_GATEWAY";
}
