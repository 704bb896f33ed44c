#include "agent/ipam/plan.h"

#include <errno.h>
#include <string.h>

#include "agent/ipam/claim.h"
#include "agent/ipam/node_blocks.h"

struct planner {
	const struct plan_input *input;
	const struct kube_node *node;
	struct plan *plan;
	bool mismatched[FAMILY_COUNT]; /* a Lease disagrees with the settings, so none may be made
					*/
};

static int compare_prefixes(const void *a, const void *b)
{
	return prefix_compare(a, b);
}

static void propose(struct planner *planner, enum plan_action action, enum family family,
		    uint32_t index, const struct kube_lease *lease)
{
	struct plan *plan = planner->plan;

	if (plan->action != PLAN_NOTHING)
		return;
	plan->action = action;
	plan->family = family;
	plan->index = index;
	plan->lease = lease;
}

static bool is_this_node(const struct planner *planner, const char *name)
{
	return strcmp(name, planner->input->node_name) == 0;
}

/* Another Node whose podCIDRs overlap the block, or NULL. */
static const struct kube_node *overlapping_node(const struct planner *planner,
						const struct ip_prefix *block)
{
	const struct kube_object *object = store_first(planner->input->store, KUBE_NODE);

	for (; object; object = store_next(object)) {
		const struct kube_node *node = kube_as_node(object);

		for (size_t i = 0; node != planner->node && i < node->pod_cidr_count; i++) {
			if (prefix_overlaps(&node->pod_cidrs[i], block))
				return node;
		}
	}
	return NULL;
}

static void use_pod_cidrs(struct planner *planner)
{
	struct supply *supply = &planner->plan->supply;

	supply->origin = "podCIDRs";
	for (size_t i = 0; i < planner->node->pod_cidr_count; i++) {
		const struct ip_prefix *block = &planner->node->pod_cidrs[i];
		const struct kube_node *other = overlapping_node(planner, block);

		supply->family[prefix_family(block)].served = true;
		if (other)
			supply_report(&planner->plan->supply, prefix_family(block),
				      "PodRangeConflict", "Give each Node podCIDRs of its own.",
				      "this Node's podCIDR %s overlaps that of %s",
				      prefix_text(block), other->meta.name);
		else
			prefix_list_add(&supply->blocks, block);
	}
}

static bool matches_settings(const struct plan_input *input, const struct claim *claim)
{
	enum family family = prefix_family(&claim->block);

	return prefix_equal(&claim->range, &input->family[family].range) &&
	       prefix_length(&claim->block) == input->family[family].block_length;
}

static void report_mismatch(struct planner *planner, enum family family,
			    const struct kube_lease *lease, const struct claim *claim)
{
	const struct plan_input *input = planner->input;

	planner->mismatched[family] = true;
	if (!claim) {
		supply_report(&planner->plan->supply, family, "PodRangeMismatch",
			      "Upgrade Weft on this node.",
			      "the Lease %s is in a format that this release cannot read",
			      lease->meta.name);
		return;
	}
	supply_report(
		&planner->plan->supply, family, "PodRangeMismatch",
		"Give every agent the podCIDRs and blockSize that the Leases record.",
		"the Lease %s of %s divides %s into /%u blocks, but this agent is set to %s and /%u",
		lease->meta.name, claim->node, prefix_text(&claim->range),
		prefix_length(&claim->block), prefix_text(&input->family[family].range),
		input->family[family].block_length);
}

static void read_lease(struct planner *planner, const struct kube_lease *lease)
{
	const struct plan_input *input = planner->input;
	struct claim claim;
	enum family family;
	uint32_t index;
	int err;

	if (claim_parse_name(lease->meta.name, &family, &index) ||
	    !input->family[family].configured)
		return;
	err = claim_from_lease(lease, &claim);
	if (err == -EPROTONOSUPPORT || (!err && !matches_settings(input, &claim))) {
		report_mismatch(planner, family, lease, err ? NULL : &claim);
		return;
	}
	if (err || !is_this_node(planner, claim.node) || lease->meta.deleting ||
	    overlapping_node(planner, &claim.block))
		return;
	if (strcmp(lease->owner_uid, planner->node->meta.uid) == 0)
		prefix_list_add(&planner->plan->supply.blocks, &claim.block);
	else
		propose(planner, PLAN_ADOPT, family, index, lease);
}

/* Leases with different names can overlap if their agents have different block sizes. */
static void drop_overlapped(struct planner *planner, const struct kube_lease *lease)
{
	struct prefix_list *blocks = &planner->plan->supply.blocks;
	struct claim claim;
	size_t kept = 0;

	if (claim_from_lease(lease, &claim) || is_this_node(planner, claim.node))
		return;
	for (size_t i = 0; i < blocks->count; i++) {
		if (!prefix_overlaps(&blocks->items[i], &claim.block))
			blocks->items[kept++] = blocks->items[i];
	}
	blocks->count = kept;
}

static void release_if_empty(struct planner *planner, const struct kube_lease *lease)
{
	struct claim claim;

	if (!claim_from_lease(lease, &claim) && is_this_node(planner, claim.node) &&
	    !lease->meta.deleting && !pool_count_used(planner->input->pool, &claim.block))
		propose(planner, PLAN_DELETE, prefix_family(&claim.block), claim.index, lease);
}

static void each_lease(struct planner *planner,
		       void (*callback)(struct planner *planner, const struct kube_lease *lease))
{
	const struct kube_object *object = store_first(planner->input->store, KUBE_LEASE);

	for (; object; object = store_next(object))
		callback(planner, kube_as_lease(object));
}

static const struct kube_lease *lease_at(const struct plan_input *input, enum family family,
					 uint32_t index)
{
	char name[CLAIM_NAME_SIZE];

	return kube_as_lease(store_get(input->store, KUBE_LEASE, input->lease_namespace,
				       claim_name(name, family, index)));
}

static uint32_t index_count(const struct plan_input *input, enum family family)
{
	unsigned int bits =
		input->family[family].block_length - prefix_length(&input->family[family].range);

	return bits < 32 && (1u << bits) < PLAN_INDEXES_MAX ? 1u << bits : PLAN_INDEXES_MAX;
}

static int block_at(const struct plan_input *input, enum family family, uint32_t index,
		    struct ip_prefix *out)
{
	return prefix_subnet(&input->family[family].range, input->family[family].block_length,
			     index, out);
}

static bool is_free(const struct planner *planner, enum family family, uint32_t index)
{
	struct ip_prefix block;

	return !lease_at(planner->input, family, index) &&
	       !block_at(planner->input, family, index, &block) &&
	       !overlapping_node(planner, &block);
}

/*
 * Each name starts its search at its own place. So nodes that start together rarely collide, and a
 * departed node's block is not the first to be taken again.
 */
static bool find_free(const struct planner *planner, enum family family, uint32_t *out)
{
	uint32_t count = index_count(planner->input, family);
	struct pod_cidrs pod_cidrs = pod_cidrs_list(planner->input->store);
	bool found = false;
	uint64_t start = 0;

	for (const char *c = planner->input->node_name; *c; c++)
		start = (start ^ (unsigned char)*c) * 0x9e3779b97f4a7c15;
	for (uint32_t step = 0; !found && step < count; step++) {
		struct ip_prefix block;

		*out = ((start >> 40) + step) % count;

		/* is_free() walks every Node, which is too slow for thousands of blocks. */
		if (!block_at(planner->input, family, *out, &block) &&
		    pod_cidrs_overlapping(&pod_cidrs, &block))
			continue;
		found = is_free(planner, family, *out);
	}
	free(pod_cidrs.items);
	return found;
}

/* The index of the block that holds an address, under this agent's settings. */
static bool index_of(const struct plan_input *input, const struct ip_addr *addr, uint32_t *out)
{
	enum family family = addr_family(addr);
	uint32_t low = 0, high;

	if (!input->family[family].configured ||
	    !prefix_contains(&input->family[family].range, addr))
		return false;

	/* By bisection, since an offset into an IPv6 range need not fit in 64 bits. */
	for (high = index_count(input, family); low < high;) {
		uint32_t middle = low + (high - low) / 2;
		struct ip_prefix block;

		if (block_at(input, family, middle, &block))
			return false;
		if (prefix_contains(&block, addr)) {
			*out = middle;
			return true;
		}
		if (addr_compare(addr, &block.addr) < 0)
			high = middle;
		else
			low = middle + 1;
	}
	return false;
}

static bool in_pod_cidrs(const struct kube_node *node, const struct ip_addr *addr)
{
	for (size_t i = 0; node && i < node->pod_cidr_count; i++) {
		if (prefix_contains(&node->pod_cidrs[i], addr))
			return true;
	}
	return false;
}

/* No kubelet speaks for a Node that does not exist, and a family may be new to the cluster. */
bool plan_pod_may_have(const struct kube_pod *pod, const struct ip_addr *addr, const void *context)
{
	const struct plan_input *input = context;
	const struct kube_node *node = store_node(input->store, pod->node);
	const struct kube_lease *lease = NULL;
	uint32_t index;

	if (!node || in_pod_cidrs(node, addr) || strcmp(pod->node, input->node_name) == 0 ||
	    !input->family[addr_family(addr)].configured)
		return true;
	if (input->lease_namespace && index_of(input, addr, &index))
		lease = lease_at(input, addr_family(addr), index);
	return lease && lease->holder == pod->node;
}

/* A mistyped nodeName makes this machine's own Node look like another, and must cut off no pod. */
static bool is_this_machine(const struct planner *planner, const char *node_name)
{
	const struct plan_input *input = planner->input;
	const struct kube_node *node = store_node(input->store, node_name);

	for (enum family family = 0; node && family < FAMILY_COUNT; family++) {
		if (input->is_host_addr(&node->internal_ip[family], input->context))
			return true;
	}
	return is_this_node(planner, node_name);
}

/* An orphan is in use outside this node's blocks. Its block is another node's, or is unclaimed. */
static void check_orphan(struct planner *planner, const struct ip_addr *addr, bool may_claim)
{
	const struct ip_prefix single = prefix_of_addr(addr);
	const struct kube_node *other = overlapping_node(planner, &single);
	struct prefix_list *lost = &planner->plan->supply.lost;
	enum family family = addr_family(addr);
	const struct kube_lease *lease;
	struct claim claim;
	uint32_t index;

	for (size_t i = 0; other && i < other->pod_cidr_count; i++) {
		if (prefix_contains(&other->pod_cidrs[i], addr) &&
		    !is_this_machine(planner, other->meta.name))
			prefix_list_add(lost, &other->pod_cidrs[i]);
	}
	if (other || !planner->input->lease_namespace || !index_of(planner->input, addr, &index))
		return;

	lease = lease_at(planner->input, family, index);
	if (lease && !claim_from_lease(lease, &claim) && !is_this_machine(planner, claim.node) &&
	    prefix_contains(&claim.block, addr))
		prefix_list_add(lost, &claim.block);
	else if (may_claim && !planner->mismatched[family] && is_free(planner, family, index))
		propose(planner, PLAN_CREATE, family, index, NULL);
}

static void check_orphans(struct planner *planner, bool may_claim)
{
	const struct supply *supply = &planner->plan->supply;
	const struct ip_addr *addr = NULL;

	while ((addr = pool_next_used(planner->input->pool, addr))) {
		if (!prefix_list_contains(&supply->blocks, addr) &&
		    !prefix_list_contains(&supply->lost, addr) &&
		    !in_pod_cidrs(planner->node, addr))
			check_orphan(planner, addr, may_claim);
	}
}

static void grow(struct planner *planner, enum family family)
{
	const struct plan_input *input = planner->input;
	struct supply *supply = &planner->plan->supply;
	bool needed = true;
	uint32_t index;

	for (size_t i = 0; i < supply->blocks.count; i++) {
		if (prefix_family(&supply->blocks.items[i]) == family)
			needed = input->family[family].wants_more;
	}
	supply->family[family].served = true;
	supply->family[family].can_grow =
		!planner->mismatched[family] && supply->blocks.count < SUPPLY_BLOCKS_MAX;
	if (!needed || !supply->family[family].can_grow)
		return;
	if (find_free(planner, family, &index)) {
		propose(planner, PLAN_CREATE, family, index, NULL);
		return;
	}
	/* A Lease that is about to be adopted is a block to come. */
	if (planner->plan->action != PLAN_NOTHING)
		return;
	supply->family[family].can_grow = false;
	supply_report(&planner->plan->supply, family, "PodRangeExhausted",
		      "Remove Nodes that are gone, or move pods to nodes with free addresses.",
		      "the pod range %s is exhausted: all %u of its /%u blocks are claimed",
		      prefix_text(&input->family[family].range), index_count(input, family),
		      input->family[family].block_length);
}

static void use_leases(struct planner *planner)
{
	planner->plan->supply.origin = "leases";
	each_lease(planner, read_lease);
	if (planner->mismatched[FAMILY_V4] || planner->mismatched[FAMILY_V6])
		each_lease(planner, drop_overlapped);
	check_orphans(planner, true);
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (planner->input->family[family].configured)
			grow(planner, family);
	}
}

static void report_no_source(struct planner *planner)
{
	const struct plan_input *input = planner->input;

	planner->plan->supply.origin = input->lease_namespace ? "leases" : "podCIDRs";
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (!input->family[family].configured)
			continue;
		planner->plan->supply.family[family].served = true;
		if (planner->node)
			supply_report(&planner->plan->supply, family, "NoPodCIDRs",
				      "Set spec.podCIDRs in its manifest.",
				      "the Node %s has no podCIDRs", input->node_name);
		else
			supply_report(
				&planner->plan->supply, family, "NodeMissing",
				"Check nodeName, or restart the kubelet so that it registers again.",
				"the Node %s does not exist", input->node_name);
	}
}

void plan_make(const struct plan_input *input, struct plan *out)
{
	struct planner planner = {
		.input = input,
		.node = store_node(input->store, input->node_name),
		.plan = out,
	};

	memset(out, 0, sizeof(*out));
	if (planner.node && planner.node->pod_cidr_count) {
		use_pod_cidrs(&planner);
		check_orphans(&planner, false);
		if (input->lease_namespace)
			each_lease(&planner, release_if_empty);
	} else if (planner.node && input->lease_namespace) {
		use_leases(&planner);
	} else {
		report_no_source(&planner);
		check_orphans(&planner, false);
	}
	qsort(out->supply.blocks.items, out->supply.blocks.count, sizeof(struct ip_prefix),
	      compare_prefixes);
}
