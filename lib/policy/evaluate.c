#include "lib/policy/evaluate.h"

#include <netinet/in.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/policy/forwarded.h"
#include "lib/policy/names/pattern.h"

#define DNS_PORT 53

enum match {
	MATCH_NO,
	MATCH_MAYBE, /* it depends on labels or ports that are not known */
	MATCH_YES,
};

struct question {
	const struct connection *connection;
	struct flow_end peer;
	bool peer_is_inside;   /* it is a pod or a node */
	bool only_host_denies; /* it is the pod's own node, on ingress */
	bool with_dry_runs;
	struct evaluation *evaluation;
};

static bool in_pod_range(const struct store *store, const struct policy_settings *settings,
			 const struct ip_addr *addr)
{
	struct ip_prefix alone = prefix_of_addr(addr);

	for (const struct kube_object *object = store_first(store, KUBE_NODE); object;
	     object = store_next(object)) {
		const struct kube_node *node = kube_as_node(object);

		for (size_t i = 0; i < node->pod_cidr_count; i++) {
			if (prefix_contains(&node->pod_cidrs[i], addr))
				return true;
		}
	}
	return settings_cover(settings, &alone);
}

struct flow_end flow_end_at(const struct store *store, const struct policy_settings *settings,
			    const struct ip_addr *addr)
{
	struct flow_end end = { owner_at(store, addr), *addr };

	if (!end.owner.namespace && !end.owner.node)
		end.owner.unknown = in_pod_range(store, settings, addr);
	return end;
}

static bool block_holds(const struct question *question, const struct kube_peer *block)
{
	const struct ip_addr *addr = &question->peer.addr;

	if (block->outside && question->peer_is_inside)
		return false;
	if (addr_is_unset(addr)) {
		bool whole = prefix_length(&block->cidr) == 0 && !block->except_count;

		question->evaluation->lacked_address |= !whole;
		return whole && prefix_family(&block->cidr) == question->connection->family;
	}
	for (size_t i = 0; i < block->except_count; i++) {
		if (prefix_contains(&block->except[i], addr))
			return false;
	}
	return prefix_contains(&block->cidr, addr);
}

static bool names_hold(const struct question *question, const struct applied_policy *applied,
		       const struct kube_peer *peer)
{
	const struct learned_names *names = &question->connection->names;

	if (names_are_outside(peer) && question->peer_is_inside)
		return false;
	for (size_t i = 0; i < names->count; i++) {
		if (addr_equal(&names->items[i].addr, &question->peer.addr) &&
		    (names->items[i].trusted || applied->policy->meta.namespace[0]) &&
		    name_patterns_match(peer->domains, peer->domain_count, names->items[i].name))
			return true;
	}
	return false;
}

static enum match match_peers(const struct question *question, const struct applied_policy *applied,
			      const struct kube_rule *rule)
{
	const struct ip_owner *owner = &question->peer.owner;
	enum match match = rule->peer_count ? MATCH_NO : MATCH_YES;

	if (question->connection->forwarded && forwarded_is_world_to(rule))
		return forwarded_matches(rule, question->connection->family) ? MATCH_YES : MATCH_NO;
	for (size_t i = 0; i < rule->peer_count; i++) {
		const struct kube_peer *peer = &rule->peers[i];

		if ((peer_traits(peer) & PEER_HAS_CIDR && block_holds(question, peer)) ||
		    (peer_traits(peer) & PEER_HAS_NAMES && names_hold(question, applied, peer)) ||
		    peer_selects(peer, applied->policy->meta.namespace, owner))
			return MATCH_YES;
		if (peer_traits(peer) & PEER_SELECTS_PODS && owner->unknown)
			match = MATCH_MAYBE;
	}
	return match;
}

static bool pod_names_port(const struct kube_pod *pod, const char *name,
			   const struct connection *connection)
{
	for (size_t i = 0; pod && i < pod->port_count; i++) {
		if (pod->ports[i].name == name && pod->ports[i].port == connection->port &&
		    pod->ports[i].protocol == connection->protocol)
			return true;
	}
	return false;
}

static enum match match_ports(const struct connection *connection, const struct kube_rule *rule)
{
	enum match match = rule->port_count ? MATCH_NO : MATCH_YES;
	bool has_ports = connection->protocol == IPPROTO_TCP ||
			 connection->protocol == IPPROTO_UDP ||
			 connection->protocol == IPPROTO_SCTP;

	for (size_t i = 0; i < rule->port_count; i++) {
		const struct kube_rule_port *port = &rule->ports[i];

		if ((port->protocol ? port->protocol != connection->protocol : !has_ports) ||
		    (connection->query && port_filters_queries(port) &&
		     !name_patterns_match(port->queries, port->query_count, connection->query)))
			continue;
		if (port->name[0]
			    ? pod_names_port(connection->to.owner.pod, port->name, connection)
			    : port->first <= connection->port && connection->port <= port->last)
			return MATCH_YES;
		if (port->name[0] && connection->to.owner.unknown)
			match = MATCH_MAYBE;
	}
	return match;
}

static enum match match_rule(const struct question *question, const struct applied_policy *applied,
			     const struct kube_rule *rule)
{
	enum match ports, peers;

	if (question->only_host_denies && !rule_denies_host(rule))
		return MATCH_NO;
	if (rule_is_unsupported(rule))
		return rule->action == KUBE_ACCEPT ? MATCH_NO : MATCH_YES;
	ports = match_ports(question->connection, rule);
	if (ports == MATCH_NO)
		return MATCH_NO;
	peers = match_peers(question, applied, rule);
	return peers < ports ? peers : ports;
}

/*
 * A rule that might match counts only if that lets less through. In the namespace tier the walk
 * goes on after an accept, since any deny beats it.
 */
static struct tier_result walk_tier(const struct question *question, enum kube_tier tier)
{
	const struct applied_policies *policies = &question->evaluation->policies;
	struct tier_result result = { .outcome = OUTCOME_NOT_SELECTED }, accepted = {};

	for (size_t i = 0; i < policies->count; i++) {
		const struct applied_policy *applied = &policies->items[i];

		if (applied->policy->tier != tier || (applied->dry_run && !question->with_dry_runs))
			continue;
		if (applied->isolates && !question->only_host_denies)
			result.outcome = OUTCOME_ISOLATED;
		else if (result.outcome == OUTCOME_NOT_SELECTED)
			result.outcome = OUTCOME_NO_MATCH;
		for (size_t j = 0; j < applied->rules.count; j++) {
			const struct kube_rule *rule = &applied->rules.items[j];
			enum match match = match_rule(question, applied, rule);

			if (match == MATCH_NO)
				continue;
			if (rule->action == KUBE_DENY || rule_is_unsupported(rule))
				return (struct tier_result){ OUTCOME_DENY, applied, j };
			if (rule->action == KUBE_PASS &&
			    (match == MATCH_YES || tier == KUBE_TIER_ADMIN))
				result = (struct tier_result){ OUTCOME_PASS, applied, j };
			if (match == MATCH_YES && result.outcome == OUTCOME_PASS)
				return result;
			if (match == MATCH_YES && !accepted.applied)
				accepted = (struct tier_result){ OUTCOME_ACCEPT, applied, j };
			if (accepted.applied && tier != KUBE_TIER_NAMESPACE)
				return accepted;
		}
	}
	return accepted.applied ? accepted : result;
}

/* Returns whether the tier decided the verdict. */
static bool consult(const struct question *question, enum kube_tier tier)
{
	struct evaluation *evaluation = question->evaluation;
	enum outcome outcome;

	evaluation->tiers[tier] = walk_tier(question, tier);
	outcome = evaluation->tiers[tier].outcome;
	if (outcome == OUTCOME_ACCEPT)
		evaluation->verdict = VERDICT_ALLOW;
	else if (outcome == OUTCOME_DENY)
		evaluation->verdict = VERDICT_DENY;
	else if (outcome == OUTCOME_ISOLATED)
		evaluation->verdict = VERDICT_ISOLATED;
	else
		return false;
	evaluation->decider = tier;
	return true;
}

static void consult_below_admin(const struct question *question)
{
	struct evaluation *evaluation = question->evaluation;

	evaluation->verdict = VERDICT_ALLOW;
	evaluation->decider = KUBE_TIER_COUNT;
	evaluation->tiers[KUBE_TIER_BASELINE] = (struct tier_result){};
	if (!consult(question, KUBE_TIER_NAMESPACE))
		consult(question, KUBE_TIER_BASELINE);
}

/* A pod that names no node is taken to be on the agent's. */
static bool is_host_of(const struct policy_settings *settings, const struct flow_end *subject,
		       const struct flow_end *peer)
{
	const char *node = subject->owner.pod ? subject->owner.pod->node : "";

	if (node[0] && (!settings->node_name || strcmp(node, settings->node_name) != 0))
		return peer->owner.node && peer->owner.node->meta.name == node;
	return settings_host_has(settings, &peer->addr, &peer->owner);
}

void evaluate(const struct store *store, const struct policy_settings *settings,
	      const struct connection *connection, enum direction direction, struct evaluation *out)
{
	const struct flow_end *subject = direction == EGRESS ? &connection->from : &connection->to;
	struct question question = { connection,
				     direction == EGRESS ? connection->to : connection->from,
				     .only_host_denies = connection->from_own_node,
				     .evaluation = out };
	struct ip_owner *peer = &question.peer.owner;

	peer->is_host = connection->from_own_node || is_host_of(settings, subject, &question.peer);
	question.peer_is_inside = owner_is_inside(peer, &question.peer.addr) ||
				  (peer->unknown && !settings->shared_pod_ranges);
	*out = (struct evaluation){ .verdict = VERDICT_ALLOW, .decider = KUBE_TIER_COUNT };
	out->enforcement =
		policies_select(store, settings, &subject->owner, direction, &out->policies);

	if (consult(&question, KUBE_TIER_ADMIN))
		return;
	consult_below_admin(&question);
	if (out->enforcement == DRY_RUN) {
		if (out->verdict != VERDICT_ALLOW)
			return;
		question.with_dry_runs = true;
		consult_below_admin(&question);
	}
	if (out->enforcement != ENFORCED && out->verdict != VERDICT_ALLOW)
		out->verdict = VERDICT_AUDIT;
}

bool may_look_up(const struct store *store, const struct policy_settings *settings,
		 const struct ip_owner *pod, const char *name)
{
	struct connection lookup = { .protocol = IPPROTO_UDP, .port = DNS_PORT, .query = name };
	struct applied_policies policies = {};
	bool isolated = false, accepted = false;
	enum enforcement enforcement = policies_select(store, settings, pod, EGRESS, &policies);

	/* Some resolver may have a port of that name. */
	lookup.to.owner.unknown = true;
	for (size_t i = 0; i < policies.count; i++) {
		const struct kube_rules *rules = &policies.items[i].rules;

		isolated |= policies.items[i].isolates;
		for (size_t j = 0; j < rules->count; j++)
			accepted |= rules->items[j].action == KUBE_ACCEPT &&
				    match_ports(&lookup, &rules->items[j]) != MATCH_NO;
	}
	free(policies.items);
	return accepted || !isolated || enforcement != ENFORCED;
}
