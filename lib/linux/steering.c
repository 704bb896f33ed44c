#include "lib/linux/steering.h"

#include <arpa/inet.h>
#include <string.h>

#include "lib/azure/imds.h"

enum priority {
	/*
	 * For IPv6, bpf_fib_lookup() ignores suppress_prefixlength, and the next rule would give it
	 * the default route. The dataplane asks as if a packet had come by the primary NIC.
	 */
	PRIORITY_DATAPLANE = 1190,
	PRIORITY_LOCAL_PODS,
	PRIORITY_FROM_SUBNET,
	PRIORITY_TO_SUBNET,
};

/* A NIC's table is this plus its ifindex. */
#define TABLE_BASE 1190000000u
#define TABLE_COUNT 10000000u

/* The source of Azure's router advertisements. */
#define IPV6_GATEWAY "fe80::1234:5678:9abc"

#define PLAN_MAX (4 * FAMILY_COUNT * UPLINKS_MAX)

struct plan {
	struct netlink *netlink;
	const struct steering *steering;
	struct ip_addr gateways[UPLINKS_MAX][FAMILY_COUNT];

	struct route_info routes[PLAN_MAX];
	bool route_present[PLAN_MAX];
	size_t route_count;
	struct rule_info rules[PLAN_MAX];
	bool rule_present[PLAN_MAX];
	size_t rule_count;
};

static struct ip_prefix everything(enum family family)
{
	struct ip_addr any = addr_wildcard(family);

	return prefix_make(&any, 0);
}

/* The kernel lists the routes to one destination by metric, so the first is the one in use. */
static int note_gateway(const struct route_info *route, void *context)
{
	struct plan *plan = context;

	if (route->table != RT_TABLE_MAIN || prefix_length(&route->dst) ||
	    addr_family(&route->gateway) != prefix_family(&route->dst))
		return 0;
	for (size_t i = 0; i < plan->steering->count; i++) {
		struct ip_addr *gateway = &plan->gateways[i][prefix_family(&route->dst)];

		if (plan->steering->nics[i].ifindex == route->ifindex && addr_is_unset(gateway))
			*gateway = route->gateway;
	}
	return 0;
}

static uint32_t table_of(const struct plan *plan, size_t nic)
{
	return TABLE_BASE + (uint32_t)plan->steering->nics[nic].ifindex % TABLE_COUNT;
}

/* Plans a route, in the table of the NIC `owner`, that leaves by the NIC `via`. */
static void plan_route(struct plan *plan, size_t owner, struct ip_prefix dst, size_t via)
{
	const struct steered_nic *nic = &plan->steering->nics[via];
	enum family family = prefix_family(&dst);
	struct ip_addr gateway = plan->gateways[via][family];

	if (addr_is_unset(&gateway) && family == FAMILY_V4)
		prefix_addr_at(&nic->subnet[family], 1, &gateway);
	else if (addr_is_unset(&gateway))
		addr_parse(IPV6_GATEWAY, &gateway);
	plan->routes[plan->route_count++] = (struct route_info){
		.dst = dst,
		.gateway = gateway,
		.ifindex = nic->ifindex,
		.table = table_of(plan, owner),
		.protocol = RTPROT_KERNEL,
		.onlink = !addr_is_link_local(&gateway),
	};
}

static void plan_rule(struct plan *plan, enum priority priority, struct ip_prefix subnet,
		      uint32_t table)
{
	bool by_source = priority == PRIORITY_DATAPLANE || priority == PRIORITY_FROM_SUBNET;
	struct ip_prefix any = everything(prefix_family(&subnet));
	struct rule_info *rule = &plan->rules[plan->rule_count++];

	*rule = (struct rule_info){
		.from = by_source ? subnet : any,
		.to = by_source ? any : subnet,
		.priority = priority,
		.table = table,
		.longer_than = priority == PRIORITY_LOCAL_PODS ? prefix_length(&subnet) : 0,
		.protocol = RTPROT_KERNEL,
	};
	if (priority == PRIORITY_DATAPLANE)
		memcpy(rule->input, plan->steering->nics[0].name, sizeof(rule->input));
}

static void plan_family(struct plan *plan, enum family family)
{
	const struct steering *steering = plan->steering;
	const struct ip_addr imds = addr_from_v4(htonl(IMDS_ADDRESS));
	bool has_primary = steering->nics[0].subnet[family].bits, steered = false;

	for (size_t i = 1; i < steering->count; i++) {
		struct ip_prefix subnet = steering->nics[i].subnet[family];

		if (!subnet.bits)
			continue;
		steered = true;
		plan_route(plan, i, everything(family), i);
		if (family == FAMILY_V4)
			plan_route(plan, i, prefix_of_addr(&imds), 0);
		else
			plan_rule(plan, PRIORITY_DATAPLANE, subnet, table_of(plan, i));
		plan_rule(plan, PRIORITY_LOCAL_PODS, subnet, RT_TABLE_MAIN);
		plan_rule(plan, PRIORITY_FROM_SUBNET, subnet, table_of(plan, i));
		if (has_primary)
			plan_rule(plan, PRIORITY_TO_SUBNET, subnet, table_of(plan, 0));
	}
	if (steered && has_primary)
		plan_route(plan, 0, everything(family), 0);
}

static int inspect_route(const struct route_info *route, void *context)
{
	struct plan *plan = context;

	if (route->table < TABLE_BASE || route->table >= TABLE_BASE + TABLE_COUNT)
		return 0;
	for (size_t i = 0; i < plan->route_count; i++) {
		const struct route_info *wanted = &plan->routes[i];

		/* A wrong next hop is replaced later, not deleted, so traffic never stops. */
		if (wanted->table == route->table && prefix_equal(&wanted->dst, &route->dst)) {
			plan->route_present[i] |= wanted->ifindex == route->ifindex &&
						  addr_equal(&wanted->gateway, &route->gateway);
			return 0;
		}
	}
	return route->protocol == RTPROT_KERNEL ? route_delete(plan->netlink, route) : 0;
}

static int inspect_rule(const struct rule_info *rule, void *context)
{
	struct plan *plan = context;

	if (rule->protocol != RTPROT_KERNEL || rule->priority < PRIORITY_DATAPLANE ||
	    rule->priority > PRIORITY_TO_SUBNET)
		return 0;
	for (size_t i = 0; i < plan->rule_count; i++) {
		const struct rule_info *wanted = &plan->rules[i];

		if (wanted->priority == rule->priority && wanted->table == rule->table &&
		    wanted->longer_than == rule->longer_than &&
		    strcmp(wanted->input, rule->input) == 0 &&
		    prefix_equal(&wanted->from, &rule->from) &&
		    prefix_equal(&wanted->to, &rule->to)) {
			plan->rule_present[i] = true;
			return 0;
		}
	}
	return rule_delete(plan->netlink, rule);
}

static void tally(int result, unsigned int *added, int *first_error)
{
	if (!result && added)
		++*added;
	if (!*first_error)
		*first_error = result;
}

int steering_apply(struct netlink *netlink, const struct steering *steering, unsigned int *added)
{
	struct plan plan = { .netlink = netlink, .steering = steering };
	int err = steering->count > 1 ? route_each(netlink, note_gateway, &plan) : 0;

	for (enum family family = 0; family < FAMILY_COUNT; family++)
		plan_family(&plan, family);
	if (!err)
		err = rule_each(netlink, inspect_rule, &plan);
	if (!err)
		err = route_each(netlink, inspect_route, &plan);
	if (err)
		return err;

	for (size_t i = 0; i < plan.route_count; i++) {
		if (!plan.route_present[i])
			tally(route_add(netlink, &plan.routes[i]), added, &err);
	}
	for (size_t i = 0; i < plan.rule_count; i++) {
		if (!plan.rule_present[i])
			tally(rule_add(netlink, &plan.rules[i]), added, &err);
	}
	return err;
}

int steering_remove(struct netlink *netlink)
{
	return steering_apply(netlink, &(struct steering){}, NULL);
}
