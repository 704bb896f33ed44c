#include "lib/policy/classify.h"

#include <utlist.h>

#include "lib/base/addr.h"
#include "lib/base/intern.h"

/* All the blocks that have one prefix. */
struct block_list {
	struct hash_node node;
	struct ip_prefix prefix;
	struct ip_blocks blocks;
};

void classifier_init(struct classifier *classifier, const struct store *store,
		     const struct policy_settings *settings)
{
	struct peer_selector_key key = { .kind = SELECT_UNKNOWN_POD };

	*classifier = (struct classifier){ .store = store, .settings = settings, .version = 1 };
	classifier->unknown_pod = peer_selector_get(&classifier->selectors, &key);
	for (const struct kube_object *pod = store_first(store, KUBE_POD); pod;
	     pod = store_next(pod))
		classifier_update_namespace(classifier, pod->namespace);
}

static void namespace_free(void *context)
{
	struct pod_namespace *namespace = context;

	intern_unref(namespace->owner.namespace);
	free(namespace->selectors.items);
	free(namespace);
}

static void block_list_free(void *list)
{
	free(((struct block_list *)list)->blocks.items);
	free(list);
}

void classifier_clear(struct classifier *classifier)
{
	peer_selector_put(&classifier->selectors, classifier->unknown_pod);
	hash_clear(&classifier->namespaces_by_name, namespace_free);
	hash_clear(&classifier->blocks_by_prefix, block_list_free);
	free(classifier->any_namespace.selectors.items);
}

void classifier_update_namespace(struct classifier *classifier, const char *name)
{
	struct pod_namespace *namespace =
		hash_find(&classifier->namespaces_by_name, &name, sizeof(name));

	if (!store_first_in(classifier->store, KUBE_POD, name)) {
		if (!namespace)
			return;
		hash_remove(&classifier->namespaces_by_name, namespace);
		DL_DELETE(classifier->namespaces, namespace);
		namespace_free(namespace);
		return;
	}
	if (!namespace) {
		namespace = must(calloc(1, sizeof(*namespace)));
		namespace->owner.namespace = intern_ref(name);
		hash_add(&classifier->namespaces_by_name, namespace, node, owner.namespace);
		DL_APPEND(classifier->namespaces, namespace);
	}
	if (namespace->owner.namespace_object != store_namespace(classifier->store, name)) {
		namespace->owner = owner_of_pod(classifier->store, name, NULL);
		namespace->version = 0;
	}
}

void classifier_set_active(struct classifier *classifier, struct peer_selector *selector,
			   bool active)
{
	if (selector->has_nodes)
		classifier->node_selectors += active - selector->active;
	selector->active = active;
	classifier->version++;
}

/* ---- Blocks ---- */

static void list_block(struct ip_block block, struct ip_blocks *out)
{
	const struct ip_prefix *prefix = &block.prefix;

	must_push(out, block);
	if (prefix_family(prefix) == FAMILY_V6 && prefix->bits < ADDR_V4_OFFSET_BITS &&
	    !prefix->addr.word[0] && !prefix->addr.word[1]) {
		block.prefix = (struct ip_prefix){ ADDR_V4_OFFSET_BITS, addr_wildcard(FAMILY_V4) };
		block.role = BLOCK_BOUNDARY;
		must_push(out, block);
	}
}

void classifier_list_node_blocks(const struct classifier *classifier, const struct kube_node *node,
				 struct ip_blocks *out)
{
	for (size_t i = 0; node && i < node->pod_cidr_count; i++) {
		struct ip_block block = { node->pod_cidrs[i], .selector = classifier->unknown_pod };

		if (!settings_cover(classifier->settings, &block.prefix))
			list_block(block, out);
	}
}

static void list_pod_ranges(const struct classifier *classifier, struct ip_blocks *out)
{
	const struct policy_settings *settings = classifier->settings;

	for (size_t i = 0; i < settings->pod_range_count; i++)
		list_block((struct ip_block){ settings->pod_ranges[i],
					      .selector = classifier->unknown_pod },
			   out);
	for (const struct kube_object *node = store_first(classifier->store, KUBE_NODE); node;
	     node = store_next(node))
		classifier_list_node_blocks(classifier, kube_as_node(node), out);
}

uint32_t classifier_part_count(const struct peer_selector *selector)
{
	if (selector->key.kind == SELECT_UNKNOWN_POD)
		return 1;
	return selector->has_networks ? selector->key.peer_count : 0;
}

void classifier_list_blocks(const struct classifier *classifier, struct peer_selector *selector,
			    uint32_t part, struct ip_blocks *out)
{
	const struct kube_peer *peer;

	if (selector == classifier->unknown_pod) {
		list_pod_ranges(classifier, out);
		return;
	}
	peer = &selector->key.peers[part];
	if (!(peer_traits(peer) & PEER_HAS_CIDR))
		return;
	list_block((struct ip_block){ peer->cidr, BLOCK_NETWORK, selector, peer }, out);
	for (size_t i = 0; i < peer->except_count; i++)
		list_block((struct ip_block){ peer->except[i], BLOCK_EXCEPTION, selector, peer },
			   out);
}

static struct block_list *blocks_at(const struct classifier *classifier,
				    const struct ip_prefix *prefix)
{
	return hash_find(&classifier->blocks_by_prefix, prefix, sizeof(*prefix));
}

void classifier_add_block(struct classifier *classifier, const struct ip_block *block)
{
	struct block_list *list = blocks_at(classifier, &block->prefix);

	if (!list) {
		list = must(calloc(1, sizeof(*list)));
		list->prefix = block->prefix;
		hash_add(&classifier->blocks_by_prefix, list, node, prefix);
		classifier->prefixes_of_length[block->prefix.bits]++;
	}
	must_push(&list->blocks, *block);
}

void classifier_remove_block(struct classifier *classifier, const struct ip_block *block)
{
	struct block_list *list = blocks_at(classifier, &block->prefix);
	struct ip_block *found = list->blocks.items;

	while (found->selector != block->selector || found->peer != block->peer ||
	       found->role != block->role)
		found++;
	*found = list->blocks.items[--list->blocks.count];
	if (list->blocks.count)
		return;
	classifier->prefixes_of_length[block->prefix.bits]--;
	hash_remove(&classifier->blocks_by_prefix, list);
	block_list_free(list);
}

void classifier_find_blocks(const struct classifier *classifier, const struct ip_prefix *prefix,
			    struct ip_blocks *out)
{
	unsigned int shortest = prefix_family(prefix) == FAMILY_V4 ? ADDR_V4_OFFSET_BITS : 0;

	for (unsigned int bits = shortest; bits <= prefix->bits; bits++) {
		const struct block_list *list;
		struct ip_prefix outer;

		if (!classifier->prefixes_of_length[bits])
			continue;
		outer = prefix_make(&prefix->addr, bits - shortest);
		list = blocks_at(classifier, &outer);
		for (size_t i = 0; list && i < list->blocks.count; i++) {
			if (list->blocks.items[i].selector->active)
				must_push(out, list->blocks.items[i]);
		}
	}
}

/* ---- Matching ---- */

static bool is_excepted(const struct ip_blocks *covering, const struct kube_peer *peer)
{
	for (size_t i = 0; peer && peer->except_count && i < covering->count; i++) {
		if (covering->items[i].role == BLOCK_EXCEPTION && covering->items[i].peer == peer)
			return true;
	}
	return false;
}

/* Whether the blocks include a range in which only pods have addresses. */
static bool is_in_pod_range(const struct classifier *classifier, const struct ip_blocks *covering)
{
	for (size_t i = 0; !classifier->settings->shared_pod_ranges && i < covering->count; i++) {
		if (covering->items[i].role == BLOCK_NETWORK &&
		    covering->items[i].selector == classifier->unknown_pod)
			return true;
	}
	return false;
}

/* Adds the matches by address, and sorts them all. Returns whether a block has this very prefix. */
static bool match_blocks(const struct classifier *classifier, const struct ip_prefix *prefix,
			 const struct ip_owner *owner, struct matches *out)
{
	bool has_owner = owner->namespace || owner->node;
	struct ip_blocks covering = {};
	bool is_block = false, inside;

	classifier_find_blocks(classifier, prefix, &covering);
	inside = owner_is_inside(owner, &prefix->addr) || is_in_pod_range(classifier, &covering);
	for (size_t i = 0; i < covering.count; i++) {
		const struct ip_block *block = &covering.items[i];

		is_block |= block->prefix.bits == prefix->bits;
		if (inside && block->peer && block->peer->outside)
			continue;
		if (block->role == BLOCK_NETWORK && !is_excepted(&covering, block->peer) &&
		    !(has_owner && block->selector == classifier->unknown_pod))
			must_push(out, { .selector = block->selector });
	}
	free(covering.items);
	array_sort_unique(out->items, out->count, match_compare);
	return is_block;
}

static void cache_selectors(struct classifier *classifier, struct pod_namespace *entry)
{
	bool any = entry == &classifier->any_namespace;

	entry->version = classifier->version;
	entry->selectors.count = 0;
	hash_for_each(struct peer_selector, selector, &classifier->selectors) {
		if (selector->active && (any || peer_selector_reaches(selector, &entry->owner)))
			must_push(&entry->selectors, selector);
	}
}

static void match_labels(struct classifier *classifier, const struct ip_owner *owner,
			 struct matches *out)
{
	struct pod_namespace *entry = hash_find(&classifier->namespaces_by_name, &owner->namespace,
						sizeof(owner->namespace));

	if (!entry || owner->node || owner->is_host)
		entry = &classifier->any_namespace;
	if (entry->version != classifier->version)
		cache_selectors(classifier, entry);
	for (size_t i = 0; i < entry->selectors.count; i++)
		peer_selector_test(entry->selectors.items[i], owner, out);
}

bool classify_address(struct classifier *classifier, const struct ip_addr *addr,
		      const struct ip_owner *owner, struct matches *out)
{
	struct ip_prefix prefix = prefix_of_addr(addr);
	bool has_owner = owner->namespace || owner->node || owner->is_host;
	bool needs_entry;

	if (has_owner)
		match_labels(classifier, owner, out);
	/* Without an entry, a known pod would get its pod range's class: that of unknown pods. */
	needs_entry = out->count || (has_owner && classifier->unknown_pod->active);
	/* An entry for each node lets the next agent tell which ones this agent never saw. */
	needs_entry |= owner->node && classifier->node_selectors;
	match_blocks(classifier, &prefix, owner, out);
	return needs_entry;
}

static bool holds_pod(const struct kube_peer *peer, const struct ip_addr *addr)
{
	bool holds = peer_traits(peer) & PEER_HAS_CIDR && !peer->outside &&
		     prefix_contains(&peer->cidr, addr);

	for (size_t i = 0; holds && i < peer->except_count; i++)
		holds = !prefix_contains(&peer->except[i], addr);
	return holds;
}

void classify_for_set(const struct rule_set *set, const struct ip_addr *addr,
		      const struct ip_owner *pod, struct matches *out)
{
	for (size_t i = 0; i < set->selectors.count; i++) {
		struct peer_selector *selector = set->selectors.items[i];

		peer_selector_test(selector, pod, out);
		for (size_t j = 0; j < selector->key.peer_count; j++) {
			if (holds_pod(&selector->key.peers[j], addr))
				must_push(out, { .selector = selector });
		}
	}
	array_sort_unique(out->items, out->count, match_compare);
}

bool classify_prefix(const struct classifier *classifier, const struct ip_prefix *prefix,
		     struct matches *out)
{
	return match_blocks(classifier, prefix, &(struct ip_owner){}, out);
}
