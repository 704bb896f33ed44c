/*
 * Activates the selectors that have come into use, retires those that have gone out of it, and
 * queues the peers whose class this may change. One scan serves any number of selectors.
 */
#include "agent/policy/state.h"
#include "lib/base/addr.h"

/* With more new selectors than this in a namespace, classifying its pods beats testing them. */
#define FEW_SELECTORS 4

static void index_blocks(struct policies *policies, struct ip_blocks *blocks, bool add)
{
	for (size_t i = 0; i < blocks->count; i++) {
		if (add)
			classifier_add_block(&policies->classifier, &blocks->items[i]);
		else
			classifier_remove_block(&policies->classifier, &blocks->items[i]);
		prefix_mark(policies, &blocks->items[i].prefix);
	}
}

static void selector_switch(struct policies *policies, struct peer_selector *selector, bool active)
{
	enum peer_selector_kind kind = selector->key.kind;
	bool unknown_pod = kind == SELECT_UNKNOWN_POD;
	struct scan *scan = &policies->scan;

	classifier_set_active(&policies->classifier, selector, active);
	selector->ready = selector->failed = false;
	scan->everyone |= unknown_pod || kind == SELECT_INHERITED;
	scan->retired |= !active;
	scan->nodes |= selector->has_nodes || unknown_pod;
	if (!active)
		return;
	scan->pods |= selector->has_pods || kind == SELECT_NAMED_PORT || unknown_pod;
	scan->networks |= selector->has_networks;
}

/* Indexes or unindexes one part of the selector's blocks. Returns whether more are left. */
static bool selector_advance(struct policies *policies, struct peer_selector *selector)
{
	bool used = selector->users;
	uint32_t wanted = used ? classifier_part_count(selector) : 0;
	struct ip_blocks blocks = {};

	if (used ? !selector->ready : selector->active)
		selector_switch(policies, selector, used);
	if (selector->indexed_parts == wanted)
		return false;
	classifier_list_blocks(&policies->classifier, selector,
			       used ? selector->indexed_parts++ : --selector->indexed_parts,
			       &blocks);
	index_blocks(policies, &blocks, used);
	free(blocks.items);
	return selector->indexed_parts != wanted;
}

static bool matches_any(const struct selectors *selectors, const struct ip_owner *owner)
{
	struct matches matches = {};

	for (size_t i = 0; i < selectors->count && !matches.count; i++) {
		/* Even a pod that does not match this one needs an entry that says so. */
		if (selectors->items[i]->key.kind == SELECT_UNKNOWN_POD)
			return true;
		peer_selector_test(selectors->items[i], owner, &matches);
	}
	free(matches.items);
	return matches.count;
}

/* Takes the first namespace and moves it to the end, which needs no cursor. */
static void scan_namespace(struct policies *policies)
{
	const struct selectors *all = &policies->scan.selectors;
	struct pod_namespace *namespace = policies->classifier.namespaces;
	const struct kube_object *object = NULL;
	struct ip_owner owner = namespace->owner;
	struct selectors reaching = {};

	DL_DELETE(policies->classifier.namespaces, namespace);
	DL_APPEND(policies->classifier.namespaces, namespace);
	for (size_t i = 0; i < all->count && reaching.count <= FEW_SELECTORS; i++) {
		struct peer_selector *selector = all->items[i];

		if (selector->active && !selector->ready && peer_selector_reaches(selector, &owner))
			must_push(&reaching, selector);
	}
	if (reaching.count)
		object = store_first_in(policies->store, KUBE_POD, owner.namespace);
	for (; object; object = store_next_in(object)) {
		owner.pod = kube_as_pod(object);
		if (reaching.count > FEW_SELECTORS || matches_any(&reaching, &owner))
			addresses_mark(policies, owner.pod->ip);
	}
	free(reaching.items);
}

void nodes_mark(struct policies *policies)
{
	for (size_t i = 0; i < policies->settings.host_addr_count; i++)
		address_mark(policies, &policies->settings.host_addrs[i]);
	for (const struct kube_object *object = store_first(policies->store, KUBE_NODE); object;
	     object = store_next(object)) {
		const struct kube_node *node = kube_as_node(object);

		for (size_t i = 0; i < node->address_count; i++)
			address_mark(policies, &node->addresses[i].addr);
	}
}

/* For when every selector has been switched: decides where to look for peers. */
static void begin_search(struct policies *policies)
{
	struct scan *scan = &policies->scan;

	if (scan->nodes)
		nodes_mark(policies);
	if (scan->pods) {
		scan->namespaces_left = policies->classifier.namespaces_by_name.count;
		for (struct policy_member *member = policies->members; member;
		     member = member->next)
			addresses_mark(policies, member->sandbox.addr);
	}
	if (scan->networks || scan->retired || scan->everyone)
		scan->next_peer = policies->peers;
}

static bool has_retired_match(const struct peer_class *class)
{
	for (size_t i = 0; class && i < class->matches.count; i++) {
		if (!class->matches.items[i].selector->active)
			return true;
	}
	return false;
}

static bool is_in_new_block(const struct policies *policies, const struct peer *peer)
{
	struct ip_blocks covering = {};
	bool found = false;

	classifier_find_blocks(&policies->classifier, &peer->prefix, &covering);
	for (size_t i = 0; i < covering.count; i++)
		found |= !covering.items[i].selector->ready;
	free(covering.items);
	return found;
}

static void scan_peer(struct policies *policies, struct peer *peer)
{
	const struct scan *scan = &policies->scan;

	if (scan->everyone || peer->queue != QUEUE_NONE ||
	    (scan->retired && has_retired_match(peer->class)) ||
	    (scan->networks && is_in_new_block(policies, peer)))
		peer_mark(policies, peer);
}

/* Does one unit of work. Returns false if there was none. */
static bool scan_advance(struct policies *policies)
{
	struct scan *scan = &policies->scan;

	if (scan->next_selector < scan->selectors.count) {
		if (!selector_advance(policies, scan->selectors.items[scan->next_selector]) &&
		    ++scan->next_selector == scan->selectors.count)
			begin_search(policies);
	} else if (scan->next_peer) {
		scan_peer(policies, scan->next_peer);
		scan->next_peer = scan->next_peer->next;
	} else if (scan->namespaces_left && policies->classifier.namespaces) {
		scan_namespace(policies);
		scan->namespaces_left--;
	} else {
		return false;
	}
	return true;
}

int scan_step(struct policies *policies, uint64_t deadline_ns)
{
	if (!policies->scan.selectors.count) {
		policies->scan.selectors = policies->unscanned;
		policies->unscanned = (struct selectors){};
	}
	while (scan_advance(policies)) {
		if (deadline_passed(deadline_ns))
			return RECONCILE_MORE;
	}
	return RECONCILE_DONE;
}

void scan_end(struct policies *policies)
{
	struct selectors *selectors = &policies->scan.selectors;

	for (size_t i = 0; i < selectors->count; i++) {
		struct peer_selector *selector = selectors->items[i];

		selector->ready |= selector->active && !selector->failed;
		peer_selector_put(&policies->classifier.selectors, selector);
	}
	free(selectors->items);
	policies->scan = (struct scan){};
}

static void index_pod_ranges(struct policies *policies, const struct kube_node *node, bool add)
{
	struct ip_blocks blocks = {};

	classifier_list_node_blocks(&policies->classifier, node, &blocks);
	index_blocks(policies, &blocks, add);
	for (size_t i = 0; i < blocks.count; i++) {
		for (struct peer *peer = policies->peers; peer; peer = peer->next) {
			if (prefix_covers(&blocks.items[i].prefix, &peer->prefix))
				peer_mark(policies, peer);
		}
	}
	free(blocks.items);
}

void scan_pod_ranges(struct policies *policies, const struct kube_node *old,
		     const struct kube_node *new)
{
	if (!policies->classifier.unknown_pod->indexed_parts ||
	    (old && new && old->pod_cidrs == new->pod_cidrs))
		return;
	index_pod_ranges(policies, old, false);
	index_pod_ranges(policies, new, true);
}
