/* Each policy's gateways, the address that this node has for it, and weft_exits. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/egress/internal.h"
#include "agent/host/host.h"
#include "lib/linux/netlink.h"

bool candidate_is_local(const struct egress *egress, const struct egress_candidate *candidate)
{
	return strcmp(candidate->node->meta.name, egress->agent->node_name) == 0;
}

__be32 candidate_address(const struct egress *egress, const struct egress_candidate *candidate)
{
	if (candidate_is_local(egress, candidate))
		return host_addr(egress->agent->host, FAMILY_V4)->word[3];
	return candidate->node->internal_ip[FAMILY_V4].word[3];
}

static int compare_plans(const void *left, const void *right)
{
	const struct egress_plan *a = left, *b = right;

	return strcmp(a->policy->meta.name, b->policy->meta.name);
}

struct egress_plan *plan_find(const struct egress *egress, const char *policy_name)
{
	const struct kube_egress_policy policy = { .meta.name = policy_name };
	const struct egress_plan key = { .policy = &policy };

	if (!egress->plans.count)
		return NULL;
	return bsearch(&key, egress->plans.items, egress->plans.count, sizeof(key), compare_plans);
}

/* ---- This node's address ---- */

static const struct host_uplink *link_named(const struct host *host, const char *name)
{
	const struct host_uplink *links;

	for (size_t i = host_uplinks(host, &links); i--;)
		if (name[0] ? strcmp(links[i].name, name) == 0 : i == 0)
			return &links[i];
	for (size_t i = host_other_links(host, &links); i--;)
		if (strcmp(links[i].name, name) == 0)
			return &links[i];
	return NULL;
}

static int ifindex_if_holder(const struct address_info *address, void *wanted)
{
	return addr_equal(&address->prefix.addr, wanted) ? address->ifindex : 0;
}

/* Azure takes an address only from its own NIC. One on a dummy link leaves as the routes say. */
static uint32_t link_of_address(const struct host *host, struct ip_addr addr)
{
	AUTO(netlink_close) struct netlink *netlink = NULL;
	struct link_info link;

	if (netlink_open(&netlink, NETLINK_ROUTE) ||
	    link_get(netlink, address_each(netlink, ifindex_if_holder, &addr), &link) ||
	    link.flags & IFF_LOOPBACK || strcmp(link.kind, "dummy") == 0 ||
	    !host_uses_link(host, link.ifindex))
		return 0;
	return (uint32_t)link.ifindex;
}

static bool find_exit(const struct host *host, const struct kube_egress_gateway *gateway,
		      struct egress_plan *plan)
{
	const struct host_uplink *link = link_named(host, gateway->interface);

	if (!addr_is_unset(&gateway->addr)) {
		snprintf(plan->fault, FAULT_SIZE, "no interface has the address %s",
			 addr_text(&gateway->addr));
		if (!host_has_addr(host, &gateway->addr))
			return false;
		plan->exit.addr[addr_family(&gateway->addr)] = gateway->addr;
		plan->exit.ifindex = link_of_address(host, gateway->addr);
		return true;
	}
	snprintf(plan->fault, FAULT_SIZE, "there is no interface %.40s with an address",
		 gateway->interface);
	if (!link ||
	    (addr_is_unset(&link->addr[FAMILY_V4]) && addr_is_unset(&link->addr[FAMILY_V6])))
		return false;
	memcpy(plan->exit.addr, link->addr, sizeof(link->addr));
	plan->exit.ifindex = (uint32_t)link->ifindex;
	return true;
}

/* A node that several entries select takes the first for which it has an address. */
static void plan_exit(const struct egress *egress, struct egress_plan *plan)
{
	const struct kube_egress_policy *policy = plan->policy;
	const struct host *host = egress->agent->host;

	for (size_t i = 0; i < plan->candidates.count; i++) {
		struct egress_candidate *each = &plan->candidates.items[i];

		if (!candidate_is_local(egress, each))
			continue;
		each->health = EGRESS_SILENT;
		if (!plan->serves && find_exit(host, &policy->gateways[each->entry], plan)) {
			each->health = EGRESS_ANSWERS;
			plan->serves = true;
			plan->fault[0] = '\0';
		}
	}
	for (size_t i = 0; plan->serves && i < policy->destination_count; i++) {
		enum family family = prefix_family(&policy->destinations[i]);

		if (addr_is_unset(&plan->exit.addr[family]) &&
		    !addr_is_unset(host_addr(host, family)))
			snprintf(plan->fault, FAULT_SIZE, "it has no %s address for %s",
				 family_name(family), prefix_text(&policy->destinations[i]));
	}
}

/* ---- The plans ---- */

static void inherit_health(const struct egress *egress, struct egress_plan *plan)
{
	const struct egress_plan *old = plan_find(egress, plan->policy->meta.name);

	plan->idle_passes = old ? old->idle_passes : IDLE_PASSES_MAX;
	for (size_t i = 0; old && i < plan->candidates.count; i++) {
		struct egress_candidate *each = &plan->candidates.items[i];

		for (size_t j = 0; j < old->candidates.count; j++) {
			if (candidate_address(egress, &old->candidates.items[j]) !=
			    candidate_address(egress, each))
				continue;
			each->health = old->candidates.items[j].health;
			plan->probes[i] = old->probes[j];
		}
	}
}

static struct egress_plan plan_make(const struct egress *egress, const struct kube_object *object)
{
	struct egress_plan plan = { .policy = kube_as_egress_policy(kube_object_ref(object)) };

	plan.id = egress_policy_id(plan.policy);
	egress_candidates_find(egress->agent->store, plan.policy, &plan.candidates);
	for (size_t i = 0; i < plan.candidates.count; i++)
		kube_object_ref(&plan.candidates.items[i].node->meta);
	plan.probes = must(calloc(plan.candidates.count + 1, sizeof(*plan.probes)));
	inherit_health(egress, &plan);
	plan_exit(egress, &plan);
	return plan;
}

void plans_clear(struct egress *egress)
{
	while (egress->plans.count) {
		struct egress_plan *plan = &egress->plans.items[--egress->plans.count];

		for (size_t i = 0; i < plan->candidates.count; i++)
			kube_object_unref(&plan->candidates.items[i].node->meta);
		kube_object_unref(&plan->policy->meta);
		free(plan->candidates.items);
		free(plan->probes);
	}
	free(take(egress->plans.items));
}

void plans_rebuild(struct egress *egress)
{
	const struct kube_object *object = store_first(egress->agent->store, KUBE_EGRESS_POLICY);
	struct egress_plan *plans = NULL;
	size_t count = 0;

	for (; object && !egress->view.disabled; object = store_next(object))
		must(array_push(plans, count, plan_make(egress, object)));
	array_sort(plans, count, compare_plans);
	plans_clear(egress);
	egress->plans.items = plans;
	egress->plans.count = count;
}

/* ---- weft_exits ---- */

struct exit_entry {
	struct egress_choice key;
	struct egress_exit value;
};

struct exit_list {
	struct datapath *datapath;
	struct exit_entry *items;
	size_t count;
};

static int compare_exits(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct egress_choice));
}

/*
 * Connections leave a silent gateway only for one that answers. When none does, the fault may be
 * this node's own, and they can resume when it is over.
 */
static void list_exits(const struct egress *egress, const struct egress_plan *plan,
		       struct exit_list *list)
{
	size_t first = list->count;

	for (size_t i = 0; i < plan->candidates.count; i++) {
		const struct egress_candidate *each = &plan->candidates.items[i];
		struct exit_entry entry = { .key = { plan->id, candidate_address(egress, each) } };
		bool local = candidate_is_local(egress, each);

		if (local)
			entry.value = plan->exit;
		if (local ? plan->serves : plan->probes[i].missed_alone < PROBES_MISSED_MAX)
			must(array_push(list->items, list->count, entry));
	}
	if (list->count == first)
		return;
	/* A node that several entries select is in the ring once. */
	list->count = first + array_sort_unique_items(list->items + first, list->count - first,
						      sizeof(*list->items), compare_exits);
	for (size_t i = first; i < list->count; i++)
		list->items[i].value.next =
			list->items[i + 1 < list->count ? i + 1 : first].key.gateway;
}

static int prune_exit(const void *key, const void *value, void *context)
{
	const struct exit_list *list = context;

	if (list->count &&
	    bsearch(key, list->items, list->count, sizeof(*list->items), compare_exits))
		return 0;
	return table_delete(list->datapath, TABLE_EXITS, key);
}

int exits_write(struct egress *egress)
{
	struct exit_list list = { .datapath = egress->agent->datapath };
	int err = 0;

	for (size_t i = 0; i < egress->plans.count; i++)
		list_exits(egress, &egress->plans.items[i], &list);
	array_sort(list.items, list.count, compare_exits);
	if (table_count(list.datapath, TABLE_EXITS))
		err = table_each(list.datapath, TABLE_EXITS, prune_exit, &list);
	for (size_t i = 0; !err && i < list.count; i++) {
		const struct exit_entry *entry = &list.items[i];
		struct egress_exit held;

		if (table_get(list.datapath, TABLE_EXITS, &entry->key, &held) ||
		    memcmp(&held, &entry->value, offsetof(struct egress_exit, unanswered_since)) !=
			    0)
			err = table_put(list.datapath, TABLE_EXITS, &entry->key, &entry->value);
	}
	free(list.items);
	return err;
}
