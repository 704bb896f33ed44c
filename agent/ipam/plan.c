#include "agent/ipam/plan.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "agent/ipam/claim.h"

struct planner {
	const struct plan_input *input;
	const struct kube_node *node;
	struct plan *plan;
	bool refused[FAMILY_COUNT]; /* a Lease disagrees with the settings, so none may be made */
};

static bool list_contains(const struct prefix_list *list, const struct ip_addr *addr)
{
	for (size_t i = 0; i < list->count; i++) {
		if (prefix_contains(&list->items[i], addr))
			return true;
	}
	return false;
}

static void list_add(struct prefix_list *list, const struct ip_prefix *prefix)
{
	if (list->count < SUPPLY_BLOCKS_MAX)
		list->items[list->count++] = *prefix;
}

static int compare_prefixes(const void *a, const void *b)
{
	return prefix_compare(a, b);
}

/* The first problem of a family is the one that is reported. */
PRINTF(5, 6)
static void report(struct planner *planner, enum family family, const char *reason,
		   const char *remedy, const char *format, ...)
{
	struct supply_problem *problem = &planner->plan->supply.family[family].problem;
	va_list arguments;

	if (problem->reason)
		return;
	problem->reason = reason;
	problem->remedy = remedy;
	va_start(arguments, format);
	vsnprintf(problem->text, sizeof(problem->text), format, arguments);
	va_end(arguments);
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
static const struct kube_node *rival_node(const struct planner *planner,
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
		const struct kube_node *rival = rival_node(planner, block);

		supply->family[prefix_family(block)].served = true;
		if (rival)
			report(planner, prefix_family(block), "PodRangeConflict",
			       "Give each Node podCIDRs of its own.",
			       "this Node's podCIDR %s overlaps that of %s", prefix_text(block),
			       rival->meta.name);
		else
			list_add(&supply->blocks, block);
	}
}

static bool agrees(const struct plan_input *input, const struct claim *claim)
{
	enum family family = prefix_family(&claim->block);

	return prefix_equal(&claim->range, &input->family[family].range) &&
	       prefix_length(&claim->block) == input->family[family].block_length;
}

static void refuse(struct planner *planner, enum family family, const struct kube_lease *lease,
		   const struct claim *claim)
{
	const struct plan_input *input = planner->input;

	planner->refused[family] = true;
	if (!claim) {
		report(planner, family, "PodRangeMismatch", "Upgrade Weft on this node.",
		       "the Lease %s is in a format that this release cannot read",
		       lease->meta.name);
		return;
	}
	report(planner, family, "PodRangeMismatch",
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
	if (err == -EPROTONOSUPPORT || (!err && !agrees(input, &claim))) {
		refuse(planner, family, lease, err ? NULL : &claim);
		return;
	}
	if (err || !is_this_node(planner, claim.node) || lease->meta.deleting ||
	    rival_node(planner, &claim.block))
		return;
	if (strcmp(lease->owner_uid, planner->node->meta.uid) == 0)
		list_add(&planner->plan->supply.blocks, &claim.block);
	else
		propose(planner, PLAN_ADOPT, family, index, lease);
}

/* Names keep claims apart only while every agent divides the range alike. */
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
		       void (*visit)(struct planner *planner, const struct kube_lease *lease))
{
	const struct kube_object *object = store_first(planner->input->store, KUBE_LEASE);

	for (; object; object = store_next(object))
		visit(planner, kube_as_lease(object));
}

static const struct kube_lease *lease_at(const struct planner *planner, enum family family,
					 uint32_t index)
{
	char name[CLAIM_NAME_SIZE];

	return kube_as_lease(store_get(planner->input->store, KUBE_LEASE,
				       planner->input->lease_namespace,
				       claim_name(name, family, index)));
}

static uint32_t index_count(const struct plan_input *input, enum family family)
{
	unsigned int bits =
		input->family[family].block_length - prefix_length(&input->family[family].range);

	return bits < 32 && (1u << bits) < PLAN_INDEXES_MAX ? 1u << bits : PLAN_INDEXES_MAX;
}

static bool is_free(const struct planner *planner, enum family family, uint32_t index)
{
	const struct plan_input *input = planner->input;
	struct ip_prefix block;

	return !lease_at(planner, family, index) &&
	       !prefix_subnet(&input->family[family].range, input->family[family].block_length,
			      index, &block) &&
	       !rival_node(planner, &block);
}

/*
 * Each name starts its search at its own place. So nodes that start together rarely collide, and a
 * departed node's block is not the first to be taken again.
 */
static bool find_free(const struct planner *planner, enum family family, uint32_t *out)
{
	uint32_t count = index_count(planner->input, family);
	uint64_t start = 0;

	for (const char *c = planner->input->node_name; *c; c++)
		start = (start ^ (unsigned char)*c) * 0x9e3779b97f4a7c15;
	for (uint32_t step = 0; step < count; step++) {
		uint32_t index = ((start >> 40) + step) % count;

		if (is_free(planner, family, index)) {
			*out = index;
			return true;
		}
	}
	return false;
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

		if (prefix_subnet(&input->family[family].range, input->family[family].block_length,
				  middle, &block))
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

static bool in_own_pod_cidrs(const struct planner *planner, const struct ip_addr *addr)
{
	for (size_t i = 0; planner->node && i < planner->node->pod_cidr_count; i++) {
		if (prefix_contains(&planner->node->pod_cidrs[i], addr))
			return true;
	}
	return false;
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

/* An address in use outside this node's blocks: either another node has its block, or none does. */
static void settle_stray(struct planner *planner, const struct ip_addr *addr, bool may_claim)
{
	const struct ip_prefix single = prefix_of_addr(addr);
	const struct kube_node *rival = rival_node(planner, &single);
	struct prefix_list *lost = &planner->plan->supply.lost;
	enum family family = addr_family(addr);
	const struct kube_lease *lease;
	struct claim claim;
	uint32_t index;

	for (size_t i = 0; rival && i < rival->pod_cidr_count; i++) {
		if (prefix_contains(&rival->pod_cidrs[i], addr) &&
		    !is_this_machine(planner, rival->meta.name))
			list_add(lost, &rival->pod_cidrs[i]);
	}
	if (rival || !planner->input->lease_namespace || !index_of(planner->input, addr, &index))
		return;

	lease = lease_at(planner, family, index);
	if (lease && !claim_from_lease(lease, &claim) && !is_this_machine(planner, claim.node) &&
	    prefix_contains(&claim.block, addr))
		list_add(lost, &claim.block);
	else if (may_claim && !planner->refused[family] && is_free(planner, family, index))
		propose(planner, PLAN_CREATE, family, index, NULL);
}

static void settle_strays(struct planner *planner, bool may_claim)
{
	const struct supply *supply = &planner->plan->supply;
	const struct ip_addr *addr = NULL;

	while ((addr = pool_next_used(planner->input->pool, addr))) {
		if (!list_contains(&supply->blocks, addr) && !list_contains(&supply->lost, addr) &&
		    !in_own_pod_cidrs(planner, addr))
			settle_stray(planner, addr, may_claim);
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
		!planner->refused[family] && supply->blocks.count < SUPPLY_BLOCKS_MAX;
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
	report(planner, family, "PodRangeExhausted",
	       "Remove Nodes that are gone, or move pods to nodes with free addresses.",
	       "the pod range %s is exhausted: all %u of its /%u blocks are claimed",
	       prefix_text(&input->family[family].range), index_count(input, family),
	       input->family[family].block_length);
}

static void use_leases(struct planner *planner)
{
	planner->plan->supply.origin = "leases";
	each_lease(planner, read_lease);
	if (planner->refused[FAMILY_V4] || planner->refused[FAMILY_V6])
		each_lease(planner, drop_overlapped);
	settle_strays(planner, true);
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (planner->input->family[family].configured)
			grow(planner, family);
	}
}

static void go_without(struct planner *planner)
{
	const struct plan_input *input = planner->input;

	planner->plan->supply.origin = input->lease_namespace ? "leases" : "podCIDRs";
	for (enum family family = 0; family < FAMILY_COUNT; family++) {
		if (!input->family[family].configured)
			continue;
		planner->plan->supply.family[family].served = true;
		if (planner->node)
			report(planner, family, "NoPodCIDRs", "Set spec.podCIDRs in its manifest.",
			       "the Node %s has no podCIDRs", input->node_name);
		else
			report(planner, family, "NodeMissing",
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
		settle_strays(&planner, false);
		if (input->lease_namespace)
			each_lease(&planner, release_if_empty);
	} else if (planner.node && input->lease_namespace) {
		use_leases(&planner);
	} else {
		go_without(&planner);
		settle_strays(&planner, false);
	}
	qsort(out->supply.blocks.items, out->supply.blocks.count, sizeof(struct ip_prefix),
	      compare_prefixes);
}
